"""Vocabularies of every byte, a few words and a family's own control tokens, of that family's kind."""

from gguf import TokenType

_WORDS = ("\n\n", " the", " is", " a", " in", "What", "Yes", " Yes", "yes", " yes", "No", " No", "no", " no")
_GRID = [(row, column) for row in range(1, 7) for column in range(1, 7)]
_CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_SLICES = ["<image>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>"]
_LLAMA_3 = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
MLLAMA_TAGS = [*_LLAMA_3, "<|image|>"]


def _steps(spell):
    """Each word's beginnings, with the two pieces that merge into each."""
    spelled = ["".join(map(spell, word)) for word in _WORDS]
    return {
        word[:end]: f"{word[: end - 1]} {word[end - 1]}"
        for word in spelled
        for end in range(2, len(word) + 1)
    }


def _finish(model, kinds, bos, eos, add_bos, /, **settings):
    tokens = list(kinds)
    settings |= {"tokens": tokens, "token_type": [int(kind) for kind in kinds.values()]}
    settings |= {
        "bos_token_id": tokens.index(bos),
        "eos_token_id": tokens.index(eos),
        "add_bos_token": add_bos,
    }
    model.set("tokenizer.ggml", settings)


def _byte_pairs(model, pre, controls, bos, eos, *, add_bos=False):
    # Byte-level BPE spells each byte that does not print as a character from U+0100 on.
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    letters = [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    steps = _steps(lambda character: letters[ord(character)])
    kinds = dict.fromkeys([*letters, *steps], TokenType.NORMAL) | dict.fromkeys(controls, TokenType.CONTROL)
    _finish(model, kinds, bos, eos, add_bos, model="gpt2", pre=pre, merges=list(steps.values()))


def _pieces(model, controls, bos, eos, *, kind="llama", space_prefix=False):
    steps = _steps(lambda character: character.replace(" ", "\u2581"))
    kinds = {"<unk>": TokenType.UNKNOWN} | dict.fromkeys(controls, TokenType.CONTROL)
    kinds |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    kinds |= dict.fromkeys(["\u2581", *map(chr, range(33, 127)), *steps], TokenType.NORMAL)
    settings = {"model": kind, "add_space_prefix": space_prefix, "unknown_token_id": 0}
    if kind == "gemma4":
        kinds["\n"] = TokenType.NORMAL
        settings["merges"] = list(steps.values())
    _finish(model, kinds, bos, eos, True, scores=[float(len(token)) for token in kinds], **settings)


def add_tokens(model, kind, spellings):
    """Appends those that the vocabulary lacks. Do this before adding the language model."""
    tokens = model.metadata["tokenizer.ggml.tokens"]
    new = [spelling for spelling in dict.fromkeys(spellings) if spelling not in tokens]
    tokens += new
    model.metadata["tokenizer.ggml.token_type"] += [int(kind)] * len(new)
    model.metadata.get("tokenizer.ggml.scores", []).extend([0.0] * len(new))


def smollm(model):
    _byte_pairs(model, "smollm", _CHATML, "<|im_start|>", "<|im_end|>")


def smolvlm(model):
    tags = ["<global-img>", "<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    tags += [f"<row_{row}_col_{column}>" for row, column in _GRID]
    _byte_pairs(model, "smollm", _CHATML + tags, "<|im_start|>", "<end_of_utterance>")


def docling(model):
    smolvlm(model)
    add_tokens(model, TokenType.CONTROL, ["<doctag>", "</doctag>", "<text>", "</text>"])


def qwen(model):
    tags = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    _byte_pairs(model, "qwen2", _CHATML + tags, "<|endoftext|>", "<|im_end|>")


def minicpm_qwen(model):
    _byte_pairs(model, "qwen2", _CHATML + _SLICES, "<|im_start|>", "<|im_end|>")


def minicpm_llama3(model):
    _byte_pairs(model, "llama-bpe", _LLAMA_3 + _SLICES[:4], *_LLAMA_3[:2], add_bos=True)


def mllama(model):
    _byte_pairs(model, "llama-bpe", MLLAMA_TAGS, "<|begin_of_text|>", "<|eot_id|>", add_bos=True)


def lfm2(model):
    tags = ["<|startoftext|>", "<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
    tags += [f"<|img_row_{row}_col_{column}|>" for row, column in _GRID]
    _byte_pairs(model, "lfm2", _CHATML + tags, "<|startoftext|>", "<|im_end|>", add_bos=True)


def internvl(model):
    _byte_pairs(model, "qwen2", [*_CHATML, "<img>", "</img>"], "<|endoftext|>", "<|im_end|>")


def llama2(model):
    _pieces(model, ["<s>", "</s>"], "<s>", "</s>", space_prefix=True)


def gemma3(model):
    tags = ["<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>"]
    _pieces(model, tags, "<bos>", "<eos>")


def gemma4(model):
    tags = ["<eos>", "<bos>", "<|turn>", "<turn|>", "<|image>", "<image|>", "<|image|>"]
    _pieces(model, tags, "<bos>", "<eos>", kind="gemma4")
