"""How messages say to install an extra. The name is on no index, so pip must be given the checkout."""

from importlib.util import find_spec
from pathlib import Path


def extra_advice(extra: str) -> str:
    """pip builds the package again, and would leave out a GPU backend that the command did not name."""
    native = find_spec("llamavision._native")
    libraries = Path(str(native and native.origin)).with_name("lib")
    backends = (name for name in ("cuda", "vulkan") if any(libraries.glob(f"libggml-{name}.so")))
    setting = next((f"LLAMAVISION_BACKEND={name} " for name in backends), "")
    return f'In llamavision\'s checkout, run: {setting}pip install ".[{extra}]"'


def companion_command(extra: str) -> str:
    """For an extra that is a wheel of ours. wheels/README.md says how to fill that folder."""
    return f'`pip install --find-links wheelhouse ".[{extra}]"`'
