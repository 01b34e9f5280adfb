"""The routes: two answer, and three describe the model and the server."""

import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from starlette import requests, responses
from starlette.routing import Route

import llamavision as lv
from llamavision.server.endpoint import Call, post_route
from llamavision.server.errors import json_response
from llamavision.server.http.json_body import Json
from llamavision.server.protocols.ollama.request import Request, read_chat, read_generate
from llamavision.server.protocols.ollama.response import Response, timestamp
from llamavision.server.query import Query
from llamavision.server.service import Service

# The release of Ollama whose API this follows. Clients compare it to decide what they may send.
_API_VERSION = "0.12.11"
_DETAILS = {"format": "gguf", "family": "", "families": [], "parameter_size": "", "quantization_level": ""}


def routes(service: Service) -> list[Route]:
    size, started = _size_on_disk(service.model.files), timestamp()
    # Clients use the digest only to tell models apart, and hashing the weights would delay the start.
    digest = hashlib.sha256(ascii((service.name, size)).encode()).hexdigest()
    card = {"modified_at": started, "details": _DETAILS}
    listed = card | {"name": service.name, "model": service.name, "size": size, "digest": digest}

    async def tags(request: requests.Request) -> responses.Response:
        return json_response({"models": [listed]})

    async def version(request: requests.Request) -> responses.Response:
        return json_response({"version": _API_VERSION, "llamavision": lv.__version__})

    async def show(call: Call) -> None:
        # Clients find the context's size under the architecture's name.
        info = {
            "general.architecture": "llamavision",
            "llamavision.context_length": service.model.context_size,
        }
        await call.send_json(card | {"model_info": info, "capabilities": _capabilities(service.model)})

    return [
        post_route(service, "/api/chat", partial(_answer, read_chat)),
        post_route(service, "/api/generate", partial(_answer, read_generate)),
        post_route(service, "/api/show", show),
        Route("/api/tags", tags),
        Route("/api/version", version),
    ]


def _answer(read: Callable[[Json], tuple[Request, Query]], call: Call) -> Awaitable[None]:
    request, query = read(call.take_fields())
    response = Response(call.service.name, request)
    return call.answer(query, response) if query.messages else call.send_json(response.loaded())


def _capabilities(model: lv.Model) -> list[str]:
    can_think = model.thinks_by_default
    with suppress(lv.PromptError):  # it has no chat template, or one that needs variables
        on, off = (model.prepare("?", thinking=thinking).tokens.tolist() for thinking in (True, False))
        can_think |= on != off
    has = {"completion": True, "tools": True, "vision": model.vision_device, "thinking": can_think}
    return [name for name in has if has[name]]


def _size_on_disk(files: lv.ModelFiles) -> int:
    """A loaded model outlives its files."""
    return sum(path.stat().st_size for path in (*files.shards, files.mmproj) if path and path.exists())
