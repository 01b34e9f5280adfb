"""The routes: one creates a response, and one counts its input."""

from starlette.routing import Route

from llamavision.server.endpoint import Call, post_route
from llamavision.server.protocols.openai_common import count_tokens
from llamavision.server.protocols.openai_responses.request import read_request, to_query
from llamavision.server.protocols.openai_responses.response import Response
from llamavision.server.query import Query
from llamavision.server.service import Service


def routes(service: Service) -> list[Route]:
    return [
        post_route(service, "/v1/responses", lambda call: call.answer(*_read(call))),
        post_route(service, "/v1/responses/input_tokens", lambda call: count_tokens(call, _read(call)[0])),
    ]


def _read(call: Call) -> tuple[Query, Response]:
    request = read_request(call.take_fields())
    return to_query(request), Response(call.service.name, request)
