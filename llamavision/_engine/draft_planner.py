"""Decides how much of each draft is worth checking."""

from collections.abc import Sequence
from itertools import accumulate

from llamavision._engine.job import DecodeRequest
from llamavision._engine.pass_costs import MAX_ROWS, PassCosts

# Chances and costs are both estimates, so a draft must promise a little more than it costs.
_MIN_GAIN = 1.03


class DraftPlanner:
    def __init__(self, *, timed: bool = True) -> None:
        self._costs = PassCosts(timed=timed)

    def plan(self, requests: Sequence[DecodeRequest]) -> list[int]:
        """For requests that each need one row, the lengths of draft that promise most tokens a second."""
        lengths, n_rows = [0] * len(requests), len(requests)
        offers = [(chance, index) for index, one in enumerate(requests) for chance in one.draft.chances]
        if not (offers := sorted(offers, reverse=True)[: max(0, MAX_ROWS - n_rows)]):
            return lengths
        n_tokens = list(accumulate((chance for chance, _ in offers), initial=n_rows))
        rates = n_tokens / self._costs.estimate(n_rows, len(offers))
        rates[0] *= _MIN_GAIN
        for _, index in offers[: rates.argmax()]:
            lengths[index] += 1
        return lengths

    def record(self, requests: Sequence[DecodeRequest], seconds: float) -> None:
        """Takes the time of every batch. One with a prefill comes with no requests."""
        n_rows = sum(1 + one.n_drafted for one in requests)
        self._costs.record({one.slot.id for one in requests}, n_rows, seconds)
