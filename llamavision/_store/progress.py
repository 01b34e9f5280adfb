"""Progress bars, on stderr."""

import sys
from typing import Any

from tqdm import tqdm


class Bar(tqdm):  # type: ignore[type-arg]
    """Counts bytes. It updates rarely when stderr is a file, where every update would stay."""

    hidden = False

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)  # Older hub clients pass this, and tqdm refuses it.
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        options |= {"unit": "B", "unit_scale": True, "mininterval": 0.1 if on_terminal else 10}
        options["disable"] = self.hidden or sys.stderr is None
        super().__init__(*args, **options)


class HiddenBar(Bar):
    hidden = True


def bar_class(progress: bool) -> type[Bar]:
    return Bar if progress else HiddenBar


def announce(step: str, progress: bool) -> None:
    """For a step that cannot say how far it has come."""
    if progress and sys.stderr is not None:
        print(f"{step}...", file=sys.stderr, flush=True)
