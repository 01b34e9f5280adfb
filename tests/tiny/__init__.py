"""Tiny models with random weights and each family's real geometry, for running through the real core.

Their logits depend on every token, position and pixel. Control tokens score 0 where the others spread
widely, so a greedy reply never ends by itself (except in "minicpm", whose output weights are tied).
"""

from functools import partial
from pathlib import Path

from tests.tiny import language, mllama, templates, vision, vocabulary
from tests.tiny.files import Gguf

# A family: its language model, vocabulary, chat template and projector.
FAMILIES = {
    "text": (language.llama, vocabulary.smollm, templates.CHATML, None),
    "minicpm": (partial(language.minicpm, tied=True), vocabulary.llama2, templates.MINICPM, None),
    "minicpm-untied": (partial(language.minicpm, tied=False), vocabulary.llama2, templates.MINICPM, None),
    "smolvlm": (language.llama, vocabulary.smolvlm, templates.SMOLVLM, vision.idefics3),
    # 32 px tiles of 4 rows each, up to 128 px: about a millisecond a request.
    "smolvlm-fast": (
        language.llama,
        vocabulary.smolvlm,
        templates.SMOLVLM,
        partial(vision.idefics3, size=32, patch=8, merge=2),
    ),
    # The 2.2B models, whose tiles are 384 px and 81 rows.
    "smolvlm2": (
        language.llama,
        vocabulary.smolvlm,
        templates.SMOLVLM,
        partial(vision.idefics3, size=384, patch=14, merge=3),
    ),
    "llava-1.5": (partial(language.llama2, context=4096), vocabulary.llama2, None, vision.llava),
    "llava-1.6": (partial(language.llama2, context=4096), vocabulary.llama2, None, vision.llava_next),
    "llava-1.6-mistral": (language.llama, vocabulary.llama2, templates.MISTRAL, vision.llava_next),
    "mobilevlm": (partial(language.llama2, context=2048), vocabulary.llama2, None, vision.ldp),
    "mobilevlm-v2": (partial(language.llama2, context=2048), vocabulary.llama2, None, vision.ldp2),
    "minicpm-v-2.5": (
        partial(language.llama, width=128),
        vocabulary.minicpm_llama3,
        templates.LLAMA3,
        partial(vision.resampler, version=2, queries=96),
    ),
    "minicpm-v-2.6": (
        partial(language.qwen2, width=128),
        vocabulary.minicpm_qwen,
        templates.CHATML,
        partial(vision.resampler, version=3, queries=64),
    ),
    "qwen2-vl": (language.qwen2_vl, vocabulary.qwen, templates.QWEN_VL, vision.qwen2),
    "qwen2.5-vl": (language.qwen2_vl, vocabulary.qwen, templates.QWEN_VL, vision.qwen25),
    "qwen3-vl": (language.qwen3_vl, vocabulary.qwen, templates.QWEN_VL, vision.qwen3),
    "gemma3": (language.gemma3, vocabulary.gemma3, templates.GEMMA3, vision.gemma3),
    "gemma4": (language.gemma4, vocabulary.gemma4, templates.GEMMA4, vision.gemma4),
    # Qwen3.5: recurrent layers between the attention layers, and M-RoPE.
    "hybrid": (language.qwen35, vocabulary.qwen, templates.QWEN_VL, partial(vision.qwen3, deepstack=False)),
    "experts": (language.qwen35_experts, vocabulary.qwen, templates.QWEN_VL, None),
    # Llama 3.2 Vision, with tiles of 56 px: some layers attend to the picture, and the others to the text.
    "mllama": (mllama.add_language, vocabulary.mllama, templates.MLLAMA, mllama.add_vision),
    # Projectors that take the general path. LFM2 has hybrid memory too.
    "lfm2-vl": (language.lfm2, vocabulary.lfm2, templates.LFM2, vision.lfm2),
    "internvl": (language.qwen2, vocabulary.internvl, templates.CHATML, vision.internvl),
}


def build_family(name, *, seed=0):
    """The family's model and projector (or None) as `Gguf`s, for a test to alter before it writes them."""
    add_language, add_vocabulary, template, add_vision = FAMILIES[name]
    model = Gguf([seed, 0])
    model.metadata["general.name"] = f"tiny {name}"
    add_vocabulary(model)
    add_language(model)
    if template:
        model.metadata["tokenizer.chat_template"] = template
    if add_vision is None:
        return model, None
    projector = Gguf([seed, 1])
    add_vision(projector, len(model.tensors["token_embd.weight"][0]))
    return model, projector


def write_family(name, folder, *, dtype="F32", seed=0):
    """Write the family's files in `folder`, and return the model's path and the projector's (or None)."""
    model, projector = build_family(name, seed=seed)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    return (
        model.write(folder / f"{name}-{dtype}.gguf", dtype),
        projector and projector.write(folder / f"mmproj-{name}-{dtype}.gguf", dtype),
    )
