"""Refuses model files that would abort the core, or load as garbage."""

import re

from llamavision._store.files import ModelFiles
from llamavision._store.header import GgufHeader, read_header
from llamavision.errors import ModelError

_LLAMA_VISION = re.compile(
    r"^mllama$|llama[-_ ]?3[._]2[-_ ](11|90)b[-_ ]vision|llama[-_ ]?3[._]2[-_ ]vision", re.I
)


def refuse_llama_vision(name: str) -> None:
    """`name` is an architecture, or the name of a repository."""
    if _LLAMA_VISION.search(name):
        raise ModelError(
            "llama.cpp cannot run Llama 3.2 Vision (mllama). "
            "Try 'qwen2.5-vl-7b', 'gemma-3-4b' or 'minicpm-v-2.6' instead."
        )


def check_files(files: ModelFiles) -> tuple[GgufHeader, GgufHeader | None]:
    return read_header(files.model), None if files.mmproj is None else read_header(files.mmproj)
