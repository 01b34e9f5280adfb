"""Where, and how, one half of a model is computed."""

from dataclasses import dataclass

from llamavision._core.backends import device_pointers
from llamavision._core.native import Pointer, ffi, lib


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


@dataclass(frozen=True)
class Placement:
    device: str
    threads: int
    stop: Stop
    # F32 weights are a reference, so nothing on their way is rounded to 16 bits.
    exact: bool = False

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def offload_to(self) -> Pointer:
        """The ggml device to give the core, or NULL for its stock CPU backend."""
        return ffi.NULL if self.on_cpu else device_pointers()[self.device]

    @property
    def flash_attention(self) -> int:
        return int(lib.LLAMA_FLASH_ATTN_TYPE_DISABLED if self.exact else lib.LLAMA_FLASH_ATTN_TYPE_AUTO)
