"""Tiny models whose weights make them write a script: each token decides the next."""

from itertools import pairwise

import numpy as np
from gguf import TokenType

from tests.tiny import FAMILIES, language, templates, vocabulary
from tests.tiny.files import Gguf, write_pair

END = "<|im_end|>"
CONTROLS = ["<|box|>", "<|box_start|>", "<|box_end|>", "<|object_ref_start|>", "<|object_ref_end|>"]
ANSWER = ["It", " is", "<|box|>", " wet", END]
# From inside an open block. A prompt that closes the block ends in "\n\n", and so gets only the answer.
REASONED = ["Let", " me", " see", ".\n", "</think>", "\n\n", *ANSWER]
LOOP = ["Again", " and", " again", ". ", "Again"]
# What follows "<tool_call>" in two calls; the same as names and arguments; and their tools.
CALLS = ['\n{"name": "', "weather", '", "arguments": {"city": "', "Zür", "ich", '"}}\n</tool_call>']
CALLS += ['\n<tool_call>\n{"name": "look", ', '"arguments": {"zoom": 2', "}}\n</tool_call>", END]
BOTH = [("weather", {"city": "Zürich"}), ("look", {"zoom": 2})]
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
LOOK = {"name": "look", "parameters": {"type": "object", "properties": {"zoom": {"type": "integer"}}}}


def write_scripted(
    folder,
    script,
    *detours,
    template=templates.THINKING,
    tags=("<think>", "</think>"),
    doctags=False,
    family="qwen2-vl",
):
    """The model starts on `script` after any token that is not in it. `detours` are further runs of tokens.

    CONTROLS are control tokens, and `tags` are user-defined. The script's other words become plain tokens.
    With `doctags` it is a document model, with 32 px tiles. With no template it has its family's.
    """
    add_language, add_vocabulary, own_template, add_vision = FAMILIES["smolvlm-fast" if doctags else family]
    model, projector = Gguf([0, 0]), Gguf([0, 1])
    (vocabulary.docling if doctags else add_vocabulary)(model)
    spell = (
        _spell
        if model.metadata["tokenizer.ggml.model"] == "gpt2"
        else lambda word: word.replace(" ", "\u2581")
    )
    runs = [list(map(spell, run)) for run in (script, *detours)]
    vocabulary.add_tokens(
        model, TokenType.CONTROL, [one for one in CONTROLS if one in script or one == "<|box|>"]
    )
    vocabulary.add_tokens(model, TokenType.USER_DEFINED, tags)
    vocabulary.add_tokens(model, TokenType.NORMAL, [word for run in runs for word in run])
    add_language(model)
    add_vision(projector, language.WIDTH)
    model.metadata["tokenizer.chat_template"] = own_template if doctags else template or own_template

    # The layers add nothing, so the output sees only the last token, as one dimension of its own.
    model.tensors["output.weight"] = model.tensors["token_embd.weight"].copy()
    for name, tensor in model.tensors.items():
        if any(part in name for part in ("token_embd", "output.", "ffn_down", "ssm_out")):
            tensor[:] = 0
    tokens = model.metadata["tokenizer.ggml.tokens"]
    steps = {None: runs[0][0]} | {word: following for run in runs for word, following in pairwise(run)}
    dimensions = np.zeros(len(tokens), int)
    for dimension, (word, following) in enumerate(steps.items()):
        if word is not None:
            dimensions[tokens.index(word)] = dimension
        model.tensors["output.weight"][tokens.index(following), dimension] = 2
    model.tensors["token_embd.weight"][np.arange(len(tokens)), dimensions] = 1
    folder.mkdir(parents=True, exist_ok=True)
    return write_pair(folder, model, projector)


def _spell(word):
    """As byte-level BPE does."""
    return word.encode().decode("latin-1").translate({byte: 256 + byte for byte in b" \t\n"})
