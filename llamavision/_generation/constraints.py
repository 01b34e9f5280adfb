"""Constraints on a reply: llguidance for JSON Schema and regular expressions, llama.cpp for GBNF."""

import json
import threading
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from llamavision._core import Floats, Grammar, Vocab, encode_text
from llamavision._generation.options import GenerationParams
from llamavision._generation.schema_references import check_references
from llamavision._generation.schemas import ReplyParser, parse_schema
from llamavision.errors import PromptError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Unlimited whitespace would let a model pad its answer for ever. The last two would weaken the schema.
_JSON_OPTIONS = {
    "whitespace_flexible": True,
    "whitespace_pattern": "[ ]?",
    "item_separator": ",",
    "key_separator": ":",
    "coerce_one_of": False,
    "lenient": False,
}


class Constraint(Protocol):
    def allows(self, token: int) -> bool: ...

    def mask(self, logits: Floats) -> None:
        """Set the logits of the tokens that cannot come next to minus infinity."""

    def accept(self, token: int) -> None: ...


class ConstraintCompiler:
    """Compiles constraints for one vocabulary."""

    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def compile(self, params: GenerationParams) -> tuple[Constraint | None, ReplyParser | None]:
        """The constraint that the options ask for, and how to parse the reply."""
        if params.schema is None and params.regex is None and params.grammar is None:
            return None, None
        if not self._vocab.end_tokens:
            raise PromptError("This model has no end token, so a constrained reply could never finish.")
        if params.grammar is not None:
            return Grammar(self._vocab, params.grammar), None

        from llguidance import LLMatcher

        if params.regex is not None:
            source = LLMatcher.grammar_from_regex(encode_text(params.regex).decode())
            return self._matcher("regex", source), None
        schema, parse = parse_schema(params.schema)
        try:
            grammar = {"json_schema": schema | {"x-guidance": _JSON_OPTIONS}}
            source = json.dumps({"grammars": [grammar]}, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise PromptError(f"The schema is not JSON: {error}") from error
        check_references(json.loads(source))
        matcher = self._matcher("schema", source)
        json.loads(source, object_hook=_refuse_unenforced)
        return matcher, parse

    def _matcher(self, what: str, source: str) -> Constraint:
        from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = LLTokenizer(TokenizerWrapper(_TokenizerAdapter(self._vocab)))
        try:
            matcher = LLMatcher(self._tokenizer, source, log_level=0)
        except ValueError as error:
            raise PromptError(f"The {what} cannot be enforced: {error}") from error
        # llguidance does not raise for a bad grammar. A warning means that some part would be ignored.
        if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
            raise PromptError(f"The {what} cannot be enforced: {' '.join(' '.join(problems).split()):.500}")
        matcher.compute_bitmask()
        if matcher.is_error():
            raise PromptError(f"The {what} cannot be enforced: nothing matches it, or it is too complex.")
        return _Matcher(matcher, self._vocab)


def _refuse_unenforced(part: dict[str, Any]) -> None:
    """Refuses the keywords that llguidance accepts and then does not enforce."""
    least, required = part.get("minProperties"), part.get("required")
    if isinstance(least, int) and least > max(1, len(required) if isinstance(required, list) else 0):
        raise PromptError("The schema cannot be enforced: a repeated key would count towards minProperties.")
    choices = part["enum"] if isinstance(part.get("enum"), list) else [part.get("const")]
    if any(isinstance(choice, int) and abs(choice) > 2**53 for choice in choices):
        raise PromptError(
            "The schema cannot be enforced: integers beyond 2**53 would be rounded. Use strings."
        )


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


class _Matcher:
    def __init__(self, matcher: "LLMatcher", vocab: Vocab) -> None:
        self._matcher = matcher
        self._end_tokens = vocab.end_tokens

    def allows(self, token: int) -> bool:
        if token in self._end_tokens:
            return self._matcher.is_accepting()
        return self._matcher.validate_tokens([token]) == 1

    def mask(self, logits: Floats) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(np.bool_)
        allowed[list(self._end_tokens)] = self._matcher.is_accepting()
        logits[~allowed] = -np.inf

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            # Its later lines quote the reply so far, which must stay out of errors and logs.
            first_line = self._matcher.get_error().splitlines()[0]
            raise PromptError(f"The constraint cannot be followed: {first_line}")
