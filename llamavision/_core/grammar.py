"""llama.cpp's grammar sampler, and a check for the usual mistakes in a GBNF grammar."""

import re
from typing import NoReturn

import numpy as np

from llamavision._core.context import Floats
from llamavision._core.logs import last_error, native_call
from llamavision._core.native import Handle, ffi, lib
from llamavision._core.vocab import Vocab, encode_text
from llamavision.errors import ModelError, PromptError

# llama.cpp treats a higher limit as unlimited.
_MAX_REPEATS = 2000

_ESCAPE = r"""\\(?:[trn\\"\[\]-]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})"""
_TOKEN = re.compile(
    rf"""(?P<blank>[ \t]+|\#[^\r\n]*) | (?P<newline>[\r\n])
    | (?P<rule>[a-zA-Z0-9-]+)[ \t]*::= | (?P<name>[a-zA-Z0-9-]+)
    | "(?:[^"\\]|{_ESCAPE})*" | \[(?:[^]\\]|{_ESCAPE})*] | !?<[^>]*> | [()|.*+?]
    | \{{\s*[0-9]+\s*(?:,\s*(?P<limit>[0-9]*)\s*)?}}
    | (?P<stray>.)""",
    re.VERBOSE,
)


class Grammar(Handle):
    """A GBNF grammar, for one thread. Accepting a token that it does not allow can abort the process."""

    def __init__(self, vocab: Vocab, source: str) -> None:
        if not source.strip() or "\0" in source:
            raise PromptError("The grammar is empty, or holds a NUL character.")
        check_gbnf(source)
        model, pointer = vocab.pointers()
        with native_call():
            if not (grammar := lib.lv_grammar_new(pointer, encode_text(source))):
                raise _grammar_error("is not valid GBNF")
        super().__init__(grammar, lib.llama_sampler_free, model)

    def accept(self, token: int) -> None:
        if not lib.lv_sampler_accept(self.pointer, token):
            raise ModelError(f"The sampler refused token {token}: {last_error()}")

    def allows(self, token: int) -> bool:
        logit = np.zeros(1, np.float32)
        self.mask(logit, token)
        return bool(logit[0] == 0)

    def mask(self, logits: Floats, first: int = 0) -> None:
        if not lib.lv_sampler_mask(self.pointer, ffi.from_buffer("float[]", logits), len(logits), first):
            raise _grammar_error("cannot be followed")


def _grammar_error(problem: str) -> PromptError:
    if "bad_alloc" in (cause := last_error()):
        return PromptError(
            "The grammar is too costly to enforce: it ran out of memory. The usual cause is left recursion."
        )
    return PromptError(f"The grammar {problem}: {cause}")


def check_gbnf(source: str) -> None:
    """Raises PromptError for the usual mistakes, which llama.cpp would only print to stderr."""

    def refuse(token: re.Match[str], problem: str) -> NoReturn:
        line, rest = source.count("\n", 0, token.start()) + 1, source[token.start() :].partition("\n")[0]
        raise PromptError(f"The grammar is not valid GBNF: {problem}, on line {line} at {rest[:40]!r}.")

    defined, used = set(), []
    opened: list[re.Match[str]] = []
    between_rules, may_break = True, False
    for token in _TOKEN.finditer(source):
        if token["blank"] or token["newline"]:
            between_rules |= bool(token["newline"]) and not may_break and not opened
            continue
        if between_rules and not token["rule"]:
            refuse(
                token, "expected `name ::=` (a rule goes on past its line only after | or inside brackets)"
            )
        if token["rule"] and not between_rules:
            refuse(token, "the rule before this one is unfinished")
        if token["stray"] or (token[0] == ")" and not opened):
            refuse(token, "a stray character, an unknown escape or something left open")
        if float(token["limit"] or 0) > _MAX_REPEATS:
            refuse(token, f"it cannot count beyond {_MAX_REPEATS:,} repeats (a regex can)")
        between_rules, may_break = False, bool(token["rule"]) or token[0] == "|"
        if token["rule"]:
            defined.add(token["rule"])
        elif token["name"]:
            used.append(token)
        elif token[0] == "(":
            opened.append(token)
        elif token[0] == ")":
            opened.pop()

    if opened:
        refuse(opened[-1], "a bracket is not closed")
    for token in used:
        if token["name"] not in defined:
            refuse(token, f"the rule {token['name']!r:.60} is not defined")
