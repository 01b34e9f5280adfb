"""Puts a Model together from its files."""

from collections.abc import Mapping
from typing import Any, Literal

from llamavision import _core
from llamavision._api.pipeline import Requests
from llamavision._engine.engine import Engine
from llamavision._prompt.builder import Preparer
from llamavision._prompt.image_encoder import Vision
from llamavision._store import GgufHeader, ModelFiles, check_files, download
from llamavision._store.files import StrPath
from llamavision.errors import DeviceError, ModelError
from llamavision.model import Model

_DEFAULT_CONTEXT = 8192
_MAX_CONTEXT = 1 << 24


def load(
    source: StrPath | ModelFiles | None = None,
    *,
    mmproj: StrPath | Literal[False] | None = None,
    revision: str | None = None,
    device: str = "auto",
    vision_device: str | None = None,
    gpu_layers: int | None = None,
    context_size: int | None = None,
    threads: int | None = None,
    chat_template: str | None = None,
    rope: Mapping[str, Any] | None = None,
    cache_bytes: int = 256 << 20,
    reuse_prefix: bool = True,
    max_pending: int | None = None,
    accelerate: bool = True,
    progress: bool = True,
) -> Model:
    """Load a model from a hub repo, an alias, a folder or a .gguf file; with no source, the default one.

    mmproj: the vision projector, if it is not found beside the model. False loads the text half alone.
    device, vision_device: "auto", "cpu", "gpu", or a name from `devices()`. Vision follows `device`.
    gpu_layers: how many of the language model's layers go on the GPU; all of them by default.
    context_size: the tokens that all requests share. By default the model's own, up to 8,192.
    threads: by default the cores that this process may use.
    chat_template: Jinja source or a format's name, in place of the model's own.
    rope: position scaling, such as {"type": "yarn", "factor": 4}.
    cache_bytes: the memory for encoded images; 0 turns that cache off.
    reuse_prefix: whether a request may start from what an earlier one computed.
    max_pending: how many unfinished requests to accept before raising BusyError; no limit by default.
    accelerate: whether work on the CPU uses llamavision's own kernels, where it has any.
    """
    _check_count("gpu_layers", gpu_layers, 0, 1 << 16)
    _check_count("context_size", context_size, 2, _MAX_CONTEXT)
    _check_count("threads", threads, 1, _core.MAX_THREADS)
    _check_count("cache_bytes", cache_bytes, 0, 1 << 60, optional=False)
    _check_count("max_pending", max_pending, 1, 1 << 60)
    if not isinstance(chat_template, str | None):
        raise ModelError(
            f"chat_template is Jinja source or a format's name, not {type(chat_template).__name__}."
        )
    # Before any download, which may be long.
    text_device = _core.choose_device(device)
    image_device = text_device if vision_device is None else _core.choose_device(vision_device)
    if gpu_layers and text_device == "cpu":
        raise DeviceError(
            f"gpu_layers={gpu_layers} needs a GPU, and this would run on the CPU. See `llamavision doctor`."
        )
    if gpu_layers == 0:
        text_device = "cpu"

    files = download(source, mmproj=mmproj, revision=revision, progress=progress)
    header, projector = check_files(files)
    workers = _core.Workers(threads or _core.default_threads(), accelerate=accelerate)

    def place(name: str, half: GgufHeader) -> _core.Placement:
        return _core.Placement(name, workers, exact=_all_f32(half))

    weights = _core.Weights(files.model, place(text_device, header), gpu_layers)
    vocab = _core.Vocab(weights)
    vision = None
    if projector:
        vision = Vision(
            projector.path, projector.metadata, projector.fingerprint(), vocab, place(image_device, projector)
        )
    preparer = Preparer(vocab, vision, chat_template or header.metadata.get("tokenizer.chat_template"))

    size = context_size or min(weights.trained_context or _DEFAULT_CONTEXT, _DEFAULT_CONTEXT)
    scaling = None if rope is None else _core.read_rope(rope, header.metadata, size)
    context = _core.Context(weights, size, whole_rows=vision.whole_rows if vision else 0, rope=scaling)
    engine = Engine(
        context,
        vision.encoder if vision else None,
        vocab.size,
        cache_bytes=cache_bytes,
        reuse_prefix=reuse_prefix,
        max_pending=max_pending,
    )
    return Model(
        Requests(engine, preparer, vocab), vocab, files, text_device, image_device if vision else None
    )


def _all_f32(header: GgufHeader) -> bool:
    # Converters store a convolution's kernel as F16 whatever they are asked for.
    return all(tensor.type == "F32" for tensor in header.tensors.values() if len(tensor.shape) == 2)


def _check_count(name: str, value: object, low: int, high: int, *, optional: bool = True) -> None:
    if not (value is None and optional) and (type(value) is not int or not low <= value <= high):
        raise ModelError(f"{name} is an integer from {low} to {high:,}, not {value!r:.60}.")
