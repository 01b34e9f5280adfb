"""Time and memory at ten times the usual pixels, images, tokens and messages."""

from functools import partial

import numpy as np
from PIL import Image

import llamavision as lv
from benchmarks.support.harness import in_new_process, load_uncached, row, seconds_and_mib, table
from tests.pictures import COFFEE, SMOLVLM, noise

MODEL = SMOLVLM
SENTENCE = "The quick brown fox jumps over the lazy dog. "  # ten tokens


def pixels(model, folder, scale):
    path = folder / f"{scale}.jpg"
    if not path.exists():
        height = round((12e6 * scale * 3 / 4) ** 0.5)
        Image.fromarray(np.tile(lv.read_image(COFFEE), (25, 25, 1))[:height, : height * 4 // 3]).save(path)
    return partial(model.generate, "What is it?", path, detail="low", max_tokens=1)


def images(model, folder, scale):
    frames = [noise(seed, 640, 480) for seed in range(scale)]
    return partial(model.generate, "What changes?", frames, detail="low", max_tokens=1)


def tokens(model, folder, scale):
    return partial(model.generate, SENTENCE * 20 * scale, max_tokens=1)


def messages(model, folder, scale):
    turns = [{"role": role, "content": SENTENCE * 4 + "<image>"} for role in ("user", "assistant")]
    return partial(model.prepare, turns * 100 * scale)


CASES = {
    "An answer about a JPEG of 12, then 120 megapixels": pixels,
    "An answer about 1, then 10 images": images,
    "An answer to 200, then 2,000 tokens": tokens,
    "Preparing 200, then 2,000 messages": messages,
}


def measure(source, make_work, folder, scale):
    with load_uncached(source) as model:
        model.generate("Hi", noise(0), max_tokens=1)
        return seconds_and_mib(make_work(model, folder, scale))


def tenfold(run):
    table("Work", "Seconds", "Ratio", "Peak MiB added", "Ratio")
    # A quick run stays in this process and at the usual size.
    call = run.size(partial(in_new_process, measure), quick=measure)
    scales = {"usual": 1, "large": run.size(10, quick=1)}
    for case, make_work in CASES.items():
        sizes = {name: partial(call, run.model, make_work, run.scratch, one) for name, one in scales.items()}
        medians = [np.median(one.values, axis=0) for one in run.interleave(sizes, 3, warm_up=0).values()]
        cells = (f"{small:.3g}, {large:.4g} | {large / small:.1f}" for small, large in np.transpose(medians))
        row(case, *cells)


PARTS = [tenfold]
