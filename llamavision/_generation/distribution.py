"""Draws a token at random, without sorting the vocabulary."""

from random import Random

import numpy as np
from numpy.typing import NDArray

from llamavision._core import Floats, softmax_weights, top_tokens
from llamavision._generation.options import GenerationParams

Doubles = NDArray[np.float64]

_BLOCK_SIZE = 512


def draw_token(logits: Floats, params: GenerationParams, random: Random) -> int:
    """Applies the temperature, `top_k`, `top_p` and `min_p`, in that order, as transformers does."""
    if not 0 < params.top_k < len(logits):
        return _draw_from_nucleus(logits, params, random)
    tokens = top_tokens(logits, params.top_k)
    return int(tokens[_draw_from_nucleus(logits[tokens], params, random)])


def _draw_from_nucleus(logits: Floats, params: GenerationParams, random: Random) -> int:
    weights = softmax_weights(logits, params.temperature)
    blocks = _cumulative_blocks(weights)
    nucleus = params.top_p * blocks[-1]
    if params.min_p:
        weights *= weights >= params.min_p
        blocks = _cumulative_blocks(weights)

    while True:
        start = _draw(blocks, random) * _BLOCK_SIZE
        index = start + _draw(weights[start : start + _BLOCK_SIZE].cumsum(dtype=np.float64), random)
        if params.top_p == 1:
            return index
        # It is in the nucleus unless the likelier tokens fill that. If they do, draw again from them alone.
        # Of equal tokens, the earlier counts as the likelier.
        weights[:index] *= weights[:index] >= weights[index]
        weights[index:] *= weights[index:] > weights[index]
        blocks = _cumulative_blocks(weights)
        if blocks[-1] < nucleus or not blocks[-1]:
            return index


def _cumulative_blocks(weights: Floats) -> Doubles:
    return np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK_SIZE)).cumsum(dtype=np.float64)


def _draw(cumulative: Doubles, random: Random) -> int:
    """Never an index whose own weight is zero."""
    return int(cumulative.searchsorted((1 - random.random()) * cumulative[-1]))
