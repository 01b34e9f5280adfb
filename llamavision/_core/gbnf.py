"""Finds the usual mistakes in a GBNF grammar. llama.cpp prints them to stderr, and returns no message."""

import re
from typing import NoReturn

from llamavision.errors import PromptError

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


def check_gbnf(source: str) -> None:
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
