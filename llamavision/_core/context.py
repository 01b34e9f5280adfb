"""A llama.cpp context: it decodes batches, and holds the KV cache."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamavision._core.logs import failure, forward_logs, last_error, logger, native_call
from llamavision._core.native import Handle, Pointer, ffi, lib
from llamavision._core.placement import AbortedError
from llamavision._core.resources import MemoryUse, available_memory
from llamavision._core.weights import Weights
from llamavision.errors import ModelError

Floats: TypeAlias = NDArray[np.float32]
Integers: TypeAlias = NDArray[np.int32]
KVCacheType: TypeAlias = Literal["f16", "q8_0"]

MAX_SEQUENCES = 256  # llama.cpp's own limit
BACKUP_SEQUENCE = 0  # the id of the sequence that saves a recurrent state while a draft is checked
_BATCH_TOKENS = 512
_SEQUENCES = 64
_RECURRENT_SEQUENCES = 16  # fewer, as each needs a whole recurrent state
_FIRST_STATES_BYTES, _FEWEST_FIRST_STATES = 256 << 20, 4
# This many rows of logits cover every decode step and draft. A batch that needs more grows the buffers.
_RESERVED_LOGITS = 64
_ABORTED, _INVALID = 2, -1
_LOWER = "Lower context_size or max_sequences."
_LOWER_OR_QUANTISE = 'Lower context_size or max_sequences, or use kv_cache_type="q8_0".'

_ROPE_TYPES = {
    None: lib.LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED,
    "none": lib.LLAMA_ROPE_SCALING_TYPE_NONE,
    "linear": lib.LLAMA_ROPE_SCALING_TYPE_LINEAR,
    "yarn": lib.LLAMA_ROPE_SCALING_TYPE_YARN,
    "dynamic": lib.LLAMA_ROPE_SCALING_TYPE_NONE,
}
_ROPE_NUMBERS = ("factor", "base", "original_context_size")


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


@dataclass(frozen=True)
class ContextSettings:
    size: int
    max_sequences: int | None = None
    state_bytes: int = 0  # about what each sequence takes for its recurrent state
    speculate: bool = False
    kv_cache_type: KVCacheType = "f16"

    @property
    def first_sequences(self) -> int:
        """How many sequences to start with.

        A model with large recurrent states starts with few and adds more, unless `max_sequences` is set.
        """
        if self.max_sequences or not self.state_bytes:
            return self.max_sequences or _SEQUENCES
        return max(_FEWEST_FIRST_STATES, _FIRST_STATES_BYTES // self.state_bytes)


class Context(Handle):
    """Not thread-safe."""

    _batch: Handle

    def __init__(
        self,
        weights: Weights,
        settings: ContextSettings,
        max_non_causal_tokens: int = 0,
        rope: dict[str, float] | None = None,
    ) -> None:
        """`max_non_causal_tokens` is the largest non-causal tile, which must fit in one batch."""
        self.weights = weights
        self.size = size = settings.size
        self._state_bytes = settings.state_bytes
        default_sequences = _RECURRENT_SEQUENCES if weights.recurrent else _SEQUENCES
        self._max_sequences = settings.max_sequences or default_sequences
        # A recurrent state cannot go back past a wrong draft, so one more sequence keeps a copy of it.
        self.has_backup = settings.speculate and weights.recurrent and self._max_sequences < MAX_SEQUENCES
        placement, cpu = weights.placement, weights.placement.cpu

        params = lib.llama_context_default_params()
        params.n_ctx = max(size, 256)
        params.n_batch = params.n_ubatch = max(_BATCH_TOKENS, max_non_causal_tokens)
        params.n_seq_max = min(settings.first_sequences, self._max_sequences) + self.has_backup
        params.n_outputs_max = max(_RESERVED_LOGITS, self._max_sequences + self.has_backup)
        params.n_threads = params.n_threads_batch = cpu.threads
        params.kv_unified = params.swa_full = True
        if settings.kv_cache_type == "q8_0":
            params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_AUTO  # only flash attention can read it
            params.type_k = params.type_v = lib.GGML_TYPE_Q8_0
        else:
            params.flash_attn_type = placement.flash_attention
            params.type_k = params.type_v = lib.GGML_TYPE_F32 if placement.exact else lib.GGML_TYPE_F16
        params.abort_callback = ffi.addressof(lib, "lv_should_abort")
        params.abort_callback_data = cpu.abort_flag
        for name, value in (rope or {}).items():
            setattr(params, name, value)

        self._params = params
        self._open()

    @property
    def sequence_ids(self) -> range:
        return range(BACKUP_SEQUENCE + 1 if self.has_backup else 0, self._params.n_seq_max)

    @property
    def n_sequences(self) -> int:
        return len(self.sequence_ids)

    def add_sequences(self) -> None:
        """Doubles the number of sequences, up to the limit, if there is memory. Each keeps its content.

        The state is copied into a second context, so that the first is still there if anything fails.
        """
        before, previous = self.n_sequences, (self._pointer, self._batch)
        if (wanted := min(2 * before, self._max_sequences)) == before:
            return
        use = self.memory_use()[device := self.weights.placement.device]
        available = available_memory(device)
        if available is not None and use.context + use.compute + wanted * self._state_bytes > available:
            return
        try:
            with native_call():
                size = lib.lv_save_state(self.pointer, ffi.NULL, 0)
                if not lib.lv_save_state(self.pointer, state := ffi.new("uint8_t[]", size), size):
                    raise ModelError(last_error())
                self._params.n_seq_max = wanted + self.has_backup
                self._open()
                if not lib.lv_restore_state(self.pointer, state, size):
                    raise ModelError(last_error())
        except (ModelError, MemoryError) as error:
            logger.warning(
                "Only %d sequences will run at once, as more could not be added: %s", before, error
            )
            self._pointer, self._batch = previous
            self._params.n_seq_max, self._max_sequences = before + self.has_backup, before

    def memory_use(self) -> dict[str, MemoryUse]:
        """The memory of this context and its model, by device. The result always has the key "cpu"."""
        placement = self.weights.placement
        on_device, on_host = ffi.new("lv_memory_use *"), ffi.new("lv_memory_use *")
        device = ffi.NULL if placement.on_cpu else placement.ggml_device
        with native_call():
            if not lib.lv_measure_memory(self.pointer, device, on_device, on_host):
                raise failure("Could not measure the context", _LOWER)
        uses = {placement.device: on_device, "cpu": on_host}
        return {name: MemoryUse(use.weights, use.context, use.compute) for name, use in uses.items()}

    def reset(self) -> None:
        """Start again with a zeroed KV cache. Removing a sequence would leave its values in the cells."""
        self.close()
        self._open()

    def _open(self) -> None:
        weights, cpu = self.weights, self.weights.placement.cpu
        has_8_bits = self._params.type_k == lib.GGML_TYPE_Q8_0
        with native_call():
            if not (context := lib.lv_context_new(weights.pointer, self._params)):
                summary = f"Could not make a context of {self.size:,} tokens"
                raise failure(
                    summary + ' with kv_cache_type="q8_0"' * has_8_bits,
                    weights.placement.memory_remedy(_LOWER if has_8_bits else _LOWER_OR_QUANTISE),
                )
            super().__init__(context, lib.llama_free, weights.pointer)
            if not lib.llama_get_memory(context):
                raise ModelError("The model keeps no context, so it cannot generate text.")
            adapters, scales = ([pair[index] for pair in weights.adapters] for index in (0, 1))
            if adapters and not lib.lv_set_adapters(context, adapters, scales, len(adapters)):
                raise failure("Could not apply the adapters", _LOWER)
            if not (batch := lib.lv_batch_new(context)):
                raise failure("Could not make a batch", _LOWER)
        lib.llama_attach_threadpool(context, cpu.pool.pointer, cpu.pool.pointer)
        self._batch = Handle(batch, lib.llama_batch_ext_free, self.pointer)
        self.max_batch_tokens: int = lib.llama_n_ubatch(context)
        # On Vulkan, on OpenCL and on CUDA before Turing, attention scans every sequence's cells of the KV
        # cache. A later CUDA GPU does not, but it converts all the cells of an 8-bit cache in every pass.
        reads_own_cells = lib.llama_lists_cells(context) and not has_8_bits
        self.scans_whole_cache = not weights.placement.on_cpu and not reads_own_cells

    def close(self) -> None:
        self._batch.close()
        super().close()

    def decode(self, segments: Sequence[Segment], *, causal: bool = True) -> None:
        fields = [_fields(segment) for segment in segments]
        with native_call():
            code = lib.lv_decode(self.pointer, self._batch.pointer, fields, len(segments), causal)
            if code in (_ABORTED, _INVALID):
                forward_logs(expected=True)
            if code == _ABORTED:
                raise AbortedError
            if code == _INVALID:
                raise InvalidBatchError(f"The language model failed with code {code}: {last_error()}")
            if code:
                raise failure(f"The language model failed with code {code}", _LOWER)

    def copy(self, source: int, target: int, end: int) -> None:
        """Share the positions before `end` with an empty sequence."""
        # A recurrent state is always copied whole, and some architectures abort if they are given an end.
        lib.llama_memory_seq_cp(self._memory, source, target, 0, -1 if self.weights.recurrent else end)

    def remove(self, sequence: int, start: int) -> bool:
        """Forget the positions from `start` on. Returns False if recurrent memory refuses a partial cut."""
        return bool(lib.llama_memory_seq_rm(self._memory, sequence, start, -1))

    def clear(self) -> None:
        """Forgets everything. After an aborted pass, recurrent memory may take an unused state for zeros."""
        lib.llama_memory_clear(self._memory, False)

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


def parse_rope(option: object, metadata: Mapping[str, Any], context_size: int) -> dict[str, float]:
    """Turns `rope=`, the scaling of positions, into context parameters. 0 means the model's own value."""
    if not isinstance(option, Mapping) or not set(option) <= {"type", *_ROPE_NUMBERS}:
        raise ModelError(
            f"rope= takes a dict with the keys type, {', '.join(_ROPE_NUMBERS)}; got {option!r}."
        )
    kind = option.get("type")
    if not isinstance(kind, str | None) or kind not in _ROPE_TYPES:
        raise ModelError(f"The rope type is none, linear, yarn or dynamic, not {kind!r}.")
    for name in set(option) - {"type"}:
        if not isinstance(option[name], int | float) or not 1 <= option[name] < 2**31:
            raise ModelError(f"The rope {name} is a number of 1 or more, not {option[name]!r}.")
    if ("factor" in option) != (kind in ("linear", "yarn", "dynamic")):
        raise ModelError("A rope factor goes with the types linear, yarn and dynamic, and they need one.")

    factor, base, original = (option.get(name, 0) for name in _ROPE_NUMBERS)
    params = {"rope_scaling_type": _ROPE_TYPES[kind], "rope_freq_base": base}
    if kind != "dynamic":
        return params | {"rope_freq_scale": 1 / factor if factor else 0, "yarn_orig_ctx": int(original)}

    def stored(key: str, default: Any = None) -> Any:
        return metadata.get(f"{metadata['general.architecture']}.{key}", default)

    # Dynamic NTK raises the base as a sequence grows. llama.cpp's base is fixed, so use a full context's.
    stretch = max(1, factor * context_size / (original or stored("context_length")) - (factor - 1))
    n_rotary = stored("rope.dimension_count") or stored("embedding_length") // stored("attention.head_count")
    base = (base or stored("rope.freq_base", 10_000)) * math.pow(stretch, n_rotary / (n_rotary - 2))
    return params | {"rope_freq_base": base, "rope_freq_scale": 1}
