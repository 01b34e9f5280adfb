"""Notices an answer that has begun to repeat itself.

Only exact repeats count, so a table or a list whose rows differ in any way is never taken for a loop.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle, islice

from llamavision._core import Vocab

# A loop is one round of tokens, written at least this many times over, and for at least this many tokens.
_MIN_ROUNDS, _MIN_TOKENS = 4, 512
# A table or a list may have many equal rows, as a blank form does. So a round that could be a row must fill
# a longer stretch, which is this many rounds if that lies within these numbers of tokens.
_ROW_ROUNDS, _ROW_TOKENS = 256, (768, 2048)
# The marks of cells and values, in Markdown, TSV, JSON, HTML and DocTags.
_CELL_MARK = re.compile(r'[|\t"\[{]|</t[dhr]>|</li>|cel>')

_CHECK_EVERY = 32
# How far a check looks back, and ahead. It bounds the check's time in a very large context.
_WINDOW = 16384
# The tail that `without_repeats` searches for. It is well short of the text of `_MIN_TOKENS` tokens.
_LOOP_CHARACTERS = 384


def as_characters(tokens: Iterable[int]) -> str:
    """Encodes each token as one character, so that `str`'s own search can find runs of tokens."""
    return "".join(map(chr, tokens))


class LoopDetector:
    def __init__(self, vocab: Vocab, count_allowed: Callable[[Sequence[int]], int] = len) -> None:
        """`count_allowed` says how many of some further tokens the answer's constraint would allow."""
        self._vocab = vocab
        self._count_allowed = count_allowed
        self._next_check = _MIN_TOKENS

    def is_looping(self, tokens: Sequence[int], room: int) -> bool:
        """Call this after each token. `room` is how many more tokens the answer may have."""
        if len(tokens) < self._next_check:
            return False
        self._next_check = len(tokens) + _CHECK_EVERY
        if not (one_round := self._repeating_round(tokens[-_WINDOW:])):
            return False
        # A constraint may ask for the repeats, as with `minItems`. It will then end them itself.
        ahead = list(islice(cycle(one_round), min(room, _WINDOW)))
        n_allowed = self._count_allowed(ahead)
        self._next_check += n_allowed
        return n_allowed == len(ahead)

    def _repeating_round(self, tokens: Sequence[int]) -> Sequence[int]:
        """The last round of a repeat that is long enough to be a loop, or else no tokens."""
        text = as_characters(tokens)
        tail = text[-_MIN_TOKENS // 2 :]
        if (earlier := text.rfind(tail, 0, -1)) < 0:
            return ()
        period = len(text) - len(tail) - earlier

        def repeats_for(n_tokens: int) -> bool:
            return n_tokens <= len(text) and text.endswith(text[-n_tokens:-period])

        if not repeats_for(max(_MIN_TOKENS, _MIN_ROUNDS * period)):
            return ()
        least, most = _ROW_TOKENS
        is_row = _could_be_row("".join(map(self._vocab.text, tokens[-period:])))
        if is_row and not repeats_for(min(max(least, _ROW_ROUNDS * period), most)):
            return ()
        return tokens[-period:]


def _could_be_row(one_round: str) -> bool:
    """Whether it has cells, has no words, or is a single line. The round may begin anywhere in the row."""
    before, line_end, after = one_round.partition("\n")
    is_one_line = bool(line_end) and "\n" not in (after + before).strip()
    return is_one_line or bool(_CELL_MARK.search(one_round)) or not any(map(str.isalpha, one_round))


def without_repeats(text: str) -> str:
    """A looping answer's text, up to the end of the loop's first round."""
    tail = text[-_LOOP_CHARACTERS:]
    if (earlier := text.rfind(tail, 0, len(text) - 1)) < 0:
        return text
    period, end = len(text) - len(tail) - earlier, len(text)
    while end > period and text[end - 1] == text[end - 1 - period]:
        end -= 1
    return text[:end]
