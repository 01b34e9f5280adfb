"""Runs one of huggingface_hub's downloads so that it reports on the caller's thread, and can be stopped."""

import importlib.util
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from huggingface_hub import constants
from tqdm import tqdm

from llamavision._cancellation import MAX_POLL_SECONDS

_aborts = 0


def transfer(download: Callable[..., object], on_bytes: Callable[[int], None], *, is_on_xet: bool) -> None:
    """`download` takes a `tqdm_class`. `on_bytes` gets the bytes so far, and may raise to stop it."""
    if not is_on_xet or constants.HF_HUB_DISABLE_XET or not importlib.util.find_spec("hf_xet"):
        download(tqdm_class=_counter(on_bytes))
        return

    # hf_xet reports progress on a thread of its own, and ignores what is raised there. So the download runs
    # on another thread, while this one polls the count and calls `on_bytes`.
    latest = 0

    def remember(n_bytes: int) -> None:
        nonlocal latest
        latest = n_bytes

    with ThreadPoolExecutor(1, "llamavision-download") as pool:
        while True:
            aborts_before, running = _aborts, pool.submit(download, tqdm_class=_counter(remember))
            try:
                while wait([running], MAX_POLL_SECONDS).not_done:
                    on_bytes(latest)
            finally:
                while not running.done():
                    _abort_all()
                    wait([running], MAX_POLL_SECONDS)
            # Aborting ends every Xet download. If another call's abort ended this one, it starts again.
            if not running.exception() or _aborts == aborts_before:
                running.result()
                return


def _abort_all() -> None:
    """The client has no public way to stop a Xet download. This is what it does on Ctrl-C."""
    from huggingface_hub.utils._xet import abort_xet_session

    global _aborts
    _aborts += 1
    abort_xet_session()  # type: ignore[no-untyped-call]


def _counter(on_bytes: Callable[[int], None]) -> type:
    class Counter(tqdm):  # type: ignore[type-arg]
        """A hidden bar. It counts bytes received too, as with hf_xet the bytes written lag far behind."""

        written = received = 0

        def __init__(self, **options: Any) -> None:
            super().__init__(disable=True)

        def update(self, n: Any = 1) -> None:
            self.written += n
            on_bytes(max(self.written, self.received))

        def update_transfer(self, n: int) -> None:
            self.received += n
            self.update(0)

        def set_transfer_postfix_str(self, *arguments: Any, **options: Any) -> None:
            pass

    return Counter
