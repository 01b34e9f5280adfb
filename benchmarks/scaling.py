"""Time and memory at ten times the usual pixels, images and prompt length. Linux only.

    python benchmarks/scaling.py

Every figure comes from a new process, with the caches off. Memory is the rise in its peak resident size.
"""

import argparse
import ctypes
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from harness import SMOLVLM, interleave, seconds
from PIL import Image

import llamavision as lv

SENTENCE = "The quick brown fox jumps over the lazy dog. "  # ten tokens
Work = Callable[[], object]


def photo(folder: Path, megapixels: int) -> Path:
    path = folder / f"{megapixels}.jpg"
    if not path.exists():
        height = round((megapixels * 1e6 * 3 / 4) ** 0.5)
        tile = lv.read_image(Path(__file__).parents[1] / "examples/photos/coffee.png")
        Image.fromarray(np.tile(tile, (25, 25, 1))[:height, : height * 4 // 3]).save(path)
    return path


def pixels(model: lv.Model, folder: Path, scale: int) -> Work:
    return partial(model.generate, "What is it?", photo(folder, 12 * scale), detail="low", max_tokens=1)


def images(model: lv.Model, folder: Path, scale: int) -> Work:
    frames = list(np.random.default_rng(0).integers(0, 256, (scale, 480, 640, 3), np.uint8))
    return partial(model.generate, "What changes?", frames, detail="low", max_tokens=1)


def prompt(model: lv.Model, folder: Path, scale: int) -> Work:
    return partial(model.generate, SENTENCE * 20 * scale, max_tokens=1)


def preparing(model: lv.Model, folder: Path, scale: int) -> Work:
    turns = [{"role": role, "content": SENTENCE * 4 + "<image>"} for role in ("user", "assistant")]
    return partial(model.prepare, turns * 100 * scale)


CASES = {
    "An answer about a JPEG of 12, then 120 megapixels": pixels,
    "An answer about 1, then 10 images": images,
    "An answer to 200, then 2,000 tokens": prompt,
    "Preparing 200, then 2,000 messages": preparing,
}


def resident(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_here(case: str, scale: int, folder: Path) -> None:
    with lv.load(SMOLVLM, cache_bytes=0, reuse_prefix=False, progress=False) as model:
        model.generate("Hi", np.zeros((9, 9), np.uint8), max_tokens=1)
        work = CASES[case](model, folder, scale)
        ctypes.CDLL(None).malloc_trim(0)  # or the work would reuse freed memory unseen
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before = resident("VmRSS")
        print(json.dumps([seconds(work), resident("VmHWM") - before]))


def measure(case: str, scale: int, folder: str, megabytes: list[float]) -> float:
    command = [sys.executable, __file__, "--child", case, str(scale), folder]
    taken, memory = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    megabytes.append(memory)
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=[case.__name__ for case in CASES.values()])
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return measure_here(options.child[0], int(options.child[1]), Path(options.child[2]))
    print("| Work | Seconds | Ratio | MiB | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for case in (case for case, make in CASES.items() if options.only in (None, make.__name__)):
            memory: dict[str, list[float]] = {"1": [], "10": []}
            runs = {scale: partial(measure, case, int(scale), folder, memory[scale]) for scale in memory}
            times = [sample.median for sample in interleave(runs, options.rounds, warm_up=0).values()]
            sizes = [float(np.median(values)) for values in memory.values()]
            cells = (f"{small:.3g}, {large:.4g} | {large / small:.1f}" for small, large in (times, sizes))
            print(f"| {case} | {' | '.join(cells)} |", flush=True)
    return None


if __name__ == "__main__":
    main()
