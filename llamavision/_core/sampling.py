"""The costly steps of sampling, which are in native/sampling.cpp."""

import numpy as np

from llamavision._core.context import Floats, Integers
from llamavision._core.native import ffi, lib


def top_tokens(logits: Floats, count: int) -> Integers:
    """The `count` likeliest tokens that are not banned, in order of id. A tie goes to the lower id."""
    tokens = np.empty(count, np.int32)
    source = ffi.from_buffer("float[]", np.ascontiguousarray(logits, np.float32))
    return tokens[: lib.lv_top_tokens(source, logits.size, ffi.from_buffer("int32_t[]", tokens), count)]


def softmax_weights(logits: Floats, temperature: float) -> Floats:
    """Each token's probability divided by the highest one. A logit of -inf gives exactly zero."""
    logits = np.ascontiguousarray(logits, np.float32)
    weights = np.empty_like(logits)
    source, target = ffi.from_buffer("float[]", logits), ffi.from_buffer("float[]", weights)
    lib.lv_softmax_weights(source, logits.size, float(logits.max()), temperature, target)
    return weights
