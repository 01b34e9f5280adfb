"""Turns tokens into symbols: characters, and special tokens that stay apart from text that spells them."""

import codecs
import re
from itertools import groupby
from typing import TypeAlias

from llamavision._core import Vocab

# One character, or a special token's id.
Symbol: TypeAlias = str | int

_TAG = re.compile(r"(<[^<>]+>|\[[^\[\]]+])")


class Detokenizer:
    """Holds back an incomplete character."""

    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> list[Symbol]:
        if token in self._vocab.special_tokens:
            return [*self.flush(), token]
        return list(self._utf8.decode(self._vocab.piece(token)))

    def flush(self) -> list[Symbol]:
        return list(self._utf8.decode(b"", final=True))


def marker_symbols(vocab: Vocab, marker: str) -> list[Symbol]:
    """How the model writes a marker: with special tokens where it has them, and otherwise as text."""
    symbols: list[Symbol] = []
    for piece in _TAG.split(marker):
        symbols += [vocab.special_ids[piece]] if piece in vocab.special_ids else piece
    return symbols


def tokenize_marker(vocab: Vocab, marker: str) -> list[int]:
    tokens: list[int] = []
    for is_text, run in groupby(marker_symbols(vocab, marker), key=lambda symbol: isinstance(symbol, str)):
        symbols = list(run)
        tokens += vocab.tokenize_continuation("".join(map(str, symbols))) if is_text else map(int, symbols)
    return tokens
