"""Checks and normalises logits."""

import numpy as np

from llamavision._core import Floats
from llamavision.errors import ModelError


class NonFiniteLogitsError(ModelError):
    def __str__(self) -> str:
        return "The model gave logits that are not finite; its weights or the embeddings are bad."


def check_logits(logits: Floats) -> None:
    if not np.isfinite(logits.max()):
        raise NonFiniteLogitsError


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    result: Floats = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result
