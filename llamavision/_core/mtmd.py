"""libmtmd's vision encoder, which turns pixels into embeddings for the language model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamavision._core.context import Floats, Integers
from llamavision._core.logs import failure, forward_logs, last_error, native_call
from llamavision._core.native import Handle, Pointer, ffi, lib, path_bytes
from llamavision._core.placement import AbortedError, Placement
from llamavision._core.weights import Weights
from llamavision.errors import ImageError, ModelError


@dataclass(frozen=True, eq=False)
class Geometry:
    """A tile's length and positions. Under M-RoPE many tokens share a position, so the counts differ."""

    n_tokens: int
    n_positions: int
    causal: bool
    offsets: Integers  # tokens x 4: the positions of a tile that starts at 0
    shifts: Integers  # 1 where the tile's start is added to the offset, and 0 elsewhere

    @classmethod
    def sequential(cls, n_tokens: int) -> "Geometry":
        """For causal tokens that take one position each, as text does."""
        offsets = np.repeat(np.arange(n_tokens, dtype=np.int32)[:, None], 4, axis=1)
        return cls(n_tokens, n_tokens, True, offsets, np.ones_like(offsets))

    def positions(self, start: int) -> Integers:
        return self.offsets + self.shifts * np.int32(start)


@dataclass(frozen=True)
class Chunk:
    """A tile's normalised pixels, as libmtmd holds them."""

    pointer: Pointer
    owner: Pointer  # keeps `pointer` alive
    geometry: Geometry
    picture_size: tuple[int, int]  # the size of the picture that this tile was made from

    def is_shaped_as(self, other: "Chunk") -> bool:
        """Whether the two can share a pass. libmtmd compares only token counts, and would mix shapes."""
        return (self.picture_size, self.geometry.n_tokens) == (other.picture_size, other.geometry.n_tokens)


class TokenLimits(NamedTuple):
    """libmtmd resizes a picture to have this many tokens. -1 keeps the projector's own limit."""

    minimum: int = -1
    maximum: int = -1


class TileInput:
    """A tile's resized pixels. Any thread may normalise them; if two do at once, one has worked in vain."""

    def __init__(self, normalize: Callable[[], Any], key: bytes | None = None) -> None:
        """`normalize` gives what the tile's encoder takes. For libmtmd, that is a Chunk."""
        self.key = key  # a hash of the tile's pixels, set if we cut its picture into several tiles
        self._normalize = normalize
        self._normalized: Any = None

    def normalize(self) -> Any:
        normalized = self._normalized = self._normalized or self._normalize()
        return normalized

    def drop_normalized(self) -> None:
        self._normalized = None


class MtmdEncoder(Handle):
    def __init__(self, path: Path, weights: Weights, placement: Placement, limits: TokenLimits) -> None:
        self.placement = placement
        self.width = weights.width
        params = lib.mtmd_context_params_default()
        params.device = placement.ggml_device
        params.use_gpu = bool(params.device)
        # These are the threads of mtmd's own pool, which the accelerator does not use.
        params.n_threads = 1 if placement.accelerator else placement.cpu.threads
        params.flash_attn_type = placement.flash_attention
        params.print_timings = False
        # Warming up would reserve memory for the largest picture. Without it, buffers grow as needed.
        params.warmup = False
        params.image_min_tokens, params.image_max_tokens = limits
        if not params.device:
            params.cb_eval = ffi.addressof(lib, "lv_encoder_eval_callback")
            params.cb_eval_user_data = placement.cpu.abort_flag
        with native_call():
            if not (encoder := lib.mtmd_init_from_file(path_bytes(path), weights.pointer, params)):
                remedy = placement.memory_remedy("Use a smaller type of projector.", 'vision_device="cpu"')
                raise failure(f"Could not load the projector {path}", remedy)
        super().__init__(encoder, lib.mtmd_free, weights.pointer)
        if not lib.mtmd_support_vision(encoder):
            raise ModelError(f"The projector {path} has no vision encoder.")

    def tokenize(self, frames: NDArray[np.uint8], *, video: bool = False) -> list[int | Chunk]:
        """The delimiter tokens and tiles of RGB `frames`, shaped frames x height x width x 3."""
        n_frames, height, width, _ = frames.shape
        pixels = ffi.from_buffer("unsigned char[]", np.ascontiguousarray(frames))
        return self._tokenize(pixels, n_frames, width, height, video)

    def layout(self, width: int, height: int, *, n_frames: int = 1, video: bool = False) -> list[int | Chunk]:
        """What `tokenize` would give, without any pixels. These chunks cannot be encoded."""
        return self._tokenize(ffi.NULL, n_frames, width, height, video)

    def can_batch(self) -> bool:
        """Whether libmtmd takes several tiles in one pass, for this kind of encoder."""
        chunk = next(item for item in self.layout(64, 64) if isinstance(item, Chunk))
        return bool(lib.lv_can_batch(self.pointer, chunk.pointer))

    def encode(self, chunks: Sequence[Chunk]) -> list[Floats]:
        """Encodes as many leading chunks as libmtmd takes in one pass, and returns their embeddings."""
        inputs = [chunk.pointer for chunk in takewhile(chunks[0].is_shaped_as, chunks)]
        results = [np.empty((chunks[0].geometry.n_tokens, self.width), np.float32) for _ in inputs]
        with native_call():
            outputs = [ffi.from_buffer("float[]", embeddings) for embeddings in results]
            n_encoded = lib.lv_encode(self.pointer, inputs, len(inputs), outputs, results[0].size)
            # An aborted encoder may report success.
            if self.placement.cpu.abort_flag.requested:
                forward_logs(expected=True)
                raise AbortedError
            if not n_encoded:
                raise failure(
                    "The vision encoder failed", "Lower detail, or load with a smaller context_size."
                )
        return results[:n_encoded]

    def _tokenize(
        self, pixels: Pointer, n_frames: int, width: int, height: int, video: bool
    ) -> list[int | Chunk]:
        encoder = self.pointer
        with native_call():
            if not (chunks := lib.lv_tokenize_image(encoder, pixels, n_frames, width, height, video)):
                if lib.lv_is_out_of_memory():
                    raise failure(f"Could not prepare an image of {width}x{height}", "Lower detail.")
                raise ImageError(f"The model cannot take an image of {width}x{height}: {last_error()}")
        owner = Handle(chunks, lib.mtmd_input_chunks_free).pointer
        items: list[int | Chunk] = []
        count = ffi.new("size_t *")
        for index in range(lib.mtmd_input_chunks_size(chunks)):
            chunk = lib.mtmd_input_chunks_get(chunks, index)
            if lib.mtmd_input_chunk_get_type(chunk) == lib.MTMD_INPUT_CHUNK_TYPE_TEXT:
                tokens = lib.mtmd_input_chunk_get_tokens_text(chunk, count)
                items += ffi.unpack(tokens, count[0])
            else:
                items.append(Chunk(chunk, owner, _geometry(encoder, chunk), (width, height)))
        return items


def _geometry(encoder: Pointer, chunk: Pointer) -> Geometry:
    n_tokens = lib.mtmd_input_chunk_get_n_tokens(chunk)
    at_0, at_1 = np.empty((2, n_tokens, 4), np.int32)
    for start, positions in enumerate([at_0, at_1]):
        lib.lv_chunk_positions(chunk, start, ffi.from_buffer("int32_t[]", positions))
    causal = not lib.mtmd_decode_use_non_causal(encoder, chunk)
    return Geometry(n_tokens, lib.mtmd_input_chunk_get_n_pos(chunk), causal, at_0, at_1 - at_0)
