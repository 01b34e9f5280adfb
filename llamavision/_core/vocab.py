"""Text to tokens and back."""

import codecs
import re
from itertools import groupby
from typing import TypeAlias

import numpy as np

from llamavision._core.logs import last_error, native_call
from llamavision._core.native import Pointer, ffi, lib
from llamavision._core.weights import LlamaModel
from llamavision.errors import ModelError, PromptError

_MAX_TEXT_BYTES = 1 << 28
_CONTROL = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN
_USER_DEFINED = lib.LLAMA_TOKEN_ATTR_USER_DEFINED

# User-defined tokens are tags such as <think> and [THINK], but also words, whitespace and, in Gemma, HTML.
_TAG = re.compile(r"[<\[◁].+[>\]▷]")
_HTML_TAG = re.compile(
    r"</?(a|b|blockquote|body|br|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|ol|p|s|span|strong"
    r"|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)

_Tables: TypeAlias = tuple[frozenset[int], dict[int, str], dict[str, int]]

# One character, or a special token's id.
Symbol: TypeAlias = str | int

_TAG_IN_MARKER = re.compile(r"(<[^<>]+>|\[[^\[\]]+])")


class Vocab:
    def __init__(self, model: LlamaModel) -> None:
        self.model = model
        _model, vocab = self.pointers()
        self.size = model.vocab_size
        if lib.llama_vocab_type(vocab) == lib.LLAMA_VOCAB_TYPE_NONE or not self.size:
            raise ModelError("The model has no tokenizer.")
        tokens = range(self.size)
        self.bos: int | None = bos if (bos := lib.llama_vocab_bos(vocab)) in tokens else None
        self.eos: int | None = eos if (eos := lib.llama_vocab_eos(vocab)) in tokens else None
        self.adds_bos: bool = self.bos is not None and lib.llama_vocab_get_add_bos(vocab)
        self.end_tokens = frozenset(token for token in tokens if lib.llama_vocab_is_eog(vocab, token))
        attributes = [lib.llama_vocab_get_attr(vocab, token) for token in tokens]
        controls = frozenset(token for token in tokens if attributes[token] & _CONTROL)
        tags = {token for token in tokens if attributes[token] & _USER_DEFINED and _is_tag(self.text(token))}
        spellings = {token: self.text(token) for token in sorted(controls | tags)}
        ids = {text: token for token, text in spellings.items() if text.strip()}
        model.special_tables = controls, spellings, ids
        count = ffi.new("int32_t *")
        suppressed = lib.llama_vocab_get_suppress_tokens(vocab, count)
        self.suppressed_tokens = [suppressed[i] for i in range(count[0]) if suppressed[i] in tokens]

    @property
    def control_tokens(self) -> frozenset[int]:
        return self._tables()[0]

    @property
    def special_tokens(self) -> dict[int, str]:
        """The tokens that are markup and not text, with their spellings."""
        return self._tables()[1]

    @property
    def special_ids(self) -> dict[str, int]:
        return self._tables()[2]

    def pointers(self) -> tuple[Pointer, Pointer]:
        """The model and its vocabulary; keep the first alive while using the second."""
        model = self.model.pointer
        return model, lib.llama_model_get_vocab(model)

    def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        data = encode_text(text)
        _model, vocab = self.pointers()
        count, tokens = len(data) + 4, np.empty(0, np.int32)
        with native_call():
            while count > len(tokens):
                tokens = np.empty(count, np.int32)
                output = ffi.from_buffer("int32_t[]", tokens)
                count = lib.lv_tokenize(vocab, data, len(data), bool(special), output, count)
            if count < 0:
                raise PromptError(f"The model's tokenizer cannot read this text: {last_error()}")
        return list(tokens[:count].tolist())

    def tokenize_continuation(self, text: str) -> list[int]:
        """Like `tokenize`, without the space that SentencePiece puts before a text."""
        lead, tokens = self.tokenize("\n"), self.tokenize("\n" + text)
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self.tokenize(text)

    def piece(self, token: int) -> bytes:
        _model, vocab = self.pointers()
        size, capacity = 64, 0
        while size > capacity:
            buffer = ffi.new("char[]", capacity := size)
            size = lib.lv_token_piece(vocab, token, buffer, capacity)
        if size < 0:
            raise ModelError(f"The model's vocabulary has no text for token {token}: {last_error()}")
        return bytes(ffi.unpack(buffer, size))

    def text(self, token: int) -> str:
        return self.piece(token).decode(errors="replace")

    def check_token(self, token: object) -> int:
        """Validates a caller's token id, as llama.cpp does not."""
        if isinstance(token, bool) or not isinstance(token, int | np.integer) or not 0 <= token < self.size:
            raise PromptError(f"A token id is an integer from 0 to {self.size - 1}, not {token!r:.60}.")
        return int(token)

    def _tables(self) -> _Tables:
        tables: _Tables | None = self.model.special_tables
        if tables is None:
            raise ModelError("The model is closed.")
        return tables


def _is_tag(text: str) -> bool:
    return bool(_TAG.fullmatch(text)) and not _HTML_TAG.fullmatch(text)


def encode_text(text: str) -> bytes:
    try:
        data = text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"The text is not Unicode: a lone surrogate at index {error.start}.") from None
    if len(data) > _MAX_TEXT_BYTES:
        raise PromptError(f"The text has {len(data):,} bytes; the limit is {_MAX_TEXT_BYTES:,}.")
    return data


class Detokenizer:
    """Turns tokens into symbols, and holds back the bytes of a character until it is complete."""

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
    for piece in _TAG_IN_MARKER.split(marker):
        symbols += [vocab.special_ids[piece]] if piece in vocab.special_ids else piece
    return symbols


def tokenize_marker(vocab: Vocab, marker: str) -> list[int]:
    tokens: list[int] = []
    for is_text, run in groupby(marker_symbols(vocab, marker), key=lambda symbol: isinstance(symbol, str)):
        symbols = list(run)
        tokens += vocab.tokenize_continuation("".join(map(str, symbols))) if is_text else map(int, symbols)
    return tokens
