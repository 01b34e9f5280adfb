"""Finds the GPU backends that are installed as wheels of their own, and prepares a backend for loading."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from llamavision._core.backends import cuda
from llamavision._core.backends.cuda import jetpack
from llamavision._core.native import LIBRARY_DIR, open_library
from llamavision._extras import companion_command
from llamavision.errors import DeviceError


class Companion(NamedTuple):
    backend: str
    nvidia_libraries: tuple[str, ...] = ()  # what it takes from NVIDIA's wheels, in loading order


# By their extras, best first.
COMPANIONS = {
    "jetpack6": Companion("cuda"),
    "cuda13": Companion(
        "cuda", ("cu13/lib/libcudart.so.13", "cu13/lib/libcublasLt.so.13", "cu13/lib/libcublas.so.13")
    ),
    "cuda12": Companion(
        "cuda",
        ("cuda_runtime/lib/libcudart.so.12", "cublas/lib/libcublasLt.so.12", "cublas/lib/libcublas.so.12"),
    ),
    "vulkan": Companion("vulkan"),
}


def find_companions() -> dict[str, Path]:
    """The library of each installed companion, by its extra, best first."""
    found = {
        extra: find_installed(f"llamavision_{extra}/libggml-{companion.backend}.so")
        for extra, companion in COMPANIONS.items()
    }
    return {extra: library for extra, library in found.items() if library}


def prepare(backend: str, library: Path, extra: str | None) -> dict[int, str]:
    """Check a companion, or a source build's backend, and load what it needs.

    Returns the problem with each unsupported GPU, by index. Raises DeviceError if no GPU is supported.
    """
    if backend != "cuda" and not extra:
        return {}
    with _manifest(library.with_name(f"{backend}.json"), extra) as manifest:
        if backend != "cuda":
            return {}
        major, minor, *_ = map(int, manifest["toolkit"].split("."))
        architectures = list(map(str, manifest["architectures"]))

    if extra:
        _check_jetpack(extra)
    unsupported = cuda.unsupported_gpus((major, minor), architectures, cuda.find_driver())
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
    """Raises DeviceError if it is of another build, or lacks what the caller reads from it."""
    remedy = (
        f"Build its wheel again, and run {companion_command(extra)}." if extra else "Reinstall llamavision."
    )
    try:
        own = json.loads((LIBRARY_DIR / "build.json").read_bytes())["build"]
        manifest = json.loads(path.read_bytes())
        # ggml compares only an API version, which many commits share.
        if manifest["build"] != own:
            raise DeviceError(f"It is of build {manifest['build']}, and llamavision is {own}. {remedy}")
        yield manifest
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DeviceError(f"Its manifest cannot be read ({error!r}). {remedy}") from error


def _check_jetpack(extra: str) -> None:
    """Before JetPack 7, a Jetson needs its own CUDA build. One for Arm servers loads, then fails."""
    if (version := jetpack()) and (version != 6 if extra == "jetpack6" else version < 7):
        raise DeviceError(f"It is not for JetPack {version}. {cuda.how_to_install()}")


def _is_absolute_and_not_cwd(folder: Path) -> bool:
    try:
        return folder.is_absolute() and not folder.samefile(".")
    except OSError:
        return False
