"""Two threads against one when a single core is free. The target is at most twice the time. It needs Linux.

python -m benchmarks.busy_machine
"""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

from benchmarks.harness import SMOLVLM
from benchmarks.kernel_harness import compare, load, start_table
from llamavision._cli.commands.bench import generation_rate, tile_seconds
from tests.pictures import CAT

ROUNDS = 5


def compare_threads(where, *counts):
    models = {f"threads={count}": load(SMOLVLM, threads=count) for count in counts}
    rates = {name: partial(generation_rate, model, 1) for name, model in models.items()}
    compare(f"{where}: tokens/s", rates, ROUNDS, are_rates=True)
    tiles = {name: partial(tile_seconds, model, CAT, "low") for name, model in models.items()}
    compare(f"{where}: seconds a tile", tiles, ROUNDS)


@contextmanager
def busy_program():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def main():
    cores = sorted(os.sched_getaffinity(0))
    start_table()
    os.sched_setaffinity(0, cores[:1])  # threads and programs inherit this
    compare_threads("One core", 1, 2)
    os.sched_setaffinity(0, cores[:2])
    compare_threads("Two cores", 2, 4)
    with busy_program():
        compare_threads("Two cores and a busy program", 1, 2)


if __name__ == "__main__":
    main()
