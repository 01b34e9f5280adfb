"""Advice on installing an extra. llamavision is on no package index, so pip must be given the checkout."""

from importlib.util import find_spec
from pathlib import Path


def extra_advice(extra: str) -> str:
    """The advice names the installed GPU backend, as pip rebuilds the package and would leave it out."""
    native = find_spec("llamavision._native")
    libraries = Path(str(native and native.origin)).with_name("lib")
    backends = (name for name in ("cuda", "vulkan") if any(libraries.glob(f"libggml-{name}.so")))
    setting = next((f"LLAMAVISION_BACKEND={name} " for name in backends), "")
    return f'In llamavision\'s checkout, run: {setting}pip install ".[{extra}]"'


def companion_command(extra: str) -> str:
    """The command for an extra that is one of our own wheels. wheels/README.md says how to build them."""
    return f'`pip install --find-links wheelhouse ".[{extra}]"`'
