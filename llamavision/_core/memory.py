"""How much memory a model takes, and how much a device has left."""

import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

from llamavision._core.backends.devices import describe_device, shares_host_memory
from llamavision._core.control_groups import control_groups, read_setting


@dataclass(frozen=True)
class MemoryUse:
    """In bytes. `context` is the attention cache and recurrent states, and `compute` what a pass works in."""

    weights: int = 0
    context: int = 0
    compute: int = 0

    @property
    def total(self) -> int:
        return sum(astuple(self))

    def __add__(self, other: "MemoryUse") -> "MemoryUse":
        return MemoryUse(*map(sum, zip(astuple(self), astuple(other), strict=True)))


def available_memory(device: str) -> int | None:
    """The bytes that could be allocated now; None if the device does not say."""
    described = describe_device(device)
    if device == "cpu":
        return host_memory() or described.total_memory
    if shares_host_memory(device):
        # A GPU's memory cannot be swapped. The firmware may have set some aside that the system does not see.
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
    """A group's cached files are not counted, as the kernel drops them to make room."""
    for folder in control_groups(root):
        limit = read_setting(folder / "memory.max") or read_setting(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            used = _numbers(folder / "memory.stat")
            yield int(limit) - used.get("anon", used.get("total_rss", 0))


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(\w+):? +(\d+)", read_setting(path))}
