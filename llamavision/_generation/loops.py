"""Notices an answer that has begun to repeat itself.

Only exact repeats count, so a table or a list in which any value keeps changing is never taken for a loop.
"""

import re
from collections.abc import Callable, Iterable, Sequence

from llamavision._core import Vocab

# A loop is one round of tokens, written at least this many times over, and for at least this many tokens.
_MIN_ROUNDS, _MIN_TOKENS = 4, 512
# A table or a list may have many equal rows, as a blank form does. So a round that could be a row must fill
# a longer stretch, which is this many rounds if that lies within these numbers of tokens.
_ROW_ROUNDS, _ROW_TOKENS = 256, (768, 2048)
# The marks of cells and values, in Markdown, TSV, JSON, HTML and DocTags.
_CELL_MARK = re.compile(r'[|\t"\[{]|</t[dhr]>|</li>|cel>')
_PARAGRAPH = re.compile(r".{60,}[.!?\u3002]\s*")

CHECK_EVERY = 32
# How far a check looks back, and ahead. It bounds the check's time in a very large context.
_WINDOW = 16384
# The tail that `without_repeats` searches for. It is well short of the text of `_MIN_TOKENS` tokens.
_LOOP_CHARACTERS = 384


def as_characters(tokens: Iterable[int]) -> str:
    """Encodes each token as one character, so that `str`'s own search can find runs of tokens."""
    return "".join(map(chr, tokens))


class LoopDetector:
    def __init__(self, vocab: Vocab, is_counted: Callable[[Sequence[int], int], bool]) -> None:
        """`is_counted` says whether a constraint is counting a round's repeats, given how many more fit."""
        self._vocab = vocab
        self._is_counted = is_counted
        self._next_check = _MIN_TOKENS

    def is_looping(self, tokens: Sequence[int], room: int) -> bool:
        """Call this after each token. `room` is how many more tokens the answer may have."""
        if len(tokens) < self._next_check:
            return False
        one_round = self._repeating_round(tokens[-_WINDOW:])
        # Asking the constraint is slow, so it is not asked again soon.
        self._next_check = len(tokens) + (_MIN_TOKENS if one_round else CHECK_EVERY)
        return bool(one_round) and not self._is_counted(one_round, min(room, _WINDOW) // len(one_round))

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
    """Whether it has cells, has no words, or has a line that is no paragraph. It may begin in mid-line."""
    before, line_end, after = one_round.partition("\n")
    lines = filter(str.strip, (after + before).splitlines()) if line_end else ()
    is_prose = any(map(str.isalpha, one_round)) and all(map(_PARAGRAPH.fullmatch, lines))
    return not is_prose or bool(_CELL_MARK.search(one_round))


def without_repeats(text: str, n_characters: int = _LOOP_CHARACTERS) -> str:
    """A looping answer's text, up to the end of its first round. A loop repeats its last `n_characters`."""
    tail = text[-n_characters:]
    if (earlier := text.rfind(tail, 0, len(text) - 1)) < 0:
        return text
    period, end = len(text) - len(tail) - earlier, len(text)
    while end > period and text[end - 1] == text[end - 1 - period]:
        end -= 1
    return text[:end]
