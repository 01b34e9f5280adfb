"""Finds, downloads, converts and checks model files."""

from llamavision._store.files import ModelFiles
from llamavision._store.gguf.checks import check_files
from llamavision._store.gguf.header import GgufHeader, read_header
from llamavision._store.hub.aliases import ALIASES, DEFAULT_MODEL
from llamavision._store.resolve import convert, download, quantize

__all__ = [
    "ALIASES",
    "DEFAULT_MODEL",
    "GgufHeader",
    "ModelFiles",
    "check_files",
    "convert",
    "download",
    "quantize",
    "read_header",
]
