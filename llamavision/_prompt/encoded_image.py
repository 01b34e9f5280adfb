"""An image after the vision encoder, and its file format."""

import hashlib
import json
import os
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from llamavision._core import Floats
from llamavision._files import atomically
from llamavision.errors import ImageError

_FORMAT = "llamavision.encoded-image"
# The two versions have the same fields. They differ in the layout that some families give a size.
_VERSION = 2
_MAX_SIDE = 1 << 16
_MAX_MAGNITUDE = 65504  # what the language model's 16-bit arithmetic can hold


class EncodedImage:
    """The embeddings of one image. Any model with the same projector accepts it in place of the image."""

    def __init__(
        self,
        embeddings: Floats,
        *,
        _size: tuple[int, int],
        _n_tiles: int,
        _projector: str,
        _version: int = _VERSION,
    ) -> None:
        """Use `Model.encode_image` or `EncodedImage.load`."""
        embeddings.flags.writeable = False
        self._embeddings = embeddings
        self._size = _size  # the processor's target size, from which the layout is rebuilt
        self._n_tiles = _n_tiles
        self._projector = _projector
        self._version = _version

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
        return self._n_tiles

    def with_embeddings(self, embeddings: ArrayLike) -> "EncodedImage":
        """The same layout with a copy of other embeddings, which must have the same shape."""
        copy = _checked(embeddings)
        if copy.shape != self._embeddings.shape:
            raise ImageError(f"The embeddings must have shape {self._embeddings.shape}, not {copy.shape}.")
        return EncodedImage(
            copy, _size=self._size, _n_tiles=self._n_tiles, _projector=self._projector, _version=self._version
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, whole or not at all."""
        from safetensors.numpy import save

        if not isinstance(path, str | os.PathLike):
            raise ImageError(f"An encoded image is saved to a path, not to {type(path).__name__}.")
        digest = self._digest.hex()
        layout = json.dumps({"size": self._size, "n_tiles": self._n_tiles, "projector": self._projector})
        metadata = {"format": _FORMAT, "version": str(self._version), "layout": layout, "sha256": digest}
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
                if (version := int(metadata["version"])) not in (1, _VERSION):
                    raise ValueError(f"it has format version {version}; upgrade llamavision")
                embeddings = _checked(file.get_tensor("embeddings"))
            layout = json.loads(metadata["layout"])
            (width, height), n_tiles = map(int, layout["size"]), int(layout["n_tiles"])
            image = cls(
                embeddings,
                _size=(width, height),
                _n_tiles=n_tiles,
                _projector=layout["projector"],
                _version=version,
            )
            sizes_fit = 0 < min(image._size) <= max(image._size) <= _MAX_SIDE
            if image._digest.hex() != metadata["sha256"] or not sizes_fit:
                raise ValueError("it is damaged")
        except (OSError, SafetensorError, ArithmeticError, KeyError, TypeError, ValueError) as error:
            raise ImageError(f"Could not load an encoded image from {path}: {error}") from error
        return image

    @cached_property
    def _digest(self) -> bytes:
        fields = (self._size, self._n_tiles, self._projector)
        digest = hashlib.sha256(repr(fields if self._version == 1 else (*fields, self._version)).encode())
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
