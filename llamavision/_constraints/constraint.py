"""What the sampler needs of a constraint."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

TokenMask: TypeAlias = NDArray[np.bool_]


class Constraint(Protocol):
    forced_tokens: Sequence[int]  # the text that must follow the last accepted token, as far as is known
    call_text: bytes  # what that token added to the tool calls, in the output of `call_grammar.py`

    def try_accept(self, token: int) -> bool:
        """Moves past the token, if it may come next. An end token may once the match is whole."""

    def allowed_tokens(self, likeliest: Sequence[int]) -> TokenMask:
        """It may leave out some that are not among the model's `likeliest`."""


class Either:
    """Two constraints that no token can start both of. The first token decides which one holds."""

    def __init__(self, first: Constraint, second: Constraint) -> None:
        self._open = [first, second]
        self.forced_tokens: Sequence[int] = ()
        self.call_text = b""

    def try_accept(self, token: int) -> bool:
        if chosen := next((one for one in self._open if one.try_accept(token)), None):
            self._open, self.forced_tokens, self.call_text = [chosen], chosen.forced_tokens, chosen.call_text
        return bool(chosen)

    def allowed_tokens(self, likeliest: Sequence[int]) -> TokenMask:
        allowed: TokenMask = np.logical_or.reduce([one.allowed_tokens(likeliest) for one in self._open])
        return allowed
