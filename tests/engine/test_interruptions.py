"""Cancels, deadlines, Ctrl-C and closing: each ends the work, and leaves the model as it should be."""

import _thread
import asyncio
import gc
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import llamavision as lv
from llamavision._engine.kv_cache import _Block
from tests.engine.tools import (
    ENDLESS,
    MEMORY_KINDS,
    TOLERANCE,
    assert_fresh,
    assert_idle,
    fresh_logits,
    paused,
    wait_until,
)
from tests.pictures import noise

CALLS = {
    "generate": lambda model, **options: model.generate("What?", noise(0), **options),
    "stream": lambda model, **options: list(model.stream("What?", noise(0), **options)),
    "batch": lambda model, **options: model.generate_batch(["One", "Two"], **options),
    "choose": lambda model, **options: model.choose("What?", noise(0), options=["a", "b"], **options),
    "encode": lambda model, **options: model.encode_image(noise(0), **options),
    "chat": lambda model, **options: model.chat().ask("What?", **options),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def assert_usable(model):
    assert_idle(model)
    prompt = model.prepare("What?", noise(0))
    assert_fresh(model, prompt, model.generate(prompt, max_tokens=3, logprobs=3))


@contextmanager
def ctrl_c_once_waiting(model):
    def press():
        wait_until(lambda: model.stats.pending)
        # Long enough for the caller to reach its wait; earlier is allowed too, only less telling.
        threading.Event().wait(0.05)
        _thread.interrupt_main()

    with paused(model), pytest.raises(KeyboardInterrupt):  # noqa: PT012
        threading.Thread(target=press).start()
        yield


@every_call
def test_ctrl_c_ends_the_request(tiny, call):
    with ctrl_c_once_waiting(tiny):
        call(tiny)
    assert tiny.stats.pending == 0
    assert_usable(tiny)


def test_ctrl_c_leaves_sequences_as_they_were(tiny):
    with tiny.sequence() as sequence:
        tiny.decode_batch({sequence: [50, 51]})
        with ctrl_c_once_waiting(tiny):
            tiny.decode_batch({sequence: [52] * 2000})
        assert sequence.n_tokens == 2
        logits = tiny.decode_batch({sequence: [53]})
    np.testing.assert_allclose(logits[0], fresh_logits(tiny, 50, 51, 53)[-1], atol=TOLERANCE)


@every_call
def test_a_deadline_passes_even_while_the_model_is_busy(tiny, call):
    with paused(tiny), pytest.raises(lv.DeadlineError, match=r"0\.02 s"):
        call(tiny, timeout=0.02)
    assert_usable(tiny)


def test_a_deadline_ends_a_stream_that_no_one_reads(tiny):
    stream = tiny.stream("What?", max_tokens=ENDLESS, timeout=0.01)
    assert_idle(tiny)
    with pytest.raises(TimeoutError):
        list(stream)


def test_closing_a_stream_keeps_the_text_so_far(tiny):
    stream = tiny.stream("What?", max_tokens=ENDLESS)
    first = next(stream)
    stream.close()
    stream.close()
    assert stream.reply.finish_reason == "cancelled"
    assert first + "".join(stream) == stream.reply.text
    assert 0 < stream.reply.usage.completion_tokens < ENDLESS
    assert_usable(tiny)


def test_dropping_a_stream_cancels_it(tiny):
    with paused(tiny):
        tiny.stream("What?", noise(1), max_tokens=ENDLESS)
    assert_idle(tiny)
    assert tiny.stats.tiles_encoded == tiny.stats.tokens_decoded == 0


@pytest.mark.parametrize("how", ["await", "iterate"])
def test_cancelling_a_task_cancels_its_stream(tiny, how):
    async def read(stream):
        return await stream if how == "await" else [piece async for piece in stream]

    async def main():
        stream = tiny.stream("What?", max_tokens=ENDLESS)
        with paused(tiny), pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(read(stream), 0.01)
        return await stream

    assert asyncio.run(main()).finish_reason == "cancelled"
    assert_usable(tiny)


@pytest.mark.parametrize("dtype", ["F32", "F16"])
def test_a_cancel_stops_the_encoder_inside_a_tile(load_tiny, dtype, monkeypatch, caplog):
    model = load_tiny(dtype=dtype)
    encoder = model._engine._scheduler._encoder

    def cancelled_as_it_starts(tiles):
        monkeypatch.undo()
        stream.close()
        return encoder.encode(tiles)

    monkeypatch.setattr(encoder, "encode", cancelled_as_it_starts)
    with paused(model):
        stream = model.stream("What?", noise(0))
    assert_idle(model)
    # Part of a tile is garbage, and must not be kept.
    assert (model.stats.tiles_encoded, model.stats.cache_bytes) == (0, 0)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    expected = load_tiny(dtype=dtype).encode_image(noise(0)).embeddings
    np.testing.assert_array_equal(model.encode_image(noise(0)).embeddings, expected)


def test_a_cancel_spares_another_request_for_the_same_image(tiny):
    prompt = tiny.prepare("What?", noise(0), detail="high")
    with paused(tiny):
        first, second = (tiny.stream(prompt, max_tokens=n, logprobs=3) for n in (ENDLESS, 3))
    wait_until(lambda: tiny.stats.tiles_encoded)
    first.close()
    assert_fresh(tiny, prompt, second.reply)
    assert len(second.reply.tokens) == 3


def test_closing_the_model_fails_running_and_waiting_requests(tiny):
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(tiny.generate, f"{number}?", max_tokens=ENDLESS) for number in range(3)]
        wait_until(lambda: tiny.stats.pending == 3)
        tiny.close()
        for future in futures:
            with pytest.raises(lv.ModelError, match="closed"):
                future.result()


