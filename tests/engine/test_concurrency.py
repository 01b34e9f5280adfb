"""Many callers at once: threads, batches, tasks, and the room that they share."""

import asyncio
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

import llamavision as lv
from tests.engine.tools import ENDLESS, MEMORY_KINDS, assert_fresh, assert_idle, paused, wait_until
from tests.pictures import noise


def test_eight_threads_each_get_their_own_answers(load_tiny):
    model, alone = load_tiny(context_size=512), load_tiny(reuse_prefix=False)

    def ask(seed):
        return model.generate("What is this?", noise(seed, 64, 32), max_tokens=12, logprobs=3)

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(ask, range(200)))
    for seed, reply in enumerate(replies):
        assert len(reply.tokens) == 12
        assert_fresh(alone, alone.prepare("What is this?", noise(seed, 64, 32)), reply)
    # The check above would notice a swap.
    with pytest.raises(AssertionError):
        assert_fresh(alone, alone.prepare("What is this?", noise(0, 64, 32)), replies[1])
    assert_idle(model)


def test_a_batch_answers_in_order(tiny):
    pictures = [noise(seed) for seed in range(40)]
    requests = ["Text alone", [pictures[0], "Mixed"], *(("What?", picture) for picture in pictures)]
    prompts = [tiny.prepare(*request if isinstance(request, tuple) else [request]) for request in requests]
    for prompt, reply in zip(
        prompts, tiny.generate_batch(iter(requests), max_tokens=3, logprobs=3), strict=True
    ):
        assert_fresh(tiny, prompt, reply)
    assert tiny.generate_batch([]) == []


def test_a_bad_request_in_a_batch_raises_or_is_returned(tiny):
    requests = ["Fine", ("What?", b"no picture"), "a" * 9000, "Fine"]
    results = tiny.generate_batch(requests, max_tokens=2, return_exceptions=True)
    assert list(map(type, results)) == [lv.Reply, lv.ImageError, lv.ContextOverflowError, lv.Reply]
    with pytest.raises(lv.ImageError):
        tiny.generate_batch(requests, max_tokens=ENDLESS)
    assert tiny.stats.pending == 0
    with pytest.raises(lv.PromptError, match="list of requests"):
        tiny.generate_batch("What?")


def test_a_batch_waits_its_own_turn_under_max_pending_and_loses_no_image(load_tiny):
    model = load_tiny(max_pending=1)
    replies = model.generate_batch([("What?", iter([noise(seed)])) for seed in range(4)], max_tokens=100)
    assert [reply.usage.image_tokens for reply in replies] == [4] * 4


def test_a_request_that_fails_midway_does_not_harm_its_batch(tiny):
    prompt = tiny.prepare("What?", noise(0))
    with paused(tiny):
        good = tiny.stream(prompt, max_tokens=20, logprobs=3)
        bad = tiny.stream("What?", grammar='root ::= "abc" <[99999]>')
    with pytest.raises(lv.PromptError):
        list(bad)
    assert_fresh(tiny, prompt, good.reply)
    assert_idle(tiny)


def test_a_reader_who_never_reads_stalls_no_one(tiny):
    unread = tiny.stream("One", max_tokens=300)
    assert len(tiny.generate("Two", max_tokens=400).tokens) == 400
    assert tiny.stats.pending == 0
    assert "".join(unread) == unread.reply.text


def test_a_running_answer_goes_on_after_every_tile(tiny):
    running = tiny.stream("One", max_tokens=ENDLESS, logprobs=True)
    next(running)
    tiles_at_tokens = []
    with paused(tiny):
        running._handle.job.listeners.append(lambda: tiles_at_tokens.append(tiny.stats.tiles_encoded))
        other = tiny.stream("Two", noise(0), detail="high", max_tokens=1)
    assert other.reply.usage.image_tokens == 17 * 4
    assert set(tiles_at_tokens) >= set(range(1, 18))


def test_max_pending_refuses_until_a_request_ends(load_tiny):
    model = load_tiny(max_pending=2)
    with paused(model):
        streams = [model.stream("What?", max_tokens=2) for _ in range(2)]
        with pytest.raises(lv.BusyError, match="max_pending=2"):
            model.stream("What?")
        with pytest.raises(lv.BusyError):
            model.choose("What?", options=["a", "b"])
        streams[0].close()
        streams[0] = model.stream("What?", max_tokens=2)
    assert [stream.reply.finish_reason for stream in streams] == ["length"] * 2


def test_refused_requests_do_not_stay_pending(load_tiny):
    model = load_tiny(max_pending=1)
    for bad in [{"images": b"no picture"}, {"regex": "("}, {"logit_bias": {10**9: 1}}, {"timeout": 0}]:
        with pytest.raises((lv.ImageError, lv.PromptError, lv.DeadlineError)):
            model.generate("What?", **bad)
    assert model.generate("What?", max_tokens=1).tokens


