"""Has the models of one process take turns on its cores.

A model's threads spin while they wait for each other. So two models that compute at once on the same cores do
far less work together than they do in turn.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# The model that has the cores keeps them until it has had this much more time than one that is waiting.
_SLICE_SECONDS = 0.1
# A model keeps its place for this long after a computation, which is enough to sample and start the next.
_GRACE_SECONDS = 0.01


class AbortedError(Exception):
    """A computation ended early because its `abort_flag` was set."""


class _Line:
    """The claims that are computing or waiting, or have only just computed."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.changed = threading.Condition()
        # When each claim loses its place.
        self.expiries: dict[CoreClaim, float] = {}
        # The least time that a claim in line has had. A claim that was idle starts from here.
        self.least_seconds = 0.0

    def claims(self) -> list["CoreClaim"]:
        now = time.monotonic()
        self.expiries = {claim: expiry for claim, expiry in self.expiries.items() if expiry > now}
        return list(self.expiries)


_line = _Line()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_line.reset)


class CoreClaim:
    """One model's claim on a `share` of the cores. Models whose shares add up to 1 or less run at once."""

    def __init__(self, share: float, is_aborted: Callable[[], bool]) -> None:
        self._share = min(share, 1)
        self._is_aborted = is_aborted
        self._seconds = 0.0  # how long it has had the cores
        self._counted_until = 0.0
        self._has_cores = self._is_computing = False

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Surrounds one computation. Raises AbortedError if that is aborted while it waits."""
        try:
            self._wait()
            yield
        finally:
            self._leave()

    def _wait(self) -> None:
        with _line.changed:
            self._has_cores &= self in _line.claims()
            self._seconds = max(self._seconds, _line.least_seconds)
            _line.expiries[self] = math.inf
            while not self._has_room():
                if self._is_aborted():
                    raise AbortedError
                self._has_cores = False
                _line.changed.wait(_GRACE_SECONDS)
            if not self._has_cores:
                self._counted_until = time.monotonic()
            self._has_cores = self._is_computing = True

    def _leave(self) -> None:
        with _line.changed:
            now = time.monotonic()
            if self._has_cores:
                self._seconds += now - self._counted_until
            self._counted_until, self._is_computing = now, False
            _line.expiries[self] = now + _GRACE_SECONDS
            _line.least_seconds = min((one._seconds for one in _line.claims()), default=self._seconds)
            _line.changed.notify_all()

    def _has_room(self) -> bool:
        ahead = [one for one in _line.claims() if one._is_computing or one._rank < self._rank]
        return round(self._share + sum(one._share for one in ahead), 6) <= 1

    @property
    def _rank(self) -> float:
        """The claim that has had the least time goes first."""
        return self._seconds - _SLICE_SECONDS * self._has_cores
