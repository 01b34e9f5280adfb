"""Learns, over one answer, how often a source's guesses are right."""

from dataclasses import dataclass

from llamavision._generation.drafts.sources import Evidence

_LONGEST_MATCH = 8  # longer ones share its record
# What was expected counts for this many guesses.
_PRIOR_WEIGHT = 2
# Each guess makes the earlier ones count for less, as an answer may change from prose to a table.
_DECAY = 0.98


@dataclass(slots=True)
class _Tally:
    hits: float = 0
    guesses: float = 0

    def rate(self, prior: float) -> float:
        return (self.hits + _PRIOR_WEIGHT * prior) / (self.guesses + _PRIOR_WEIGHT)


_UNTRIED = _Tally()


class HitRates:
    """By the match's length, and then by token: in markup, some tokens are sure after a short match."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[str, int | str], _Tally] = {}

    def estimate(self, evidence: Evidence, token: str) -> float:
        kind, length = evidence[0], min(evidence[1], _LONGEST_MATCH)
        by_length = self._tallies.get((kind, length), _UNTRIED).rate(_first_rate(kind, length))
        return self._tallies.get((kind, token), _UNTRIED).rate(by_length)

    def record(self, evidence: Evidence, token: str, was_right: bool) -> None:
        kind, length = evidence
        for key in (kind, min(length, _LONGEST_MATCH)), (kind, token):
            tally = self._tallies.setdefault(key, _Tally())
            tally.hits, tally.guesses = _DECAY * tally.hits + was_right, _DECAY * tally.guesses + 1


def _first_rate(kind: str, length: int) -> float:
    """Low for a short match, as a short answer has no time to make up for a wasted draft."""
    return min(0.9, {"forced": 0.9, "near": 0.15, "far": -0.05}[kind] + 0.1 * length)
