"""Where the language model or the vision encoder runs: its device, threads and kernels."""

import os
from dataclasses import dataclass
from itertools import count, takewhile

from llamavision._core.backends.cuda import jetson_memory_advice
from llamavision._core.backends.devices import device_pointers, shares_host_memory
from llamavision._core.logs import last_error, native_call
from llamavision._core.native import Handle, Pointer, ffi, from_c_string, lib
from llamavision.errors import DeviceError, ModelError


def kernel_names() -> list[str]:
    """The kernel sets that this processor can run, best first."""
    return [from_c_string(name) for name in takewhile(bool, map(lib.lv_kernel_name, count()))]


def kernel_name() -> str | None:
    """The best kernel set, or the one that LLAMAVISION_KERNELS names. None if the processor runs none."""
    names, wanted = kernel_names(), os.environ.get("LLAMAVISION_KERNELS")
    if wanted and wanted not in names:
        raise DeviceError(
            f"LLAMAVISION_KERNELS is {wanted!r}; this processor runs {', '.join(names) or 'none'}."
        )
    return wanted or next(iter(names), None)


class Accelerator(Handle):
    """Our own CPU kernels, which llama.cpp uses as a ggml device. They are in native/accelerator."""

    def __init__(self, kernels: str, pool: Pointer, threads: int, abort_flag: Pointer, *, int8: bool) -> None:
        should_abort = ffi.addressof(lib, "lv_should_abort")
        device = lib.lv_accelerator_new(kernels.encode(), int8, pool, threads, should_abort, abort_flag)
        if not device:
            raise DeviceError(f"The {kernels} kernels could not be started. Load with accelerate=False.")
        super().__init__(device, lib.lv_accelerator_free, pool, abort_flag)

    @property
    def n_operations(self) -> int:
        return int(lib.lv_accelerator_operations(self.pointer))


class AbortedError(Exception):
    """A computation ended early because its `abort_flag` was set."""


class CpuRuntime:
    """One model's thread pool and accelerators, which its language model and vision encoder share."""

    def __init__(self, threads: int, *, accelerate: bool) -> None:
        device_pointers()  # loads the CPU backend, which makes the pool
        self.threads = threads
        # Any thread may set `abort_flag.requested` to abort the current computation.
        self.abort_flag = ffi.new("lv_abort_flag *")
        with native_call():
            if not (pool := lib.lv_threadpool_new(threads)):
                raise ModelError(
                    f"The model's threads could not start: {last_error()}. Lower threads=, or raise this "
                    "process's limits on threads and memory."
                )
        self.pool = Handle(pool, lib.lv_threadpool_free)
        kernels = kernel_name() if accelerate else None
        self.accelerator, self.int8_accelerator = (
            Accelerator(kernels, pool, threads, self.abort_flag, int8=int8) if kernels else None
            for int8 in (False, True)
        )

    def pointers(self) -> list[Pointer]:
        """What must outlive anything that computes on these threads."""
        return [self.abort_flag, *(one.pointer for one in self._handles())]

    def close(self) -> None:
        for handle in self._handles():
            handle.close()

    def _handles(self) -> list[Handle]:
        return [one for one in (self.accelerator, self.int8_accelerator, self.pool) if one]


@dataclass(frozen=True)
class Placement:
    device: str
    cpu: CpuRuntime
    # F32 weights are the reference for tests, so they get no 16-bit cache, attention or kernels.
    exact: bool = False
    int8: bool = False
    # Whether some weights are faster in the stock backend's own layout, which hides them from our kernels.
    needs_repacking: bool = True

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def accelerator(self) -> Accelerator | None:
        if self.exact or not self.on_cpu:
            return None
        return self.cpu.int8_accelerator if self.int8 else self.cpu.accelerator

    @property
    def ggml_device(self) -> Pointer:
        """The ggml device to give llama.cpp, or NULL for its stock CPU backend."""
        if self.accelerator:
            return self.accelerator.pointer
        return ffi.NULL if self.on_cpu else device_pointers()[self.device]

    @property
    def flash_attention(self) -> int:
        return int(lib.LLAMA_FLASH_ATTN_TYPE_DISABLED if self.exact else lib.LLAMA_FLASH_ATTN_TYPE_AUTO)

    def memory_remedy(self, shrink: str, move: str = "") -> str:
        """What to do after a failed allocation. `move` is the setting that moves the work to the CPU."""
        if shares_host_memory(self.device):
            shared = "This GPU shares the system's memory, so closing other programs helps too."
            return f"{shrink} {shared} {jetson_memory_advice()}".strip()
        return f"{shrink} Or use {move}." if move and not self.on_cpu else shrink
