"""Decides how much of each draft is worth checking, from what passes cost on this machine and model."""

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamavision._engine.job import DecodeRequest

Doubles: TypeAlias = NDArray[np.float64]

# A larger batch is bound by arithmetic, so a draft would only take other tokens' time.
MAX_ROWS = 48

# The log2 of a pass's time is a weighted sum of its features. The first is whether it has another size than
# the last pass, for which llama.cpp builds a new graph. The second is whether it is the first to keep a new
# size, which is when CUDA captures that graph. The others are how far it is through each doubling of the
# rows: from 1 to 2, from 2 to 4, and so on.
_FIRST_WEIGHTS = np.array([0.12, 0, 0.15, 0.2, 0.3, 0.5, 0.7, 0.8])
_FIRST_COVARIANCE = np.diag([0.3] * 8) ** 2
_DOUBLINGS = np.clip(np.log2([1, *range(1, MAX_ROWS + 1)])[:, None] - np.arange(6), 0, 1)  # by rows, from 0
_MEASUREMENT_VARIANCE = 0.25**2
# What was learnt slowly fades, because a cost so high that it stops all drafts would never be measured again.
_FORGETTING_RATE = 0.0005


@dataclass(frozen=True)
class _Pass:
    slots: Set[int] = frozenset()
    n_rows: int = 0
    is_resized: bool = False
    is_captured: bool = False
    seconds: float = 0

    @property
    def features(self) -> Doubles:
        return np.concatenate([[self.is_resized, self.is_captured], _DOUBLINGS[self.n_rows]])


class PassCosts:
    """Learns how the time of a pass depends on its number of rows.

    Times drift, and grow with the context, so only consecutive passes of the same slots are compared.
    """

    def __init__(self, *, timed: bool) -> None:
        self._timed = timed
        self._weights = _FIRST_WEIGHTS.copy()
        self._covariance = _FIRST_COVARIANCE.copy()
        self._last = _Pass()

    def estimate(self, n_rows: int, max_extra_rows: int) -> Doubles:
        """The relative costs of the next pass with `n_rows`, and with each further row."""
        self._weights += _FORGETTING_RATE * (_FIRST_WEIGHTS - self._weights)
        self._covariance += _FORGETTING_RATE * (_FIRST_COVARIANCE - self._covariance)
        resizing, capturing, *doublings = self._weights
        exponents = _DOUBLINGS[n_rows : n_rows + max_extra_rows + 1] @ doublings
        # Extra rows cost one change of size, as the following pass must shrink again. They cost a second if
        # this pass would otherwise have kept the size of the last, and a capture unless one is due anyway.
        exponents[1:] += resizing
        if n_rows == self._last.n_rows:
            exponents[1:] += resizing + capturing * (not self._last.is_resized)
        costs: Doubles = np.exp2(exponents)
        return costs

    def record(self, slots: Set[int], n_rows: int, seconds: float) -> None:
        last, is_resized = self._last, n_rows != self._last.n_rows
        self._last = this = _Pass(slots, n_rows, is_resized, last.is_resized and not is_resized, seconds)
        is_comparable = slots == last.slots and 0 < n_rows <= MAX_ROWS and seconds and last.seconds
        if self._timed and is_comparable and (this.is_resized or last.is_resized or last.is_captured):
            self._learn(this.features - last.features, math.log2(seconds / last.seconds))

    def _learn(self, features: Doubles, measured: float) -> None:
        """One step of a Kalman filter. The error is clipped, as another program may delay any pass."""
        shared = self._covariance @ features
        variance = features @ shared + _MEASUREMENT_VARIANCE
        limit = 2 * math.sqrt(variance)
        error = min(max(measured - features @ self._weights, -limit), limit)
        self._weights = np.maximum(self._weights + shared * error / variance, 0)
        self._covariance -= np.outer(shared, shared) / variance


# Chances and costs are both estimates, so a draft must promise a little more than it costs.
_MIN_GAIN = 1.03


class DraftPlanner:
    def __init__(self, *, timed: bool = True, replays: bool = False) -> None:
        """With `replays`, a wrong draft undoes its whole pass. `plan` then expects a lone request."""
        self._replays = replays
        self._costs = PassCosts(timed=timed)

    def plan(self, requests: Sequence[DecodeRequest]) -> list[int]:
        """The length of draft for each single-token request that promises the most tokens a second."""
        lengths, n_rows = [0] * len(requests), len(requests)
        offers = [(chance, index) for index, one in enumerate(requests) for chance in one.draft.chances]
        if not (offers := sorted(offers, reverse=True)[: max(0, MAX_ROWS - n_rows)]):
            return lengths
        chances = [chance for chance, _ in offers]
        costs = self._costs.estimate(n_rows, len(offers))
        if self._replays:
            # If a token is the first wrong one, the next pass has one more row for it and for each before it.
            first_wrong = -np.diff(chances, prepend=1)
            costs[1:] += np.cumsum(first_wrong * (costs[1:] - costs[0]))
        rates = list(accumulate(chances, initial=n_rows)) / costs
        rates[0] *= _MIN_GAIN
        for _, index in offers[: rates.argmax()]:
            lengths[index] += 1
        return lengths

    def record(self, requests: Sequence[DecodeRequest], seconds: float) -> None:
        """Call this with the time of every batch. For a batch with a prefill, `requests` is empty."""
        n_rows = sum(1 + one.n_drafted for one in requests)
        self._costs.record({one.slot.id for one in requests}, n_rows, seconds)
