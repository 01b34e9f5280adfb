"""Follows tool calls token by token. Their format's grammar turns them into JSON for llguidance."""

import json
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from llamavision._constraints.call_grammar import (
    END,
    SPECIAL,
    VALUE_END,
    CallGrammar,
    Items,
    Mark,
    Symbol,
    advance,
)
from llamavision._constraints.guidance import check_matcher, json_grammar, new_matcher, new_tokenizer
from llamavision._constraints.schemas.tightening import Schema, subschemas
from llamavision._constraints.source import CallSource, TokenMask
from llamavision._core import Vocab
from llamavision._core.vocab import marker_symbols
from llamavision.errors import PromptError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# One way to read the text so far: the grammar's items that are left, and the JSON that is not settled yet.
_Reading: TypeAlias = tuple[Items, bytes]

# A search of the vocabulary tries this many beginnings of tokens, shortest first. That takes about 0.1 s.
_MAX_PREFIXES = 5000
# Keys that may come in any order are tracked in a rule's parameter, with one bit for each key.
_MAX_UNORDERED_KEYS = 64
_DEFINITIONS = ("$defs", "definitions")
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "title", "description", "$schema"}


class TokenTable:
    """A vocabulary as the grammar's symbols. It is built once, and shared by every worker."""

    def __init__(self, vocab: Vocab) -> None:
        self.vocab = vocab
        self.byte_tokenizer = new_tokenizer([*(bytes([n]) for n in range(256)), b"<end>"], 256, [256], list)
        self.by_piece: dict[bytes, list[int]] = defaultdict(list)
        for token in range(vocab.size):
            if token not in vocab.special_tokens and token not in vocab.end_tokens:
                self.by_piece[vocab.piece(token)].append(token)
        self._pieces = sorted(self.by_piece)

    def symbols(self, token: int) -> Sequence[Symbol]:
        if token in self.vocab.end_tokens:
            return [END]
        return [SPECIAL + token] if token in self.vocab.special_tokens else self.vocab.piece(token)

    def spell(self, text: str) -> list[Symbol]:
        """The symbols for a piece of a tool format. Formats are ASCII, so each character is one byte."""
        return [
            ord(one) if isinstance(one, str) else SPECIAL + one for one in marker_symbols(self.vocab, text)
        ]

    def extensions(self, prefix: bytes) -> Iterator[bytes]:
        """Each way to add one byte to `prefix` so that some token still starts with it."""
        length = len(prefix) + 1
        index = bisect_right(self._pieces, prefix)
        while index < len(self._pieces) and self._pieces[index].startswith(prefix):
            yield (longer := self._pieces[index][:length])
            index = bisect_right(self._pieces, longer, index, key=lambda piece: piece[:length])


class CallMatcher:
    """The constraint for tool calls.

    Text may have several readings for a while, such as a string and a number. The JSON that all readings
    share is settled, and is passed to llguidance.
    """

    forced_tokens: Sequence[int] = ()

    def __init__(self, table: TokenTable, source: CallSource) -> None:
        self._table = table
        self._json = _compile_calls(table.byte_tokenizer, source)
        special = (SPECIAL + token for token in table.vocab.special_tokens)
        grammar = CallGrammar(source.format, table.spell)
        self._readings = [(grammar.answer(source.preamble, special, parallel=source.parallel), b"")]
        self._has_called = False
        self.call_text = b""

    def try_accept(self, token: int) -> bool:
        if not (readings := self._read_token(token)):
            return False
        settled = _common_prefix([output for _, output in readings])
        self._json.consume_tokens(list(settled))
        check_matcher(self._json)
        self._readings = [(items, output[len(settled) :]) for items, output in readings]
        self._has_called |= bool(settled)
        self.call_text = settled.replace(VALUE_END, b"")
        return True

    def allowed_tokens(self, likeliest: Sequence[int]) -> TokenMask:
        """Only some of the allowed tokens, as trying the whole vocabulary in a string would take seconds."""
        vocab = self._table.vocab
        if self._has_called and self._read(self._readings, END):
            tokens = list(vocab.end_tokens)  # the model wanted to write something other than a further call
        else:
            tokens = list(filter(self._read_token, likeliest)) or list(self._search())
        check_matcher(self._json)
        allowed = np.zeros(vocab.size, np.bool_)
        allowed[tokens] = True
        return allowed

    def _search(self) -> Iterator[int]:
        table = self._table
        yield from filter(self._read_token, table.vocab.special_tokens.keys() | table.vocab.end_tokens)
        waiting, n_tried = deque([(b"", self._readings)]), 0
        while waiting and n_tried < _MAX_PREFIXES:
            prefix, readings = waiting.popleft()
            for longer in table.extensions(prefix):
                n_tried += 1
                if following := self._read(readings, longer[-1]):
                    waiting.append((longer, following))
                    yield from table.by_piece.get(longer, ())

    def _read_token(self, token: int) -> list[_Reading]:
        readings, symbols = self._readings, self._table.symbols(token)
        for symbol in symbols:
            if not (readings := self._read(readings, symbol)):
                break
        return readings if symbols else []

    def _read(self, readings: Iterable[_Reading], symbol: Symbol) -> list[_Reading]:
        following, marks = [], set()
        for before, checked in readings:
            for items, output in advance(before, checked, symbol):
                if output != checked and self._json.validate_tokens(list(output)) < len(output):
                    continue
                mark = items[0] if items and isinstance(items[0], Mark) else None
                if mark is Mark.CUT:
                    return [(items, output)]
                marks.add(mark)
                following += [] if mark is Mark.MUST_CLOSE else [(items, output)]
        return [] if Mark.MUST_CLOSE in marks and Mark.CLOSES not in marks else following


