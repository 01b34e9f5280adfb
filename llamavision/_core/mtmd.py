"""libmtmd's vision encoder, which turns pixels into embeddings for the language model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamavision._core.context import Floats, Integers
from llamavision._core.logs import forward_logs, last_error, native_call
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
    """The input of one encoder pass."""

    pointer: Pointer
    owner: Pointer  # keeps `pointer` alive
    geometry: Geometry


class TokenLimits(NamedTuple):
    """libmtmd resizes a picture to have this many tokens. -1 keeps the projector's own limit."""

    minimum: int = -1
    maximum: int = -1


@dataclass(frozen=True)
class TileInput:
    """The input of one encoder pass."""

    chunk: Callable[[], Chunk]
    key: bytes | None = None  # a hash of its own pixels, if it is one of several that we cut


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
        # Warming up reserves memory for the largest image. Only a GPU needs it, to test flash attention.
        params.warmup = not placement.on_cpu
        params.image_min_tokens, params.image_max_tokens = limits
        if not params.device:
            params.cb_eval = ffi.addressof(lib, "lv_encoder_eval_callback")
            params.cb_eval_user_data = placement.cpu.abort_flag.pointer
        with native_call():
            if not (encoder := lib.mtmd_init_from_file(path_bytes(path), weights.pointer, params)):
                raise ModelError(f"Could not load the projector {path}: {last_error()}")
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

    def encode(self, chunk: Chunk) -> Floats:
        embeddings = np.empty((chunk.geometry.n_tokens, self.width), np.float32)
        with native_call():
            output = ffi.from_buffer("float[]", embeddings)
            done = lib.lv_encode(self.pointer, chunk.pointer, output, embeddings.size)
            # An aborted encoder may report success.
            if self.placement.cpu.abort_flag.requested:
                forward_logs(expected=True)
                raise AbortedError
            if not done:
                raise ModelError(f"The vision encoder failed: {last_error()}")
        if not np.isfinite(embeddings).all():
            raise ModelError("The vision encoder gave numbers that are not finite; its file may be damaged.")
        embeddings.flags.writeable = False
        return embeddings

    def _tokenize(
        self, pixels: Pointer, n_frames: int, width: int, height: int, video: bool
    ) -> list[int | Chunk]:
        encoder = self.pointer
        with native_call():
            if not (chunks := lib.lv_tokenize_image(encoder, pixels, n_frames, width, height, video)):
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
                items.append(Chunk(chunk, owner, _geometry(encoder, chunk)))
        return items


def _geometry(encoder: Pointer, chunk: Pointer) -> Geometry:
    n_tokens = lib.mtmd_input_chunk_get_n_tokens(chunk)
    at_0, at_1 = np.empty((2, n_tokens, 4), np.int32)
    for start, positions in enumerate([at_0, at_1]):
        lib.lv_chunk_positions(chunk, start, ffi.from_buffer("int32_t[]", positions))
    causal = not lib.mtmd_decode_use_non_causal(encoder, chunk)
    return Geometry(n_tokens, lib.mtmd_input_chunk_get_n_pos(chunk), causal, at_0, at_1 - at_0)
