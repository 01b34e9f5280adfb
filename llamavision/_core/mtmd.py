"""The vision encoder: pixels in, rows for the language model out."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llamavision._core.context import Floats, Integers
from llamavision._core.logs import core_call, forward_logs, reason
from llamavision._core.native import Handle, Pointer, ffi, lib, path_bytes
from llamavision._core.placement import Placement, Stopped
from llamavision._core.weights import Weights
from llamavision.errors import ImageError, ModelError


@dataclass(frozen=True, eq=False)
class Geometry:
    """Where a tile's rows sit. Under M-RoPE many rows share a position, so the two counts differ."""

    n_rows: int
    n_positions: int
    causal: bool
    offsets: Integers  # rows x 4: the positions of a tile that starts at 0
    moves: Integers  # 1 where a position follows the tile's start

    def positions(self, start: int) -> Integers:
        return self.offsets + self.moves * np.int32(start)


@dataclass(frozen=True)
class Chunk:
    """The input of one encoder pass."""

    pointer: Pointer
    owner: Pointer
    geometry: Geometry


class Encoder(Handle):
    def __init__(
        self, path: Path, weights: Weights, placement: Placement, max_tokens: int | None = None
    ) -> None:
        self.placement = placement
        self.width = weights.width
        params = lib.mtmd_context_params_default()
        params.device = placement.offload_to
        params.use_gpu = bool(params.device)
        # These are the threads of mtmd's own pool, which the accelerator does not use.
        params.n_threads = 1 if placement.accelerator else placement.workers.threads
        params.flash_attn_type = placement.flash_attention
        params.print_timings = False
        # Warming up reserves memory for the largest image. Only a GPU needs it, to test flash attention.
        params.warmup = not placement.on_cpu
        if max_tokens:
            params.image_max_tokens = max_tokens
        if not params.device:
            params.cb_eval = ffi.addressof(lib, "lv_encoder_checkpoint")
            params.cb_eval_user_data = placement.workers.stop.pointer
        with core_call():
            if not (encoder := lib.mtmd_init_from_file(path_bytes(path), weights.pointer, params)):
                raise ModelError(f"Could not load the projector {path}: {reason()}")
        super().__init__(encoder, lib.mtmd_free, weights.pointer)
        if not lib.mtmd_support_vision(encoder):
            raise ModelError(f"The projector {path} has no vision encoder.")

    def split(self, frames: NDArray[np.uint8], *, video: bool = False) -> list[int | Chunk]:
        """The framing tokens and tiles of RGB `frames`, shaped frames x height x width x 3."""
        n_frames, height, width, _ = frames.shape
        pixels = ffi.from_buffer("unsigned char[]", np.ascontiguousarray(frames))
        return self._split(pixels, n_frames, width, height, video)

    def outline(
        self, width: int, height: int, *, n_frames: int = 1, video: bool = False
    ) -> list[int | Chunk]:
        """What `split` would give, with no work on pixels. These chunks cannot be encoded."""
        return self._split(ffi.NULL, n_frames, width, height, video)

    def encode(self, chunk: Chunk) -> Floats:
        embeddings = np.empty((chunk.geometry.n_rows, self.width), np.float32)
        with core_call():
            done = lib.lv_encode(
                self.pointer, chunk.pointer, ffi.from_buffer("float[]", embeddings), embeddings.size
            )
            # A stopped encoder may report success.
            if self.placement.workers.stop.requested:
                forward_logs(expected=True)
                raise Stopped
            if not done:
                raise ModelError(f"The vision encoder failed: {reason()}")
        if not np.isfinite(embeddings).all():
            raise ModelError("The vision encoder gave numbers that are not finite; its file may be damaged.")
        embeddings.flags.writeable = False
        return embeddings

    def _split(
        self, pixels: Pointer, n_frames: int, width: int, height: int, video: bool
    ) -> list[int | Chunk]:
        encoder = self.pointer
        with core_call():
            if not (chunks := lib.lv_split(encoder, pixels, n_frames, width, height, video)):
                raise ImageError(f"The model cannot take an image of {width}x{height}: {reason()}")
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
    n_rows = lib.mtmd_input_chunk_get_n_tokens(chunk)
    at_0, at_1 = np.empty((2, n_rows, 4), np.int32)
    for start, positions in enumerate([at_0, at_1]):
        lib.lv_chunk_positions(chunk, start, ffi.from_buffer("int32_t[]", positions))
    causal = not lib.mtmd_decode_use_non_causal(encoder, chunk)
    return Geometry(n_rows, lib.mtmd_input_chunk_get_n_pos(chunk), causal, at_0, at_1 - at_0)
