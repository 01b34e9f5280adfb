"""Follows a constraint token by token: llguidance for JSON Schema and regexes, llama.cpp for GBNF."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamavision._core import Grammar, Vocab
from llamavision._generation.constraints.source import ConstraintSource
from llamavision._generation.schemas.tightening import keep_to_real_dates
from llamavision.errors import PromptError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

TokenMask: TypeAlias = NDArray[np.bool_]

# Unlimited whitespace would let a model pad its answer for ever. The last two would weaken the schema.
_JSON_OPTIONS = {
    "whitespace_flexible": True,
    "whitespace_pattern": "[ ]?",
    "item_separator": ",",
    "key_separator": ":",
    "coerce_one_of": False,
    "lenient": False,
}


# About as much as a draft holds.
_MAX_FORCED_BYTES = 128
# Looking through much more uses up the limits of a matcher, and of its copies. So it is then made anew.
_MAX_SAFE_FORCED_BYTES = 4096


class Constraint(Protocol):
    forced_tokens: Sequence[int]  # the text that must follow the last accepted token, as far as is known

    def try_accept(self, token: int) -> bool:
        """Moves past the token, if it may come next. An end token may once the match is whole."""

    def allowed_tokens(self) -> TokenMask: ...


class Matchers:
    """Compiles constraints for one vocabulary. Nothing bounds the time or memory that they take."""

    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab

    @cached_property
    def tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(_TokenizerAdapter(self._vocab)))

    def compile(self, source: ConstraintSource, looks_ahead: bool) -> Constraint:
        if source.kind == "grammar":
            return _GbnfMatcher(self._vocab, source.text)
        return _GuidanceMatcher(self._vocab, self.tokenizer, source, looks_ahead)


class _GbnfMatcher:
    def __init__(self, vocab: Vocab, text: str) -> None:
        self._vocab = vocab
        self._grammar = Grammar(vocab, text)
        self.forced_tokens: Sequence[int] = ()  # llama.cpp could tell only by masking the whole vocabulary

    def try_accept(self, token: int) -> bool:
        if (is_allowed := self._grammar.allows(token)) and token not in self._vocab.end_tokens:
            self._grammar.accept(token)
        return is_allowed

    def allowed_tokens(self) -> TokenMask:
        self._grammar.mask(logits := np.zeros(self._vocab.size, np.float32))
        return np.isfinite(logits)


class _GuidanceMatcher:
    def __init__(
        self, vocab: Vocab, tokenizer: "LLTokenizer", source: ConstraintSource, looks_ahead: bool
    ) -> None:
        from llguidance import LLMatcher

        refusal = f"The {source.kind} cannot be enforced:"
        try:
            to_grammar = LLMatcher.grammar_from_regex if source.kind == "regex" else _grammar_from_schema
            self._new_matcher = partial(LLMatcher, tokenizer, to_grammar(source.text), log_level=0)
            matcher = self._new_matcher()
        except (ValueError, RecursionError) as error:
            raise PromptError(f"{refusal} {error}") from error
        # llguidance does not raise for a bad grammar. A warning means that some part would be ignored.
        if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
            raise PromptError(f"{refusal} {' '.join(' '.join(problems).split()):.500}")
        matcher.compute_bitmask()
        if matcher.is_error():
            raise PromptError(f"{refusal} nothing matches it, or it is too complex.")
        self._vocab = vocab
        self._matcher = matcher
        self._looks_ahead = looks_ahead
        self._accepted: list[int] = []
        self.forced_tokens: Sequence[int] = ()

    def try_accept(self, token: int) -> bool:
        if token in self._vocab.end_tokens:
            return self._matcher.is_accepting()
        if is_allowed := self._matcher.validate_tokens([token]) == 1:
            self._matcher.consume_token(token)
            self._accepted.append(token)
        self._check()
        self.forced_tokens = self._look_ahead() if is_allowed and self._looks_ahead else ()
        return is_allowed

    def allowed_tokens(self) -> TokenMask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=self._vocab.size, bitorder="little").view(np.bool_)
        allowed[list(self._vocab.end_tokens)] = self._matcher.is_accepting()
        return allowed

    def _look_ahead(self) -> Sequence[int]:
        forced = self._matcher.compute_ff_bytes()
        if len(forced) > _MAX_SAFE_FORCED_BYTES or self._matcher.is_error():
            self._matcher, self._looks_ahead = self._new_matcher(), False
            self._matcher.consume_tokens(self._accepted)
        if text := forced[:_MAX_FORCED_BYTES].decode(errors="ignore"):
            with suppress(PromptError):
                return self._vocab.tokenize_continuation(text)
        return ()

    def _check(self) -> None:
        if self._matcher.is_error():
            # Its later lines quote the reply so far, which must stay out of errors and logs.
            first_line = self._matcher.get_error().splitlines()[0]
            raise PromptError(f"The constraint cannot be followed: {first_line}")


def _grammar_from_schema(text: str) -> str:
    schema = keep_to_real_dates(json.loads(text)) | {"x-guidance": _JSON_OPTIONS}
    return json.dumps({"grammars": [{"json_schema": schema}]})


class _TokenizerAdapter:
    """The vocabulary, as llguidance's TokenizerWrapper reads it."""

    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab
        self.eos_token_id = min(vocab.end_tokens)
        self.bos_token_id = None
        self.special_token_ids = sorted(vocab.control_tokens | vocab.end_tokens)
        self.tokens = [vocab.piece(token) for token in range(vocab.size)]

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("text only")  # llguidance tries bytes first, and passes text if that fails
        return self._vocab.tokenize_continuation(text)
