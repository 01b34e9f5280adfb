"""How many threads this process can really keep busy."""

import math
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from llamavision._core.control_groups import control_groups, read_setting

MAX_THREADS = 512  # ggml's own limit
_FEW_CPUS = 4


def default_threads(root: Path = Path("/")) -> int:
    """The cores that the process may run on, within its container's quota."""
    return max(1, min([_usable_cores(root), *map(math.floor, _quotas(root)), MAX_THREADS]))


def _usable_cores(root: Path) -> int:
    if sys.platform == "darwin":
        # Each step waits for its slowest thread, so the efficiency cores would hold the others back.
        with suppress(OSError, ValueError, subprocess.CalledProcessError):
            return int(subprocess.check_output(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]))
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    # Two threads of a core share its vector units; the second only helps on a small machine.
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {read_setting(root / topology.format(cpu)) or cpu for cpu in cpus}
    return max(len(cores), min(len(cpus), _FEW_CPUS))


def _quotas(root: Path) -> Iterator[float]:
    """The CPU limits of this process's control groups and their parents, in cores."""
    for folder in control_groups(root):
        version_1 = [read_setting(folder / "cpu.cfs_quota_us"), read_setting(folder / "cpu.cfs_period_us")]
        quota, period = read_setting(folder / "cpu.max").split() or version_1
        if quota.isdigit() and period.isdigit():
            yield int(quota) / int(period)
