"""A transformer encoder that we run on ggml ourselves. Its graph is in native/towers."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from llamavision._core.context import Floats
from llamavision._core.logs import failure, forward_logs, native_call
from llamavision._core.native import Handle, ffi, lib
from llamavision._core.placement import AbortedError, Placement
from llamavision._core.weights import TENSOR_TYPES

_TYPE_IDS = {name: kind for kind, (name, *_) in TENSOR_TYPES.items()}
_REMEDY = 'Use a smaller embedder, or device="cpu".'


class TensorLayout(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def type(self) -> str: ...


class Tower(Handle):
    """The weights are copied to the device, so the tower does not depend on its file once it is made."""

    def __init__(
        self,
        weights: Mapping[str, TensorLayout],
        read: Callable[[str], bytes],
        placement: Placement,
        *,
        n_layers: int,
        n_heads: int,
        epsilon: float,
    ) -> None:
        cpu, names = placement.cpu, [ffi.new("char[]", name.encode()) for name in weights]
        self._abort_flag = cpu.abort_flag
        listed = [
            (name, _TYPE_IDS[weight.type], *(*weight.shape, 1)[:2])
            for name, weight in zip(names, weights.values(), strict=True)
        ]
        should_abort = ffi.addressof(lib, "lv_should_abort")
        place = placement.ggml_device, cpu.pool.pointer, cpu.threads, should_abort, cpu.abort_flag
        settings = n_layers, n_heads, epsilon, not placement.exact
        with native_call():
            if not (tower := lib.lv_tower_new(listed, len(listed), place, settings)):
                raise failure("Could not load the embedder", _REMEDY)
            super().__init__(tower, lib.lv_tower_free, *cpu.pointers())
            for name in weights:
                data = read(name)
                if not lib.lv_tower_set_weight(tower, name.encode(), data, len(data)):
                    raise failure("Could not load the embedder", _REMEDY)

    def run_siglip(self, inputs: Floats, width: int) -> Floats:
        """`inputs` is shaped inputs x positions x values. The result has a row of `width` for each input."""
        embeddings = np.empty((len(inputs), width), np.float32)
        source, target = (ffi.from_buffer("float[]", one) for one in (inputs, embeddings))
        with native_call():
            is_done = lib.lv_tower_run_siglip(self.pointer, source, *inputs.shape, target, embeddings.size)
            if self._abort_flag.requested:
                forward_logs(expected=True)
                raise AbortedError
            if not is_done:
                raise failure("The embedder failed", _REMEDY)
        return embeddings
