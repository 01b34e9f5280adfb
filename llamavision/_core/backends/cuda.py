"""Whether a build of the CUDA backend can run here. ggml would find out at the first kernel, and abort."""

import ctypes
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from llamavision._extras import companion_command
from llamavision.errors import DeviceError

Version: TypeAlias = tuple[int, int]

FROM_SOURCE = "build from a checkout with `LLAMAVISION_BACKEND=cuda pip install .`"

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CAPABILITY_ATTRIBUTES = (75, 76)
_NO_DEVICE = 100
_FIRST_DRIVERS = {12: "525", 13: "580"}
# As CMake spells them: 86-real is machine code, 90-virtual is PTX, and 90 is both.
_ARCHITECTURE = re.compile(r"([0-9]+)([0-9])([af]?)(?:-(real|virtual))?")

RELEASE_FILE = Path("/etc/nv_tegra_release")
# The first release of Jetson Linux (L4T) in each JetPack.
_FIRST_RELEASES = {4: 0, 5: 34, 6: 36, 7: 38}


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: Version


@dataclass(frozen=True)
class Driver:
    cuda: Version
    gpus: list[Gpu]


def find_driver() -> Driver:
    """Ask NVIDIA's driver what it has, or raise DeviceError."""
    try:
        library = ctypes.CDLL(_DRIVER)
    except OSError as error:
        raise DeviceError(
            f"No NVIDIA driver was found ({error}). Install one; in a container, pass the GPU in "
            "(`docker run --gpus all`, or `--runtime nvidia` on a Jetson)."
        ) from error

    def call(function: str, *arguments: object) -> None:
        if (status := getattr(library, function)(*arguments)) == _NO_DEVICE:
            raise DeviceError("The NVIDIA driver sees no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.")
        if status:
            raise DeviceError(
                f"The NVIDIA driver failed ({function} gave CUDA error {status}). Check `nvidia-smi`. "
                "A process that was forked after its parent used CUDA must be spawned instead."
            )

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        call(function, ctypes.byref(answer), *arguments)
        return answer.value

    def describe(device: int) -> Gpu:
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), device)
        major, minor = (
            ask("cuDeviceGetAttribute", attribute, device) for attribute in _CAPABILITY_ATTRIBUTES
        )
        return Gpu(name.value.decode(errors="replace"), (major, minor))

    call("cuInit", 0)
    version = ask("cuDriverGetVersion")
    gpus = [describe(ask("cuDeviceGet", index)) for index in range(ask("cuDeviceGetCount"))]
    return Driver((version // 1000, version % 1000 // 10), gpus)


def unsupported_gpus(toolkit: Version, architectures: list[str], driver: Driver) -> dict[int, str]:
    """Why each GPU, by index, cannot run this build. Raises DeviceError if none can."""
    if driver.cuda[0] < toolkit[0]:
        raise DeviceError(
            f"It was built for CUDA {toolkit[0]}, and the NVIDIA driver has CUDA {_dotted(driver.cuda)}. "
            + _remedy_for_old_driver(toolkit, driver)
        )
    reasons = (_why_unsupported(gpu, toolkit, architectures, driver.cuda) for gpu in driver.gpus)
    unsupported = {index: reason for index, reason in enumerate(reasons) if reason}
    if unsupported and len(unsupported) == len(driver.gpus):
        raise DeviceError(" ".join(dict.fromkeys(unsupported.values())))
    return unsupported


def how_to_install() -> str:
    version = jetpack()
    if sys.platform == "darwin":
        return "A Mac has no CUDA; Apple silicon has 'metal'."
    if sys.platform == "win32" or (version and version < 6):
        return f"For CUDA here, {FROM_SOURCE}"
    command = companion_command("jetpack6" if version == 6 else "cuda")
    return f"For CUDA here, {FROM_SOURCE}, or with its wheel run {command}."


def _remedy_for_old_driver(toolkit: Version, driver: Driver) -> str:
    first = _FIRST_DRIVERS.get(toolkit[0])
    update = f"Update the driver to {first} or later" if first else "Update the driver"
    if driver.cuda[0] in _FIRST_DRIVERS:
        return f"{update}, or run {companion_command(f'cuda{driver.cuda[0]}')}."
    return f"{update}."


def _why_unsupported(gpu: Gpu, toolkit: Version, architectures: list[str], driver: Version) -> str | None:
    parsed = [match for name in architectures if (match := _ARCHITECTURE.fullmatch(name))]
    # "native" and "all" do not say which architectures were built, so they cannot be checked.
    if len(parsed) < len(architectures):
        return None
    # ggml picks kernels for the newest built architecture that is not above the GPU's, so check that one.
    built = [((int(match[1]), int(match[2])), match[3], match[4]) for match in parsed]
    newest = max((version for version, _, _ in built if version <= gpu.capability), default=None)
    needs_compiling = False
    for version, suffix, form in built:
        same_family = version[0] == gpu.capability[0]
        if version != newest or not {"a": version == gpu.capability, "f": same_family, "": True}[suffix]:
            continue
        if form != "virtual" and same_family:
            return None
        needs_compiling |= form != "real"

    about = f"{gpu.name} has compute capability {_dotted(gpu.capability)}"
    if not needs_compiling:
        return f"{about}, and this was built for {', '.join(architectures)}. For this GPU, {FROM_SOURCE}"
    if driver < toolkit:
        return (
            f"{about}, for which the driver must compile the kernels. That takes CUDA {_dotted(toolkit)}, "
            f"and it has {_dotted(driver)}. Update the driver, or {FROM_SOURCE}"
        )
    return None


def _dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def jetpack() -> int | None:
    """JetPack's major version, or None elsewhere. A wheel's tags cannot tell a Jetson from an Arm server."""
    # The variable comes first, as a container may lack the release file.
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
