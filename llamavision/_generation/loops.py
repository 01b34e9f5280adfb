"""Notices an answer that has begun to repeat itself."""

from collections.abc import Iterable, Sequence

# A repeat must be this long, so that a large empty table or a page of dot leaders is not taken for a loop.
_LOOP_TOKENS = 768
_CHECK_EVERY = 32
# The tail that `without_repeats` searches for. It is well short of the text of `_LOOP_TOKENS` tokens.
_LOOP_CHARACTERS = 384


def as_characters(tokens: Iterable[int]) -> str:
    """Encodes each token as one character, so that `str`'s own search can find runs of tokens."""
    return "".join(map(chr, tokens))


def is_looping(tokens: Sequence[int]) -> bool:
    """Whether the last tokens repeat earlier ones exactly. It checks once in `_CHECK_EVERY` tokens."""
    if len(tokens) <= _LOOP_TOKENS or len(tokens) % _CHECK_EVERY:
        return False
    text = as_characters(tokens)
    return text[-_LOOP_TOKENS:] in text[:-1]


def without_repeats(text: str) -> str:
    """A looping answer's text, up to the end of the loop's first round."""
    tail = text[-_LOOP_CHARACTERS:]
    if (earlier := text.rfind(tail, 0, len(text) - 1)) < 0:
        return text
    period, end = len(text) - len(tail) - earlier, len(text)
    while end > period and text[end - 1] == text[end - 1 - period]:
        end -= 1
    return text[:end]
