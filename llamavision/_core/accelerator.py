"""Our own CPU kernels, which the core takes as a device. They are in native/accelerator."""

import os
from itertools import count, takewhile

from llamavision._core.native import Handle, Pointer, ffi, lib, text
from llamavision.errors import DeviceError


def kernel_names() -> list[str]:
    """The kernel sets that this processor can run, best first."""
    return [text(name) for name in takewhile(bool, map(lib.lv_kernel_name, count()))]


def kernel_name() -> str | None:
    """The set to use: the best, unless LLAMAVISION_KERNELS names another. None if there is none."""
    names, wanted = kernel_names(), os.environ.get("LLAMAVISION_KERNELS")
    if wanted and wanted not in names:
        raise DeviceError(
            f"LLAMAVISION_KERNELS is {wanted!r}; this processor runs {', '.join(names) or 'none'}."
        )
    return wanted or next(iter(names), None)


class Accelerator(Handle):
    def __init__(self, kernels: str, pool: Pointer, threads: int, stop: Pointer) -> None:
        should_stop = ffi.addressof(lib, "lv_should_stop")
        if not (device := lib.lv_accelerator_new(kernels.encode(), pool, threads, should_stop, stop)):
            raise DeviceError(f"The {kernels} kernels could not be started. Load with accelerate=False.")
        super().__init__(device, lib.lv_accelerator_free, pool, stop)

    @property
    def n_operations(self) -> int:
        return int(lib.lv_accelerator_operations(self.pointer))
