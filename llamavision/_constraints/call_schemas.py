"""llguidance's grammar for what `call_grammar.py` writes: a tool's name, then JSON that fits its schema."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from llamavision._constraints.call_grammar import VALUE_END
from llamavision._constraints.guidance import json_grammar, new_matcher
from llamavision._constraints.schemas.tightening import Schema, subschemas
from llamavision._constraints.source import CallSource
from llamavision.errors import PromptError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# A rule's parameter has a bit for each key that has been written.
_MAX_UNORDERED_KEYS = 64
_DEFINITIONS = ("$defs", "definitions")
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "title", "description", "$schema"}


def compile_calls(tokenizer: "LLTokenizer", source: CallSource) -> "LLMatcher":
    hook = _sort_keys if source.format.sorts_keys else None
    schemas = {name: json.loads(text, object_hook=hook) for name, text in source.schemas.items()}
    unordered = {name for name, schema in schemas.items() if _is_plain_object(schema)}
    with suppress(PromptError):
        return new_matcher(tokenizer, _grammar(schemas, unordered), "The tools")
    # Find the tool at fault. If only an optional key of it cannot be written, the schema's order still works.
    for name, schema in schemas.items():
        subject = f"The schema of the tool {name!r}"
        new_matcher(tokenizer, _grammar({name: schema}, set()), subject)
        try:
            new_matcher(tokenizer, _grammar({name: schema}, unordered), subject)
        except PromptError:
            unordered.discard(name)
    return new_matcher(tokenizer, _grammar(schemas, unordered), "The tools")


def _grammar(schemas: dict[str, Schema], unordered: set[str]) -> str:
    """Each schema is a grammar of its own, so that its references stay within it."""
    calls: list[str] = []
    rules: list[str] = []
    parts: dict[str, Schema] = {}
    for number, (name, schema) in enumerate(schemas.items()):
        rule = f"tool{number}"
        if name in unordered:
            calls.append(_literal(name + "\n{") + f" {rule}::0")
            rules.append(_in_any_order(rule, schema, parts))
        else:
            calls.append(_literal(name + "\n") + f" @{rule}")
            parts[rule] = schema
    lark = "\n".join([f'start: (({" | ".join(calls)}) "\\n")+', *rules])
    # Unless it is allowed, a model that begins \u00fc could go on only to a control character.
    options = {"whitespace_pattern": VALUE_END.decode(), "json_allow_general_unicode_escapes": True}
    grammars = [{"name": name, **json_grammar(part, **options)} for name, part in parts.items()]
    return json.dumps({"grammars": [{"lark_grammar": lark}, *grammars]})


def _in_any_order(rule: str, schema: Schema, parts: dict[str, Schema]) -> str:
    """A rule for the rest of an object. It adds the schemas of its values to `parts`.

    llguidance keeps to the schema's order, so a model that began with a later key would lose earlier ones.
    """
    properties, required = schema["properties"], set(schema.get("required", ()))
    definitions = {word: schema[word] for word in _DEFINITIONS if word in schema}
    options = ['"}"' + (f" %if is_ones([0:{len(required)}])" if required else "")]
    for bit, key in enumerate(sorted(properties, key=lambda key: key not in required)):
        name, value = f"{rule}_{bit}", properties[key]
        has_references = any("$ref" in part for part in subschemas(value))
        parts[name] = {"allOf": [value]} | (definitions if has_references else {})
        member = f"{_literal(key)}:"
        rest = f"@{name} {_literal(VALUE_END.decode())} {rule}::set_bit({bit})"
        options.append(f"{_literal(member)} {rest} %if is_zeros(_)")
        options.append(f"{_literal(',' + member)} {rest} %if and(bit_clear({bit}), not(is_zeros(_)))")
    return f"{rule}::_ : " + "\n| ".join(options)


def _is_plain_object(schema: Schema) -> bool:
    """Whether each of its values can be checked on its own."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return False
    starts = tuple(f"#/{word}/" for word in _DEFINITIONS)
    return (
        1 < len(properties) <= _MAX_UNORDERED_KEYS
        and schema.keys() <= _PLAIN_OBJECT.union(_DEFINITIONS)
        and schema.get("additionalProperties") is False
        and all(isinstance(key, str) and key in properties for key in required)
        and all(str(part["$ref"]).startswith(starts) for part in subschemas(schema) if "$ref" in part)
    )


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _sort_keys(members: dict[str, Any]) -> dict[str, Any]:
    return {key: members[key] for key in sorted(members, key=str.lower)}
