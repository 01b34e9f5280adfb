"""A language model's weights."""

from pathlib import Path

from llamavision._core.backends.devices import device_pointers
from llamavision._core.logs import core_call, reason
from llamavision._core.native import Handle, ffi, lib, path_bytes
from llamavision._core.placement import Placement
from llamavision.errors import ModelError

_FILE_TYPE = "LLAMA_FTYPE_MOSTLY_"


class Weights(Handle):
    def __init__(self, path: Path, placement: Placement, gpu_layers: int | None = None) -> None:
        self.placement = placement
        params = lib.llama_model_default_params()
        params.devices = devices = ffi.new("ggml_backend_dev_t[]", [placement.offload_to, ffi.NULL])
        # The accelerator takes the CPU's work where the weights lie: mapped from the file, or repacked.
        params.n_gpu_layers = 0 if placement.on_cpu else gpu_layers or -1
        params.progress_callback = ffi.addressof(lib, "lv_ignore_progress")
        with core_call():
            if not (model := lib.lv_load_model(path_bytes(path), params)):
                raise ModelError(f"Could not load {path}: {reason()}")
        super().__init__(model, lib.llama_model_free, devices, *placement.workers.pointers())

        if lib.llama_model_has_encoder(model) or lib.llama_model_is_diffusion(model):
            raise ModelError(f"{path} is not a decoder-only language model, which llamavision needs.")
        self.trained_context: int = lib.llama_model_n_ctx_train(model)
        self.width: int = lib.llama_model_n_embd_inp(model)
        self.n_layers: int = lib.llama_model_n_layer(model)
        self.sliding_window: int = lib.llama_model_n_swa(model)
        self.recurrent: bool = lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model)


def quant_names() -> list[str]:
    """The types that `quantize` can write, most exact first."""
    names = [name.removeprefix(_FILE_TYPE) for name in dir(lib) if name.startswith(_FILE_TYPE)]
    return sorted(names, key=lambda name: (-int("".join(filter(str.isdigit, name.split("_")[0]))), name))


def quantize(source: Path, target: Path, quant: str, threads: int) -> None:
    if quant not in quant_names():
        raise ModelError(f"Cannot quantise to {quant!r}; choose from {', '.join(quant_names())}.")
    device_pointers()
    with core_call():
        if not lib.lv_quantize(
            path_bytes(source), path_bytes(target), getattr(lib, _FILE_TYPE + quant), threads
        ):
            raise ModelError(f"Could not quantise {source}: {reason()}")
