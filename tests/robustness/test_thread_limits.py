"""A system that refuses a thread gives a typed error, and the process goes on."""

import asyncio
import threading
from contextlib import contextmanager

import pytest

import llamavision as lv
from tests.engine.tools import assert_idle, run_python
from tests.pictures import noise
from tests.systems import needs_address_space_limit

pytestmark = needs_address_space_limit

# Each thread's stack takes 8 MiB of address space, so only a few fit.
UNDER_A_CAP = """
import resource, sys
import psutil
import llamavision as lv

lv.devices()
cap = psutil.Process().memory_info().vms + (300 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
"""


def test_a_model_whose_threads_cannot_start_raises(tiny_files):
    source = """
try:
    lv.load(sys.argv[1], threads=500)
except lv.ModelError as error:
    print(error)
print(len(lv.load(sys.argv[1], threads=1, context_size=64).generate("Hi", max_tokens=2).tokens))
"""
    result = run_python(UNDER_A_CAP + source, tiny_files().model)
    message, n_tokens = result.stdout.splitlines()
    assert ("threads could not start" in message, n_tokens, result.returncode) == (True, "2", 0)


def test_quantising_makes_do_with_the_threads_that_start(tiny_files, tmp_path):
    source = """
from pathlib import Path
from llamavision import _core
_core.quantize(Path(sys.argv[1]), Path(sys.argv[2]), "Q8_0", int(sys.argv[3]))
"""
    for threads in ("1", "500"):
        result = run_python(UNDER_A_CAP + source, tiny_files(dtype="F16").model, tmp_path / threads, threads)
        assert result.returncode == 0, result.stderr
    assert (tmp_path / "500").read_bytes() == (tmp_path / "1").read_bytes()


@contextmanager
def no_new_threads():
    previous = threading.stack_size(1 << 50)
    try:
        yield
    finally:
        threading.stack_size(previous)


def test_a_scheduler_that_cannot_start_fails_the_load(load_tiny):
    with no_new_threads(), pytest.raises(lv.ModelError, match="thread could not start"):
        load_tiny()


async def awaited(model):
    return await model.stream("What?")


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.generate("What?", timeout=100),
        lambda model: model.generate("What?", regex="ab"),
        lambda model: asyncio.run(awaited(model)),
        lambda model: list(model.generate_each(["What?"])),
        lambda model: list(model.watch([noise(0)], "What?", live=True)),
    ],
    ids=["timeout", "constraint", "async", "each", "watch"],
)
def test_a_request_whose_thread_cannot_start_is_busy(tiny, call):
    with no_new_threads(), pytest.raises(lv.BusyError, match="thread could not start"):
        call(tiny)
    assert_idle(tiny)
    assert tiny.generate("What?", regex="ab", timeout=100).text == "ab"


def test_threads_that_share_a_core_sleep_at_barriers(tiny_files):
    source = """
import os, resource, sys
import llamavision as lv

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
model = lv.load(sys.argv[1], threads=2)
before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
n_tokens = len(model.generate("Hi", max_tokens=20).tokens)
print((resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before) / n_tokens)
"""
    # A thread that only spins is taken off the core, which is not a voluntary switch.
    assert float(run_python(source, tiny_files("text").model).stdout) > 20
