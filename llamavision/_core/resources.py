"""How much memory and how many cores this process may use, within its container's limits."""

import math
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path, PurePosixPath

from llamavision._core.backends.devices import describe_device, shares_host_memory

MAX_THREADS = 512  # ggml's own limit
_FEW_CPUS = 4
FLOAT_BYTES = 4


@dataclass(frozen=True)
class MemoryUse:
    """Bytes of memory. `context` is the KV cache and recurrent states, and `compute` is scratch space."""

    weights: int = 0
    context: int = 0
    compute: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))

    def __add__(self, other: "MemoryUse") -> "MemoryUse":
        return MemoryUse(*map(sum, zip(astuple(self), astuple(other), strict=True)))


def available_memory(device: str, *, swap: bool = True) -> int | None:
    """The bytes that could be allocated now; None if the device does not say."""
    described = describe_device(device)
    if device == "cpu":
        return host_memory(swap=swap) or (described.total_memory if swap else described.free_memory)
    if shares_host_memory(device):
        # Swap is left out, as a GPU cannot use it. The driver's figure may be the larger one, because the
        # firmware can set aside memory that the system does not see.
        return max(described.free_memory, host_memory(swap=False) or 0)
    return described.free_memory if described.total_memory else None


def host_memory(root: Path = Path("/"), *, swap: bool = True) -> int | None:
    """What Linux could give this process, within its container's limit. None elsewhere."""
    system = _numbers(root / "proc/meminfo")
    if "MemAvailable" not in system:
        return None
    resident = max(1, min([system["MemAvailable"] * 1024, *_room_in_groups(root)]))
    return resident + (system["SwapFree"] * 1024 if swap else 0)


def _room_in_groups(root: Path) -> Iterator[int]:
    """The bytes left in each control group. Cached files count as free, as the kernel can drop them."""
    for folder in _control_groups(root):
        limit = _read_setting(folder / "memory.max") or _read_setting(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            used = _numbers(folder / "memory.stat")
            yield int(limit) - used.get("anon", used.get("total_rss", 0))


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(\w+):? +(\d+)", _read_setting(path))}


def default_threads(root: Path = Path("/")) -> int:
    """The cores that the process may run on, within its container's quota."""
    return max(1, min([_usable_cores(root), *map(math.floor, _quotas(root)), MAX_THREADS]))


def _usable_cores(root: Path) -> int:
    if sys.platform == "darwin":
        # Each step waits for its slowest thread, so the efficiency cores would hold the others back.
        with suppress(OSError, ValueError, subprocess.CalledProcessError):
            return int(subprocess.check_output(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]))
    if sys.platform == "win32":
        import psutil

        n_cpus = len(psutil.Process().cpu_affinity())
        return min(n_cpus, max(psutil.cpu_count(logical=False) or n_cpus, _FEW_CPUS))
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    # Two threads of a core share its vector units; the second only helps on a small machine.
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read_setting(root / topology.format(cpu)) or cpu for cpu in cpus}
    return max(len(cores), min(len(cpus), _FEW_CPUS))


def _quotas(root: Path) -> Iterator[float]:
    """The CPU limits of this process's control groups and their parents, in cores."""
    for folder in _control_groups(root):
        version_1 = [_read_setting(folder / "cpu.cfs_quota_us"), _read_setting(folder / "cpu.cfs_period_us")]
        quota, period = _read_setting(folder / "cpu.max").split() or version_1
        if quota.isdigit() and period.isdigit():
            yield int(quota) / int(period)


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's control groups and their parents, under cgroup v1 or v2."""
    for line in _read_setting(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        for level in [group, *group.parents]:
            yield root / "sys/fs/cgroup" / controllers / level


def _read_setting(path: Path) -> str:
    """The file's text, or an empty string if it cannot be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
