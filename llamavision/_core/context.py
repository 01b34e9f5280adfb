"""The language model at work: batches in, logits out, and the memory between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamavision._core.logs import core_call, forward_logs, reason
from llamavision._core.native import Handle, Pointer, ffi, lib
from llamavision._core.placement import Stopped
from llamavision._core.rope import Rope
from llamavision._core.weights import Weights
from llamavision.errors import ModelError

Floats: TypeAlias = NDArray[np.float32]
Integers: TypeAlias = NDArray[np.int32]

_BATCH_ROWS = 512
_SEQUENCES = 64
_RECURRENT_SEQUENCES = 16  # each has a full state of its own
_STOPPED, _INVALID = 2, -1


class InvalidBatch(ModelError):
    """The core refused a batch before computing any of it."""


@dataclass(slots=True)
class Run:
    """Consecutive rows of one sequence: `tokens` from `position` on, or `embeddings` at `positions`."""

    sequence: int
    position: int = 0
    tokens: list[int] | None = None
    embeddings: Floats | None = None
    positions: Integers | None = None
    logits: Floats | None = None  # filled for as many of the last rows as it has


class Context(Handle):
    """For one thread at a time."""

    def __init__(self, weights: Weights, size: int, *, whole_rows: int = 0, rope: Rope | None = None) -> None:
        """`whole_rows` is the largest image that must be attended to in one piece."""
        self.weights = weights
        self.size = size
        self.n_sequences = _RECURRENT_SEQUENCES if weights.recurrent else _SEQUENCES
        placement, workers = weights.placement, weights.placement.workers

        params = lib.llama_context_default_params()
        params.n_ctx = max(size, 256)
        params.n_batch = params.n_ubatch = max(_BATCH_ROWS, whole_rows)
        params.n_seq_max = self.n_sequences
        params.n_threads = params.n_threads_batch = workers.threads
        params.kv_unified = params.swa_full = True
        params.flash_attn_type = placement.flash_attention
        params.type_k = params.type_v = lib.GGML_TYPE_F32 if placement.exact else lib.GGML_TYPE_F16
        params.abort_callback = ffi.addressof(lib, "lv_should_stop")
        params.abort_callback_data = workers.stop.pointer
        if rope:
            rope.apply(params)

        self._params = params
        self._open()

    def wipe(self) -> None:
        """Start again with zeroed memory. Removing a sequence leaves its numbers in the cells."""
        self.close()
        self._open()

    def _open(self) -> None:
        weights, workers = self.weights, self.weights.placement.workers
        with core_call():
            if not (context := lib.lv_context_new(weights.pointer, self._params)):
                raise ModelError(f"Could not make a context of {self.size:,} tokens: {reason()}")
            super().__init__(context, lib.llama_free, weights.pointer)
            if not lib.llama_get_memory(context):
                raise ModelError("The model keeps no context, so it cannot generate text.")
            if not (batch := lib.lv_batch_new(context)):
                raise ModelError(f"Could not make a batch: {reason()}")
        lib.llama_attach_threadpool(context, workers.pool.pointer, workers.pool.pointer)
        self._batch = Handle(batch, lib.llama_batch_ext_free, self.pointer)
        self.batch_rows: int = lib.llama_n_ubatch(context)

    def close(self) -> None:
        self._batch.close()
        super().close()

    def decode(self, runs: Sequence[Run], *, causal: bool = True) -> None:
        fields = [_fields(run) for run in runs]
        with core_call():
            code = lib.lv_decode(self.pointer, self._batch.pointer, fields, len(runs), causal)
            if code == _STOPPED:
                forward_logs(expected=True)
                raise Stopped
            if code:
                kind = InvalidBatch if code == _INVALID else ModelError
                raise kind(f"The language model failed with code {code}: {reason()}")

    def copy(self, source: int, target: int, end: int) -> None:
        """Share the positions before `end` with an empty sequence."""
        lib.llama_memory_seq_cp(self._memory, source, target, 0, end)

    def remove(self, sequence: int, start: int) -> bool:
        """Forget the positions from `start` on. Recurrent memory may refuse, unless that is all of them."""
        return bool(lib.llama_memory_seq_rm(self._memory, sequence, start, -1))

    def first_position(self, sequence: int) -> int:
        """The oldest position still held: a sliding window lets the ones behind it go."""
        return int(lib.llama_memory_seq_pos_min(self._memory, sequence))

    @property
    def _memory(self) -> Pointer:
        return lib.llama_get_memory(self.pointer)


def _fields(run: Run) -> dict[str, object]:
    fields: dict[str, object] = {"sequence": run.sequence, "position": run.position}
    if run.embeddings is not None:
        fields["n_rows"] = len(run.embeddings)
        fields["embeddings"] = ffi.from_buffer("float[]", run.embeddings)
        fields["positions"] = ffi.from_buffer("int32_t[]", run.positions)
    elif run.tokens is not None:
        fields["n_rows"] = len(run.tokens)
        fields["tokens"] = ffi.new("int32_t[]", run.tokens)
    if run.logits is not None:
        fields["n_logits"] = len(run.logits)
        fields["logits"] = ffi.from_buffer("float[]", run.logits)
    return fields
