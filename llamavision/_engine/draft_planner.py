"""Decides how much of each draft is worth checking, from what passes have cost on this machine."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from llamavision._engine.job import DecodeRequest

# A larger batch is bound by arithmetic, so a draft would only take other tokens' time.
_MAX_ROWS = 48
# A draft must promise this much, as a pass of a new size also slows the next: llama.cpp rebuilds its graph.
_MIN_GAIN = 1.1

# Until it is measured, doubling a pass's rows from 1, 2, 4... multiplies its time by 2 to these powers.
_FIRST_EXPONENTS = np.array([0.2, 0.2, 0.3, 0.5, 0.7, 0.8])
# For each number of rows from 0, how much of each doubling it takes to get there.
_DOUBLINGS = np.clip(np.log2([1, *range(1, _MAX_ROWS + 1)])[:, None] - np.arange(len(_FIRST_EXPONENTS)), 0, 1)
_FIRST_COVARIANCE = np.eye(len(_FIRST_EXPONENTS)) * 0.3**2
_MEASUREMENT_VARIANCE = 0.25**2
# Costs that rule out drafts would never be measured again, so what was learnt slowly fades.
_FORGETTING_RATE = 0.0005


class DraftPlanner:
    """Times drift, and grow with the context. So it compares only consecutive passes of the same slots."""

    def __init__(self) -> None:
        self._exponents = _FIRST_EXPONENTS.copy()
        self._covariance = _FIRST_COVARIANCE.copy()
        self._last: tuple[set[int], int, float] = set(), 0, 0

    def plan(self, requests: Sequence[DecodeRequest]) -> list[int]:
        """For requests that each need one row, the lengths of draft that promise most tokens a second."""
        lengths, n_rows = [0] * len(requests), len(requests)
        offers = [(chance, index) for index, one in enumerate(requests) for chance in one.draft.chances]
        if not (offers := sorted(offers, reverse=True)[: max(0, _MAX_ROWS - n_rows)]):
            return lengths
        self._exponents += _FORGETTING_RATE * (_FIRST_EXPONENTS - self._exponents)
        self._covariance += _FORGETTING_RATE * (_FIRST_COVARIANCE - self._covariance)
        n_tokens = list(accumulate((chance for chance, _ in offers), initial=n_rows))
        rates = n_tokens / np.exp2(_DOUBLINGS[n_rows : n_rows + len(n_tokens)] @ self._exponents)
        rates[0] *= _MIN_GAIN ** (1 / n_rows)
        for _, index in offers[: rates.argmax()]:
            lengths[index] += 1
        return lengths

    def record(self, requests: Sequence[DecodeRequest], seconds: float) -> None:
        slots, n_rows = {one.slot.id for one in requests}, sum(1 + one.n_drafted for one in requests)
        (last_slots, last_rows, last_seconds), self._last = self._last, (slots, n_rows, seconds)
        if slots != last_slots or n_rows == last_rows or not seconds * last_seconds:
            return
        self._learn(_DOUBLINGS[n_rows] - _DOUBLINGS[last_rows], math.log2(seconds / last_seconds))

    def _learn(self, doublings: NDArray[np.float64], measured: float) -> None:
        """A Kalman filter. Another program may delay any pass, so the error is clipped."""
        shared = self._covariance @ doublings
        variance = doublings @ shared + _MEASUREMENT_VARIANCE
        limit = 2 * math.sqrt(variance)
        error = min(max(measured - doublings @ self._exponents, -limit), limit)
        self._exponents = np.maximum(self._exponents + shared * error / variance, 0)
        self._covariance -= np.outer(shared, shared) / variance
