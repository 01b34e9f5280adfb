"""The devices that ggml's backends offer, and the choice among them."""

import os
import re
import threading
import warnings
from dataclasses import dataclass, replace
from functools import cache

from llamavision._core.backends import cuda
from llamavision._core.backends.loader import Backend, load_backends
from llamavision._core.native import Pointer, ffi, from_c_string, lib
from llamavision._extras import build_command, companion_command
from llamavision.errors import DeviceError

_GPU_TYPES = (lib.GGML_BACKEND_DEVICE_TYPE_GPU, lib.GGML_BACKEND_DEVICE_TYPE_IGPU)
_BUILT_BY_FLAG = ("hexagon", "hip", "sycl")
# Drivers that imitate a GPU on the CPU, far slower than the CPU itself. ggml reports them as GPUs.
_SOFTWARE = re.compile(r"llvmpipe|lavapipe|SwiftShader|Basic Render Driver", re.IGNORECASE)
_FORKED = (
    "This process was forked after its parent had started the GPU's driver. "
    "Start it with the 'spawn' method, or fork before the first `load` or `devices`."
)

_lock = threading.Lock()


@dataclass(frozen=True)
class Device:
    """Something a model can run on. Pass its `name` to `load`. Memory is in bytes."""

    name: str
    description: str
    total_memory: int
    free_memory: int


def devices() -> list[Device]:
    """What this install can run models on: its GPUs, then the CPU."""
    return list(map(describe_device, device_pointers()))


def installed_backends() -> list[Backend]:
    with _lock:
        return _backends_of(os.getpid())


def device_pointers() -> dict[str, Pointer]:
    """ggml's devices by name, best first: CUDA, other discrete GPUs, integrated, software, the CPU."""
    return _devices_of(os.getpid())


def choose_device(wanted: object, *, stacklevel: int = 3) -> str:
    """The full name of the device that `wanted` means: "auto", "cpu", "gpu", "cuda", "cuda:1"...

    `stacklevel` makes a warning name the user's own line. The default suits a call from a public function.
    """
    if not isinstance(wanted, str):
        raise DeviceError(f"A device is a name such as 'auto', 'cpu' or 'cuda:0', not {wanted!r:.60}.")
    wanted, origin, pointers = wanted.lower(), "", device_pointers()
    if wanted == "auto" and (preset := os.environ.get("LLAMAVISION_DEVICE", "").strip()):
        wanted, origin = preset.lower(), ", which LLAMAVISION_DEVICE names"
    gpus = [name for name, pointer in pointers.items() if name != "cpu" and not _is_software(pointer)]
    if wanted in ("auto", "gpu") and gpus:
        return gpus[0]
    if wanted == "auto":
        if problems := f"{_problems('gpu')} {unused_gpu_advice() or ''}".strip():
            warnings.warn(f"Running on the CPU. {problems}", RuntimeWarning, stacklevel=stacklevel)
        return "cpu"
    for name in pointers:
        if wanted in (name, name.partition(":")[0]):
            return name
    kind = wanted.partition(":")[0]
    why = _problems(kind) or _remedy(kind)
    raise DeviceError(
        f"There is no device {wanted!r:.60}{origin}; this install has {', '.join(pointers)}. {why}".strip()
    )


def describe_device(name: str) -> Device:
    pointer, free, total = device_pointers()[name], ffi.new("size_t *"), ffi.new("size_t *")
    lib.lv_device_memory(pointer, free, total)
    return Device(name, _description(pointer), total[0], free[0])


def shares_host_memory(name: str) -> bool:
    return _is_integrated(device_pointers()[name])


@cache
def unused_gpu_advice() -> str | None:
    """Advice, if there is an NVIDIA GPU and no backend for it is installed."""
    if any(backend.name == "cuda" for backend in installed_backends()) or not (gpu := cuda.find_gpu_name()):
        return None
    return f"{gpu} has no CUDA backend to run it. {cuda.how_to_install()}"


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
    if kind == "vulkan":
        return (
            f"Build from a checkout with {build_command(kind)}, "
            f"or with its wheel run {companion_command(kind)}."
        )
    if kind == "opencl":
        return f"Build from a checkout with {build_command(kind)}"
    if kind in _BUILT_BY_FLAG:
        return f"Build from a checkout with `CMAKE_ARGS=-DGGML_{kind.upper()}=ON pip install .`"
    if kind == "gpu" and len(device_pointers()) > 1:
        return "A software driver is used only by its own name."
    if kind == "gpu":
        return f"No GPU backend is installed. {unused_gpu_advice() or 'See `llamavision doctor`.'}"
    return "The other choices are 'auto' and 'gpu'."


@cache
def _load_once() -> tuple[list[Backend], int]:
    *gpus, _ = backends = load_backends()
    if any(one.devices for one in gpus) and hasattr(os, "register_at_fork"):
        # NVIDIA's driver crashes if it cleans up in a forked child, which has none of its threads.
        os.register_at_fork(after_in_child=lib.lv_skip_exit_handlers)
    return backends, os.getpid()


@cache
def _backends_of(process: int) -> list[Backend]:
    (*gpus, cpu), loading_process = _load_once()
    return [*(gpus if process == loading_process else map(_unload_after_fork, gpus)), cpu]


def _unload_after_fork(backend: Backend) -> Backend:
    """Unloads a GPU backend in a forked child, where any call to its driver would hang or abort.

    Leaving the device unused is not enough, as llama.cpp asks every device for its type.
    """
    if not backend.devices:
        return backend
    lib.ggml_backend_unload(lib.ggml_backend_dev_backend_reg(next(iter(backend.devices.values()))))
    return replace(backend, devices={}, problem=_FORKED)


@cache
def _devices_of(process: int) -> dict[str, Pointer]:
    named = {
        "cpu" if backend.name == "cpu" else f"{backend.name}:{index}": pointer
        for backend in installed_backends()
        for index, pointer in backend.devices.items()
        if backend.name == "cpu" or lib.ggml_backend_dev_type(pointer) in _GPU_TYPES
    }

    def rank(name: str) -> tuple[bool, ...]:
        return name == "cpu", _is_software(named[name]), "cuda" not in name, _is_integrated(named[name])

    return {name: named[name] for name in sorted(named, key=rank)}


def _description(pointer: Pointer) -> str:
    return from_c_string(lib.ggml_backend_dev_description(pointer)).strip()


def _is_software(pointer: Pointer) -> bool:
    return bool(_SOFTWARE.search(_description(pointer)))


@cache
def _is_integrated(pointer: Pointer) -> bool:
    """Whether the GPU shares the host's memory, as a Jetson's does."""
    return bool(lib.ggml_backend_dev_type(pointer) == lib.GGML_BACKEND_DEVICE_TYPE_IGPU)
