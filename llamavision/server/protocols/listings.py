"""The routes that list and describe the models, as OpenAI, Ollama and llama-server do. None loads a model."""

import hashlib
import time
from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import llamavision as lv
from llamavision.server.body import Fields, Json, read_struct
from llamavision.server.endpoint import Call, post_route
from llamavision.server.errors import json_response, to_json
from llamavision.server.models import ServedModel, find_model, find_named
from llamavision.server.protocols.ollama import timestamp
from llamavision.server.service import Service

# The release of Ollama whose API this follows. Clients compare it to decide what they may send.
_OLLAMA_VERSION = "0.13.4"
_DETAILS = {"format": "gguf", "family": "", "families": [], "parameter_size": "", "quantization_level": ""}
# No model is unloaded for being idle. Ollama's command shows a date this far ahead as "Forever".
_NEVER = "2318-01-01T00:00:00Z"


class _Named(Fields):
    model: str = ""
    name: str = ""  # the older field, which Ollama's own command still uses
    stream: bool = True


def routes(service: Service) -> list[Route]:
    models, created, modified = service.models, int(time.time()), timestamp()
    sizes = {served: _size_on_disk(served.profile.files) for served in models}

    def openai_card(served: ServedModel) -> Json:
        return {"id": served.name, "object": "model", "created": created, **_openai_details(served)}

    def ollama_card(served: ServedModel) -> Json:
        # Clients use the digest only to tell models apart, and hashing the weights would delay the start.
        digest = hashlib.sha256(ascii((served.name, sizes[served])).encode()).hexdigest()
        card = {"name": served.name, "model": served.name, "size": sizes[served], "digest": digest}
        return card | {"modified_at": modified, "details": _DETAILS, "capabilities": served.capabilities}

    def running(served: ServedModel) -> Json:
        profile = served.profile
        size = sum(profile.memory.values()) or sizes[served]
        placed = {"size": size, "size_vram": 0 if profile.device == "cpu" else size}
        return ollama_card(served) | placed | {"context_length": profile.context_size, "expires_at": _NEVER}

    async def show(call: Call) -> None:
        request = read_struct(call.take_fields(), _Named)
        served = find_model(models, request.model or request.name)
        await call.send_json(ollama_card(served) | {"model_info": _model_info(served)})

    async def pull(call: Call) -> None:
        """It downloads nothing, and only says whether requests may use the name."""
        request = read_struct(call.take_fields(), _Named)
        find_model(models, request.model or request.name)
        kind = "application/x-ndjson" if request.stream else "application/json"
        await call.send(Response(to_json({"status": "success"}) + b"\n", media_type=kind))

    async def props(request: Request) -> Response:
        return json_response(_props(find_model(models, request.query_params.get("model", ""), "completion")))

    described: dict[str, Callable[..., Json]] = {
        "/v1/models": lambda: {"object": "list", "data": list(map(openai_card, models))},
        "/v1/models/{name:path}": lambda name: openai_card(find_named(models, name)),
        "/api/tags": lambda: {"models": list(map(ollama_card, models))},
        "/api/ps": lambda: {"models": [running(served) for served in models if served.loaded]},
        "/api/version": lambda: {"version": _OLLAMA_VERSION, "llamavision": lv.__version__},
    }
    others = (
        post_route(service, "/api/show", show),
        post_route(service, "/api/pull", pull),
        Route("/props", props),
    )
    return [*(_get_route(path, describe) for path, describe in described.items()), *others]


def _get_route(path: str, describe: Callable[..., Json]) -> Route:
    async def get(request: Request) -> Response:
        return json_response(describe(**request.path_params))

    return Route(path, get)


def _openai_details(served: ServedModel) -> Json:
    profile = served.profile
    inputs = ["text", "image"] if profile.vision_device else ["text"]
    outputs = ["embeddings"] if profile.embedding_width else ["text"]
    return {
        "owned_by": "llamavision",
        "context_size": profile.context_size,
        "device": profile.device,
        "vision_device": profile.vision_device,
        "capabilities": served.capabilities,
        # Apps look for these under vLLM's name and llama-server's.
        "max_model_len": profile.context_size,
        "meta": {"n_ctx": profile.context_size},
        "architecture": {"input_modalities": inputs, "output_modalities": outputs},
        "status": {"value": "loaded" if served.loaded else "unloaded"},
    }


def _props(served: ServedModel) -> Json:
    """Apps that are written for llama-server search the template to learn how reasoning is turned off."""
    profile = served.profile
    return {
        "default_generation_settings": {"n_ctx": profile.context_size},
        "modalities": {"vision": bool(profile.vision_device), "audio": False},
        "chat_template": profile.chat_template,
        "chat_template_caps": {"supports_tools": True, "supports_tool_calls": True},
    }


def _model_info(served: ServedModel) -> Json:
    """Clients find a model's sizes under the name of its architecture."""
    profile = served.profile
    width = {"llamavision.embedding_length": profile.embedding_width} if profile.embedding_width else {}
    return {"general.architecture": "llamavision", "llamavision.context_length": profile.context_size} | width


def _size_on_disk(files: lv.ModelFiles) -> int:
    """Skips missing files, as a model keeps running after its files are deleted."""
    return sum(path.stat().st_size for path in {*files.shards, files.mmproj} if path and path.exists())