def _common_prefix(texts: list[bytes]) -> bytes:
    first, last = min(texts), max(texts)
    return first[: next((n for n, byte in enumerate(first) if byte != last[n]), None)]


def _compile_calls(tokenizer: "LLTokenizer", source: CallSource) -> "LLMatcher":
    """A matcher for what `call_grammar.py` writes: a tool's name, and then JSON that fits its schema."""
    hook = _sort_keys if source.format.sorts_keys else None
    schemas = {name: json.loads(text, object_hook=hook) for name, text in source.schemas.items()}
    unordered = {name for name, schema in schemas.items() if _is_plain_object(schema)}
    with suppress(PromptError):
        return new_matcher(tokenizer, _grammar(schemas, unordered), "The tools")
    # Find the tool at fault. A tool with an impossible optional key still compiles with its keys in order.
    for name, schema in schemas.items():
        subject = f"The schema of the tool {name!r}"
        new_matcher(tokenizer, _grammar({name: schema}, set()), subject)
        try:
            new_matcher(tokenizer, _grammar({name: schema}, unordered), subject)
        except PromptError:
            unordered.discard(name)
    return new_matcher(tokenizer, _grammar(schemas, unordered), "The tools")


def _grammar(schemas: dict[str, Schema], unordered: set[str]) -> str:
    """Each schema is a grammar of its own, so that its references stay within it."""
    calls: list[str] = []
    rules: list[str] = []
    parts: dict[str, Schema] = {}
    for number, (name, schema) in enumerate(schemas.items()):
        rule = f"tool{number}"
        if name in unordered:
            calls.append(_literal(name + "\n{") + f" {rule}::0")
            rules.append(_in_any_order(rule, schema, parts))
        else:
            calls.append(_literal(name + "\n") + f" @{rule}")
            parts[rule] = schema
    lark = "\n".join([f'start: (({" | ".join(calls)}) "\\n")+', *rules])
    # Without general Unicode escapes, a model that begins \u00fc could only finish it as a control character.
    options = {"whitespace_pattern": VALUE_END.decode(), "json_allow_general_unicode_escapes": True}
    grammars = [{"name": name, **json_grammar(part, **options)} for name, part in parts.items()]
    return json.dumps({"grammars": [{"lark_grammar": lark}, *grammars]})


def _in_any_order(rule: str, schema: Schema, parts: dict[str, Schema]) -> str:
    """A rule for the rest of an object. It adds the schemas of its values to `parts`.

    llguidance keeps to the schema's order, so a model that began with a later key would lose earlier ones.
    """
    properties, required = schema["properties"], set(schema.get("required", ()))
    definitions = {word: schema[word] for word in _DEFINITIONS if word in schema}
    options = ['"}"' + (f" %if is_ones([0:{len(required)}])" if required else "")]
    for bit, key in enumerate(sorted(properties, key=lambda key: key not in required)):
        name, value = f"{rule}_{bit}", properties[key]
        has_references = any("$ref" in part for part in subschemas(value))
        parts[name] = {"allOf": [value]} | (definitions if has_references else {})
        member = f"{_literal(key)}:"
        rest = f"@{name} {_literal(VALUE_END.decode())} {rule}::set_bit({bit})"
        options.append(f"{_literal(member)} {rest} %if is_zeros(_)")
        options.append(f"{_literal(',' + member)} {rest} %if and(bit_clear({bit}), not(is_zeros(_)))")
    return f"{rule}::_ : " + "\n| ".join(options)


def _is_plain_object(schema: Schema) -> bool:
    """Whether the schema is an object whose values can each be checked alone, and so in any order."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return False
    starts = tuple(f"#/{word}/" for word in _DEFINITIONS)
    return (
        1 < len(properties) <= _MAX_UNORDERED_KEYS
        and schema.keys() <= _PLAIN_OBJECT.union(_DEFINITIONS)
        and schema.get("additionalProperties") is False
        and all(isinstance(key, str) and key in properties for key in required)
        and all(str(part["$ref"]).startswith(starts) for part in subschemas(schema) if "$ref" in part)
    )


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _sort_keys(members: dict[str, Any]) -> dict[str, Any]:
    return {key: members[key] for key in sorted(members, key=str.lower)}
