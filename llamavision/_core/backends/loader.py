"""Loads ggml's backends. Its own search hides failures, and also takes whatever GGML_BACKEND_PATH names."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from llamavision._core.backends import companions
from llamavision._core.logs import last_error, native_call
from llamavision._core.native import LIBRARY_DIR, Pointer, close_library, lib, open_library, path_bytes
from llamavision.errors import DeviceError

# The htp files are programs for Hexagon's NPU.
_MODULE = re.compile(r"(?:lib)?ggml-(?!htp-)(.+)\.(?:so|dll)")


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
    """Load the best CPU variant and all else that is installed. The CPU comes last, and always works."""
    lib.lv_capture_logs()
    modules = {
        match[1]: path for path in sorted(LIBRARY_DIR.iterdir()) if (match := _MODULE.fullmatch(path.name))
    }
    cpu = _load_cpu({name: modules.pop(name) for name in list(modules) if name.partition("-")[0] == "cpu"})

    others = [_load(name, None, library) for name, library in modules.items()]
    for extra, library in companions.find_companions().items():
        name = companions.COMPANIONS[extra].backend
        if name not in modules and not any(one.name == name and one.devices for one in others):
            others.append(_load(name, extra, library))
    # A vendor's own backend is faster than OpenCL or Vulkan on the same GPU, so those come last.
    others.sort(key=lambda backend: backend.name in ("opencl", "vulkan"))

    # This comes last: with no backend loaded, it would search the current directory for some.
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
        unsupported = {} if name == "cpu" else companions.prepare(name, library, variant)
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
    # Opened here first, so that ggml's own dlopen gets it with our binding flags.
    open_library(library)
    before = lib.ggml_backend_dev_count()
    with native_call():
        is_loaded, after = lib.lv_load_backend(path_bytes(library)), lib.ggml_backend_dev_count()
        # With no driver, this backend fails to load, and gives no reason.
        if name == "vulkan" and after == before:
            raise DeviceError(
                "It found no GPU with a driver for Vulkan 1.2. Install one (for AMD and Intel, "
                "mesa-vulkan-drivers), and check it with `vulkaninfo --summary`."
            )
        if not is_loaded:
            raise DeviceError(f"ggml refused it ({last_error()}). Reinstall it.")
        if after == before:
            raise DeviceError(f"It found no device ({last_error()}). Check the device's driver.")
    return [lib.ggml_backend_dev_get(index) for index in range(before, after)]
