"""Each stage of a real model with our kernels against the stock ones, with caches off. See docs/speed.md.

    python -m benchmarks.stages

With --avx2 both sides are limited to AVX2, which needs an install of a release wheel.
"""

import argparse
import resource
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import llamavision as lv
from benchmarks.harness import SMOLVLM
from benchmarks.kernel_harness import compare, encoder_peaks, limit_to_avx2, load, load_stock_q8, start_table
from benchmarks.openvino_tile import openvino_tiles
from llamavision._cli.commands.bench import generation_rate, prefill_rate, tile_seconds
from tests.pictures import CAT

PHOTO = lv.read_image(CAT)
PROMPT_TOKENS = 875
TILE_GOP = (176, 39)  # in matmuls and in attention, for the encoder of the 256M and 500M models


def peak_memory(repo, accelerate):
    """In MiB, of a new process that answers one question."""
    command = [sys.executable, "-m", "benchmarks.stages", "-m", repo, "--peak-memory", str(int(accelerate))]
    return float(subprocess.check_output(command))


def compare_memory(repo):
    sides = {"stock": False, "llamavision": True}
    peaks = {name: partial(peak_memory, repo, on) for name, on in sides.items()}
    compare("Peak memory, MiB", peaks, 1, warm_up=0, are_rates=True)


def compare_tiles(repo, rounds, openvino):
    models = {
        "stock F16": load(repo, accelerate=False),
        "llamavision, int8": load(repo, precision="int8"),
        "llamavision, 16-bit": load(repo, precision="16-bit"),
        "stock Q8_0": load_stock_q8(repo),
    }
    contestants = {name: partial(tile_seconds, model, PHOTO, "low") for name, model in models.items()}
    with ExitStack() as stack:
        peers = stack.enter_context(openvino_tiles(repo)) if openvino else {}
        compare("One tile, seconds", contestants | peers | encoder_peaks(*TILE_GOP), rounds)


def compare_language(repo, rounds):
    models = {"stock": load(repo, accelerate=False), "llamavision": load(repo)}
    for work, measure in {
        f"Prefill of {PROMPT_TOKENS}": partial(prefill_rate, n_tokens=PROMPT_TOKENS),
        "One sequence": partial(generation_rate, n_sequences=1),
        "8 sequences": partial(generation_rate, n_sequences=8),
    }.items():
        rates = {name: partial(measure, model) for name, model in models.items()}
        compare(f"{work}, tokens/s", rates, rounds, are_rates=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default=SMOLVLM)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--avx2", action="store_true")
    parser.add_argument("--openvino", action="store_true", help="also time OpenVINO")
    parser.add_argument("--peak-memory", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    repo, rounds = arguments.model, arguments.rounds

    if arguments.peak_memory is not None:
        load(repo, accelerate=bool(arguments.peak_memory)).generate("What is this?", [PHOTO], detail="high")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(peak / 2 ** (20 if sys.platform == "darwin" else 10))
        return
    if arguments.avx2:
        limit_to_avx2()
    start_table()
    compare_memory(repo)  # first, as a child's peak starts from its parent's
    compare_tiles(repo, rounds, arguments.openvino)
    compare_language(repo, rounds)


if __name__ == "__main__":
    main()
