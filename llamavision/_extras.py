"""Advice on installing an extra. llamavision is on no package index, so pip must be given the checkout."""

import sys


def extra_advice(extra: str) -> str:
    return f'In llamavision\'s checkout, run: pip install ".[{extra}]"'


def build_command(backend: str) -> str:
    """The command that builds a GPU's backend. On Windows it is for PowerShell."""
    if sys.platform == "win32":
        return f'`$env:LLAMAVISION_BACKEND="{backend}"; pip install .`'
    return f"`LLAMAVISION_BACKEND={backend} pip install .`"


def companion_command(extra: str) -> str:
    """The command for an extra that is one of our own wheels. wheels/README.md says how to build them."""
    return f'`pip install --find-links wheelhouse ".[{extra}]"`'
