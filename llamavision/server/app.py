"""Puts the routes and their guards together."""

import re
import time
from collections.abc import Iterable
from functools import partial
from importlib import resources
from typing import NoReturn

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

import llamavision as lv
from llamavision._media.fetch import Fetcher
from llamavision.server.errors import Refusal, check_open, json_response
from llamavision.server.http.access import RequireKey, SameSite
from llamavision.server.http.exchange import Reporting
from llamavision.server.metrics import Metrics
from llamavision.server.protocols.openai_chat.routes import ChatRoutes
from llamavision.server.service import Limits, Prompts

_NAME = r"[a-z0-9_.-]+"
_AUTHORITY = rf"({_NAME}|\[[0-9a-f:.]+\])(:[0-9]{{1,5}})?"
# What each list may hold, and an example.
_ENTRIES = {
    "image_hosts": (_AUTHORITY, "images.example.com or 10.0.0.5:9000"),
    "allowed_hosts": (rf"\*|{_NAME}", "vision.example.com, with no port"),
    "allowed_origins": (rf"\*|[a-z][a-z0-9+.-]*://{_AUTHORITY}", "http://localhost:5173"),
}

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(
    model: lv.Model,
    *,
    name: str | None = None,
    api_key: str | None = None,
    allowed_hosts: Iterable[str] = (),
    allowed_origins: Iterable[str] = (),
    image_hosts: Iterable[str] = (),
    max_body_bytes: int = 32 << 20,
    max_images: int = 16,
    max_pixels: int = 64_000_000,
    max_pending: int = 32,
) -> Starlette:
    """An ASGI app that serves `model`, which stays the caller's to close. A bad argument raises ValueError.

    name: what clients see the model called; by default, its file's name.
    api_key: needed as a bearer token by every route but the page and /health.
    allowed_hosts: the names that the server answers to, besides localhost and IP addresses; or "*".
    allowed_origins: the other sites whose pages may use the server; or "*".
    image_hosts: the hosts that images may be fetched from. With none, only data URLs are taken.
    max_body_bytes, max_images, max_pixels: for one request, its images together.
    max_pending: how many unfinished requests to accept before answering 429.
    """
    if not isinstance(model, lv.Model):
        raise ValueError(f"create_app takes what llamavision.load returns, not {type(model).__name__}.")
    if api_key is not None and not (isinstance(api_key, str) and re.fullmatch("[!-~]+", api_key)):
        raise ValueError("An API key is one or more ASCII letters, digits and signs, with no spaces.")
    name = name or model.files.model.stem
    limits = Limits(max_body_bytes, max_images, max_pixels, max_pending)
    hosts, origins = _listed("allowed_hosts", allowed_hosts), _listed("allowed_origins", allowed_origins)
    prompts = Prompts(model, limits, Fetcher(_listed("image_hosts", image_hosts)))
    metrics = Metrics(model)
    chat = ChatRoutes(model, name, limits, prompts, metrics)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "llamavision"}
    card |= {"context_size": model.context_size, "device": model.device}

    async def list_models(request: Request) -> Response:
        return json_response({"object": "list", "data": [card]})

    async def show_model(request: Request) -> Response:
        if request.path_params["name"] != name:
            raise Refusal(404, "model_not_found", f"This server's one model is {name!r}.", "model")
        return json_response(card)

    async def health(request: Request) -> Response:
        check_open(model)
        return json_response({"status": "ok"})

    async def show_metrics(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), media_type=media_type)

    keyed = partial(Route, middleware=[Middleware(RequireKey, api_key)] if api_key else [])
    routes = [
        keyed("/v1/chat/completions", _Raw(chat.complete), methods=["POST"]),
        keyed("/v1/chat/completions/input_tokens", _Raw(chat.count), methods=["POST"]),
        keyed("/v1/models", list_models),
        keyed("/v1/models/{name:path}", show_model),
        keyed("/metrics", show_metrics),
        Route("/health", health),
        *(_page_route(path, *file) for path, file in _PAGE.items()),
    ]
    middleware = [Middleware(Reporting, metrics), Middleware(SameSite, hosts, origins)]
    if origins:
        sharing = {
            "allow_methods": ["GET", "POST"],
            "allow_headers": ["*"],
            "expose_headers": ["Retry-After"],
        }
        middleware.insert(0, Middleware(CORSMiddleware, origins, **sharing))  # type: ignore[arg-type]
    return Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _pass_on})


class _Raw:
    """Starlette hands a route the ASGI channels only if it is no plain function or method."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


async def _pass_on(request: Request, error: Exception) -> NoReturn:
    """Leaves Starlette's own 404 and 405 to `Reporting`, which gives every error one shape."""
    raise error


def _page_route(path: str, file: str, media_type: str) -> Route:
    content = (resources.files(__package__) / "page" / file).read_bytes()

    async def show(request: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return Route(path, show)


def _listed(argument: str, given: Iterable[str]) -> list[str]:
    pattern, example = _ENTRIES[argument]
    entries = [str(entry).lower().rstrip("/") for entry in ([given] if isinstance(given, str) else given)]
    for entry in entries:
        if not re.fullmatch(pattern, entry):
            raise ValueError(f"{argument} takes entries like {example}; not {entry!r:.100}.")
    return entries
