"""Makes model files: converts a checkpoint, or quantises a model."""

from typing import Literal

from llamavision._families import check_files
from llamavision._store.convert.checkpoint import Checkpoint
from llamavision._store.convert.conversion import DEFAULT_QUANT, convert_to_folder
from llamavision._store.convert.quantization import check_quant, quantize_to_folder
from llamavision._store.hub.address import Address, check_text
from llamavision._store.model_files import ModelFiles
from llamavision._store.paths import StrPath, absolute
from llamavision._store.resolve import find_files, parse_projector
from llamavision.errors import ModelError


class _Default(str):
    """An argument's default, which can be told from the same text passed by a caller."""


_DEFAULT_QUANT = _Default(DEFAULT_QUANT)


def convert(
    source: StrPath, out_dir: StrPath, *, quant: str = _DEFAULT_QUANT, progress: bool = True
) -> ModelFiles:
    """Converts a checkpoint, in a folder or on the hub, to GGUF files in `out_dir`.

    The type is `quant`, or a tag such as `":F16"` on `source`; if both are given, they must agree. The
    projector is F16, unless the type is BF16 or F32. SmolVLM and SmolLM need nothing more; other
    architectures need the `convert` extra.

    A PEFT LoRA folder gives one file, the result's `model`, for `load(lora=...)`.
    """
    address, folder = Address.parse(source), absolute(check_text("out_dir", out_dir))
    quant = _choose_quant(address.tag, quant)
    return address.with_source(
        lambda found: convert_to_folder(Checkpoint(found, progress), folder, quant, check_files)
    )


def quantize(
    source: StrPath,
    out_dir: StrPath,
    *,
    quant: str = "Q4_K_M",
    mmproj: StrPath | Literal[False] | None = None,
    progress: bool = True,
) -> ModelFiles:
    """Writes a model in another type to `out_dir`, with a copy of its projector.

    A tag such as `":F16"` on `source` chooses the file to read, and `quant` is the type to write.
    """
    folder, quant = absolute(check_text("out_dir", out_dir)), check_quant(quant, f32=False)
    files = find_files(Address.parse(source), parse_projector(mmproj), "F16", progress)
    return quantize_to_folder(*check_files(files), folder, quant, progress)


def _choose_quant(tag: str | None, quant: str) -> str:
    if tag and quant and not isinstance(quant, _Default) and check_quant(quant) != tag.upper():
        raise ModelError(f"The source's name asks for {tag}, and quant for {quant}. Name the type once.")
    return check_quant(tag or quant)
