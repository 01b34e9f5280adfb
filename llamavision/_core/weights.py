"""A language model's weights: loading them, their types, and quantising them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from llamavision._core.backends.devices import cpu_features, device_pointers
from llamavision._core.logs import failure, last_error, native_call
from llamavision._core.mapped_file import MappedFile, changed_file_error
from llamavision._core.native import Handle, Pointer, ffi, from_c_string, lib, path_bytes
from llamavision._core.placement import Placement
from llamavision.errors import ModelError

_FILE_TYPE = "LLAMA_FTYPE_MOSTLY_"

# The types that a file may hold: id -> (name, values in a block, bytes in a block). They come from ggml
# itself, because the gguf package lags behind it. Removed types have no block size.
TENSOR_TYPES = {
    kind: (from_c_string(lib.ggml_type_name(kind)).upper(), block_size, lib.ggml_type_size(kind))
    for kind in range(lib.GGML_TYPE_COUNT)
    if (block_size := lib.ggml_blck_size(kind)) and kind not in (lib.GGML_TYPE_Q8_1, lib.GGML_TYPE_Q8_K)
}


class Outline(NamedTuple):
    """Loads a model only to measure it: nothing is allocated for its tensors, or for a context made of it."""

    architecture: str
    vocab_size: int


class LlamaModel(Handle):
    """A model file as llama.cpp has loaded it, with or without its tensors."""

    def __init__(self, model: Pointer, *parents: Pointer) -> None:
        super().__init__(model, lib.lv_free_model, *parents)
        self.trained_context: int = lib.llama_model_n_ctx_train(model)
        self.vocab_size: int = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
        # `Vocab` keeps its tables here, as they can take megabytes and must be freed with the weights.
        self.special_tables: Any = None

    def close(self) -> None:
        self.special_tables = None
        super().close()


def load_vocab_only(file: BinaryIO) -> LlamaModel:
    """This reads no tensor, and loads no backend."""
    lib.lv_capture_logs()
    with native_call():
        if not (model := lib.lv_load_vocab(file)):
            raise ModelError(f"Could not read the model's vocabulary: {last_error()}")
    return LlamaModel(model)


class Weights(LlamaModel):
    def __init__(
        self,
        shards: Sequence[Path],
        placement: Placement,
        gpu_layers: int | None = None,
        outline: Outline | None = None,
    ) -> None:
        self.files = [] if outline else list(map(MappedFile, shards))
        self._changed_file = ""
        self.placement = placement
        params = lib.llama_model_default_params()
        params.devices = devices = ffi.new("ggml_backend_dev_t[]", [placement.ggml_device, ffi.NULL])
        # No layer is offloaded to the accelerator: it reads the weights in the CPU's own buffers.
        params.n_gpu_layers = 0 if placement.on_cpu else gpu_layers or -1
        params.use_extra_bufts = placement.needs_repacking or not placement.accelerator
        params.progress_callback = ffi.addressof(lib, "lv_ignore_progress")
        path, parents = shards[0], placement.cpu.pointers()
        with native_call():
            if outline:
                architecture = outline.architecture.encode()
                model = lib.lv_load_model_outline(path_bytes(path), params, architecture, outline.vocab_size)
            else:
                model = lib.lv_load_model(path_bytes(path), params)
            if model:
                super().__init__(model, devices, *parents)
            if not model or not lib.lv_guard_mappings(model):
                raise failure(f"Could not load {path}", self._memory_remedy())

        if lib.llama_model_has_encoder(model) or lib.llama_model_is_diffusion(model):
            raise ModelError(f"{path} is not a decoder-only language model, which llamavision needs.")
        self.width: int = lib.llama_model_n_embd_inp(model)
        self.sliding_window: int = lib.llama_model_n_swa(model)
        self.recurrent: bool = lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model)
        self.adapters: list[tuple[Pointer, float]] = []  # with their scales

    def add_adapter(self, path: Path, scale: float) -> None:
        """Loads a LoRA adapter for the contexts that are made afterwards. It is freed with the weights."""
        with native_call():
            if not (adapter := lib.lv_load_adapter(self.pointer, path_bytes(path))):
                raise failure(f"Could not load the adapter {path.name}", self._memory_remedy())
        self.adapters.append((adapter, scale))

    def check_unchanged(self) -> None:
        """Raises ModelError from the moment that a file of the weights is written to, or cannot be read."""
        files = self.files
        if not self._changed_file and lib.lv_has_lost_mapping(self.pointer):
            self._changed_file = files[0].name
        for file in files:
            # A file that was closed meanwhile has not changed, although it can no longer be read.
            if not self._changed_file and file.has_changed() and file.close.alive:
                self._changed_file = file.name
        if self._changed_file:
            raise changed_file_error(self._changed_file)

    def close(self) -> None:
        super().close()
        for file in self.files:
            file.close()

    def _memory_remedy(self) -> str:
        return self.placement.memory_remedy("Use a smaller model or type.", "fewer gpu_layers")


def can_skip_repacking(types: Iterable[str]) -> bool:
    """Whether to leave weights of these types as they are stored. Our kernels cannot read repacked ones."""
    features = cpu_features()
    # Q2_K is the only type that the stock backend repacks on x86 and that our kernels do not take.
    if "Q2_K" in types and "AVX512" in features:
        return False
    # Our kernels do not always beat the stock ones with AMX, and the two have not been compared on Arm.
    return "AVX2" in features and "AMX_INT8" not in features


def quant_names() -> list[str]:
    """The types that `quantize` can write, most exact first."""
    names = [name.removeprefix(_FILE_TYPE) for name in dir(lib) if name.startswith(_FILE_TYPE)]
    return sorted(names, key=lambda name: (-int("".join(filter(str.isdigit, name.split("_")[0]))), name))


def quantize(source: Path, target: Path, quant: str, threads: int) -> None:
    if quant not in quant_names():
        raise ModelError(f"Cannot quantise to {quant!r}; choose from {', '.join(quant_names())}.")
    device_pointers()
    with native_call():
        if not lib.lv_quantize(
            path_bytes(source), path_bytes(target), getattr(lib, _FILE_TYPE + quant), threads
        ):
            raise ModelError(f"Could not quantise {source}: {last_error()}")
