"""Finds the CUDA backends that are installed, and prepares one for loading."""

import json
import sys
from pathlib import Path

from llamavision._core.backends import cuda
from llamavision._core.backends.jetson import jetpack
from llamavision._core.libraries import open_library
from llamavision._core.native import LIBRARY_DIR
from llamavision.errors import DeviceError

# Best first: each companion's extra, and the libraries that it takes from NVIDIA's wheels, in loading order.
COMPANIONS = {
    "jetpack6": [],
    "cuda13": ["cu13/lib/libcudart.so.13", "cu13/lib/libcublasLt.so.13", "cu13/lib/libcublas.so.13"],
    "cuda12": [
        "cuda_runtime/lib/libcudart.so.12",
        "cublas/lib/libcublasLt.so.12",
        "cublas/lib/libcublas.so.12",
    ],
}


def find_companions() -> dict[str, Path]:
    """The library of each installed companion, by its extra, best first."""
    found = {extra: _find_installed(f"llamavision_{extra}/libggml-cuda.so") for extra in COMPANIONS}
    return {extra: library for extra, library in found.items() if library}


def prepare(library: Path, extra: str | None = None) -> dict[int, str]:
    """Check a companion, or a source build's backend, and load what it needs.

    Returns the problem with each unsupported GPU, by index. Raises DeviceError if no GPU is supported.
    """
    reinstall = f"Reinstall llamavision[{extra}]." if extra else "Reinstall llamavision."
    try:
        own = json.loads((LIBRARY_DIR / "build.json").read_bytes())["build"]
        manifest = json.loads(library.with_name("cuda.json").read_bytes())
        # ggml compares only an API version, which many commits share.
        if manifest["build"] != own:
            remedy = (
                f"Install llamavision[{extra}] again, to get the one that matches." if extra else reinstall
            )
            raise DeviceError(f"It is of build {manifest['build']}, and llamavision is {own}. {remedy}")
        major, minor, *_ = map(int, manifest["toolkit"].split("."))
        architectures = list(map(str, manifest["architectures"]))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DeviceError(f"Its manifest cannot be read ({error!r}). {reinstall}") from error

    if extra:
        _check_jetpack(extra)
    unsupported = cuda.unsupported_gpus((major, minor), architectures, cuda.find_driver())
    # What pip did not install is left to the system's loader.
    for name in COMPANIONS[extra] if extra else []:
        if path := _find_installed(f"nvidia/{name}"):
            open_library(path)
    return unsupported


def _check_jetpack(extra: str) -> None:
    """Before JetPack 7, a Jetson needs its own CUDA build. One for Arm servers loads, then fails."""
    if (version := jetpack()) and (version != 6 if extra == "jetpack6" else version < 7):
        raise DeviceError(f"It is not for JetPack {version}. {cuda.how_to_install()}")


def _find_installed(name: str) -> Path | None:
    """Look beside llamavision, then wherever Python would, except in the current directory."""
    for folder in [LIBRARY_DIR.parents[1], *filter(_is_absolute_and_not_cwd, map(Path, map(str, sys.path)))]:
        try:
            if (folder / name).is_file():
                return folder / name
        except OSError:
            continue
    return None


def _is_absolute_and_not_cwd(folder: Path) -> bool:
    try:
        return folder.is_absolute() and not folder.samefile(".")
    except OSError:
        return False
