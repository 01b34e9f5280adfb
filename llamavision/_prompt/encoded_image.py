"""An image after the vision encoder, and its file format."""

import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from llamavision._core import Floats
from llamavision._files import atomically
from llamavision._prompt import older_encodings
from llamavision._threads import cached_property
from llamavision.errors import ImageError

_FORMAT = "llamavision.encoded-image"
_VERSION = 2
_MAX_SIDE = 1 << 16
_MAX_MAGNITUDE = 65504  # what the language model's 16-bit arithmetic can hold


class Origin(NamedTuple):
    size: tuple[int, int]  # the processor's target size, from which the layout is rebuilt
    n_tiles: int
    projector: str
    version: int = _VERSION


class EncodedImage:
    """The embeddings of one image. Any model with the same projector accepts it in place of the image."""

    def __init__(self, embeddings: Floats, _origin: Origin) -> None:
        """Use `Model.encode_image` or `EncodedImage.load`."""
        embeddings.flags.writeable = False
        self._embeddings = embeddings
        self._origin = _origin

    @property
    def embeddings(self) -> Floats:
        """Read-only float32, tokens by width, in prompt order."""
        view = self._embeddings.view()
        view.flags.writeable = False
        return view

    @property
    def n_tokens(self) -> int:
        """The number of image tokens. In a prompt, the model adds its delimiter tokens."""
        return len(self._embeddings)

    @property
    def n_tiles(self) -> int:
        """The number of encoder passes that made it."""
        return self._origin.n_tiles

    def with_embeddings(self, embeddings: ArrayLike) -> "EncodedImage":
        """The same layout with a copy of other embeddings, which must have the same shape."""
        copy = _checked(embeddings)
        if copy.shape != self._embeddings.shape:
            raise ImageError(f"The embeddings must have shape {self._embeddings.shape}, not {copy.shape}.")
        return EncodedImage(copy, self._origin)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, whole or not at all."""
        from safetensors.numpy import save

        if not isinstance(path, str | os.PathLike):
            raise ImageError(f"An encoded image is saved to a path, not to {type(path).__name__}.")
        (size, n_tiles, projector, version), digest = self._origin, self._digest.hex()
        layout = json.dumps({"size": size, "n_tiles": n_tiles, "projector": projector})
        metadata = {"format": _FORMAT, "version": str(version), "layout": layout, "sha256": digest}
        try:
            with atomically(Path(path)) as partial:
                partial.write_bytes(save({"embeddings": self._embeddings}, metadata))
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise ImageError(f"Could not save the encoded image to {path}: {reason}.") from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "EncodedImage":
        """Read what `save` wrote. A cut or altered file raises ImageError."""
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(os.fspath(path), "numpy") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != _FORMAT:
                    raise ValueError("it is another kind of file")
                if (version := int(metadata["version"])) not in (older_encodings.FIRST_VERSION, _VERSION):
                    raise ValueError(f"it has format version {version}; upgrade llamavision")
                embeddings = _checked(file.get_tensor("embeddings"))
            layout = json.loads(metadata["layout"])
            (width, height), n_tiles = map(int, layout["size"]), int(layout["n_tiles"])
            image = cls(embeddings, Origin((width, height), n_tiles, layout["projector"], version))
            sizes_fit = 0 < min(width, height) <= max(width, height) <= _MAX_SIDE
            if image._digest.hex() != metadata["sha256"] or not sizes_fit:
                raise ValueError("it is damaged")
        except (OSError, SafetensorError, ArithmeticError, KeyError, TypeError, ValueError) as error:
            raise ImageError(f"Could not load an encoded image from {path}: {error}") from error
        return image

    @cached_property
    def _digest(self) -> bytes:
        fields = older_encodings.hashed_fields(*self._origin)
        digest = hashlib.sha256(repr(fields).encode())
        digest.update(self._embeddings.data)
        return digest.digest()

    def __repr__(self) -> str:
        return f"<EncodedImage of {self.n_tokens} tokens in {self.n_tiles} tiles>"


def _checked(embeddings: ArrayLike) -> Floats:
    try:
        array = np.asarray(embeddings)
    except (TypeError, ValueError) as error:
        raise ImageError(f"The embeddings are not an array: {error}") from error
    if array.dtype.kind not in "fiu" or array.ndim != 2 or not array.size:
        raise ImageError(f"Embeddings are rows of real numbers, not {array.dtype} of shape {array.shape}.")
    if not (np.abs(array) <= _MAX_MAGNITUDE).all():
        raise ImageError(f"Embeddings must be finite, and within ±{_MAX_MAGNITUDE}.")
    return np.array(array, np.float32, order="C")
