"""Loads ggml's backends, once, and finds the devices they offer."""

import os
import threading
from collections import Counter
from dataclasses import dataclass

from llamavision._core.logs import core_call, reason
from llamavision._core.native import LIBRARY_DIR, Pointer, ffi, lib, path_bytes, text
from llamavision.errors import DeviceError

_GPU_TYPES = {lib.GGML_BACKEND_DEVICE_TYPE_GPU, lib.GGML_BACKEND_DEVICE_TYPE_IGPU}
_BACKEND_NAMES = {"mtl": "metal"}
_REMEDIES = {
    "cuda": "Build with CUDA: LLAMAVISION_BACKEND=cuda pip install --force-reinstall .",
    "metal": "Metal needs a Mac with Apple silicon.",
}

_lock = threading.Lock()
_found: dict[str, Pointer] = {}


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


def device_pointers() -> dict[str, Pointer]:
    with _lock:
        if not _found:
            _found.update(_load_backends())
    return _found


def choose_device(wanted: object) -> str:
    """The full name of the device that `wanted` means: "auto", "cpu", "gpu", "cuda", "cuda:1"..."""
    names = list(device_pointers())
    if not isinstance(wanted, str):
        raise DeviceError(f"A device is a name such as 'auto', 'cpu' or 'cuda:0', not {wanted!r}.")
    wanted = wanted.lower()
    for name in names:
        if wanted in ("auto", name, name.partition(":")[0]) or (wanted == "gpu" and name != "cpu"):
            return name
    remedy = _REMEDIES.get(wanted.partition(":")[0], "Run `llamavision doctor` to see why.")
    raise DeviceError(f"There is no device {wanted!r}; this install has {', '.join(names)}. {remedy}")


def cpu_features() -> list[str]:
    """The instruction sets that the loaded CPU backend uses."""
    feature = lib.lv_backend_features(lib.ggml_backend_dev_backend_reg(device_pointers()["cpu"]))
    names = []
    while feature and feature.name:
        names.append(text(feature.name))
        feature += 1
    return names


def core_commit() -> str:
    return text(lib.lv_core_commit())


def _load_backends() -> dict[str, Pointer]:
    lib.lv_capture_logs()
    with core_call():
        lib.lv_load_best_backends(path_bytes(LIBRARY_DIR))
        found = _name_devices()
        # With no backend, llama_backend_init would load libraries from the current directory.
        if "cpu" not in found:
            raise DeviceError(
                f"No CPU backend in {os.fspath(LIBRARY_DIR)} could be loaded ({reason()}). Reinstall llamavision."
            )
        lib.llama_backend_init()
    return found


def _name_devices() -> dict[str, Pointer]:
    gpus, cpus = {}, {}
    seen = Counter[str]()
    for pointer in map(lib.ggml_backend_dev_get, range(lib.ggml_backend_dev_count())):
        kind = lib.ggml_backend_dev_type(pointer)
        if kind == lib.GGML_BACKEND_DEVICE_TYPE_CPU:
            cpus["cpu"] = pointer
        elif kind in _GPU_TYPES:
            backend = text(lib.ggml_backend_reg_name(lib.ggml_backend_dev_backend_reg(pointer))).lower()
            gpus[f"{_BACKEND_NAMES.get(backend, backend)}:{seen[backend]}"] = pointer
            seen[backend] += 1
    return gpus | cpus


def _describe(name: str, pointer: Pointer) -> Device:
    free, total = ffi.new("size_t *"), ffi.new("size_t *")
    lib.ggml_backend_dev_memory(pointer, free, total)
    return Device(name, text(lib.ggml_backend_dev_description(pointer)).strip(), total[0], free[0])
