"""The time to choose a token from Gemma's 262,144. The target is under a millisecond.

python -m benchmarks.sampling
"""

import sys
from functools import partial
from itertools import product
from random import Random

import numpy as np

from benchmarks.harness import interleave, seconds
from llamavision._generation.options import GenerationParams
from llamavision._generation.sampler import draw_token

N_DRAWS = 200
SETTINGS = [
    {"temperature": 1},
    {"temperature": 0.2},
    {"temperature": 1, "top_p": 0.95},
    {"temperature": 0.7, "top_p": 0.8},
    {"temperature": 1, "min_p": 0.05},
    {"temperature": 1, "top_k": 64, "top_p": 0.95},
]


def milliseconds(logits, settings):
    params, random = GenerationParams.parse(settings), Random(0)
    return seconds(lambda: [draw_token(logits, params, random) for _ in range(N_DRAWS)]) / N_DRAWS * 1000


def main():
    flat = 3 * np.random.default_rng(0).standard_normal(262_144, np.float32)
    peaked = flat.copy()
    peaked[::30_000] += 20
    contestants = {
        f"{name} logits, {settings}": partial(milliseconds, logits, settings)
        for (name, logits), settings in product({"Flat": flat, "Peaked": peaked}.items(), SETTINGS)
    }
    samples = interleave(contestants, rounds=3)
    for name, sample in samples.items():
        print(f"{name}: {sample:.2f} ms")
    sys.exit(max(sample.median for sample in samples.values()) >= 1)


if __name__ == "__main__":
    main()
