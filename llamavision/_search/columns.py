"""Vectors that travel as columns of a table: `ray.Embed` makes them, and `Index.add_vectors` takes them."""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from llamavision._core import Floats
from llamavision._engine.job import Job
from llamavision._media import tiff
from llamavision._media.images import read_now
from llamavision._search.embedding import embed_each
from llamavision._search.siglip import Siglip
from llamavision.errors import ImageError, ModelError, PromptError

_LENGTH_TOLERANCE = 0.01


class Row(NamedTuple):
    path: str
    sha256: str
    vector: Floats


def embed_hashed(
    siglip: Siglip, images: Iterable[Any], call: Job[Any]
) -> Iterator[tuple[str, Floats | ImageError]]:
    """Yields each picture's vector, with the hash by which an index knows its file.

    The hash is "" if the vector does not stand for a whole file: for an array, or a TIFF's first page.
    """
    hashes = []

    def contents() -> Iterator[Any]:
        for image in map(read_now, images):
            data = image if isinstance(image, bytes) and not tiff.has_later_pages(io.BytesIO(image)) else b""
            hashes.append(hashlib.sha256(data).hexdigest() if data else "")
            yield image

    return ((hashes[index], vector) for index, vector in enumerate(embed_each(siglip, contents(), call)))


def read_rows(batch: Mapping[str, Any], path_column: str, siglip: Siglip) -> list[Row]:
    """Checks the whole batch, and leaves out the rows that failed."""
    names = path_column, "embedding", "embedder", "sha256", "error"
    try:
        cells = list(zip(*(batch[name] for name in names), strict=True))
    except (LookupError, TypeError, ValueError):
        raise PromptError(f"A batch needs these columns, all of one length: {names!r:.200}.") from None
    rows = []
    for path, embedding, embedder, sha256, error in cells:
        if isinstance(error, str) and error:
            continue
        if not isinstance(embedder, str) or embedder != siglip.settings.fingerprint:
            raise ModelError(
                f"These vectors are from another embedder than the index's, which is {siglip.name}."
            )
        if not isinstance(path, str | os.PathLike) or "://" in os.fsdecode(path):
            raise PromptError(f"The column {path_column!r} must hold the paths of files, not {path!r:.80}.")
        vector = _to_vector(embedding, siglip.width)
        key = sha256 if isinstance(sha256, str) and sha256.isascii() else ""
        rows.append(Row(os.fsdecode(path), key or hashlib.sha256(vector.tobytes()).hexdigest(), vector))
    return rows


def _to_vector(embedding: Any, width: int) -> Floats:
    try:
        vector = np.asarray(embedding, np.float32).reshape(width)
        if abs((length := np.linalg.norm(vector)) - 1) < _LENGTH_TOLERANCE:
            return vector / length
    except (OverflowError, TypeError, ValueError):
        pass
    raise PromptError(f"An embedding is a vector of {width} numbers, with a length of 1.")
