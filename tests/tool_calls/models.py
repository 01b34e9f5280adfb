"""Tiny models with each format's real chat template and special tokens, and ways to make them call."""

import json
from dataclasses import dataclass

from gguf import TokenType

from tests.real_templates import real_template
from tests.tiny import FAMILIES, language, vocabulary
from tests.tiny.files import Gguf, write_pair

_QWEN_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
_GEMMA_TAGS = ["<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>', "<|tool>"]
_GEMMA_TAGS += ["<tool|>", "<|channel>", "<channel|>"]
_LFM_TAGS = [f"<|tool_{part}_{end}|>" for part in ("call", "list", "response") for end in ("start", "end")]


@dataclass(frozen=True)
class Kind:
    family: str
    template: str | None  # None is the tiny family's own, which has no tools
    tags: list[str]
    tag_type: TokenType = TokenType.USER_DEFINED
    # How its template spells what the format reads in two ways.
    spellings: str = "tfn"


KINDS = {
    "qwen-json": Kind("qwen3-vl", "Qwen-Qwen3-0.6B", _QWEN_TAGS),
    "qwen-xml": Kind("hybrid", "Qwen3.5-4B", _QWEN_TAGS, spellings="TFN"),
    "gemma-4": Kind("gemma4", "google-gemma-4-31B-it", _GEMMA_TAGS, spellings="tfN"),
    "lfm2": Kind("lfm2-vl", "LFM2-8B-A1B", _LFM_TAGS, TokenType.CONTROL, 'TFN"'),
    "lfm2.5": Kind("lfm2-vl", "LFM2.5-VL", _LFM_TAGS, TokenType.CONTROL, 'TFN"'),
    "lfm3": Kind("lfm2-vl", "LFM3", _QWEN_TAGS),
    "general": Kind("qwen2-vl", None, []),
}


def write_model(name, folder):
    kind = KINDS[name]
    add_language, add_vocabulary, template, add_vision = FAMILIES[kind.family]
    model, projector = Gguf([0, 0]), Gguf([0, 1])
    add_vocabulary(model)
    vocabulary.add_tokens(model, kind.tag_type, kind.tags)
    add_language(model)
    add_vision(projector, language.WIDTH)
    model.metadata["tokenizer.chat_template"] = real_template(kind.template) if kind.template else template
    return write_pair(folder, model, projector)


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": "", "parameters": parameters}}


def tool_that_takes(name, arguments):
    """Its schema allows just these arguments."""
    return tool(name, **{key: {"const": value} for key, value in arguments.items()})


def result(call, content):
    return {"role": "tool", "tool_call_id": call.id, "content": content}


def after_calls(calls, *contents, text=None):
    """A question, an answer with these calls, and their results."""
    answer = {"role": "assistant", "content": text, "tool_calls": calls}
    return [{"role": "user", "content": "Well?"}, answer, *map(result, calls, contents)]


def call_lines(*calls):
    """What the constraint gives for calls, each a name and its arguments."""
    return "".join(
        f"{name}\n{json.dumps(given, separators=(',', ':'), ensure_ascii=False)}\n" for name, given in calls
    )
