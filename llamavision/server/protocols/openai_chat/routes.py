"""The routes: one answers a chat request, one counts its tokens, and two describe the model."""

import time
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

import llamavision as lv
from llamavision.server.errors import APIError, json_response
from llamavision.server.http.exchange import EVENT_HEADERS, AsgiEndpoint, events
from llamavision.server.protocols.openai_chat.request import (
    Chat,
    continues_answer,
    parse_chat,
    read_options,
    take_messages,
)
from llamavision.server.protocols.openai_chat.response import Completion
from llamavision.server.service import Service


def routes(service: Service) -> list[Route]:
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "llamavision"}
    card |= {"context_size": service.model.context_size, "device": service.model.device}

    async def list_models(request: Request) -> Response:
        return json_response({"object": "list", "data": [card]})

    async def show_model(request: Request) -> Response:
        if request.path_params["name"] != service.name:
            raise APIError(404, "model_not_found", f"This server's one model is {service.name!r}.", "model")
        return json_response(card)

    return [
        Route("/v1/chat/completions", AsgiEndpoint(partial(_complete, service)), methods=["POST"]),
        Route("/v1/chat/completions/input_tokens", AsgiEndpoint(partial(_count, service)), methods=["POST"]),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", show_model),
    ]


async def _complete(service: Service, scope: Scope, receive: Receive, send: Send) -> None:
    async def answer(chat: Chat, body_bytes: int) -> None:
        completion = Completion(
            service.name,
            logprobs=chat.logprobs,
            include_usage=bool(chat.stream_options.include_usage),
            continues=continues_answer(chat),
        )
        given = take_messages(chat, service.model.thinks_by_default)
        doctags = service.model.page_format == "doctags"
        options = read_options(chat, service.model.vocab_size, thinking=given.thinking, doctags=doctags)
        async with service.generate(scope, given, body_bytes, options) as generation:
            if chat.stream:
                await _send_pieces(generation.stream, completion, send)
                await send(events(*completion.closing(await generation.reply()), b"[DONE]", last=True))
            else:
                await json_response(completion.whole(await generation.reply()))(scope, receive, send)

    await service.admit(Request(scope, receive), parse_chat, answer)


async def _count(service: Service, scope: Scope, receive: Receive, send: Send) -> None:
    async def answer(chat: Chat, body_bytes: int) -> None:
        prompt = await service.prepare(take_messages(chat, service.model.thinks_by_default), body_bytes)
        counts = {"object": "response.input_tokens", "input_tokens": prompt.n_tokens}
        counts |= {"image_tokens": prompt.image_tokens, "context_size": service.model.context_size}
        await json_response(counts)(scope, receive, send)

    await service.admit(Request(scope, receive), parse_chat, answer)


async def _send_pieces(stream: lv.Stream, completion: Completion, send: Send) -> None:
    # The status waits for the first piece, so that an overflow or a bad schema is an ordinary 400.
    pieces = stream.events()
    piece = await anext(pieces, None)
    await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
    await send(events(completion.opening()))
    while piece is not None:
        await send(events(completion.piece(piece, stream)))
        piece = await anext(pieces, None)
