"""The costly step of sampling, which is in native/softmax.cpp."""

import numpy as np

from llamavision._core.context import Floats
from llamavision._core.native import ffi, lib


def softmax_weights(logits: Floats, temperature: float) -> Floats:
    """Each token's probability against the likeliest one's. It is exactly zero for a logit of -inf."""
    logits = np.ascontiguousarray(logits, np.float32)
    weights = np.empty_like(logits)
    source, target = ffi.from_buffer("float[]", logits), ffi.from_buffer("float[]", weights)
    lib.lv_softmax_weights(source, logits.size, float(logits.max()), temperature, target)
    return weights
