"""One record for each model family. To add a family, write its module here and list it below."""

import re

from llamavision._families import (
    deepseek_ocr,
    gemma,
    internvl,
    lfm,
    llava,
    minicpm,
    mllama,
    pixtral,
    qwen,
    smolvlm,
)
from llamavision._families.family import Family
from llamavision._families.projector import check_projector
from llamavision._gguf.checks import check_gguf_pair
from llamavision._gguf.header import GgufHeader
from llamavision._gguf.model_files import ModelFiles

# A chat template that fits several formats of tool calls gets the first, so LFM's variant follows Qwen's.
_MODULES = (deepseek_ocr, gemma, internvl, llava, minicpm, mllama, pixtral, qwen, lfm, smolvlm)
FAMILIES = [family for module in _MODULES for family in module.FAMILIES]
# These take the general path, with one restriction each.
FAMILIES += [
    Family("hunyuanvl", numbers_images=True),
    Family("deepseek4v", unsupported="its image embeddings depend on their place in the prompt"),
]
TOOL_FORMATS = tuple(dict.fromkeys(form for family in FAMILIES for form in family.tool_formats))
POINTING_MODELS = (
    "qwen3-vl-2b, qwen2.5-vl-3b, qwen2-vl-2b or gemma-4-e2b, or granite-docling for the parts of a page"
)


def find_family(model: GgufHeader, mmproj: GgufHeader) -> Family:
    """A projector that has no record takes the general path."""
    kind = mmproj.metadata.get("clip.projector_type") or mmproj.metadata.get(
        "clip.vision.projector_type", mmproj.architecture
    )
    tokens = model.metadata.get("tokenizer.ggml.tokens", ())
    matches = (one for one in FAMILIES if one.projector_type == kind and one.matches(mmproj.metadata))
    return next(
        (one for one in matches if not one.vocabulary_token or one.vocabulary_token in tokens), Family(kind)
    )


def check_files(files: ModelFiles) -> tuple[GgufHeader, GgufHeader | None]:
    """Raises ModelError for bad files. Returns the headers of the model's first shard and the projector."""
    model, mmproj = check_gguf_pair(files.model, files.mmproj)
    for family in FAMILIES:
        for pattern, check in family.architectures.items():
            if re.fullmatch(pattern, model.architecture):
                check(model)
    if mmproj and (spec := find_family(model, mmproj).projector):
        check_projector(mmproj, spec, model)
    return model, mmproj
