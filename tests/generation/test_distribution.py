"""Random draws against the distribution that transformers' warpers give, worked out here by sorting."""

from random import Random

import numpy as np
import pytest

from llamavision._core import softmax_weights, top_tokens
from llamavision._generation.options import GenerationParams
from llamavision._generation.sampler import draw_token

N_DRAWS = 4000
# Several blocks and a part of one, with a long tail, and with tokens that are banned.
LOGITS = 2 * np.random.default_rng(0).standard_normal(1700, np.float32)
LOGITS[[0, 511, 512, 1699]] = [7, 7.5, 6.5, 8]
LOGITS[5::7] = -np.inf


def expected(temperature, top_k=0, top_p=1, min_p=0):
    ranked = np.argsort(-LOGITS)[: top_k or None]
    chances = np.exp((LOGITS[ranked] - LOGITS.max()).astype(float) / temperature)
    chances /= chances.sum()
    chances[1:][chances.cumsum()[:-1] >= top_p] = 0
    chances[chances < min_p * chances[0]] = 0
    by_token = np.zeros(len(LOGITS))
    by_token[ranked] = chances / chances.sum()
    return by_token


@pytest.mark.parametrize(
    "settings",
    [
        *({"temperature": value} for value in (1e-5, 0.3, 1, 3, 1000)),
        *({"temperature": 1, "top_p": value} for value in (0, 0.3, 0.6, 0.95)),
        *({"temperature": 2, "top_k": value} for value in (1, 5, 100, 1600, 5000)),
        *({"temperature": 1, "min_p": value} for value in (0.02, 1)),
        {"temperature": 1.5, "top_k": 20, "top_p": 0.7},
        {"temperature": 1.5, "top_p": 0.4, "min_p": 0.1},
        {"temperature": 1.5, "top_p": 0.1, "min_p": 0.1},
    ],
    ids=str,
)
def test_draws_follow_the_exact_distribution(settings):
    chances, random, params = expected(**settings), Random(0), GenerationParams.parse(settings)
    drawn = [draw_token(LOGITS, params, random) for _ in range(N_DRAWS)]
    shares = np.bincount(drawn, minlength=len(LOGITS)) / N_DRAWS
    assert not shares[chances == 0].any()
    assert shares[chances > 20 / N_DRAWS].all()
    # Kolmogorov and Smirnov's test at the level of 0.0001, by id and by rank.
    for order in (slice(None), np.argsort(chances)):
        assert np.abs((shares - chances)[order].cumsum()).max() < 2.3 / N_DRAWS**0.5


@pytest.mark.parametrize("temperature", [1e-5, 0.1, 1, 1000])
def test_weights_are_the_exponentials(temperature):
    logits = np.append(LOGITS, np.float32([-3e38, 8 - 1e-6, 8]))[::-1]
    exact, weights = np.exp((logits.astype(float) - 8) / temperature), softmax_weights(logits, temperature)
    np.testing.assert_allclose(weights, exact, rtol=2e-5, atol=2e-38)
    assert weights.max() == 1
    assert not weights[exact == 0].any()


@pytest.mark.parametrize(("top_p", "kept"), [(0, {1}), (0.3, {1, 2}), (0.6, {1, 2, 3})])
def test_top_p_keeps_only_as_many_equal_tokens_as_it_needs(top_p, kept):
    logits, random = np.float32([-5, 1, 1, 1, 1]), Random(0)
    params = GenerationParams.parse({"temperature": 1, "top_p": top_p})
    assert {draw_token(logits, params, random) for _ in range(200)} == kept


@pytest.mark.parametrize("number", [0, 1 - 2**-53])
@pytest.mark.parametrize("top_k", [0, 2])
def test_the_extreme_random_numbers_give_no_banned_token(number, top_k):
    logits, random = np.full(2000, -np.inf, np.float32), Random()
    logits[700] = -3e38
    random.random = lambda: number
    assert draw_token(logits, GenerationParams.parse({"temperature": 1, "top_k": top_k}), random) == 700


@pytest.mark.parametrize("count", [1, 40, 999, 2000])
@pytest.mark.parametrize("order", ["random", "rising", "falling"])
def test_the_top_tokens_are_those_of_a_stable_sort(count, order):
    logits = np.random.default_rng(0).integers(0, 300, 1000).astype(np.float32)
    logits = {"random": logits, "rising": np.sort(logits), "falling": np.sort(logits)[::-1].copy()}[order]
    logits[::7] = -np.inf
    expected = sorted(token for token in np.argsort(-logits, kind="stable")[:count] if token % 7)
    assert top_tokens(logits, count).tolist() == expected
