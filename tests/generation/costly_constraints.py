"""Constraints that take vast time or memory: some known ones, and random ones of any size."""

import math

from llamavision._constraints.source import MAX_CHARACTERS, MAX_PATTERN_PROPERTIES
from tests.generation.random_schemas import random_schema


def pattern_properties(count):
    patterns = {f"^key{number}_[a-z]+$": {"type": "integer"} for number in range(count)}
    return {"type": "object", "patternProperties": patterns}


KNOWN = {
    "optional letters": {"schema": {"type": "string", "pattern": "a?" * 50_000}},
    "pattern properties": {"schema": pattern_properties(1000)},
    "repeats of nothing": {"grammar": 'root ::= ([a-z]* " "?){0,200}'},
    "hidden left recursion": {"grammar": 'root ::= ws root "," [0-9] | [0-9]\nws ::= " "*'},
}


def _nested(depth, wrap):
    schema = {"type": "boolean"}
    for _ in range(depth):
        schema = wrap(schema)
    return schema


def _chain(count):
    links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"type": "null"}}}


def _regex(random, depth=3):
    if not depth:
        return random.choice(["a", "[a-z]", r"\w", r"\d", ".", " ", "(é|猫)", "[ab]"])
    parts = [_regex(random, depth - 1) for _ in range(random.randint(1, 3))]
    repeat = random.choice(["", "?", "*", "+", f"{{{random.randint(0, 3)},{random.choice([5, 200, 5000])}}}"])
    return f"({random.choice(['', '|']).join(parts)}){repeat}"


def _expression(random, rules, depth=2):
    if not depth:
        return random.choice(['"a"', "[a-z]", '" "', '""', "[0-9]", random.choice(rules)])
    parts = [_expression(random, rules, depth - 1) for _ in range(random.randint(1, 3))]
    repeat = random.choice(["", "", "?", "*", "+", f"{{0,{random.choice([3, 200, 2000])}}}"])
    return f"({random.choice([' ', ' | ']).join(parts)}){repeat}"


def _grammar(random, count):
    rules = ["root", *(f"r{i}" for i in range(count - 1))]
    bodies = [_expression(random, rules[:50]) for _ in range(min(count, 50))]
    return "\n".join(f"{rule} ::= {bodies[i % 50]}" for i, rule in enumerate(rules))


def random_constraint(random):
    """Its size is spread evenly, on a log scale, from 1 to ten times the limit."""

    def up_to(limit):
        return int(math.exp(random.uniform(0, math.log(10 * limit))))

    def fitting(characters_each):
        return up_to(MAX_CHARACTERS // characters_each)

    def repeated(text):
        return text * fitting(len(text))

    def properties():
        part = random_schema(random, 2)
        names = [f"p{i}" for i in range(fitting(len(str(part)) + 10))]
        return {
            "type": "object",
            "properties": dict.fromkeys(names, part),
            "required": names[:: random.randint(1, 9)],
        }

    def doubling(keyword):
        return _nested(random.randint(1, 22), lambda part: {keyword: [part, part]})

    schemas = [
        properties,
        lambda: pattern_properties(up_to(MAX_PATTERN_PROPERTIES)),
        lambda: {"enum": [f"value {i}" for i in range(fitting(15))]},
        lambda: {"type": "string", "pattern": repeated(random.choice(["a?", ".*a", _regex(random, 1)]))},
        lambda: {"type": "string", "pattern": _regex(random), "minLength": up_to(10**5)},
        lambda: {"type": "array", "items": random_schema(random, 2), "minItems": up_to(10**8)},
        lambda: {"type": "number", "multipleOf": up_to(10**8) / 7, "maximum": 10.0 ** random.randint(0, 300)},
        lambda: {"allOf": [{"anyOf": [{"minLength": i}, {"pattern": f"{i}"}]} for i in range(up_to(30))]},
        lambda: {"oneOf": [{"const": i} for i in range(fitting(15))]},
        lambda: _nested(up_to(100), lambda part: {"type": "array", "items": part}),
        lambda: doubling(random.choice(["anyOf", "allOf"])),
        lambda: _chain(up_to(400)),
    ]
    regexes = [
        lambda: _regex(random, random.randint(1, 5)),
        lambda: repeated(_regex(random, 1)),
        lambda: "|".join(f"word{i}" for i in range(fitting(10))),
        lambda: f"[ab]*a[ab]{{{up_to(10**5)}}}",
        lambda: "(" * (depth := fitting(3)) + "a" + ")*" * depth,
    ]
    grammars = [
        lambda: _grammar(random, random.randint(1, 6)),
        lambda: _grammar(random, fitting(60)),
        lambda: "root ::= " + repeated(random.choice(['"a"? ', "[a-z]* ", '("a" | [a-z]) '])),
        lambda: "root ::= " + " | ".join(f'"word{i}"' for i in range(fitting(14))),
        lambda: "root ::= " + "(" * (depth := fitting(3)) + '"a"' + ")?" * depth,
        lambda: f'root ::= (([a-z]{{0,{up_to(2000)}}} " "?){{0,{up_to(2000)}}}){{0,{up_to(20)}}}',
    ]
    kind, makers = random.choice([("schema", schemas), ("regex", regexes), ("grammar", grammars)])
    return {kind: random.choice(makers)()}


# A step's cost grows with the square of the repeats. These take minutes, even on a fast processor.
ENDLESS = {"grammar": "root ::= " + "part " * 30 + '\npart ::= ([a-z]* " "?){0,600}'}
