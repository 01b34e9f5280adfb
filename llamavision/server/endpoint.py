"""Joins a protocol to the service. Every POST route is made here, with the same limits and cancelling."""

import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

import llamavision as lv
from llamavision.server.answers import Answers, Piece
from llamavision.server.body import CLIENT_FIELDS, Json, parse_object, read_body
from llamavision.server.errors import APIError, json_response
from llamavision.server.middleware import STREAM_FAILURE, SUMMARY, AsgiEndpoint, cancel_on_disconnect
from llamavision.server.models import ServedModel
from llamavision.server.query import Query
from llamavision.server.service import Service, Ticket


class Responder(ABC):
    """Writes one response in a protocol's shapes: whole, or as a stream."""

    is_streamed: bool
    stream_type = "text/event-stream; charset=utf-8"

    @abstractmethod
    def whole(self, replies: list[lv.Reply]) -> Json: ...

    @abstractmethod
    def piece(self, piece: Piece) -> bytes:
        """Encodes one piece. It adds the stream's opening to the first, and its closing to the last."""

    @abstractmethod
    def failure(self, error: APIError) -> bytes:
        """The end of a stream that has failed."""


@dataclass
class Call:
    """An admitted request, as its handler sees it."""

    service: Service
    ticket: Ticket
    _fields: Json
    _scope: Scope
    _receive: Receive
    _send: Send

    def take_fields(self) -> Json:
        """Hands over the body's fields and keeps no copy, so that large data URLs are freed once decoded."""
        fields, self._fields = self._fields, {}
        return fields

    async def send(self, response: Response) -> None:
        await response(self._scope, self._receive, self._send)

    async def send_json(self, value: Json) -> None:
        await self.send(json_response(value))

    async def answer(self, served: ServedModel, query: Query, responder: Responder) -> None:
        async with self.service.generate(self.ticket, served, query) as answers:
            if responder.is_streamed:
                await self._stream(answers, responder)
            else:
                await self.send_json(responder.whole(await answers.replies()))

    async def _stream(self, answers: Answers, responder: Responder) -> None:
        headers = {
            "content-type": responder.stream_type,
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
        }
        async for piece in answers.pieces():
            # The status waits for the first piece, so that an overflow or a bad schema is an ordinary 400.
            if STREAM_FAILURE not in self._scope:
                raw = [(name.encode(), value.encode()) for name, value in headers.items()]
                await self._send({"type": "http.response.start", "status": 200, "headers": raw})
                self._scope[STREAM_FAILURE] = responder.failure
            await self._send(
                {"type": "http.response.body", "body": responder.piece(piece), "more_body": True}
            )
        await self._send({"type": "http.response.body"})


def post_route(service: Service, path: str, handle: Callable[[Call], Awaitable[None]]) -> Route:
    async def work(call: Call) -> None:
        await handle(call)
        # The client has its answer, and may send its next request before this one has unwound.
        service.release(call.ticket)

    async def endpoint(scope: Scope, receive: Receive, send: Send) -> None:
        # Admission comes before the body is read, so that a request that is refused costs no memory.
        with service.admit() as ticket:
            body = await read_body(request := Request(scope, receive), service.limits.max_body_bytes)
            ticket.body_bytes = len(body)
            call = Call(service, ticket, parse_object(body), scope, receive, send)
            ticket.cache_salt = _cache_salt(request, call._fields)
            del body
            try:
                await cancel_on_disconnect(receive, partial(work, call))
            finally:
                scope[SUMMARY] = ticket.summary and f": {ticket.summary}"

    return Route(path, AsgiEndpoint(endpoint), methods=["POST"])


def _cache_salt(request: Request, fields: Json) -> str:
    """Keeps each client's prompts and pictures from the others, who could tell what is cached.

    A proxy's header is added to the address and does not replace it, since any client can write that header.
    """
    address = request.client and request.client.host, request.headers.getlist("x-forwarded-for")
    return json.dumps([*address, *map(fields.get, CLIENT_FIELDS)])