def test_closing_while_the_scheduler_reads_its_inbox_does_not_hang(tiny):
    scheduler, closer = tiny._engine._scheduler, threading.Thread(target=tiny.close, daemon=True)
    with paused(tiny):
        scheduler.post(lambda: (closer.start(), wait_until(lambda: not scheduler._inbox.empty())))
    scheduler._thread.join(60)
    assert not scheduler._thread.is_alive()


@every_call
def test_a_closed_model_refuses_requests(tiny, call):
    tiny.close()
    tiny.close()
    with pytest.raises(lv.ModelError, match="closed"):
        call(tiny)


def test_what_a_closed_model_made_is_safe_to_touch(tiny):
    sequence, chat, stream = tiny.sequence(), tiny.chat(), tiny.stream("What?", max_tokens=2)
    encoded, prompt, text = tiny.encode_image(noise(0)), tiny.prepare("What?", noise(0)), stream.reply.text
    tiny.close()
    refused = [
        *(tiny.sequence, tiny.chat, sequence.fork, lambda: sequence.truncate(0), lambda: chat.ask("What?")),
        *(lambda: tiny.tokenize("a"), lambda: tiny.detokenize([1]), lambda: tiny.prepare("a")),
        lambda: tiny.decode_batch({sequence: [1]}),
    ]
    for call in refused:
        with pytest.raises(lv.ModelError, match="closed"):
            call()
    sequence.close()
    assert "closed" in repr(tiny)
    assert ("".join(stream), encoded.embeddings.shape, len(prompt.tokens)) == (text, (4, 64), prompt.n_tokens)


def test_a_closed_model_lets_go_of_its_slots(load_tiny):
    def count_blocks():
        gc.collect()
        return sum(type(one) is _Block for one in gc.get_objects())

    model, before = load_tiny(), count_blocks()
    sequence = model.sequence()
    model.decode_batch({sequence: [50] * 100})
    model.generate("What?", noise(0), max_tokens=2)
    assert count_blocks() > before + 100
    model.close()
    assert count_blocks() <= before


def test_a_model_stays_open_for_its_stream_and_closes_when_dropped(tiny_files):
    model = lv.load(tiny_files(), threads=1)
    thread, stream = model._engine._scheduler._thread, model.stream("What?", max_tokens=50)
    del model
    gc.collect()
    assert len(stream.reply.tokens) == 50
    del stream
    gc.collect()
    wait_until(lambda: not thread.is_alive())


@pytest.mark.parametrize("family", MEMORY_KINDS)
def test_a_batch_stopped_in_the_core_harms_no_sequence(load_tiny, family, monkeypatch, caplog):
    model = load_tiny(family)
    sequences = [model.sequence() for _ in range(5)]
    for number, sequence in enumerate(sequences):
        model.decode_batch({sequence: [60 + number] * 3})
    scheduler = model._engine._scheduler

    def stopped_once(*arguments, **options):
        monkeypatch.undo()
        scheduler._abort_flag.requested = True
        scheduler._context.decode(*arguments, **options)

    # Recurrent memory moves other sequences' states aside, to bring these two together.
    monkeypatch.setattr(scheduler._context, "decode", stopped_once)
    model.decode_batch({sequences[0]: [70], sequences[4]: [70]})
    for number, sequence in enumerate(sequences):
        tokens = [60 + number] * 3 + [70] * (sequence.n_tokens - 3) + [71]
        logits = model.decode_batch({sequence: [71]})[0]
        np.testing.assert_allclose(logits, fresh_logits(model, *tokens)[-1], atol=TOLERANCE)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("family", ["hybrid", "lfm2-vl"])
def test_a_new_sequence_inherits_no_state_from_an_aborted_pass(load_tiny, monkeypatch, family):
    model, tokens = load_tiny(family), [50, 60, 70]
    expected = fresh_logits(model, *tokens)[-1]
    scheduler, sequences = model._engine._scheduler, [model.sequence() for _ in range(6)]
    with paused(model):
        scheduler._kv_cache.clear()
    model.decode_batch({one: [80 + number] * 4 for number, one in enumerate(sequences)})
    # The next pass spans the states of the sequences between these two, which are now unused.
    first, *between, last = sequences
    for one in between:
        one.truncate(0)
    decode = scheduler._context.decode

    def abort(*arguments, **options):
        monkeypatch.undo()
        scheduler._abort_flag.requested = True
        decode(*arguments, **options)

    monkeypatch.setattr(scheduler._context, "decode", abort)
    model.decode_batch({first: [90], last: [91]})
    for logits in model.decode_batch(dict.fromkeys(between, tokens)):
        np.testing.assert_allclose(logits, expected, atol=TOLERANCE)
