"""Models in one process take turns on its cores."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from llamavision._core import default_threads
from llamavision._core.cores import AbortedError, CoreClaim
from tests.engine.tools import ENDLESS, wait_until


def claim(share, *, waits=True):
    return CoreClaim(share, lambda: not waits)


def test_claims_run_at_once_only_if_their_shares_fit():
    with ExitStack() as running:
        for _ in range(3):
            running.enter_context(claim(1 / 3, waits=False).turn())
        with pytest.raises(AbortedError):
            running.enter_context(claim(1 / 3, waits=False).turn())


def test_whole_claims_never_overlap_and_none_is_kept_out():
    computing, n_turns = threading.Lock(), [0, 0, 0]

    def work(index):
        own = claim(1)
        while min(n_turns) < 20:
            with own.turn():
                assert computing.acquire(blocking=False)
                threading.Event().wait(0.002)
                n_turns[index] += 1
                computing.release()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))
    assert min(n_turns) == 20


def test_a_model_waits_for_the_cores_and_can_be_cancelled_meanwhile(tiny):
    with claim(1).turn():
        with pytest.raises(TimeoutError):
            tiny.generate("Hello", max_tokens=2, timeout=0.2)
        waiting = tiny.stream("Hello", max_tokens=2)
        assert tiny.stats.tokens_decoded == 0
    assert len(waiting.reply.tokens) == 2


def test_a_model_that_is_always_busy_leaves_turns_for_others(load_tiny, load_tiny_embedder):
    everything = {"threads": default_threads()}
    busy, other = load_tiny(context_size=131072, **everything), load_tiny(**everything)
    expected = other.generate("Hello", max_tokens=20)
    with busy.stream("Hello", max_tokens=10 * ENDLESS):
        wait_until(lambda: busy.stats.tokens_decoded > 50)
        assert other.generate("Hello", max_tokens=20).text == expected.text
        assert len(load_tiny_embedder(**everything).embed_texts(["a cat"])) == 1
        assert busy.stats.pending == 1
