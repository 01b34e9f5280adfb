"""Linux's control groups, through which a container limits processors and memory."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def control_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's groups and their parents, of either version."""
    for line in read_setting(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        for level in [group, *group.parents]:
            yield root / "sys/fs/cgroup" / controllers / level


def read_setting(path: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
