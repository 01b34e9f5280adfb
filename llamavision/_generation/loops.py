"""Notices an answer that has begun to repeat itself."""

from collections.abc import Iterable, Sequence

# Enough that a large empty table, or a page of dot leaders, is not taken for a loop.
_LOOP_TOKENS = 768
_CHECK_EVERY = 32
# Well within the text of that many tokens.
_LOOP_CHARACTERS = 384


def as_characters(tokens: Iterable[int]) -> str:
    """One for each token, so that `str`'s own search finds runs of them."""
    return "".join(map(chr, tokens))


def is_looping(tokens: Sequence[int]) -> bool:
    """Whether the last tokens repeat earlier ones exactly. It looks only at some lengths, to save time."""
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