def test_requests_wait_for_room_and_are_answered_in_full(load_tiny):
    model = load_tiny(context_size=256)
    with paused(model):
        streams = [model.stream(f"{number}?", max_tokens=100) for number in range(6)]
    assert [len(stream.reply.tokens) for stream in streams] == [100] * 6


def test_a_huge_max_tokens_keeps_no_one_waiting(tiny):
    with paused(tiny):
        endless, short = (tiny.stream(f"{n}?", max_tokens=n) for n in (10**6, 3))
    assert len(short.reply.tokens) == 3
    assert tiny.stats.pending == 1
    endless.close()


def test_a_long_answer_with_room_computes_nothing_twice(load_tiny):
    model = load_tiny(reuse_prefix=False)
    usage = model.generate("What?", max_tokens=1100).usage
    assert usage.completion_tokens == 1100
    assert model.stats.tokens_decoded == usage.prompt_tokens + 1099


@pytest.mark.parametrize("family", MEMORY_KINDS)
def test_answers_that_outgrow_the_context_together_take_turns(load_tiny, family):
    model = load_tiny(family, context_size=1280, cache_bytes=0)
    prompts = [model.prepare("What?", noise(seed), detail="low") for seed in range(2)]
    assert model.context_size < 2 * 750
    with paused(model):
        streams = [model.stream(prompt, max_tokens=750, logprobs=1) for prompt in prompts]
    assert [len(stream.reply.tokens) for stream in streams] == [750] * 2
    for prompt, stream in zip(prompts, streams, strict=True):
        assert_fresh(model, prompt, stream.reply)


def test_more_requests_than_sequences_wait_too(tiny):
    with paused(tiny):
        streams = [tiny.stream(f"{number}?", max_tokens=3) for number in range(150)]
    assert [len(stream.reply.tokens) for stream in streams] == [3] * 150


def test_a_request_raises_if_only_open_sequences_are_in_its_way(load_tiny):
    model = load_tiny(context_size=256)
    prompt = model.prepare(" a" * 50)
    with model.sequence() as sequence:
        model.decode_batch({sequence: [70] * 230})
        with pytest.raises(lv.ContextOverflowError, match="open sequences") as caught:
            model.generate(prompt)
        assert (caught.value.needed, caught.value.available) == (prompt.n_tokens + 1, 26)
        sequence.truncate(100)
        reply = model.generate(prompt)
    assert (reply.finish_reason, prompt.n_tokens + len(reply.tokens)) == ("length", 156)


def test_running_out_of_sequences_says_so(tiny):
    sequences = [tiny.sequence() for _ in range(64)]
    for refused in (tiny.sequence, sequences[0].fork, lambda: tiny.generate("What?")):
        with pytest.raises(lv.BusyError, match="Close one"):
            refused()
    sequences.pop()
    assert sum(tiny.choose("What?", options=["a cat", "a dog"]).values()) == pytest.approx(1)


def test_tasks_stream_and_await_side_by_side(tiny):
    async def pieces(seed):
        async with tiny.stream("What?", noise(seed), max_tokens=20, logprobs=3) as stream:
            assert "".join([piece async for piece in stream]) == (await stream).text
        return stream.reply

    async def main():
        awaited = [tiny.stream("What?", noise(seed), max_tokens=20, logprobs=3) for seed in range(4, 8)]
        return await asyncio.gather(*map(pieces, range(4)), *awaited)

    for seed, reply in enumerate(asyncio.run(main())):
        assert_fresh(tiny, tiny.prepare("What?", noise(seed)), reply)


def test_neither_making_nor_awaiting_a_stream_blocks_the_loop(tiny, tmp_path):
    Image.fromarray(noise(0)).save(path := tmp_path / "a.png")
    threads = []

    class Watched:
        def __fspath__(self):
            threads.append(threading.current_thread())
            return str(path)

    async def main():
        with paused(tiny):
            task = asyncio.ensure_future(tiny.stream("What?", Watched(), max_tokens=2))
            await asyncio.sleep(0.01)
            assert not task.done()
        return await task

    assert asyncio.run(main()).usage.image_tokens == 4
    assert threads
    assert threading.current_thread() not in threads


def test_a_task_may_reuse_its_buffers_at_once(tiny):
    async def main():
        buffer, file = noise(0), io.BytesIO()
        Image.fromarray(noise(1)).save(file, "PNG")
        stream = tiny.stream("What?", [buffer, file], max_tokens=4, logprobs=3)
        buffer[:] = 0
        file.close()
        return await stream

    assert_fresh(tiny, tiny.prepare("What?", [noise(0), noise(1)]), asyncio.run(main()))


def test_a_task_gets_a_bad_image_as_an_error_when_it_reads(tiny):
    async def main():
        stream = tiny.stream("What?", b"no picture")
        with pytest.raises(lv.ImageError):
            await stream

    asyncio.run(main())
    wait_until(lambda: not tiny.stats.pending)
