"""The Windows wheel under Wine, against this install on Linux.

Run wheels/windows/check.sh first, which installs that wheel. The target is for the kernels, so the last
column leaves out the time that Python takes between the language model's passes.
"""

import statistics
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import llamavision as lv
from benchmarks.support.harness import load_uncached, row, seconds, table
from llamavision import _core
from llamavision._cli.commands.bench import generation_rate, prefill_rate, tile_seconds
from tests.pictures import CAT, SMOLVLM

MODEL = SMOLVLM
WINDOWS_PYTHON = Path(__file__).parents[1] / "wheels/windows/python.sh"
MIN_SPEED = 0.9


def tile_rate(model):
    return 1 / tile_seconds(model, lv.read_image(CAT), "low")


# Each kind of work has the encoder's precision, and the function that gives its rate.
WORK = {
    "Tiles, int8": ("int8", tile_rate),
    "Tiles, 16-bit": ("16-bit", tile_rate),
    "Tokens of a prefill": ("int8", partial(prefill_rate, n_tokens=875)),
    "Tokens of one sequence": ("int8", partial(generation_rate, n_sequences=1)),
    "Tokens of 8 sequences": ("int8", partial(generation_rate, n_sequences=8)),
}


def serve_rates(source):
    """Runs in each system's Python. It names its kernels, and then measures the work that each line names."""
    models = {precision: load_uncached(source, precision=precision) for precision in ("int8", "16-bit")}
    decode, pass_rates = _core.Context.decode, []

    def timed_decode(context, segments, **options):
        n_tokens = sum(len(segment.tokens) for segment in segments)
        pass_rates.append(n_tokens / seconds(partial(decode, context, segments, **options)))

    _core.Context.decode = timed_decode
    print(_core.kernel_name(), flush=True)
    for line in sys.stdin:
        precision, measure = WORK[line.strip()]
        whole = measure(models[precision])
        print(whole, statistics.median(pass_rates or [whole]), flush=True)
        pass_rates.clear()


def rates(process, work):
    """The rate of the whole call, and that of the kernels alone."""
    print(work, file=process.stdin, flush=True)
    return list(map(float, process.stdout.readline().split()))


def speed(run):
    pythons = {"Linux": sys.executable, "Windows": run.size(WINDOWS_PYTHON, quick=sys.executable)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        processes = {
            system: stack.enter_context(subprocess.Popen([python, "-m", __name__, run.model], **pipes))
            for system, python in pythons.items()
        }
        names = {system: process.stdout.readline().strip() for system, process in processes.items()}
        assert names["Windows"] == names["Linux"], names
        table("Work a second", *pythons, "Windows against Linux", "The kernels alone")
        for work in WORK:
            contestants = {system: partial(rates, process, work) for system, process in processes.items()}
            samples = run.interleave(contestants, rounds=11).values()
            linux, windows = (np.median(sample.values, axis=0) for sample in samples)
            whole, kernels = windows / linux
            row(work, f"{linux[0]:.4g}", f"{windows[0]:.4g}", f"{whole:.2f}", f"{kernels:.2f}")
            run.expect(kernels >= MIN_SPEED, f"{MIN_SPEED:.0%} of Linux's speed")


PARTS = [speed]

if __name__ == "__main__":
    serve_rates(sys.argv[1])
