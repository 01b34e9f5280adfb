"""The embedder's vectors for texts and pictures, in OpenAI's API and in Ollama's."""

import base64
import re
import time
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from msgspec import Meta
from starlette.routing import Route

import llamavision as lv
from llamavision._search.embedding import count_tokens
from llamavision.server.body import Fields, read_struct
from llamavision.server.endpoint import Call, post_route
from llamavision.server.errors import invalid, log_once, unsupported
from llamavision.server.models import ServedModel, find_model
from llamavision.server.protocols.ollama import durations
from llamavision.server.query import Attachment, AttachmentReader, as_data_url
from llamavision.server.service import Service

_MAX_INPUTS = 2048  # as OpenAI's API has it
# This many decimals keep all that matters of a float32 in a unit vector, in half of the text.
_DECIMALS = 9
# Any media type will do, as it is often wrong. A text that only begins with "data:" does not match.
_DATA_URL = re.compile(r"\s*data:(image/|[^\s,]{0,200};base64,)", re.IGNORECASE)


class _Request(Fields):
    model: str = ""
    input: str | dict[str, Any] | Annotated[list[Any], Meta(max_length=_MAX_INPUTS)] = ""
    dimensions: int = 0
    truncate: bool | None = None
    encoding_format: Literal["float", "base64"] = "float"

    # Other servers take pictures in the first three, and llama-server scales its vectors by the last.
    refused: ClassVar = {"images": [[]], "messages": [[]], "modality": ["text"], "embd_normalize": [2]}


class _OneText(Fields):
    """The request of Ollama's older route."""

    model: str = ""
    prompt: str = ""

    refused: ClassVar = _Request.refused


@dataclass(frozen=True)
class _Embeddings:
    model_name: str
    vectors: lv.Floats
    n_tokens: int
    seconds: float


def routes(service: Service) -> list[Route]:
    handlers = {"/v1/embeddings": _for_openai, "/api/embed": _for_ollama, "/api/embeddings": _for_old_ollama}
    return [post_route(service, path, handle) for path, handle in handlers.items()]


async def _for_openai(call: Call) -> None:
    request = read_struct(call.take_fields(), _Request)
    if not request.input:
        raise invalid("input", "It is a text or a picture, or a list of them.")
    result = await _embed(call, request, truncates=False)
    encode = _as_base64 if request.encoding_format == "base64" else _as_numbers
    data = [
        {"object": "embedding", "index": index, "embedding": encode(vector)}
        for index, vector in enumerate(result.vectors)
    ]
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], result.n_tokens)
    await call.send_json({"object": "list", "model": result.model_name, "data": data, "usage": usage})


async def _for_ollama(call: Call) -> None:
    result = await _embed(call, read_struct(call.take_fields(), _Request), truncates=True)
    answer = {"model": result.model_name, "embeddings": _as_numbers(result.vectors)}
    times = durations(total=result.seconds, load=call.ticket.load_seconds)
    await call.send_json(answer | times | {"prompt_eval_count": result.n_tokens})


async def _for_old_ollama(call: Call) -> None:
    request = read_struct(call.take_fields(), _OneText)
    result = await _embed(call, _Request(request.model, request.prompt), truncates=False)
    await call.send_json({"embedding": _as_numbers(result.vectors.ravel())})


async def _embed(call: Call, request: _Request, *, truncates: bool) -> _Embeddings:
    """`truncates` says what the protocol does with a long text, unless the request says otherwise."""
    service, started = call.service, time.perf_counter()
    served = find_model(service.models, request.model, "embedding")
    if request.dimensions not in (0, width := served.profile.embedding_width):
        raise unsupported("dimensions", f"This embedder's vectors cannot be resized, so send {width}.")
    listed = request.input if isinstance(request.input, list) else [request.input] * bool(request.input)
    inputs = [_read_input(one, f"input[{index}]") for index, one in enumerate(listed)]
    texts = {index: one for index, one in enumerate(inputs) if isinstance(one, str)}
    files = {index: one for index, one in enumerate(inputs) if isinstance(one, Attachment)}
    pictures = await service.read(call.ticket, list(files.values()), AttachmentReader.check_pictures)

    async with service.use(call.ticket, served) as embedder:
        assert isinstance(embedder, lv.Embedder)
        may_cut = truncates if request.truncate is None else request.truncate
        text_tokens = await _count_text_tokens(served, embedder, texts, may_cut=may_cut)
        vectors = np.empty((len(inputs), embedder.width), np.float32)
        try:
            vectors[list(files)] = await embedder.aio.embed_images(pictures)
        except lv.ImageError as error:
            raise invalid("input", str(error), "invalid_image") from None
        vectors[list(texts)] = await embedder.aio.embed_texts(list(texts.values()))
        image_tokens = len(files) * embedder._siglip.settings.image.n_positions

    n_tokens, seconds = text_tokens + image_tokens, time.perf_counter() - started
    service.metrics.count_tokens(served, {"prompt_tokens": n_tokens, "image_tokens": image_tokens})
    service.metrics.request_time.labels(served.name).observe(seconds)
    call.ticket.summary = f"{served.name}, {len(texts)} texts and {len(files)} pictures"
    return _Embeddings(served.name, vectors, n_tokens, seconds)


def _read_input(given: object, param: str) -> str | Attachment:
    """A picture's data URL may stand in place of a text, since most clients can send only strings."""
    match given:
        case str(text):
            return Attachment(param, text.strip(), "document") if _DATA_URL.match(text) else text
        case {"text": str(text), **others} if not any(others[name] for name in others if name != "type"):
            return text
        case {"image": str(url), **others} if not any(others.values()):
            is_address = url.startswith(("http://", "https://"))
            return Attachment(param, url if is_address else as_data_url(url), "document")
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}, **others} if not any(
            others.values()
        ):
            return Attachment(param, url, "document")
        case int() | [int(), *_]:
            raise invalid(
                param, "Send text, not token ids. In LangChain, set check_embedding_ctx_length=False."
            )
    raise invalid(
        param, 'It is a string, {"text": ...} or {"image": ...}. A vector is for only one of these.'
    )


async def _count_text_tokens(
    served: ServedModel, embedder: lv.Embedder, texts: dict[int, str], *, may_cut: bool
) -> int:
    if not texts:
        return 0
    counts = await embedder.aio._run(partial(count_tokens, embedder._siglip, texts.values()), None)
    limit = served.profile.context_size
    for index, count in zip(texts, counts, strict=True):
        if count > limit and may_cut:
            log_once(f"Cutting texts to their first {limit} tokens, which is all that {served.name} reads.")
        elif count > limit:
            problem = f'This embedder reads only {limit} tokens. Shorten the text, or send "truncate": true.'
            raise invalid(f"input[{index}]", problem, "context_length_exceeded")
    return sum(min(count, limit) for count in counts)


def _as_numbers(vectors: lv.Floats) -> Any:
    return vectors.astype(np.float64).round(_DECIMALS).tolist()


def _as_base64(vector: lv.Floats) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()
