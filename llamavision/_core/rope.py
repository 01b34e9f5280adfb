"""The `rope=` option: position scaling, for contexts longer than a model was trained on."""

import math
from collections.abc import Mapping
from typing import Any

from llamavision._core.native import lib
from llamavision.errors import ModelError

_TYPES = {
    None: lib.LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED,
    "none": lib.LLAMA_ROPE_SCALING_TYPE_NONE,
    "linear": lib.LLAMA_ROPE_SCALING_TYPE_LINEAR,
    "yarn": lib.LLAMA_ROPE_SCALING_TYPE_YARN,
    "dynamic": lib.LLAMA_ROPE_SCALING_TYPE_NONE,
}
_NUMBERS = ("factor", "base", "original_context_size")


def parse_rope(option: object, metadata: Mapping[str, Any], context_size: int) -> dict[str, float]:
    """Returns llama.cpp's context parameters, where 0 means the model's own value."""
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
    params = {"rope_scaling_type": _TYPES[kind], "rope_freq_base": base}
    if kind != "dynamic":
        return params | {"rope_freq_scale": 1 / factor if factor else 0, "yarn_orig_ctx": int(original)}

    def stored(key: str, default: Any = None) -> Any:
        return metadata.get(f"{metadata['general.architecture']}.{key}", default)

    # Dynamic NTK raises the base as a sequence grows. llama.cpp's is fixed, so use that of a full context.
    stretch = max(1, factor * context_size / (original or stored("context_length")) - (factor - 1))
    n_rotary = stored("rope.dimension_count") or stored("embedding_length") // stored("attention.head_count")
    base = (base or stored("rope.freq_base", 10_000)) * math.pow(stretch, n_rotary / (n_rotary - 2))
    return params | {"rope_freq_base": base, "rope_freq_scale": 1}
