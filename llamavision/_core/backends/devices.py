"""The devices that ggml's backends offer, and the choice among them."""

import threading
import warnings
from dataclasses import dataclass
from functools import cache

from llamavision._core.backends import cuda
from llamavision._core.backends.loader import Backend, load_backends
from llamavision._core.native import Pointer, ffi, from_c_string, lib
from llamavision.errors import DeviceError

# Best first. A Jetson's GPU counts as integrated.
_DEVICE_TYPES = [
    lib.GGML_BACKEND_DEVICE_TYPE_GPU,
    lib.GGML_BACKEND_DEVICE_TYPE_IGPU,
    lib.GGML_BACKEND_DEVICE_TYPE_CPU,
]
_BUILT_BY_FLAG = ("hexagon", "hip", "opencl", "sycl", "vulkan")

_lock = threading.Lock()
_load_once = cache(load_backends)


@dataclass(frozen=True)
class Device:
    """Something a model can run on. Pass its `name` to `load`. Memory is in bytes."""

    name: str
    description: str
    total_memory: int
    free_memory: int


def devices() -> list[Device]:
    """What this install can run models on: its GPUs, then the CPU."""
    return [_describe(name, pointer) for name, pointer in device_pointers().items()]


def installed_backends() -> list[Backend]:
    with _lock:
        return _load_once()


@cache
def device_pointers() -> dict[str, Pointer]:
    named = {
        "cpu" if backend.name == "cpu" else f"{backend.name}:{index}": pointer
        for backend in installed_backends()
        for index, pointer in backend.devices.items()
    }
    kinds = {name: lib.ggml_backend_dev_type(pointer) for name, pointer in named.items()}
    return {name: named[name] for kind in _DEVICE_TYPES for name in named if kinds[name] == kind}


def choose_device(wanted: object) -> str:
    """The full name of the device that `wanted` means: "auto", "cpu", "gpu", "cuda", "cuda:1"..."""
    if not isinstance(wanted, str):
        raise DeviceError(f"A device is a name such as 'auto', 'cpu' or 'cuda:0', not {wanted!r:.60}.")
    wanted, names = wanted.lower(), list(device_pointers())
    if wanted == "auto" and names == ["cpu"] and (problems := _problems("gpu")):
        # The stack level is that of `load`'s caller.
        warnings.warn(f"Running on the CPU. {problems}", RuntimeWarning, stacklevel=3)
    for name in names:
        if wanted in ("auto", name, name.partition(":")[0]) or (wanted == "gpu" and name != "cpu"):
            return name
    kind = wanted.partition(":")[0]
    why = _problems(kind) or _remedy(kind)
    raise DeviceError(
        f"There is no device {wanted!r:.60}; this install has {', '.join(names)}. {why}".strip()
    )


def unused_gpu_advice() -> str | None:
    """Advice, if there is an NVIDIA GPU and no backend for it is installed."""
    if any(backend.name == "cuda" for backend in installed_backends()):
        return None
    try:
        gpus = cuda.find_driver().gpus
    except DeviceError:
        return None
    return f"{gpus[0].name} has no CUDA backend to run it. {cuda.how_to_install()}" if gpus else None


def cpu_features() -> list[str]:
    """The instruction sets that the loaded CPU backend uses."""
    feature = lib.lv_backend_features(lib.ggml_backend_dev_backend_reg(device_pointers()["cpu"]))
    names = []
    while feature and feature.name:
        names.append(from_c_string(feature.name))
        feature += 1
    return names


def llama_cpp_commit() -> str:
    return from_c_string(lib.lv_llama_cpp_commit())


def _problems(kind: str) -> str:
    return " ".join(
        f"The backend {backend.title} cannot be used. {backend.problem}"
        for backend in installed_backends()
        if backend.problem and kind in ("gpu", backend.name)
    )


def _remedy(kind: str) -> str:
    """How to install this kind of backend; empty if it is installed already."""
    if any(backend.name == kind for backend in installed_backends()):
        return ""
    if kind == "cuda":
        return cuda.how_to_install()
    if kind == "metal":
        return "Metal needs a Mac with Apple silicon, and an arm64 Python."
    if kind in _BUILT_BY_FLAG:
        return f"Build from a checkout with `CMAKE_ARGS=-DGGML_{kind.upper()}=ON pip install .`"
    if kind == "gpu":
        return f"No GPU backend is installed. {unused_gpu_advice() or 'See `llamavision doctor`.'}"
    return "The other choices are 'auto' and 'gpu'."


def _describe(name: str, pointer: Pointer) -> Device:
    free, total = ffi.new("size_t *"), ffi.new("size_t *")
    lib.ggml_backend_dev_memory(pointer, free, total)
    return Device(name, from_c_string(lib.ggml_backend_dev_description(pointer)).strip(), total[0], free[0])
