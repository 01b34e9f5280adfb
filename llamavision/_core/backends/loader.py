"""Finds ggml's backends, in this package and in its companion wheels, and loads them."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from llamavision._core.backends import cuda
from llamavision._core.backends.cuda import jetpack
from llamavision._core.logs import last_error, native_call
from llamavision._core.native import LIBRARY_DIR, Pointer, close_library, lib, open_library, path_bytes
from llamavision._extras import companion_command
from llamavision.errors import DeviceError

# The htp files are skipped, as they are programs for Hexagon's NPU and not backends.
_MODULE = re.compile(r"(?:lib)?ggml-(?!htp-)(.+)\.(?:so|dll)")

# Why these backends may find no device. They give no reason that a user could act on.
_NO_DEVICE = {
    "vulkan": "It found no GPU with a driver for Vulkan 1.2. Install one (on Linux for AMD and Intel, "
    "mesa-vulkan-drivers), and check it with `vulkaninfo --summary`.",
    "opencl": "It found no GPU that it supports. It needs a Qualcomm Adreno or an Intel GPU, with its "
    "OpenCL driver. `clinfo -l` lists what this machine has.",
}


class Companion(NamedTuple):
    backend: str
    nvidia_libraries: tuple[str, ...] = ()  # what it takes from NVIDIA's wheels, in loading order


def _nvidia_libraries(major: int, runtime_package: str, blas_package: str) -> tuple[str, ...]:
    """The paths of CUDA's runtime and of cuBLAS, within the folder that NVIDIA's wheels share."""
    pattern = "{}/lib/lib{}.so.{}"
    if sys.platform == "win32":
        pattern = "{}/bin/{}64_{}.dll" if major == 12 else "{}/bin/x86_64/{}64_{}.dll"
    libraries = (runtime_package, "cudart"), (blas_package, "cublasLt"), (blas_package, "cublas")
    return tuple(pattern.format(package, name, major) for package, name in libraries)


# The companion wheels, by the name of the extra that installs each, best first.
COMPANIONS = {
    "jetpack6": Companion("cuda"),
    "cuda13": Companion("cuda", _nvidia_libraries(13, "cu13", "cu13")),
    "cuda12": Companion("cuda", _nvidia_libraries(12, "cuda_runtime", "cublas")),
    "vulkan": Companion("vulkan"),
}


@dataclass(frozen=True)
class Backend:
    """An installed backend. `variant` is a CPU's instruction set, or a companion's extra."""

    name: str
    variant: str | None
    library: Path
    # ggml's devices, by index. A GPU that the backend cannot run on is left out.
    devices: dict[int, Pointer] = field(default_factory=dict)
    # What is wrong, and what to do.
    problem: str | None = None

    @property
    def title(self) -> str:
        return self.name if self.variant in (None, self.name) else f"{self.name} ({self.variant})"


def load_backends() -> list[Backend]:
    """Load the best CPU variant and all else that is installed. The CPU comes last, and always works.

    ggml's own search hides failures, and also takes whatever GGML_BACKEND_PATH names.
    """
    lib.lv_capture_logs()
    modules = {
        match[1]: path for path in sorted(LIBRARY_DIR.iterdir()) if (match := _MODULE.fullmatch(path.name))
    }
    cpu = _load_cpu({name: modules.pop(name) for name in list(modules) if name.partition("-")[0] == "cpu"})

    others = [_load(name, None, library) for name, library in modules.items()]
    for extra, library in find_companions().items():
        name = COMPANIONS[extra].backend
        if name not in modules and not any(one.name == name and one.devices for one in others):
            others.append(_load(name, extra, library))
    # A vendor's own backend is faster than OpenCL or Vulkan on the same GPU, so those come last.
    others.sort(key=lambda backend: backend.name in ("opencl", "vulkan"))

    # This call comes last, because with no backend loaded it would search the current directory for one.
    with native_call():
        lib.llama_backend_init()
    return [*others, cpu]


def _load_cpu(variants: dict[str, Path]) -> Backend:
    scores, problem = {}, "none suits this processor" if variants else "there is none"
    for name, library in variants.items():
        try:
            scores[name] = _score(library)
        except OSError as error:
            problem = str(error)
    if any(scores.values()):
        best = max(scores, key=scores.__getitem__)
        cpu = _load("cpu", best.partition("-")[2] or "native", variants[best])
        if not cpu.problem:
            return cpu
        problem = cpu.problem
    raise DeviceError(f"No CPU backend in {LIBRARY_DIR} could be loaded ({problem}). Reinstall llamavision.")


def _score(path: Path) -> int:
    """Higher for a faster variant, and 0 for one that this processor cannot run."""
    library = open_library(path)
    try:
        return int(library.ggml_backend_score()) if hasattr(library, "ggml_backend_score") else 1
    finally:
        close_library(library)


def _load(name: str, variant: str | None, library: Path) -> Backend:
    try:
        unsupported = {} if name == "cpu" else _prepare(name, library, variant)
        devices = {
            index: one for index, one in enumerate(_register(name, library)) if index not in unsupported
        }
    except DeviceError as error:
        return Backend(name, variant, library, problem=str(error))
    except OSError as error:
        problem = f"It could not be loaded ({error}). Install the library that it lacks, or reinstall it."
        return Backend(name, variant, library, problem=problem)
    return Backend(name, variant, library, devices, " ".join(dict.fromkeys(unsupported.values())) or None)


def _register(name: str, library: Path) -> list[Pointer]:
    # We open the library first, so that ggml's own dlopen gets the copy that has our binding flags.
    open_library(library)
    before = lib.ggml_backend_dev_count()
    with native_call():
        is_loaded, after = lib.lv_load_backend(path_bytes(library)), lib.ggml_backend_dev_count()
        if after == before and name in _NO_DEVICE:
            raise DeviceError(_NO_DEVICE[name])
        if not is_loaded:
            raise DeviceError(f"ggml refused it ({last_error()}). Reinstall it.")
        if after == before:
            raise DeviceError(f"It found no device ({last_error()}). Check the device's driver.")
    return [lib.ggml_backend_dev_get(index) for index in range(before, after)]


def find_companions() -> dict[str, Path]:
    """The library of each installed companion, by its extra, best first."""
    file_name = "ggml-{}.dll" if sys.platform == "win32" else "libggml-{}.so"
    found = {
        extra: find_installed(f"llamavision_{extra}/{file_name.format(companion.backend)}")
        for extra, companion in COMPANIONS.items()
    }
    return {extra: library for extra, library in found.items() if library}


def _prepare(backend: str, library: Path, extra: str | None) -> dict[int, str]:
    """Check a companion, or a source build's backend, and load what it needs.

    Returns the problem with each unsupported GPU, by index. Raises DeviceError if no GPU is supported.
    """
    if backend != "cuda" and not extra:
        return {}
    with _manifest(library.with_name(f"{backend}.json"), extra) as manifest:
        if backend != "cuda":
            return {}
        major, minor, *_ = map(int, manifest["toolkit"].split("."))
        build = cuda.Build((major, minor), list(map(str, manifest["architectures"])), manifest["compressed"])

    if extra:
        _check_jetpack(extra)
    unsupported = cuda.unsupported_gpus(build, cuda.find_driver())
    # What pip did not install is left to the system's loader.
    for name in COMPANIONS[extra].nvidia_libraries if extra else ():
        if path := find_installed(f"nvidia/{name}"):
            open_library(path)
    return unsupported


def find_installed(name: str) -> Path | None:
    """Look beside llamavision, then wherever Python would, except in the current directory."""
    for folder in [LIBRARY_DIR.parents[1], *filter(_is_absolute_and_not_cwd, map(Path, map(str, sys.path)))]:
        try:
            if (folder / name).is_file():
                return folder / name
        except OSError:
            continue
    return None


@contextmanager
def _manifest(path: Path, extra: str | None) -> Iterator[Any]:
    """Yields a backend's manifest. Raises DeviceError if it is from another build, or lacks a field."""
    remedy = (
        f"Build its wheel again, and run {companion_command(extra)}." if extra else "Reinstall llamavision."
    )
    try:
        own = json.loads((LIBRARY_DIR / "build.json").read_bytes())["build"]
        manifest = json.loads(path.read_bytes())
        # The builds must match, as ggml itself compares only an API version, which many commits share.
        if manifest["build"] != own:
            raise DeviceError(f"It belongs to build {manifest['build']}, but this is build {own}. {remedy}")
        yield manifest
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DeviceError(f"Its manifest cannot be read ({error!r}). {remedy}") from error


def _check_jetpack(extra: str) -> None:
    """Before JetPack 7, a Jetson needs its own CUDA build. A build for Arm servers loads, then fails."""
    if (version := jetpack()) and (version != 6 if extra == "jetpack6" else version < 7):
        raise DeviceError(f"It is not for JetPack {version}. {cuda.how_to_install()}")


def _is_absolute_and_not_cwd(folder: Path) -> bool:
    try:
        return folder.is_absolute() and not folder.samefile(".")
    except OSError:
        return False
