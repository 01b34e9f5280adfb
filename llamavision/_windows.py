"""The calls to Windows that Python has no function for."""

import ctypes
import msvcrt
import os
import sys
from ctypes import wintypes
from functools import cache
from pathlib import Path

assert sys.platform == "win32"

_EXTENDED_LIMITS = 9
_KILL_ON_CLOSE, _DIE_ON_FAULT = 0x2000, 0x400
_SET_QUOTA_AND_TERMINATE = 0x101
_READ, _SHARE_READ, _OPEN_EXISTING = 0x8000_0000, 1, 3

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.restype = _kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = wintypes.HANDLE


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which we set only the flags."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("other_limits", ctypes.c_int64 * 15),
    )


def open_unchangeable(path: Path) -> int:
    """A descriptor for reading. While it is open, no one can write to the file, move it or delete it."""
    handle = _kernel.CreateFileW(str(path), wintypes.DWORD(_READ), _SHARE_READ, None, _OPEN_EXISTING, 0, None)
    if handle == wintypes.HANDLE(-1).value:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


def end_with_this_process(pid: int) -> None:
    """Has Windows kill that process when this one ends, and show no dialogue if it crashes."""
    if not (process := _kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid)):
        raise ctypes.WinError(ctypes.get_last_error())
    try:
        if not _kernel.AssignProcessToJobObject(_job(), wintypes.HANDLE(process)):
            raise ctypes.WinError(ctypes.get_last_error())
    finally:
        _kernel.CloseHandle(wintypes.HANDLE(process))


@cache
def _job() -> wintypes.HANDLE:
    """The handle stays open, so the job's processes are killed when Windows closes it at our exit."""
    job, limits = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None)), _JobLimits()
    limits.flags = _KILL_ON_CLOSE | _DIE_ON_FAULT
    if not _kernel.SetInformationJobObject(
        job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
    ):
        raise ctypes.WinError(ctypes.get_last_error())
    return job
