"""Escapes special tokens in a caller's text, so that only the chat template's own are parsed as such."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

from llamavision._constraints.tools import ToolCall
from llamavision._core import Vocab, encode_text
from llamavision._prompt.messages import Message, Part, SpecialToken, Text
from llamavision._prompt.prompt import map_strings

# These marks go inside a spelling, which hides it from the template too. Each is a lone surrogate, so no
# valid text can hold it.

# Marks a control token, which the tokenizer can be told to read as text.
_ESCAPE = "\udc00"
# Marks a user-defined token. The tokenizer always finds those, so the text is tokenized in two pieces.
_CUT = "\udc03"
# Marks a token that the model wrote, which stays a token.
_KEEP = "\udc04"


class SpecialTokenEscaper:
    def __init__(self, vocab: Vocab, markers: Iterable[str]) -> None:
        """`markers` are escaped too, as they have a meaning in rendered text even if they are not tokens."""
        self._vocab = vocab
        controls = {text for text, token in vocab.special_ids.items() if token in vocab.control_tokens}
        any_control = _any_of(sorted(controls, key=len, reverse=True))
        self._control = re.compile(f"({any_control})(?!{_ESCAPE})")
        self._control_start = re.compile(f"(?={any_control}).", re.DOTALL)
        # The shortest tags go first, as cutting a tag also breaks any longer tag that starts with it.
        self._tag = re.compile(f"(?=({_any_of(sorted(vocab.special_ids.keys() - controls, key=len))}))")
        self._markers = list(filter(None, markers))

    def escape(self, text: str) -> str:
        encode_text(text)
        cuts = sorted({found.start() + _cut_offset(found[1]) for found in self._tag.finditer(text)})
        text = _CUT.join(text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
        text = self._control_start.sub(rf"\g<0>{_ESCAPE}", text)
        for marker in self._markers:
            text = text.replace(marker, _marked(marker, _ESCAPE))
        return text

    def escape_message(self, message: Message) -> Message:
        reasoning = message.reasoning and self.escape(message.reasoning)
        fields = {name: self.escape(value) for name, value in message.part_fields.items()}
        calls = tuple(map(self._escape_call, message.tool_calls))
        answers = message.answers and self._escape_call(replace(message.answers, arguments={}))
        escaped = replace(message, reasoning=reasoning, part_fields=fields, tool_calls=calls, answers=answers)
        return escaped.with_parts(map(self._escape_part, message.parts))

    def escape_data(self, value: object) -> Any:
        """Escapes a tool or a call. A template may write ">" after a key, which must not complete a token."""
        return map_strings(lambda text: self.escape(f"{text}>")[:-1], value)

    def tokenize(self, rendered: str) -> list[int]:
        """Parses the special tokens that are not escaped."""
        rendered = rendered.replace(_KEEP, "")
        if _ESCAPE not in rendered and _CUT not in rendered:
            return self._vocab.tokenize(rendered, special=True)
        tokens = []
        for index, piece in enumerate(self._control.split(rendered)):
            tokens += [self._vocab.special_ids[piece]] if index % 2 else self._tokenize_text(piece)
        return tokens

    def _escape_call(self, call: ToolCall) -> ToolCall:
        return ToolCall(*map(self.escape_data, (call.id, call.name, call.arguments)))

    def _escape_part(self, part: Part) -> Part:
        if isinstance(part, SpecialToken):
            return Text(_marked(part.text, _KEEP))
        return Text(self.escape(part.text)) if isinstance(part, Text) else part

    def _tokenize_text(self, text: str) -> list[int]:
        first, *others = text.replace(_ESCAPE, "").split(_CUT)
        tokens = self._vocab.tokenize(first)
        for piece in others:
            tokens += self._vocab.tokenize_continuation(piece)
        return tokens


def _marked(spelling: str, mark: str) -> str:
    return spelling[:1] + mark + spelling[1:]


def _cut_offset(tag: str) -> int:
    """Where to cut a tag: after its last word, where tokenizers split text anyway."""
    word = re.match(r".*\w(?=\W)", tag)
    return word.end() if word else 1


def _any_of(spellings: list[str]) -> str:
    if not spellings:
        return "(?!)"
    # The lookahead rejects most positions by their first character, without trying the long list.
    first = re.escape("".join({spelling[0] for spelling in spellings}))
    return f"(?=[{first}])(?:{'|'.join(map(re.escape, spellings))})"
