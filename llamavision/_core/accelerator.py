"""Our own CPU kernels, which llama.cpp uses as a ggml device. They are in native/accelerator."""

import os
from itertools import count, takewhile

from llamavision._core.native import Handle, Pointer, ffi, from_c_string, lib
from llamavision.errors import DeviceError


def kernel_names() -> list[str]:
    """The kernel sets that this processor can run, best first."""
    return [from_c_string(name) for name in takewhile(bool, map(lib.lv_kernel_name, count()))]


def kernel_name() -> str | None:
    """The set to use: the best, unless LLAMAVISION_KERNELS names another. None if there is none."""
    names, wanted = kernel_names(), os.environ.get("LLAMAVISION_KERNELS")
    if wanted and wanted not in names:
        raise DeviceError(
            f"LLAMAVISION_KERNELS is {wanted!r}; this processor runs {', '.join(names) or 'none'}."
        )
    return wanted or next(iter(names), None)


class Accelerator(Handle):
    def __init__(self, kernels: str, pool: Pointer, threads: int, abort_flag: Pointer, *, int8: bool) -> None:
        should_abort = ffi.addressof(lib, "lv_should_abort")
        device = lib.lv_accelerator_new(kernels.encode(), int8, pool, threads, should_abort, abort_flag)
        if not device:
            raise DeviceError(f"The {kernels} kernels could not be started. Load with accelerate=False.")
        super().__init__(device, lib.lv_accelerator_free, pool, abort_flag)

    @property
    def n_operations(self) -> int:
        return int(lib.lv_accelerator_operations(self.pointer))
