"""Where, and how, one half of a model is computed."""

from dataclasses import dataclass

from llamavision._core.accelerator import Accelerator, kernel_name
from llamavision._core.backends.devices import device_pointers
from llamavision._core.native import Handle, Pointer, ffi, lib


class Stop:
    """A flag that cuts the core's current computation short. Any thread may set it."""

    def __init__(self) -> None:
        self.pointer = ffi.new("lv_stop *")

    @property
    def requested(self) -> bool:
        return bool(self.pointer.requested)

    @requested.setter
    def requested(self, value: bool) -> None:
        self.pointer.requested = value


class Stopped(Exception):
    """A computation ended early because its `Stop` was set."""


class Workers:
    """One model's CPU threads. Its halves take turns, so they share them."""

    def __init__(self, threads: int, *, accelerate: bool) -> None:
        device_pointers()  # the pool comes from the CPU backend
        self.threads = threads
        self.stop = Stop()
        self.pool = Handle(lib.lv_threadpool_new(threads), lib.lv_threadpool_free)
        kernels = kernel_name() if accelerate else None
        self.accelerator = (
            Accelerator(kernels, self.pool.pointer, threads, self.stop.pointer) if kernels else None
        )

    def pointers(self) -> list[Pointer]:
        """What must outlive anything that computes on these threads."""
        return [self.stop.pointer, *(handle.pointer for handle in (self.accelerator, self.pool) if handle)]

    def close(self) -> None:
        for handle in filter(None, [self.accelerator, self.pool]):
            handle.close()


@dataclass(frozen=True)
class Placement:
    device: str
    workers: Workers
    # F32 weights are a reference, so nothing on their way is rounded to 16 bits.
    exact: bool = False

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def accelerator(self) -> Accelerator | None:
        return self.workers.accelerator if self.on_cpu and not self.exact else None

    @property
    def offload_to(self) -> Pointer:
        """The ggml device to give the core, or NULL for its stock CPU backend."""
        if self.accelerator:
            return self.accelerator.pointer
        return ffi.NULL if self.on_cpu else device_pointers()[self.device]

    @property
    def flash_attention(self) -> int:
        if self.exact:
            return int(lib.LLAMA_FLASH_ATTN_TYPE_DISABLED)
        return int(lib.LLAMA_FLASH_ATTN_TYPE_AUTO)
