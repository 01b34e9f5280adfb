"""The `rope=` option: position scaling, for contexts longer than a model was trained on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llamavision._core.native import Pointer, lib
from llamavision.errors import ModelError

_TYPES = {
    None: lib.LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED,
    "none": lib.LLAMA_ROPE_SCALING_TYPE_NONE,
    "linear": lib.LLAMA_ROPE_SCALING_TYPE_LINEAR,
    "yarn": lib.LLAMA_ROPE_SCALING_TYPE_YARN,
    "dynamic": lib.LLAMA_ROPE_SCALING_TYPE_NONE,
}
_NUMBERS = ("factor", "base", "original_context_size")


@dataclass(frozen=True)
class RopeScaling:
    """llama.cpp's parameters, where 0 means the model's own value."""

    kind: int
    base: float
    scale: float
    original_context: int

    def apply(self, params: Pointer) -> None:
        params.rope_scaling_type = self.kind
        params.rope_freq_base = self.base
        params.rope_freq_scale = self.scale
        params.yarn_orig_ctx = self.original_context


def parse_rope(option: object, metadata: Mapping[str, Any], context_size: int) -> RopeScaling:
    if not isinstance(option, Mapping) or not set(option) <= {"type", *_NUMBERS}:
        raise ModelError(f"rope= takes a dict with the keys type, {', '.join(_NUMBERS)}; got {option!r}.")
    kind = option.get("type")
    if not isinstance(kind, str | None) or kind not in _TYPES:
        raise ModelError(f"The rope type is none, linear, yarn or dynamic, not {kind!r}.")
    for name in set(option) - {"type"}:
        if not isinstance(option[name], int | float) or not 1 <= option[name] < 2**31:
            raise ModelError(f"The rope {name} is a number of 1 or more, not {option[name]!r}.")
    if ("factor" in option) != (kind in ("linear", "yarn", "dynamic")):
        raise ModelError("A rope factor goes with the types linear, yarn and dynamic, and they need one.")

    factor, base, original = (option.get(name, 0) for name in _NUMBERS)
    if kind != "dynamic":
        return RopeScaling(_TYPES[kind], base, 1 / factor if factor else 0, int(original))

    def stored(key: str, default: Any = None) -> Any:
        return metadata.get(f"{metadata['general.architecture']}.{key}", default)

    # Dynamic NTK raises the base as a sequence grows. llama.cpp's is fixed, so use that of a full context.
    stretch = max(1, factor * context_size / (original or stored("context_length")) - (factor - 1))
    head_size = stored("rope.dimension_count") or stored("embedding_length") // stored("attention.head_count")
    base = (base or stored("rope.freq_base", 10_000)) * math.pow(stretch, head_size / (head_size - 2))
    return RopeScaling(_TYPES[kind], base, 1, 0)
