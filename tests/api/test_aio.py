"""`model.aio`: the same methods and results, with the loop free and the work cancellable."""

import asyncio
import inspect
import threading

import numpy as np
import pytest

import llamavision as lv
from llamavision._engine.scheduler import Scheduler
from tests.engine.tools import ENDLESS, TOLERANCE, assert_idle, fresh_logits, paused, wait_until
from tests.pictures import noise

PICTURE = noise(0, 64, 64)
FIELDS = {"properties": {"wet": {"type": "boolean"}, "word": {"type": "string"}}}
LONG = ["3141592653" * 30, "2718281828" * 30]


async def listed(results):
    return [one async for one in results]


def texts(replies):
    return [reply.text for reply in replies]


# Each takes several passes of the language model. Then comes what to compare of its result.
CALLS = {
    "generate": (lambda m: m.generate("What?", PICTURE, max_tokens=20), lambda reply: reply.tokens),
    "stream": (lambda m: m.stream("What?", PICTURE, max_tokens=20), "".join),
    "generate_batch": (lambda m: m.generate_batch(["One", ("Two", PICTURE)], max_tokens=20), texts),
    "generate_each": (
        lambda m: m.generate_each(["One", ("Two", PICTURE)], max_tokens=20),
        lambda pairs: {index: reply.tokens for index, reply in pairs},
    ),
    "choose": (lambda m: m.choose("Which?", PICTURE, options=LONG), list),
    "score": (lambda m: m.score("Which?", PICTURE, answers=LONG), lambda scores: np.round(scores).tolist()),
    "extract": (lambda m: m.extract(PICTURE, schema=FIELDS, max_tokens=20), lambda result: result.value),
    "parse": (lambda m: m.parse(PICTURE, max_tokens=20), lambda pages: list(map(str, pages))),
    "watch": (lambda m: m.watch([PICTURE], "What?", max_tokens=20), lambda seen: list(map(str, seen))),
}
pytestmark = pytest.mark.filterwarnings("ignore:Page 1 is incomplete")


def started(call, model):
    made = call(model.aio)
    return asyncio.ensure_future(made if inspect.iscoroutine(made) else listed(made))


@pytest.fixture
def passes(monkeypatch):
    """Lists the model's passes. The first of the kind in `held` waits for `released`."""

    class Passes(list):
        held, released = None, threading.Event()

    seen, compute = Passes(), Scheduler._compute

    def counted(scheduler, shares, work, **options):
        def held():
            seen.append(work.__name__)
            if seen.count(work.__name__) == 1 and work.__name__ == seen.held:
                assert seen.released.wait(120)
            work()

        return compute(scheduler, shares, held, **options)

    monkeypatch.setattr(Scheduler, "_compute", counted)
    yield seen
    seen.released.set()


def cancel_during(kind, passes, model, call):
    """Cancels in the first pass of that kind, and checks that no other follows."""

    async def main():
        task = started(call, model)
        while kind not in passes:  # the loop runs, although the model is stuck
            assert not task.done(), task.result()
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])
        assert (task.cancelled(), model.stats.pending) == (True, 0)
        n_passes = len(passes)
        passes.released.set()
        return n_passes

    passes.held = kind
    n_passes = asyncio.run(main())
    wait_until(lambda: not model.stats.pending)
    with paused(model):
        pass
    with paused(model):
        assert len(passes) == n_passes


def test_it_has_every_method_with_the_same_arguments():
    methods = {name for name, _ in inspect.getmembers(lv.Model, inspect.isfunction) if name[0] != "_"}
    assert methods == {name for name in dir(lv.AsyncModel) if name[0] != "_"}
    for name in methods:
        own, blocking = getattr(lv.AsyncModel, name), getattr(lv.Model, name)
        assert inspect.signature(own) == inspect.signature(blocking), name
        returns_at_once = name in ("stream", "chat", "watch", "parse", "generate_each")
        assert inspect.iscoroutinefunction(own) != returns_at_once, name


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_what_the_blocking_one_gives(load_tiny, name):
    model, (call, essence) = load_tiny(reuse_prefix=False), CALLS[name]

    async def main():
        return await started(call, model)

    assert essence(asyncio.run(main())) == essence(call(model))
    assert_idle(model)


@pytest.mark.parametrize("kind", ["encode", "decode"])
@pytest.mark.parametrize("name", CALLS)
def test_cancelling_stops_the_work_within_one_pass(load_tiny, passes, name, kind):
    model = load_tiny()
    cancel_during(kind, passes, model, CALLS[name][0])
    assert_idle(model)


def test_encoding_and_locating_can_be_awaited_and_cancelled(load_tiny, passes):
    model = load_tiny()
    cancel_during("encode", passes, model, lambda aio: aio.encode_image(PICTURE, detail="high"))
    encoded = asyncio.run(model.aio.encode_image(PICTURE))
    np.testing.assert_array_equal(encoded.embeddings, load_tiny().encode_image(PICTURE).embeddings)

    passes.clear()
    passes.released.clear()
    cancel_during("decode", passes, load_tiny("qwen2-vl"), lambda aio: aio.locate("a cat", PICTURE))


