"""Which JetPack this is. A wheel's tags cannot tell a Jetson from an Arm server."""

import os
import re
from pathlib import Path

from llamavision.errors import DeviceError

RELEASE_FILE = Path("/etc/nv_tegra_release")
# The first release of Jetson Linux (L4T) in each JetPack.
_FIRST_RELEASES = {4: 0, 5: 34, 6: 36, 7: 38}


def jetpack() -> int | None:
    """JetPack's major version, or None on any other machine."""
    # A container may lack the file.
    if override := os.environ.get("LLAMAVISION_JETPACK", "").strip():
        if not (version := re.fullmatch(r"([0-9]{1,2})(\.[0-9]+)*", override)):
            raise DeviceError(f"LLAMAVISION_JETPACK is a version such as 6, not {override!r:.60}.")
        return int(version[1])
    try:
        release = re.match(r"# R([0-9]+) ", RELEASE_FILE.read_text(errors="replace"))
    except OSError:
        return None
    if not release:
        return None
    return max(version for version, first in _FIRST_RELEASES.items() if first <= int(release[1]))
