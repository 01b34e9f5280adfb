"""Ways to order events without timing them, and the fresh computation that all others must match."""

import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import psutil

from tests.devices import logit_tolerance

# Cached, forked and co-batched logits must be this close to fresh ones, with F32 weights.
TOLERANCE = logit_tolerance(1e-3)

# One family for each kind of memory: plain, M-RoPE, sliding window with two-way images, two recurrent,
# and cross-attention.
MEMORY_KINDS = ["smolvlm-fast", "qwen2-vl", "sliding", "hybrid", "lfm2-vl", "mllama"]

# Tiny models never end an answer, so this many tokens keep one running for seconds.
ENDLESS = 7000


def wait_until(condition, seconds=120, interval=0.001):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(interval)


def descendants(word):
    """This process's living descendants with that in their command. Any may end while it is looked at."""
    parents = {}
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            if word in " ".join(child.cmdline()):
                parents[child] = child.ppid()
    # On Windows, a virtual environment's Python is a launcher that has the same command as its child.
    return [child for child in parents if sys.platform != "win32" or child.pid not in parents.values()]


def has_ended(pid):
    """A process shows as a zombie while its other threads are still ending, and they hold its files open."""
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True


@contextmanager
def paused(model):
    """Holds the scheduler between two computations, so that what is submitted meanwhile arrives together."""
    held, released = threading.Event(), threading.Event()
    model._engine._scheduler.post(lambda: (held.set(), released.wait()))
    try:
        assert held.wait(120)
        yield
    finally:
        released.set()


def context_of(model):
    return model._engine._scheduler._context


def assert_idle(model):
    """Nothing is left running or held. Cancelled work is freed a moment after its caller is told."""

    def is_idle():
        # Paused, since in the middle of a step a cancelled job may be about to open its slot.
        with paused(model):
            stats = model.stats
        return not (stats.pending or stats.sequences or stats.context_used)

    wait_until(is_idle)


def fresh_logits(model, *parts):
    """Every row's logits, computed alone in a new sequence."""
    with model.sequence() as sequence:
        return model.decode_batch({sequence: parts}, all_logits=True)[0]


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def assert_fresh(model, prompt, reply):
    """The reply, which must have logprobs, is what a fresh computation of its prompt gives."""
    expected = log_softmax(fresh_logits(model, prompt, *reply.tokens)[prompt.n_tokens - 1 :])
    assert len(reply.logprobs) == len(reply.tokens)
    for row, chosen in zip(expected, reply.logprobs, strict=False):
        for entry in (chosen, *chosen.top):
            assert abs(entry.logprob - row[entry.token]) < TOLERANCE


def run_python(source, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
