"""Whether memory grows over 10,000 distinct frames of a live source. The model is a tiny random one.

python -m benchmarks.watch_memory
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import count, islice

import numpy as np
import psutil

import llamavision as lv
from tests.pictures import noise
from tests.tiny import write_family


def camera() -> Iterator[np.ndarray]:
    for seed in count():
        yield noise(seed, 160, 120)
        time.sleep(0.001)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=10_000)
    parser.add_argument("--warm-up", type=int, default=1_000)
    parser.add_argument("--cache-bytes", type=int, help="default: that of load")
    arguments = parser.parse_args()
    options = {} if arguments.cache_bytes is None else {"cache_bytes": arguments.cache_bytes}
    sizes = []
    with (
        tempfile.TemporaryDirectory() as folder,
        lv.load(write_family("smolvlm-fast", folder)[0], threads=1, **options) as model,
        closing(model.watch(camera(), "What is this?", max_tokens=2)) as watching,
    ):
        for frames in (arguments.warm_up, arguments.frames):
            assert not any(seen.reused for seen in islice(watching, frames))
            sizes.append(psutil.Process().memory_info().rss / 1e6)
        assert model.stats.tiles_encoded == arguments.warm_up + arguments.frames
    growth = sizes[1] / sizes[0] - 1
    print(f"Resident: {sizes[0]:.1f} MB, then {sizes[1]:.1f} MB: {growth:+.2%} (target: under 2%)")
    sys.exit(growth >= 0.02)


if __name__ == "__main__":
    main()
