"""All async and batch requests of a model are prepared in one queue, and must not hold each other up."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import llamavision as lv
from tests.engine.tools import paused, wait_until
from tests.media.samples import saved
from tests.pictures import noise
from tests.systems import needs_fifos

N_WAITING = 6  # more than there are turns


def fill_the_queue(model):
    """While the model is paused, these keep every turn."""

    async def start():
        return [model.stream("What?", noise(seed), max_tokens=1) for seed in range(N_WAITING)]

    return asyncio.run(start())


@needs_fifos
def test_pipes_may_be_written_in_any_order(tiny, tmp_path):
    pipes = [tmp_path / str(number) for number in range(N_WAITING)]
    for pipe in pipes:
        os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(list, tiny.generate_each([("What?", pipe) for pipe in pipes], max_tokens=1))
        for pipe in reversed(pipes):
            pipe.write_bytes(saved(noise(0), "PNG"))
        assert [len(reply.tokens) for _, reply in replies.result()] == [1] * N_WAITING


@pytest.mark.parametrize("method", ["generate_batch", "generate_each"])
def test_a_batchs_timeout_counts_its_wait_for_other_callers(tiny, method):
    with paused(tiny):
        streams = fill_the_queue(tiny)
        with pytest.raises(lv.DeadlineError):
            list(getattr(tiny, method)(["Hello"], timeout=0.05))
    assert [len(stream.reply.tokens) for stream in streams] == [1] * N_WAITING


def test_preparing_does_not_wait_for_the_model(tiny):
    with paused(tiny):
        streams = fill_the_queue(tiny)
        assert asyncio.run(tiny.aio.prepare("Hello")).n_tokens == tiny.prepare("Hello").n_tokens
        assert tiny.stats.pending == len(streams)


def test_a_cancelled_decode_takes_nothing_from_the_next_one(tiny):
    async def main(sequence):
        with paused(tiny):
            first = asyncio.ensure_future(tiny.aio.decode_batch({sequence: [10]}))
            await asyncio.to_thread(wait_until, lambda: tiny.stats.pending)
            second = asyncio.ensure_future(tiny.aio.decode_batch({sequence: [11, 12, 13]}))
            await asyncio.sleep(0)
            first.cancel()
            await asyncio.wait([first])
        await second

    with tiny.sequence() as sequence:
        tiny.decode_batch({sequence: [8, 9]})
        asyncio.run(main(sequence))
        assert sequence.n_tokens == 5