def test_locate_gives_its_boxes(scripted):
    model = scripted(
        ["[", '{"bbox_2d": [0, 0, 500, 500]}', "]", "<|im_end|>"], family="qwen3-vl", template=None
    )
    boxes = asyncio.run(model.aio.locate("a cat", PICTURE))
    assert boxes == model.locate("a cat", PICTURE) == [lv.Box("a cat", 0, 0, 32, 32)]


def test_a_decoding_loop_runs_in_a_task(tiny):
    async def main():
        aio = tiny.aio
        prompt, trunk = await aio.prepare("What?", PICTURE), await aio.sequence()
        await aio.decode_batch({trunk: prompt})
        forks = await asyncio.gather(trunk.afork(), trunk.afork())
        tokens = await aio.tokenize("ab")
        assert await aio.detokenize(tokens) == "ab"
        logits = await aio.decode_batch({fork: [token] for fork, token in zip(forks, tokens, strict=True)})
        for token, row in zip(tokens, logits, strict=True):
            np.testing.assert_allclose(row, fresh_logits(tiny, prompt, token)[-1], atol=TOLERANCE)

    asyncio.run(main())


def test_a_cancelled_decode_stops_and_changes_no_sequence(load_tiny, passes):
    model = load_tiny()
    with model.sequence() as sequence:
        cancel_during("decode", passes, model, lambda aio: aio.decode_batch({sequence: [52] * 2000}))
        assert sequence.n_tokens == 0


def test_a_decode_that_is_cancelled_just_after_it_finished_changes_no_sequence(tiny):
    async def main():
        task = asyncio.ensure_future(tiny.aio.decode_batch({sequence: [52, 53]}))
        await asyncio.sleep(0)
        wait_until(lambda: sequence.n_tokens == 3)
        task.cancel()
        await asyncio.wait([task])
        assert (task.cancelled(), sequence.n_tokens) == (True, 1)
        return await tiny.aio.decode_batch({sequence: [54]})

    with tiny.sequence() as sequence:
        tiny.decode_batch({sequence: [51]})
        np.testing.assert_allclose(asyncio.run(main())[0], fresh_logits(tiny, 51, 54)[-1], atol=TOLERANCE)


def test_a_cancelled_sequence_is_not_left_open(tiny):
    async def main():
        with paused(tiny), pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(tiny.aio.sequence(), 0.01)

    asyncio.run(main())
    assert_idle(tiny)


@pytest.mark.parametrize(
    "call",
    [
        lambda aio, path: aio.generate("What?", path, max_tokens=1),
        lambda aio, path: aio.generate_batch(iter([("What?", path)]), max_tokens=1),
        lambda aio, path: aio.generate_each(iter([("What?", path)]), max_tokens=1),
        lambda aio, path: aio.choose("What?", path, options=["a"]),
        lambda aio, path: aio.score("What?", path, answers=["a"]),
        lambda aio, path: aio.extract(path, schema=FIELDS, max_tokens=1),
        lambda aio, path: aio.parse(path, max_tokens=1),
        lambda aio, path: aio.prepare("What?", path),
        lambda aio, path: aio.encode_image(path),
    ],
)
def test_no_file_is_read_on_the_loops_thread(tiny, fill, call):
    path, threads = fill("a.png") / "a.png", set()

    class Watched:
        def __fspath__(self):
            threads.add(threading.current_thread())
            return str(path)

    async def main():
        await started(lambda aio: call(aio, Watched()), tiny)

    asyncio.run(main())
    assert threads
    assert threading.current_thread() not in threads


def test_a_prompt_is_prepared_while_the_model_is_busy_and_full(load_tiny):
    model = load_tiny(max_pending=1)
    with paused(model), model.stream("One"):
        assert asyncio.run(model.aio.prepare("What?", PICTURE)).image_tokens


def test_errors_and_deadlines_are_the_same(tiny):
    with pytest.raises(lv.ImageError):
        asyncio.run(tiny.aio.extract(b"no picture", schema=FIELDS))
    with pytest.raises(lv.ImageError):
        asyncio.run(listed(tiny.aio.parse("missing.pdf")))
    with paused(tiny), pytest.raises(lv.DeadlineError):
        asyncio.run(tiny.aio.choose("Which?", options=["a"], timeout=0.02))


def test_closing_fails_what_is_running(load_tiny):
    async def main():
        model = load_tiny()
        running = asyncio.ensure_future(model.aio.generate("What?", max_tokens=ENDLESS))
        await asyncio.sleep(0)
        await model.aio.close()
        await running

    with pytest.raises(lv.ModelError, match="closed"):
        asyncio.run(main())
