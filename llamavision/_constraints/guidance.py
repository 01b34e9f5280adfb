"""Starts llguidance's matchers, and raises the errors that they only record."""

import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from llamavision._constraints.schemas.tightening import for_llguidance
from llamavision.errors import PromptError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# `coerce_one_of` and `lenient` stay off, as they would weaken the schema.
_JSON_OPTIONS = {
    "whitespace_flexible": True,
    "item_separator": ",",
    "key_separator": ":",
    "coerce_one_of": False,
    "lenient": False,
}
# These are cut from llguidance's errors: advice on an option that callers cannot set, and a stack trace.
_OF_NO_USE = re.compile(r" (Enable 'coerce_one_of'|<backtrace>).*")


def json_grammar(schema: dict[str, Any], **options: object) -> dict[str, Any]:
    return {"json_schema": for_llguidance(schema) | {"x-guidance": _JSON_OPTIONS | options}}


def new_tokenizer(
    pieces: list[bytes], end: int, special: Iterable[int], tokenize: Callable[[Any], list[int]]
) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    class Adapter:
        tokens, special_token_ids = pieces, sorted(special)
        bos_token_id, eos_token_id = None, end
        __call__ = staticmethod(tokenize)

    return LLTokenizer(TokenizerWrapper(Adapter()))


def new_matcher(tokenizer: "LLTokenizer", grammar: str, subject: str) -> "LLMatcher":
    """`subject` is what an error calls the grammar."""
    from llguidance import LLMatcher

    refusal = f"{subject} cannot be enforced:"
    try:
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
    except ValueError as error:
        raise PromptError(f"{refusal} {error}") from error
    # A warning means that some part would be ignored.
    if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
        problem = _OF_NO_USE.sub("", " ".join(" ".join(problems).split()))
        raise PromptError(f"{refusal} {problem:.500}")
    matcher.compute_bitmask()
    if matcher.is_error():
        raise PromptError(f"{refusal} nothing matches it, or it is too complex.")
    return matcher


def check_matcher(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        # The error's later lines quote the reply so far, which must stay out of errors and logs.
        raise PromptError(f"The constraint cannot be followed: {matcher.get_error().splitlines()[0]}")
