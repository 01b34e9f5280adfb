"""`load`: from a name to a running model."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from llamavision import _core
from llamavision._engine.engine import Engine
from llamavision._families import check_files, find_family
from llamavision._gguf.model_files import ModelFiles
from llamavision._loading.plan import LoadPlan, Precision, context_settings, place_encoder, place_model
from llamavision._prompt.builder import PromptBuilder
from llamavision._prompt.image_encoder import ImageEncoder
from llamavision._store.adapters import Lora, find_adapters, fitted_to
from llamavision._store.paths import StrPath
from llamavision._store.progress import ProgressOption
from llamavision._store.resolve import download
from llamavision._tasks.task import Pipeline
from llamavision.errors import BusyError, DeviceError, ModelError
from llamavision.model import Model

_MAX_CONTEXT = 1 << 24


def load(
    source: StrPath | ModelFiles | None = None,
    *,
    mmproj: StrPath | Literal[False] | None = None,
    lora: Lora | None = None,
    revision: str | None = None,
    device: str = "auto",
    vision_device: str | None = None,
    gpu_layers: int | None = None,
    context_size: int | None = None,
    max_sequences: int | None = None,
    threads: int | None = None,
    chat_template: str | None = None,
    rope: Mapping[str, Any] | None = None,
    cache_bytes: int = 256 << 20,
    reuse_prefix: bool = True,
    max_pending: int | None = None,
    accelerate: bool = True,
    precision: Precision = "auto",
    speculate: bool = True,
    progress: ProgressOption = True,
) -> Model:
    """Load a model from a hub repo, an alias, a folder or a .gguf file; with no source, the default one.

    mmproj: the vision projector, if it is not found beside the model. False loads only the language model.
    lora: a LoRA adapter's GGUF file, or a list of them, each alone or as `(adapter, scale)`.
    device, vision_device: "auto", "cpu", "gpu", or a name from `devices()`. Vision follows `device`.
    gpu_layers: how many of the language model's layers go on the GPU; all of them by default.
    context_size: the tokens that all requests share. By default the model's own, up to 8,192.
    max_sequences: the requests and sequences that run at once. By default 64, or 16 with recurrent memory.
    threads: by default the cores that this process may use.
    chat_template: Jinja source or a format's name, in place of the model's own.
    rope: position scaling, such as {"type": "yarn", "factor": 4}.
    cache_bytes: the memory for encoded images; 0 turns that cache off.
    reuse_prefix: whether a request may start from what an earlier one computed.
    max_pending: how many unfinished requests to accept before raising BusyError; no limit by default.
    accelerate: whether work on the CPU uses llamavision's own kernels, where it has any.
    precision: how those kernels compute the vision encoder: "16-bit", or "int8", which is faster. "auto" is
        int8 for SmolVLM-256M and 500M.
    speculate: whether to guess an answer's next tokens, and have the model check several in one pass.
    progress: True for bars on stderr, or a function that gets each `Progress`. Raising in it cancels.
    """
    check_count("gpu_layers", gpu_layers, 0, 1 << 16)
    check_count("context_size", context_size, 2, _MAX_CONTEXT)
    check_count("max_sequences", max_sequences, 1, _core.MAX_SEQUENCES)
    check_count("threads", threads, 1, _core.MAX_THREADS)
    check_count("cache_bytes", cache_bytes, 0, 1 << 60, optional=False)
    check_count("max_pending", max_pending, 1, 1 << 60)
    if not isinstance(chat_template, str | None):
        raise ModelError(f"chat_template is Jinja source or a format's name, not {chat_template!r:.60}.")
    check_precision(precision)
    # The devices are checked before the download, which may be long.
    text_device = _core.choose_device(device)
    image_device = text_device if vision_device is None else _core.choose_device(vision_device)
    if gpu_layers and text_device == "cpu":
        raise DeviceError(
            f"gpu_layers={gpu_layers} needs a GPU, and this would run on the CPU. See `llamavision doctor`."
        )
    if gpu_layers == 0:
        text_device = "cpu"
    adapters = find_adapters(lora)

    files = download(source, mmproj=mmproj, revision=revision, progress=progress)
    header, projector = check_files(files)
    cpu = _core.CpuRuntime(threads or _core.default_threads(), accelerate=accelerate)
    text_placement = place_model(header, text_device, cpu)
    settings = context_settings(header, context_size, max_sequences, speculate=bool(speculate))
    LoadPlan(header, projector, text_placement, image_device, gpu_layers, settings).check_memory()
    weights = _core.Weights(files.shards, text_placement, gpu_layers)
    for adapter in adapters:
        with fitted_to(header, adapter) as path:
            weights.add_adapter(path, adapter.scale)
    vocab = _core.Vocab(weights)
    encoder = None
    if projector:
        family = find_family(header, projector)
        placement = place_encoder(projector, family, image_device, cpu, precision)
        encoder = ImageEncoder(header, projector, family, weights, vocab, placement)
    builder = PromptBuilder(vocab, encoder, chat_template or header.metadata.get("tokenizer.chat_template"))

    scaling = {} if rope is None else _core.parse_rope(rope, header.metadata, settings.size)
    context = _core.Context(weights, settings, encoder.max_non_causal_tokens if encoder else 0, scaling)
    try:
        engine = Engine(context, encoder, vocab.end_tokens, cache_bytes, reuse_prefix, max_pending)
    except BusyError as error:
        raise ModelError(str(error)) from error
    pipeline = Pipeline(engine, builder, vocab, weights.files[0], speculate=speculate)
    return Model(pipeline, files, text_device, image_device if encoder else None)


def check_precision(precision: object) -> None:
    if not isinstance(precision, str) or precision not in get_args(Precision):
        raise ModelError(f'precision is "auto", "16-bit" or "int8", not {precision!r:.60}.')


def check_count(name: str, value: object, low: int, high: int, *, optional: bool = True) -> None:
    if not (value is None and optional) and (type(value) is not int or not low <= value <= high):
        raise ModelError(f"{name} is an integer from {low} to {high:,}, not {value!r:.60}.")
