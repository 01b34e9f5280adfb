"""How many inferences a noisy, still scene is spared, and how many small objects are noticed.

python -m benchmarks.watch_changes
"""

import sys
import tempfile

import numpy as np
from PIL import Image

import llamavision as lv
from tests.media.videos import with_noise
from tests.pictures import CAT, COFFEE, ROCKET
from tests.tiny import write_family

STILL_FRAMES = OBJECTS = 100


def with_object(scene: np.ndarray, seed: int) -> np.ndarray:
    """1% of the frame, of any colour and in any place."""
    random, entered = np.random.default_rng(seed), scene.copy()
    height, width = len(scene) // 10, scene.shape[1] // 10
    top, left = random.integers([9 * height, 9 * width])
    entered[top : top + height, left : left + width] = random.integers(256, size=3)
    return entered


def trial(model: lv.Model, scene: np.ndarray, sigma: int) -> tuple[int, int]:
    def reused(scenes: list[np.ndarray]) -> list[bool]:
        frames = (with_noise(frame, seed, sigma) for seed, frame in enumerate(scenes))
        return [seen.reused for seen in model.watch(frames, "?", live=False, max_tokens=1)]

    visits = [frame for seed in range(OBJECTS) for frame in (scene, with_object(scene, seed))]
    return sum(reused([scene] * STILL_FRAMES)), reused(visits)[1::2].count(False)


def main() -> None:
    missed = False
    with (
        tempfile.TemporaryDirectory() as folder,
        lv.load(write_family("smolvlm-fast", folder)[0], threads=1) as model,
    ):
        for size, sigma in [((160, 120), 10), ((640, 480), 5), ((640, 480), 20)]:
            scenes = [
                np.asarray(Image.fromarray(lv.read_image(p)).resize(size)) for p in (CAT, COFFEE, ROCKET)
            ]
            spared, noticed = np.mean([trial(model, scene, sigma) for scene in scenes], 0) / [
                STILL_FRAMES,
                OBJECTS,
            ]
            print(f"{size[0]}x{size[1]}, noise of {sigma} levels: {spared:.1%} spared, {noticed:.1%} noticed")
            missed |= bool(spared < 0.9 or noticed < 0.99)
    sys.exit(missed)


if __name__ == "__main__":
    main()
