"""The transformer encoders that we run on ggml ourselves. Their graphs are in native/towers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from llamavision._core.context import Floats
from llamavision._core.logs import failure, forward_logs, native_call
from llamavision._core.native import Handle, Pointer, ffi, lib
from llamavision._core.placement import AbortedError, Placement
from llamavision._core.weights import TENSOR_TYPES

_TYPE_IDS = {name: kind for kind, (name, *_) in TENSOR_TYPES.items()}


class TensorLayout(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def type(self) -> str: ...


class Tower(Handle):
    """The weights are copied to the device, so the tower does not depend on its file once it is made."""

    # What errors call the tower, and what they advise when memory runs out.
    _title: str
    _remedies: tuple[str, str]  # the arguments of `Placement.memory_remedy`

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
        self._abort_flag, self._remedy = cpu.abort_flag, placement.memory_remedy(*self._remedies)
        listed = [
            (name, _TYPE_IDS[weight.type], *(*weight.shape, 1)[:2])
            for name, weight in zip(names, weights.values(), strict=True)
        ]
        should_abort = ffi.addressof(lib, "lv_should_abort")
        place = placement.ggml_device, cpu.pool.pointer, cpu.threads, should_abort, cpu.abort_flag
        settings = n_layers, n_heads, epsilon, not placement.exact
        with native_call():
            if not (tower := lib.lv_tower_new(listed, len(listed), place, settings)):
                raise failure(f"Could not load the {self._title}", self._remedy)
            super().__init__(tower, lib.lv_tower_free, *cpu.pointers())
            for name in weights:
                data = read(name)
                if not lib.lv_tower_set_weight(tower, name.encode(), data, len(data)):
                    raise failure(f"Could not load the {self._title}", self._remedy)

    def _run(self, function: Callable[..., bool], *inputs: object, shape: tuple[int, int]) -> Floats:
        embeddings = np.empty(shape, np.float32)
        with native_call():
            is_done = function(self.pointer, *inputs, _pointer(embeddings), embeddings.size)
            if self._abort_flag.requested:
                forward_logs(expected=True)
                raise AbortedError
            if not is_done:
                raise failure(f"The {self._title} failed", self._remedy)
        return embeddings


class SiglipTower(Tower):
    _title, _remedies = "embedder", ("Use a smaller embedder.", 'device="cpu"')

    def run(self, inputs: Floats, width: int) -> Floats:
        """`inputs` is shaped inputs x positions x values. The result has a row of `width` for each input."""
        return self._run(lib.lv_tower_run_siglip, _pointer(inputs), *inputs.shape, shape=(len(inputs), width))


class MllamaPicture(NamedTuple):
    """native/towers/towers.h explains these fields."""

    patches: Floats
    positions: Floats
    tile_vectors: Floats
    n_picture_rows: int
    n_empty_rows: int
    n_padding_rows: int
    n_empty_copies: int


class MllamaTower(Tower):
    _title, _remedies = "vision encoder", ("Use a smaller type of projector.", 'vision_device="cpu"')

    def run(self, picture: MllamaPicture, width: int) -> Floats:
        fields = [_pointer(field) if isinstance(field, np.ndarray) else field for field in picture]
        return self._run(lib.lv_tower_run_mllama, fields, shape=(picture.n_picture_rows, width))


def _pointer(values: Floats) -> Pointer:
    return ffi.from_buffer("float[]", values)
