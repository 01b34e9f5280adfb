"""Follows a constraint token by token: llguidance for JSON Schema and regexes, llama.cpp for GBNF."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from llamavision._constraints.call_matcher import CallMatcher, TokenTable
from llamavision._constraints.guidance import check_matcher, json_grammar, new_matcher, new_tokenizer
from llamavision._constraints.source import CallSource, Constraint, ConstraintSource, TokenMask
from llamavision._core import Grammar, Vocab
from llamavision._threads import cached_property
from llamavision.errors import PromptError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# Unlimited whitespace would let a model pad its answer for ever.
_JSON_WHITESPACE = "[ ]?"
# This is about as much text as a draft holds.
_MAX_FORCED_BYTES = 128
# Looking much further ahead than this uses up the limits of a matcher and of its copies. After a longer
# stretch of forced text, the matcher is therefore rebuilt, and stops looking ahead.
_MAX_SAFE_FORCED_BYTES = 4096


class Matchers:
    """Compiles constraints for one vocabulary. Nothing bounds the time or memory that they take."""

    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab

    @cached_property
    def tokenizer(self) -> "LLTokenizer":
        vocab = self._vocab
        pieces = [vocab.piece(token) for token in range(vocab.size)]
        special = vocab.control_tokens | vocab.end_tokens
        return new_tokenizer(pieces, min(vocab.end_tokens), special, self._tokenize)

    @cached_property
    def token_table(self) -> TokenTable:
        return TokenTable(self._vocab)

    def prepare(self, kind: str) -> None:
        """Builds what all constraints of a kind share, so that workers that are forked later inherit it."""
        if kind != "grammar":
            _ = self.token_table if kind == CallSource.kind else self.tokenizer

    def compile(self, source: ConstraintSource | CallSource, looks_ahead: bool) -> Constraint:
        if isinstance(source, CallSource):
            return CallMatcher(self.token_table, source)
        if source.kind == "grammar":
            return _GbnfMatcher(self._vocab, source.text)
        return _GuidanceMatcher(self._vocab, self.tokenizer, source, looks_ahead)

    def _tokenize(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("text only")  # llguidance tries bytes first, and passes text if that fails
        return self._vocab.tokenize_continuation(text)


class _GbnfMatcher:
    call_text = b""

    def __init__(self, vocab: Vocab, text: str) -> None:
        self._vocab = vocab
        self._grammar = Grammar(vocab, text)
        self.forced_tokens: Sequence[int] = ()  # llama.cpp could tell only by masking the whole vocabulary

    def try_accept(self, token: int) -> bool:
        if (is_allowed := self._grammar.allows(token)) and token not in self._vocab.end_tokens:
            self._grammar.accept(token)
        return is_allowed

    def allowed_tokens(self, likeliest: Sequence[int]) -> TokenMask:
        self._grammar.mask(logits := np.zeros(self._vocab.size, np.float32))
        return np.isfinite(logits)


class _GuidanceMatcher:
    call_text = b""

    def __init__(
        self, vocab: Vocab, tokenizer: "LLTokenizer", source: ConstraintSource, looks_ahead: bool
    ) -> None:
        from llguidance import LLMatcher

        subject = f"The {source.kind}"
        try:
            to_grammar = LLMatcher.grammar_from_regex if source.kind == "regex" else _grammar_from_schema
            self._new_matcher = partial(new_matcher, tokenizer, to_grammar(source.text), subject)
        except (ValueError, RecursionError) as error:
            raise PromptError(f"{subject} cannot be enforced: {error}") from error
        self._vocab = vocab
        self._matcher = self._new_matcher()
        self._looks_ahead = looks_ahead
        self._accepted: list[int] = []
        self.forced_tokens: Sequence[int] = ()

    def try_accept(self, token: int) -> bool:
        if token in self._vocab.end_tokens:
            return self._matcher.is_accepting()
        if is_allowed := self._matcher.validate_tokens([token]) == 1:
            self._matcher.consume_token(token)
            self._accepted.append(token)
        check_matcher(self._matcher)
        self.forced_tokens = self._look_ahead() if is_allowed and self._looks_ahead else ()
        return is_allowed

    def allowed_tokens(self, likeliest: Sequence[int]) -> TokenMask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        check_matcher(self._matcher)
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


def _grammar_from_schema(text: str) -> str:
    return json.dumps({"grammars": [json_grammar(json.loads(text), whitespace_pattern=_JSON_WHITESPACE)]})
