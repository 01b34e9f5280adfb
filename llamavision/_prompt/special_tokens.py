"""Escapes special tokens in a caller's text, so that only the chat template's own are parsed as such."""

import re

from llamavision._core import Vocab, encode_text

# Goes before anything in the caller's text that spells a control token. No valid text holds a lone surrogate.
_ESCAPE = "\udc00"


class SpecialTokenEscaper:
    def __init__(self, vocab: Vocab, placeholder: str) -> None:
        self._vocab = vocab
        spellings = {vocab.text(token): token for token in vocab.control_tokens}
        self._ids = {spelling: token for spelling, token in spellings.items() if spelling.strip()}
        self._control = re.compile(f"(?<!{_ESCAPE})({_any_of(list(self._ids))})")
        self._before_control = re.compile(f"(?={_any_of(list(self._ids))})")
        self._placeholder = placeholder

    def escape(self, text: str) -> str:
        encode_text(text)
        text = self._before_control.sub(_ESCAPE, text)
        if self._placeholder:
            text = text.replace(self._placeholder, self._placeholder[0] + _ESCAPE + self._placeholder[1:])
        return text

    def tokenize(self, rendered: str) -> list[int]:
        """Parses the control tokens that are not escaped."""
        if _ESCAPE not in rendered:
            return self._vocab.tokenize(rendered, special=True)
        tokens = []
        for index, piece in enumerate(self._control.split(rendered)):
            tokens += [self._ids[piece]] if index % 2 else self._vocab.tokenize(piece.replace(_ESCAPE, ""))
        return tokens


def _any_of(spellings: list[str]) -> str:
    if not spellings:
        return "(?!)"
    # The lookahead rejects most positions by their first character, without trying the long list.
    first = re.escape("".join({spelling[0] for spelling in spellings}))
    return f"(?=[{first}])(?:{'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True)))})"
