"""The routes: one answers a chat request, one counts its tokens, and two describe the model."""

import time

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llamavision.server.endpoint import Call, post_route
from llamavision.server.errors import APIError, json_response
from llamavision.server.protocols.openai_chat.request import read_chat, to_query
from llamavision.server.protocols.openai_chat.response import Completion
from llamavision.server.protocols.openai_common import count_tokens
from llamavision.server.query import Query
from llamavision.server.service import Service


def routes(service: Service) -> list[Route]:
    model = service.model
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "llamavision"}
    card |= {"context_size": model.context_size, "max_model_len": model.context_size}  # the second is vLLM's
    card |= {"device": model.device, "vision_device": model.vision_device}

    async def list_models(request: Request) -> Response:
        return json_response({"object": "list", "data": [card]})

    async def show_model(request: Request) -> Response:
        if request.path_params["name"] != service.name:
            raise APIError(404, "model_not_found", f"This server's one model is {service.name!r}.", "model")
        return json_response(card)

    return [
        post_route(service, "/v1/chat/completions", lambda call: call.answer(*_read(call))),
        post_route(
            service, "/v1/chat/completions/input_tokens", lambda call: count_tokens(call, _read(call)[0])
        ),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", show_model),
    ]


def _read(call: Call) -> tuple[Query, Completion]:
    chat = read_chat(call.take_fields())
    return to_query(chat, call.service.model.vocab_size), Completion(call.service.name, chat)
