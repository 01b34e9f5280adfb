"""A llama.cpp context: it decodes batches, and holds the KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamavision._core.logs import forward_logs, last_error, native_call
from llamavision._core.native import Handle, Pointer, ffi, lib
from llamavision._core.placement import AbortedError
from llamavision._core.weights import Weights
from llamavision.errors import ModelError

Floats: TypeAlias = NDArray[np.float32]
Integers: TypeAlias = NDArray[np.int32]

_BATCH_TOKENS = 512
_SEQUENCES = 64
_RECURRENT_SEQUENCES = 16  # fewer, as each needs a whole recurrent state
_ABORTED, _INVALID = 2, -1


class InvalidBatchError(ModelError):
    """llama.cpp refused a batch before computing any of it."""


@dataclass(slots=True)
class Segment:
    """Consecutive tokens of one sequence: `tokens` from `position` on, or `embeddings` at `positions`."""

    sequence: int
    position: int = 0
    tokens: list[int] | None = None
    embeddings: Floats | None = None
    positions: Integers | None = None
    logits: Floats | None = None  # output: n rows receive the logits of the last n tokens


class Context(Handle):
    """Not thread-safe."""

    def __init__(
        self, weights: Weights, size: int, max_non_causal_tokens: int, rope: dict[str, float]
    ) -> None:
        """`max_non_causal_tokens` is the largest non-causal tile, which must fit in one batch."""
        self.weights = weights
        self.size = size
        self.n_sequences = _RECURRENT_SEQUENCES if weights.recurrent else _SEQUENCES
        placement, cpu = weights.placement, weights.placement.cpu

        params = lib.llama_context_default_params()
        params.n_ctx = max(size, 256)
        params.n_batch = params.n_ubatch = max(_BATCH_TOKENS, max_non_causal_tokens)
        params.n_seq_max = self.n_sequences
        params.n_threads = params.n_threads_batch = cpu.threads
        params.kv_unified = params.swa_full = True
        params.flash_attn_type = placement.flash_attention
        params.type_k = params.type_v = lib.GGML_TYPE_F32 if placement.exact else lib.GGML_TYPE_F16
        params.abort_callback = ffi.addressof(lib, "lv_should_abort")
        params.abort_callback_data = cpu.abort_flag.pointer
        for name, value in rope.items():
            setattr(params, name, value)

        self._params = params
        self._open()

    def reset(self) -> None:
        """Start again with a zeroed KV cache. Removing a sequence would leave its values in the cells."""
        self.close()
        self._open()

    def _open(self) -> None:
        weights, cpu = self.weights, self.weights.placement.cpu
        with native_call():
            if not (context := lib.lv_context_new(weights.pointer, self._params)):
                raise ModelError(f"Could not make a context of {self.size:,} tokens: {last_error()}")
            super().__init__(context, lib.llama_free, weights.pointer)
            if not lib.llama_get_memory(context):
                raise ModelError("The model keeps no context, so it cannot generate text.")
            adapters, scales = ([pair[index] for pair in weights.adapters] for index in (0, 1))
            if adapters and not lib.lv_set_adapters(context, adapters, scales, len(adapters)):
                raise ModelError(f"Could not apply the adapters: {last_error()}")
            if not (batch := lib.lv_batch_new(context)):
                raise ModelError(f"Could not make a batch: {last_error()}")
        lib.llama_attach_threadpool(context, cpu.pool.pointer, cpu.pool.pointer)
        self._batch = Handle(batch, lib.llama_batch_ext_free, self.pointer)
        self.max_batch_tokens: int = lib.llama_n_ubatch(context)

    def close(self) -> None:
        self._batch.close()
        super().close()

    def decode(self, segments: Sequence[Segment], *, causal: bool = True) -> None:
        fields = [_fields(segment) for segment in segments]
        with native_call():
            code = lib.lv_decode(self.pointer, self._batch.pointer, fields, len(segments), causal)
            if code == _ABORTED:
                forward_logs(expected=True)
                raise AbortedError
            if code:
                kind = InvalidBatchError if code == _INVALID else ModelError
                raise kind(f"The language model failed with code {code}: {last_error()}")

    def copy(self, source: int, target: int, end: int) -> None:
        """Share the positions before `end` with an empty sequence."""
        lib.llama_memory_seq_cp(self._memory, source, target, 0, end)

    def remove(self, sequence: int, start: int) -> bool:
        """Forget the positions from `start` on. Recurrent memory may refuse, unless that is all of them."""
        return bool(lib.llama_memory_seq_rm(self._memory, sequence, start, -1))

    def first_position(self, sequence: int) -> int:
        """The oldest position still held: a sliding window evicts earlier ones."""
        return int(lib.llama_memory_seq_pos_min(self._memory, sequence))

    @property
    def _memory(self) -> Pointer:
        return lib.llama_get_memory(self.pointer)


def _fields(segment: Segment) -> dict[str, object]:
    fields: dict[str, object] = {"sequence": segment.sequence, "position": segment.position}
    if segment.embeddings is not None:
        fields["n_tokens"] = len(segment.embeddings)
        fields["embeddings"] = ffi.from_buffer("float[]", segment.embeddings)
        fields["positions"] = ffi.from_buffer("int32_t[]", segment.positions)
    elif segment.tokens is not None:
        fields["n_tokens"] = len(segment.tokens)
        fields["tokens"] = ffi.new("int32_t[]", segment.tokens)
    if segment.logits is not None:
        fields["n_logits"] = len(segment.logits)
        fields["logits"] = ffi.from_buffer("float[]", segment.logits)
    return fields
