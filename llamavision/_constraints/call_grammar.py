"""A tool format as a grammar with output: it reads what the model writes, and writes the same as JSON.

So one JSON Schema engine checks every format. The output has two lines for each call: its name, then its
arguments. An item writes before it reads, so that the schema can refuse a branch at the branch's first byte.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, TypeAlias

from llamavision._constraints.tool_format import Notation, Quoting, ToolFormat

# A byte, END, or a special token's id plus SPECIAL.
Symbol: TypeAlias = int
END = -1
SPECIAL = 256

# This is written after a value, so that the JSON engine takes a number as finished. The engine skips it as
# whitespace, and it is dropped from the calls' text.
VALUE_END = b"\t"

# What may come in place of calls, or before them: nothing, an answer in JSON, or any text.
Preamble: TypeAlias = Literal["nothing", "json", "text"]


@dataclass(eq=False)
class Choice:
    """Where two options fit the same text, the earlier one counts."""

    options: list["Items"] = field(default_factory=list)


class Mark(Enum):
    # A reading that reaches this mark discards all others, so a delimiter is not also read as part of a
    # string.
    CUT = "cut"
    # The text looks like the end of a value, and is refused unless some reading can take it as that.
    # Otherwise a string that is too short, say, would run on into the arguments after it.
    MUST_CLOSE = "must close"
    CLOSES = "closes"


# A bytes item is written to the output. A mapping reads one symbol, and writes that symbol's bytes.
Item: TypeAlias = bytes | Mapping[Symbol, bytes] | Choice | Mark
Items: TypeAlias = tuple[Item, ...]

_IN_JSON_STRING = {byte: bytes([byte]) for byte in range(256)}
_IN_JSON_STRING |= {byte: json.dumps(chr(byte))[1:-1].encode() for byte in [*range(32), *b'"\\']}
# Models vary the whitespace before and between calls.
_GAPS = ("", " ", "\n", "\n\n")
# How much of a value's closing tag is enough to tell it from text: a line break and "</".
_CLOSING_START = 3
# A number with more digits than this must be an integer. Any other number then fits a float, as its exponent
# has at most two digits.
_MAX_WHOLE_DIGITS = 200


def advance(items: Items, output: bytes, symbol: Symbol) -> Iterator[tuple[Items, bytes]]:
    """Each way to read `symbol`: the items that are left, and the output."""
    for position, item in enumerate(items, 1):
        if isinstance(item, bytes):
            output += item
        elif isinstance(item, Choice):
            for option in item.options:
                yield from advance(option + items[position:], output, symbol)
            return
        elif not isinstance(item, Mark):
            if symbol in item:
                yield items[position:], output + item[symbol]
            return


class CallGrammar:
    def __init__(self, form: ToolFormat, spell: Callable[[str], Sequence[Symbol]]) -> None:
        """`spell` gives the symbols with which the model writes a piece of the format."""
        self._form = form
        self._spell = spell
        self._containers = Choice()
        item = self._value(form.nested)
        comma = (b",", *self._literal(form.nested.comma), Mark.CUT)
        items = _separated((item, VALUE_END), comma, (b"]", *self._literal("]")))
        members = self._members(form.nested, (b"}", *self._literal("}"), Mark.CUT))
        self._containers.options += [(b"[", *self._literal("["), items), (b"{", *self._literal("{"), members)]

    def answer(self, preamble: Preamble, special_symbols: Iterable[Symbol], *, parallel: bool) -> Items:
        """A whole answer, with its end."""
        form, end = self._form, {END: b""}
        name = self._text(Quoting("", form.after_name), b"\n{")
        arguments = self._members(form.arguments, (b"}\n", *self._literal(form.after_call), Mark.CUT))
        gap = Choice(list(map(self._literal, _GAPS)))
        after = Choice([(*self._literal(form.closing), end) if form.closing else (gap, end)])
        call = (*name, arguments, after)
        if parallel:
            separator = self._literal(form.separator) if form.closing else (gap,)
            after.options.append((*separator, *self._literal(form.before_name), *call))
        rest = (form.opening + form.before_name).removeprefix(form.marker)
        calls = (*self._literal(form.marker), Mark.CUT, *self._literal(rest), *call)
        if preamble != "text":
            # If the answer may be JSON instead, no gap is allowed, as a space would commit the model to a
            # call.
            return (gap, *calls) if preamble == "nothing" else calls
        text = Choice()
        text.options += [calls, (dict.fromkeys([*range(256), *special_symbols], b""), text), (end,)]
        return (text,)

    def _literal(self, text: str) -> Items:
        return tuple({symbol: b""} for symbol in self._spell(text))

    def _members(self, notation: Notation, closing: Items) -> Choice:
        key = Choice([(b'"', *self._text(quoting, b'":')) for quoting in notation.keys])
        tag = self._literal(notation.after_value)
        after_value = (*tag[:_CLOSING_START], Mark.CLOSES, *tag[_CLOSING_START:], Mark.CUT) if tag else ()
        member = (key, self._value(notation), VALUE_END, *after_value)
        return _separated(member, (b",", *self._literal(notation.comma)), closing)

    def _value(self, notation: Notation) -> Choice:
        """Strings come last, so unquoted text is a string only if the schema refuses its other readings."""
        constants = [
            (word.encode(), *self._literal(spelling))
            for spellings in notation.constants
            for word, spelling in spellings._asdict().items()
        ]
        strings = [(b'"', *self._text(quoting, b'"', notation.after_value)) for quoting in notation.strings]
        return Choice([*constants, _NUMBER, (self._containers,), *strings])

    def _text(self, quoting: Quoting, ending: bytes, closing_tag: str = "") -> Items:
        """Reads a name, key or string, and writes `ending` at its closing quote or at `closing_tag`."""
        body = Choice()
        if quoting.closing:
            body.options += [(ending, *self._literal(quoting.closing), Mark.CUT)]
        else:
            as_text = ({byte: _IN_JSON_STRING[byte]} for byte in closing_tag[:_CLOSING_START].encode())
            body.options += [(ending,), (*as_text, Mark.MUST_CLOSE)]
        plain = _IN_JSON_STRING
        if quoting.escapes:
            plain = {byte: text for byte, text in plain.items() if chr(byte) not in ("\\", quoting.opening)}
            body.options += [(_copy("\\"), _copy('"\\/bfnrtu'), body), (b"'", *self._literal("\\'"), body)]
        body.options += [(plain, body)]
        return (*self._literal(quoting.opening), body)


def _separated(item: Items, comma: Items, closing: Items) -> Choice:
    more = Choice()
    more.options += [closing, (*comma, *item, more)]
    return Choice([closing, (*item, more)])


def _copy(characters: str) -> dict[Symbol, bytes]:
    return {ord(character): character.encode() for character in characters}


def _optional(*items: Item) -> Choice:
    return Choice([items, ()])


def _number() -> Items:
    digit = _copy("0123456789")
    digits = Choice([()])
    digits.options += [(digit, digits)]
    exponent = _optional(_copy("eE"), _optional(_copy("+-")), digit, _optional(digit))
    rest = digits
    for _ in range(_MAX_WHOLE_DIGITS):
        rest = Choice([(digit, rest), (_optional(_copy("."), digit, digits), exponent)])
    return _optional(_copy("-")), digit, rest


_NUMBER = _number()
