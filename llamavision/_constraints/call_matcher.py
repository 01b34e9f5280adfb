"""Follows tool calls token by token. Their format's grammar turns them into JSON for llguidance."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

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
from llamavision._constraints.call_schemas import compile_calls
from llamavision._constraints.constraint import TokenMask
from llamavision._constraints.guidance import check_matcher
from llamavision._constraints.source import CallSource
from llamavision._core import Vocab
from llamavision._core.detokenizer import marker_symbols

# One way to read the text so far: the grammar's items that are left, and the JSON that is not settled yet.
_Reading: TypeAlias = tuple[Items, bytes]

# A search of the vocabulary tries this many beginnings of tokens, shortest first. That takes about 0.1 s.
_MAX_PREFIXES = 5000


class TokenTable:
    """A vocabulary as the grammar's symbols. It is built once, and shared by every worker."""

    def __init__(self, vocab: Vocab) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.vocab = vocab
        self.byte_tokenizer = LLTokenizer(TokenizerWrapper(_ByteTokenizer()))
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
        """Formats are ASCII."""
        return [
            ord(one) if isinstance(one, str) else SPECIAL + one for one in marker_symbols(self.vocab, text)
        ]

    def extensions(self, prefix: bytes) -> Iterator[bytes]:
        """The beginnings of tokens that are one byte longer."""
        length = len(prefix) + 1
        index = bisect_right(self._pieces, prefix)
        while index < len(self._pieces) and self._pieces[index].startswith(prefix):
            yield (longer := self._pieces[index][:length])
            index = bisect_right(self._pieces, longer, index, key=lambda piece: piece[:length])


class CallMatcher:
    """Text may have several readings for a while, such as string and number. What all share is settled."""

    forced_tokens: Sequence[int] = ()

    def __init__(self, table: TokenTable, source: CallSource) -> None:
        self._table = table
        self._json = compile_calls(table.byte_tokenizer, source)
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
        """Not all of them: a string allows most of the vocabulary, which would take seconds to try."""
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


class _ByteTokenizer:
    """A token for each byte, as llguidance's TokenizerWrapper reads it."""

    def __init__(self) -> None:
        self.eos_token_id = 256
        self.bos_token_id = None
        self.special_token_ids = [256]
        self.tokens = [*(bytes([byte]) for byte in range(256)), b"<end>"]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)
