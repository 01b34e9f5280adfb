"""Assembles the app: each protocol's routes, the page, and the middleware."""

import re
from collections.abc import Iterable
from typing import NoReturn

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from llamavision._tasks.extract.extractor import check_locale
from llamavision.server import page
from llamavision.server.body import Limits
from llamavision.server.errors import APIError, json_response
from llamavision.server.middleware import CheckHostAndOrigin, ReportErrors, RequireKey
from llamavision.server.models import Models, list_models
from llamavision.server.protocols import common, embeddings, listings, ollama, openai_chat, openai_responses
from llamavision.server.service import Service

_NAME = r"[a-z0-9_.-]+"
_AUTHORITY = rf"({_NAME}|\[[0-9a-f:.]+\])(:[0-9]{{1,5}})?"
# For each of create_app's lists, the pattern that its entries must match, and an example for the error.
_ENTRIES = {
    "image_hosts": (_AUTHORITY, "images.example.com or 10.0.0.5:9000"),
    "allowed_hosts": (rf"\*|{_NAME}", "vision.example.com, with no port"),
    "allowed_origins": (rf"\*|[a-z][a-z0-9+.-]*://{_AUTHORITY}", "http://localhost:5173"),
}

# Each of these modules has a function `routes(service)`.
_PROTOCOLS = (openai_chat, openai_responses, ollama, embeddings, listings, page)
# The start of a request's path decides the shape of its errors. Other paths get that of chat completions.
_ERROR_BODIES = {"/api/": ollama.error_body, "/v1/responses": openai_responses.error_body}


def create_app(
    model: Models,
    *,
    name: str | None = None,
    api_key: str | None = None,
    allowed_hosts: Iterable[str] = (),
    allowed_origins: Iterable[str] = (),
    image_hosts: Iterable[str] = (),
    max_body_bytes: int = 32 << 20,
    max_images: int = 1024,
    max_pixels: int = 64_000_000,
    max_pending: int = 32,
    max_tokens: int | None = None,
    max_memory_gib: float | None = None,
    locale: str | None = None,
) -> Starlette:
    """An ASGI app that serves one model or several. A bad argument raises ValueError.

    model: a model, a list of them, or a dict from name to model. A loaded Model or Embedder stays the
        caller's to close. If a model is given as a source, or as a dict of `load`'s keywords, the app fetches
        its files now, and loads and unloads it as requests need it.
    name: what clients see a single model called; by default, its alias, its repo or its file's name.
    api_key: needed as a bearer token by every route but the page's files and /health.
    allowed_hosts: the names that the server answers to, besides local names and IP addresses; or "*".
    allowed_origins: the other sites whose pages may use the server; or "*".
    image_hosts: the hosts that images may be fetched from. With none, only data URLs are taken.
    max_body_bytes, max_images, max_pixels: limits on one request, which count all its images together.
    max_pending: how many unfinished requests to accept before answering 429.
    max_tokens: the longest answer, whatever a client asks for.
    max_memory_gib: the most memory for the models that the app loads, on each device; by default, all.
    locale: how the dates and numbers in pictures are printed, for answers that are found field by field.
    """
    if max_memory_gib is not None and not (type(max_memory_gib) in (int, float) and max_memory_gib > 0):
        raise ValueError(f"max_memory_gib is a number above 0, not {max_memory_gib!r:.60}.")
    if api_key is not None and not (isinstance(api_key, str) and re.fullmatch("[!-~]+", api_key)):
        raise ValueError("An API key is one or more ASCII letters, digits and signs, with no spaces.")
    limits = Limits(max_body_bytes, max_images, max_pixels, max_pending, max_tokens)
    hosts = _check_entries("allowed_hosts", allowed_hosts)
    origins = _check_entries("allowed_origins", allowed_origins)
    image_hosts = _check_entries("image_hosts", image_hosts)
    locale = check_locale(locale)
    service = Service(list_models(model, name), limits, max_memory_gib, image_hosts, locale)

    async def health(request: Request) -> Response:
        for served in service.models:
            if not served.load:  # any other is loaded again when it is next asked for
                served.check_open()
        return json_response({"status": "ok"})

    async def show_metrics(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), media_type=media_type)

    routes = [route for protocol in _PROTOCOLS for route in protocol.routes(service)]
    routes.append(Route("/metrics", show_metrics))
    if api_key:
        for route in routes:
            route.app = RequireKey(route.app, api_key)
    routes += [Route("/health", health), *page.file_routes()]
    middleware = [
        Middleware(ReportErrors, service.metrics, _error_body),
        Middleware(CheckHostAndOrigin, hosts, origins),
    ]
    if origins:
        cors = Middleware(CORSMiddleware, origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After"])
        middleware.insert(0, cors)
    return Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _reraise})


async def _reraise(request: Request, error: Exception) -> NoReturn:
    """Leaves Starlette's own 404 and 405 to `ReportErrors`, which gives every error its protocol's shape."""
    raise error


def _error_body(scope: Scope, error: APIError) -> object:
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    shapes = (shape for start, shape in _ERROR_BODIES.items() if path.startswith(start))
    return next(shapes, common.error_body)(error)


def _check_entries(argument: str, given: Iterable[str]) -> list[str]:
    pattern, example = _ENTRIES[argument]
    entries = [str(entry).lower().rstrip("/") for entry in ([given] if isinstance(given, str) else given)]
    for entry in entries:
        if not re.fullmatch(pattern, entry):
            raise ValueError(f"{argument} takes entries like {example}; not {entry!r:.100}.")
    return entries
