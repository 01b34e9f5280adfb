"""The page: its files, and the route that checks and previews what a visitor attaches."""

import base64
import io
from importlib import resources

from PIL import Image
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import llamavision as lv
from llamavision.server.body import Fields, Json, read_struct
from llamavision.server.endpoint import Call, post_route
from llamavision.server.query import Attachment, AttachmentReader, as_data_url
from llamavision.server.service import Service

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_PREVIEW_SIZE = (640, 640)


class _Upload(Fields):
    file: str


def file_routes() -> list[Route]:
    names = [file.name for file in resources.files(__package__).iterdir()]
    return [_file_route(name) for name in names if name.rpartition(".")[2] in _MEDIA_TYPES]


def routes(service: Service) -> list[Route]:
    return [post_route(service, "/page/preview", _preview)]


def _file_route(name: str) -> Route:
    content = (resources.files(__package__) / name).read_bytes()

    async def show(request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[name.rpartition(".")[2]])

    return Route(f"/{name}".removesuffix("index.html"), show)


async def _preview(call: Call) -> None:
    """Checks a file and makes its thumbnail, which a browser cannot do for a HEIC, a TIFF or a PDF."""
    file = Attachment("file", as_data_url(read_struct(call.take_fields(), _Upload).file), "document")
    await call.send_json(await call.service.read(call.ticket, [file], _describe))


def _describe(reader: AttachmentReader) -> Json:
    (document,) = reader.decode()
    assert isinstance(document, lv.Document)
    picture, jpeg = Image.fromarray(lv.read_image(document[0])), io.BytesIO()
    picture.thumbnail(_PREVIEW_SIZE)
    picture.save(jpeg, "JPEG", quality=85)
    preview = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return {"preview": preview, "format": document.format, "pages": len(document)}
