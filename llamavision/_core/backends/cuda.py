"""Whether a build of the CUDA backend can run here. ggml would find out at the first kernel, and abort."""

import ctypes
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from llamavision._extras import build_command, companion_command
from llamavision.errors import DeviceError

Version: TypeAlias = tuple[int, int]

FROM_SOURCE = f"build from a checkout with {build_command('cuda')}"

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_MANAGEMENT_LIBRARY = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
_CAPABILITY_ATTRIBUTES = (75, 76)
_NO_DEVICE = 100
# The first driver for each version of CUDA that a build may need.
_FIRST_DRIVERS = {(12, 0): "525", (12, 4): "550", (13, 0): "580"}
# An older driver cannot unpack kernels that were compressed for size, as the wheels' are.
_FIRST_TO_DECOMPRESS = (12, 4)
# As CMake spells them: 86-real is machine code, 90-virtual is PTX, and 90 is both.
_ARCHITECTURE = re.compile(r"([0-9]+)([0-9])([af]?)(?:-(real|virtual))?")

RELEASE_FILE = Path("/etc/nv_tegra_release")
# The first release of Jetson Linux (L4T) in each JetPack.
_FIRST_RELEASES = {4: 0, 5: 34, 6: 36, 7: 38}
_JETSON_GROUPS = (
    "On a Jetson the user must be in the groups video and render. "
    "For a container, add `--group-add $(getent group render | cut -d: -f3)` to `docker run`."
)
_RELEASE_THAT_REFUSES_MEMORY = "36.4.7"


@dataclass(frozen=True)
class Build:
    """What a CUDA backend was compiled with, and for."""

    toolkit: Version
    architectures: list[str]
    is_compressed: bool = False

    @property
    def oldest_driver(self) -> Version:
        return max((self.toolkit[0], 0), _FIRST_TO_DECOMPRESS if self.is_compressed else (0, 0))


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
        if not (status := getattr(library, function)(*arguments)):
            return
        if status == _NO_DEVICE:
            problem = "The NVIDIA driver sees no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        else:
            problem = (
                f"The NVIDIA driver failed ({function} gave CUDA error {status}). Check `nvidia-smi`. "
                "A process that was forked after its parent used CUDA must be spawned instead."
            )
        raise DeviceError(f"{problem} {_JETSON_GROUPS}" if jetpack() else problem)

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


def find_gpu_name() -> str | None:
    """The name of an NVIDIA GPU that this process may use, or None.

    It asks NVIDIA's management library, because once CUDA has started, a forked child can no longer use it.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if jetpack():
        return "This Jetson's GPU"
    try:
        library = ctypes.CDLL(_MANAGEMENT_LIBRARY)
    except OSError:
        return None
    if library.nvmlInit_v2():
        return None
    gpu, name = ctypes.c_void_p(), ctypes.create_string_buffer(256)
    if not library.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(gpu)):
        library.nvmlDeviceGetName(gpu, name, len(name))
    library.nvmlShutdown()
    return name.value.decode(errors="replace") or None


def unsupported_gpus(build: Build, driver: Driver) -> dict[int, str]:
    """Why each GPU, by index, cannot run this build. Raises DeviceError if none can."""
    if driver.cuda < build.oldest_driver:
        raise DeviceError(
            f"It needs a driver for CUDA {_dotted(build.oldest_driver)}, and the NVIDIA driver has CUDA "
            f"{_dotted(driver.cuda)}. {_remedy_for_old_driver(build, driver)}"
        )
    reasons = (_why_unsupported(gpu, build, driver.cuda) for gpu in driver.gpus)
    unsupported = {index: reason for index, reason in enumerate(reasons) if reason}
    if unsupported and len(unsupported) == len(driver.gpus):
        raise DeviceError(" ".join(dict.fromkeys(unsupported.values())))
    return unsupported


def how_to_install() -> str:
    version = jetpack()
    if sys.platform == "darwin":
        return "A Mac has no CUDA; Apple silicon has 'metal'."
    toolkit = "run `sudo apt install nvidia-jetpack`" if version else "install NVIDIA's CUDA toolkit"
    from_source = f"For CUDA here, {toolkit} and {FROM_SOURCE}"
    if version and version < 6:
        return from_source
    return (
        f"{from_source}, or with its wheel run {companion_command('jetpack6' if version == 6 else 'cuda')}."
    )


def _remedy_for_old_driver(build: Build, driver: Driver) -> str:
    first = _FIRST_DRIVERS.get(build.oldest_driver)
    update = f"Update the driver to {first} or later" if first else "Update the driver"
    if driver.cuda >= _FIRST_TO_DECOMPRESS:
        return f"{update}, or run {companion_command(f'cuda{driver.cuda[0]}')}."
    return f"{update}, or with the toolkit for CUDA {driver.cuda[0]} {FROM_SOURCE}"


def _why_unsupported(gpu: Gpu, build: Build, driver: Version) -> str | None:
    toolkit, architectures = build.toolkit, build.architectures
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
    if not (release := jetson_linux()):
        return None
    major = int(release.partition(".")[0])
    return max(version for version, first in _FIRST_RELEASES.items() if first <= major)


def jetson_linux() -> str | None:
    """The release of Jetson Linux, such as "36.4.7", or None elsewhere."""
    try:
        text = RELEASE_FILE.read_text(errors="replace")
    except OSError:
        return None
    release = re.match(r"# R([0-9]+) (?:\(release\), REVISION: ([0-9.]+))?", text)
    return ".".join(filter(None, release.groups())) if release else None


def jetson_memory_advice() -> str:
    if jetson_linux() != _RELEASE_THAT_REFUSES_MEMORY:
        return ""
    return (
        f"Jetson Linux {_RELEASE_THAT_REFUSES_MEMORY} can refuse the GPU memory that is free. "
        "Restart the Jetson, or update JetPack."
    )
