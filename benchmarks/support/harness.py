"""Measuring and reporting. Times drift, so contestants take turns and only their ratios are compared."""

import ctypes
import multiprocessing
import re
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import llamavision as lv


@dataclass(frozen=True)
class Sample:
    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({min(self.values):{spec}} to {max(self.values):{spec}})"


class Run(Namespace):
    """The command line's arguments, and `scratch`, a folder that is deleted at the end."""

    has_missed = False

    def size(self, full, *, quick):
        return quick if self.quick else full

    def interleave(self, contestants: Mapping[str, Callable], rounds: int, warm_up=1) -> dict[str, Sample]:
        """Each contestant returns its own measurement. The order reverses every round."""
        rounds, warm_up, pause = self.size((self.rounds or rounds, warm_up, 0.2), quick=(1, 0, 0))
        values = {name: [] for name in contestants}
        for turn in range(warm_up + rounds):
            for name in reversed(values) if turn % 2 else values:
                time.sleep(pause)  # the last contestant's threads spin for a moment
                values[name].append(contestants[name]())
        return {name: Sample(measured[warm_up:]) for name, measured in values.items()}

    def expect(self, is_met: bool, target: str) -> None:
        """A missed target makes the exit status 1. A quick run has no targets."""
        if not is_met and not self.quick:
            print(f"Missed: {target}")
            self.has_missed = True


def table(*headings: str) -> None:
    print()
    row(*headings)
    print("|---" * len(headings) + "|")


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def load_uncached(source, **settings) -> lv.Model:
    return lv.load(source, cache_bytes=0, reuse_prefix=False, progress=False, **settings)


def in_new_process(function, *arguments):
    """Memory is measured in a new process, which holds nothing from earlier work."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def seconds_and_mib(work: Callable[[], object]) -> tuple[float, float]:
    """The work's time, and how far it raises the process's peak resident memory. This needs Linux."""

    def resident(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    ctypes.CDLL(None).malloc_trim(0)  # otherwise the work would reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # this resets the peak
    before = resident("VmRSS")
    return seconds(work), resident("VmHWM") - before
