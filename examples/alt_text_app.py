"""A web app of your own around the library: it writes alt text. It needs the server extra.

uvicorn alt_text_app:app
curl --data-binary @cat.png http://127.0.0.1:8000/alt-text
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

import llamavision as lv

MAX_BYTES, MAX_PIXELS = 20_000_000, 50_000_000


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[dict[str, lv.Model]]:
    # One model answers all requests, in shared batches.
    with lv.load(max_pending=16) as model:
        yield {"model": model}


async def alt_text(request: Request) -> JSONResponse:
    model: lv.Model = request.state.model
    upload = bytearray()
    async for piece in request.stream():
        upload += piece
        if len(upload) > MAX_BYTES:
            return JSONResponse({"error": "The picture is too large."}, 413)
    try:
        picture = await run_in_threadpool(lv.read_image, upload, max_pixels=MAX_PIXELS)
        reply = await model.aio.generate(
            "Describe this picture in one short sentence.", picture, detail="low", max_tokens=40
        )
    except lv.ImageError as error:
        return JSONResponse({"error": str(error)}, 400)
    except lv.BusyError as error:
        return JSONResponse({"error": str(error)}, 503)
    return JSONResponse({"alt": reply.text})


app = Starlette(routes=[Route("/alt-text", alt_text, methods=["POST"])], lifespan=lifespan)
