"""`load`: from a name to a running model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, get_args

from llamavision import _core
from llamavision._engine.engine import Engine
from llamavision._families import check_files, find_family
from llamavision._generation.options import makers_sampling
from llamavision._gguf.header import GgufHeader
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
    kv_cache_type: _core.KVCacheType = "f16",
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
    kv_cache_type: how the context is stored: "f16", or "q8_0", which takes about half the memory.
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
    return ModelLoader(LoadSettings(**locals())).load()


@dataclass(frozen=True)
class LoadSettings:
    """The arguments of `load`."""

    source: StrPath | ModelFiles | None
    mmproj: StrPath | Literal[False] | None
    lora: Lora | None
    revision: str | None
    device: str
    vision_device: str | None
    gpu_layers: int | None
    context_size: int | None
    max_sequences: int | None
    kv_cache_type: _core.KVCacheType
    threads: int | None
    chat_template: str | None
    rope: Mapping[str, Any] | None
    cache_bytes: int
    reuse_prefix: bool
    max_pending: int | None
    accelerate: bool
    precision: Precision
    speculate: bool
    progress: ProgressOption

    def __post_init__(self) -> None:
        check_count("gpu_layers", self.gpu_layers, 0, 1 << 16)
        check_count("context_size", self.context_size, 2, _MAX_CONTEXT)
        check_count("max_sequences", self.max_sequences, 1, _core.MAX_SEQUENCES)
        check_count("threads", self.threads, 1, _core.MAX_THREADS)
        check_count("cache_bytes", self.cache_bytes, 0, 1 << 60, optional=False)
        check_count("max_pending", self.max_pending, 1, 1 << 60)
        if not isinstance(template := self.chat_template, str | None):
            raise ModelError(f"chat_template is Jinja source or a format's name, not {template!r:.60}.")
        check_precision(self.precision)
        if not isinstance(kind := self.kv_cache_type, str) or kind not in get_args(_core.KVCacheType):
            raise ModelError(f'kv_cache_type is "f16" or "q8_0", not {kind!r:.60}.')


class ModelLoader:
    """Making one chooses the devices and fetches the files. After that, loading needs no network."""

    def __init__(self, settings: LoadSettings) -> None:
        self._settings = settings
        # The devices are checked before the download, which may be long.
        choose = partial(_core.choose_device, stacklevel=4)
        device = choose(settings.device)
        self._image_device = device if settings.vision_device is None else choose(settings.vision_device)
        if settings.gpu_layers and device == "cpu":
            raise DeviceError(
                f"gpu_layers={settings.gpu_layers} needs a GPU, and this would run on the CPU. "
                "See `llamavision doctor`."
            )
        self._text_device = "cpu" if settings.gpu_layers == 0 else device
        self._adapters = find_adapters(settings.lora)
        self.files = download(
            settings.source, mmproj=settings.mmproj, revision=settings.revision, progress=settings.progress
        )

    def plan(self) -> LoadPlan:
        settings, (header, projector) = self._settings, check_files(self.files)
        cpu = _core.CpuRuntime(settings.threads or _core.default_threads(), accelerate=settings.accelerate)
        placement = place_model(header, self._text_device, cpu)
        context = context_settings(
            header, settings.context_size, settings.max_sequences, speculate=bool(settings.speculate)
        )
        context = replace(context, kv_cache_type=settings.kv_cache_type)
        return LoadPlan(header, projector, placement, self._image_device, settings.gpu_layers, context)

    def chat_template(self, header: GgufHeader) -> str | None:
        return self._settings.chat_template or header.metadata.get("tokenizer.chat_template")

    def load(self) -> Model:
        settings, plan = self._settings, self.plan()
        header, projector = plan.model, plan.projector
        plan.check_memory()
        weights = _core.Weights(self.files.shards, plan.placement, settings.gpu_layers)
        for adapter in self._adapters:
            with fitted_to(header, adapter) as path:
                weights.add_adapter(path, adapter.scale)
        vocab = _core.Vocab(weights)
        encoder = None
        if projector:
            family, cpu = find_family(header, projector), plan.placement.cpu
            placement = place_encoder(projector, family, self._image_device, cpu, settings.precision)
            encoder = ImageEncoder(header, projector, family, weights, vocab, placement)
        builder = PromptBuilder(vocab, encoder, self.chat_template(header))

        rope = settings.rope
        scaling = {} if rope is None else _core.parse_rope(rope, header.metadata, plan.settings.size)
        context = _core.Context(
            weights, plan.settings, encoder.max_non_causal_tokens if encoder else 0, scaling
        )
        try:
            limits = settings.cache_bytes, settings.reuse_prefix, settings.max_pending
            engine = Engine(context, encoder, vocab.end_tokens, *limits)
        except BusyError as error:
            raise ModelError(str(error)) from error
        sampling = makers_sampling(header.metadata)
        pipeline = Pipeline(engine, builder, vocab, weights.files[0], sampling, speculate=settings.speculate)
        return Model(pipeline, self.files, self._text_device, self._image_device if encoder else None)


def check_precision(precision: object) -> None:
    if not isinstance(precision, str) or precision not in get_args(Precision):
        raise ModelError(f'precision is "auto", "16-bit" or "int8", not {precision!r:.60}.')


def check_count(name: str, value: object, low: int, high: int, *, optional: bool = True) -> None:
    if not (value is None and optional) and (type(value) is not int or not low <= value <= high):
        raise ModelError(f"{name} is an integer from {low} to {high:,}, not {value!r:.60}.")
