"""Writes a checkpoint's weights into a GGUF file, with numpy alone."""

import math
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from llamavision._store.convert.checkpoint import Checkpoint, Weight
from llamavision._store.progress import report
from llamavision.errors import ModelError


class Tensor(NamedTuple):
    """A weight, the name of the type to store it in, and any change to make to its values."""

    weight: Weight
    quant: str
    change: Callable[[NDArray[np.float32]], NDArray[np.float32]] | None = None

    @property
    def stored_type(self) -> gguf.GGMLQuantizationType:
        wanted = gguf.GGMLQuantizationType[self.quant]
        block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
        return gguf.GGMLQuantizationType.F16 if self.weight.shape[-1] % block_size else wanted

    def convert(self) -> NDArray[Any]:
        if self.change:
            return gguf.quantize(self.change(self.weight.read()), self.stored_type)
        stored = bytearray()
        for rows in self.weight.pieces():
            stored += gguf.quantize(rows.read(), self.stored_type).tobytes()
        return np.frombuffer(stored, np.uint8)


@contextmanager
def converting(
    checkpoint: Checkpoint, architecture: str, quant: str, target: Path
) -> Iterator[tuple[gguf.GGUFWriter, Path]]:
    """Yields a writer for `target`, which is in a scratch folder, and the checkpoint's folder."""
    folder = checkpoint.fetch_as_utf8(target.with_suffix(".utf8"))
    with closing(gguf.GGUFWriter(target, architecture)) as writer:
        writer.add_name(checkpoint.name)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        try:
            yield writer, folder
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error) as error:
            raise ModelError(f"The checkpoint in {folder} is incomplete or malformed: {error!r}.") from error


def renamed(name: str, renamings: Mapping[str, str]) -> str:
    """Applies each pattern and its replacement in turn."""
    for pattern, replacement in renamings.items():
        name = re.sub(pattern, replacement, name)
    return name


def write_tensors(
    writer: gguf.GGUFWriter, tensors: Mapping[str, Tensor | NDArray[Any]], file_name: str
) -> None:
    """Declares every tensor, then converts them one by one, so that only one is in memory.

    An array is written as it is.
    """
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor):
            n_bytes = math.prod(gguf.quant_shape_to_byte_shape(tensor.weight.shape, tensor.stored_type))
            writer.add_tensor_info(
                name, tensor.weight.shape, np.dtype(np.float32), n_bytes, tensor.stored_type
            )
        else:
            writer.add_tensor_info(name, tensor.shape, tensor.dtype, tensor.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    sizes = [one.weight.n_bytes if isinstance(one, Tensor) else one.nbytes for one in tensors.values()]
    done, total = 0, sum(sizes)
    report("convert", file_name, done, total)
    for tensor, size in zip(tensors.values(), sizes, strict=True):
        writer.write_tensor_data(tensor.convert() if isinstance(tensor, Tensor) else tensor)
        done += size
        report("convert", file_name, done, total)
