"""Decides whose tile is encoded next, and how much decoding goes between two tiles."""

from collections.abc import Mapping, Sequence
from typing import Any

from llamavision._engine.content import Tile, count_tokens
from llamavision._engine.job import Job

# Among requests of like size, decoding gets this fraction of each tile's time. More would delay the other
# images, and so leave fewer sequences to share each batch.
_PEER_DECODE_SHARE = 0.2


class EncoderSharing:
    def __init__(self) -> None:
        self._is_turn_of_oldest = False
        # The time that the last encoder pass took, and the time spent decoding since then.
        self._encode_seconds = self._decode_seconds = 0.0

    def next_to_encode(self, missing: Mapping[Job[Any], Mapping[bytes, Tile]]) -> Job[Any]:
        """The oldest job takes turns with the one that has least left, so neither can starve the other.

        Jobs of one size still finish one by one, which is sooner on average than all finishing together.
        """
        left = {job: count_tokens(tiles.values()) for job, tiles in missing.items()}
        for job, n_tokens in left.items():
            job.tokens_to_encode = max(job.tokens_to_encode, n_tokens)
        oldest = next(iter(left))
        chosen = oldest if self._is_turn_of_oldest else min(left, key=left.__getitem__)
        self._is_turn_of_oldest = chosen is not oldest
        return chosen

    def may_decode(self, decoding: Sequence[Job[Any]], encoding: Sequence[Job[Any]]) -> bool:
        """Whether decoding has yet to use up its share of the time since the last encoder pass.

        Decoding gets as long as the pass took if some decoding job has at most half the image tokens of a job
        that is being encoded. Otherwise it gets `_PEER_DECODE_SHARE` of that time.
        """
        if not encoding:
            return True
        lightest = min(job.tokens_to_encode for job in decoding)
        share = 1 if 2 * lightest <= max(job.tokens_to_encode for job in encoding) else _PEER_DECODE_SHARE
        return self._decode_seconds < share * self._encode_seconds

    def record_encode(self, seconds: float) -> None:
        self._encode_seconds, self._decode_seconds = seconds, 0

    def record_decode(self, seconds: float) -> None:
        self._decode_seconds += seconds
