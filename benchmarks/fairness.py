"""What a large request costs a small one, and what a crowd of async streams costs in memory.

    python -m benchmarks.fairness

Targets: a one-tile request behind a 17-tile one takes at most 3 times its time alone, and 100 async streams
of 12-megapixel photos hold at most twice the memory of `generate_batch`.
"""

import asyncio
import itertools
import resource
import subprocess
import sys
import tempfile
import time
from argparse import SUPPRESS, ArgumentParser
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import llamavision as lv
from benchmarks.harness import SMOLVLM, interleave, seconds
from tests.pictures import CAT

N_STREAMS = 100
QUESTION = "Describe this picture."
FORMS = ["one path", "one array", "one PIL image", "100 files"]


def compare_waits(rounds: int) -> bool:
    cat, changes = np.asarray(Image.open(CAT).convert("RGB").resize((1024, 1024))), itertools.count()

    def new_picture() -> np.ndarray:
        """Every tile differs, since tiles are cached one by one."""
        return np.roll(cat, next(changes), axis=1)

    with lv.load(SMOLVLM, progress=False) as model:
        small = partial(model.generate, QUESTION, detail="low", max_tokens=16)

        def behind_large() -> float:
            before = model.stats.tiles_encoded
            large = model.stream(QUESTION, new_picture(), detail="high", max_tokens=16)
            time.sleep(0.1)
            waited = seconds(partial(small, new_picture()))
            assert large.reply.text
            assert model.stats.tiles_encoded == before + 17 + 1
            return waited

        times = interleave(
            {"alone": lambda: seconds(partial(small, new_picture())), "behind": behind_large}, rounds
        )
    ratio = times["behind"].median / times["alone"].median
    print(f"One tile: {times['alone']:.2f} s alone, {times['behind']:.2f} s behind 17; ratio {ratio:.2f}")
    return ratio <= 3


def peak_mib(folder: str, form: str, method: str) -> tuple[float, float]:
    """The peak of this process, which must be new, and how far that is above the warm model."""
    photos = sorted(Path(folder).glob("*.jpg"))
    images = {
        "one path": lambda: photos[:1] * N_STREAMS,
        "one array": lambda: [lv.read_image(photos[0])] * N_STREAMS,
        "one PIL image": lambda: [Image.open(photos[0]).convert("RGB")] * N_STREAMS,
        "100 files": lambda: photos,
    }[form]()
    requests = [(f"Question {number}?", image) for number, image in enumerate(images)]

    async def streams() -> None:
        await asyncio.gather(*[model.stream(*request, detail="low", max_tokens=2) for request in requests])

    with lv.load(SMOLVLM, progress=False) as model:
        model.generate(QUESTION, CAT, detail="low", max_tokens=2)
        warm = psutil.Process().memory_info().rss / 2**20
        if method == "batch":
            model.generate_batch(requests, detail="low", max_tokens=2)
        else:
            asyncio.run(streams())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return peak, peak - warm


def compare_memory() -> bool:
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        photo = Image.open(CAT).convert("RGB").resize((4000, 3000))
        for number in range(N_STREAMS):
            photo.paste((2 * number, 0, 0), (0, 0, 64, 64))
            photo.save(f"{folder}/{number}.jpg")
        for form in FORMS:
            command = [sys.executable, "-m", "benchmarks.fairness", "--measure", folder, form]
            batch, streams = (
                np.array(subprocess.check_output([*command, method]).split(), float)
                for method in ("batch", "async")
            )
            ratios.append(streams[0] / batch[0])
            print(
                f"{form}: peak {streams[0]:.0f} MiB as streams, {batch[0]:.0f} as a batch; "
                f"ratio {ratios[-1]:.2f}. Above the warm model: {streams[1]:.0f} and {batch[1]:.0f} MiB"
            )
    return max(ratios) <= 2


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--measure", nargs=3, help=SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(*peak_mib(*arguments.measure))
    else:
        sys.exit(not all([compare_waits(arguments.rounds), compare_memory()]))


if __name__ == "__main__":
    main()
