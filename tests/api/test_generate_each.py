"""The lazy form of `generate_batch`."""

import os
import threading
from itertools import count

import pytest
from PIL import Image

import llamavision as lv
from tests.engine.tools import ENDLESS, assert_fresh, assert_idle, paused, wait_until
from tests.pictures import CAT, noise
from tests.systems import needs_fifos


def test_every_request_gets_its_own_answer_under_its_index(tiny):
    results = list(
        tiny.generate_each((("What?", noise(seed)) for seed in range(40)), max_tokens=3, logprobs=3)
    )
    assert sorted(index for index, _ in results) == list(range(40))
    for index, reply in results:
        assert_fresh(tiny, tiny.prepare("What?", noise(index)), reply)


@needs_fifos
def test_a_slow_request_does_not_hold_back_the_others(tiny, tmp_path):
    os.mkfifo(pipe := tmp_path / "slow.png")
    results = tiny.generate_each([("What?", pipe), "Hi"], max_tokens=1)
    assert next(results)[0] == 1
    pipe.write_bytes(CAT.read_bytes())
    assert [index for index, _ in results] == [0]


def test_it_takes_no_more_requests_than_run_at_once(tiny):
    taken = count()
    results = tiny.generate_each((f"{number}?" for number in taken), max_tokens=1, concurrency=3)
    next(results)
    results.close()
    assert next(taken) <= 3


def test_closing_it_cancels_the_rest(load_tiny):
    model = load_tiny(context_size=4 * ENDLESS)
    results = model.generate_each(["One", "Two", ("?", 5)], max_tokens=ENDLESS, return_exceptions=True)
    assert next(results)[0] == 2
    wait_until(lambda: model.stats.tokens_decoded)
    results.close()
    assert model.stats.pending == 0
    assert_idle(model)
    assert model.stats.tokens_decoded < ENDLESS


@pytest.mark.parametrize("is_read", [True, False])
def test_another_thread_can_close_it(load_tiny, is_read):
    model, seen = load_tiny(context_size=4 * ENDLESS), []
    results = model.generate_each(["One", "Two", ("?", 5)], max_tokens=ENDLESS, return_exceptions=True)
    next(results)
    reader = threading.Thread(target=lambda: seen.extend(results if is_read else ()))
    reader.start()
    wait_until(lambda: model.stats.tokens_decoded and results._reading.locked() == is_read)
    results.close()
    assert model.stats.pending == 0
    reader.join(120)
    assert (seen, list(results), reader.is_alive()) == ([], [], False)
    assert_idle(model)


def test_errors_are_raised_or_yielded(tiny):
    requests = ["Fine", ("What?", b"no picture"), "a" * 9000]
    results = dict(tiny.generate_each(requests, max_tokens=1, return_exceptions=True))
    assert [type(results[index]) for index in range(3)] == [lv.Reply, lv.ImageError, lv.ContextOverflowError]
    with pytest.raises(lv.ImageError):
        list(tiny.generate_each(requests[:2], max_tokens=ENDLESS))
    assert_idle(tiny)


def test_a_deadline_passes_even_while_the_model_is_busy(tiny):
    with paused(tiny), pytest.raises(lv.DeadlineError):
        next(tiny.generate_each(["Hi"], timeout=0.02))


@needs_fifos
def test_a_slow_image_uses_up_no_other_requests_time(tiny, tmp_path):
    os.mkfifo(pipe := tmp_path / "slow.png")
    threading.Timer(3, pipe.write_bytes, [CAT.read_bytes()]).start()
    requests = [("What?", pipe), ("What?", noise(0))]
    results = dict(
        tiny.generate_each(requests, concurrency=1, timeout=1, max_tokens=1, return_exceptions=True)
    )
    assert (type(results[0]), type(results[1])) == (lv.DeadlineError, lv.Reply)


def test_options_are_scored(tiny):
    results = dict(tiny.generate_each([("?", noise(0)), ("?", noise(1))], options=iter(["yes", "no"])))
    for seed in range(2):
        assert results[seed] == pytest.approx(tiny.choose("?", noise(seed), options=["yes", "no"]), 1e-3)


@pytest.mark.parametrize(
    ("requests", "arguments", "why"),
    [
        ("What?", {}, "list of requests"),
        ([], {"concurrency": 0}, "concurrency"),
        ([], {"max_token": 1}, "max_tokens"),
        ([], {"options": ["a"], "seed": 1}, "seed"),
    ],
)
def test_a_bad_argument_raises_before_any_iteration(tiny, requests, arguments, why):
    with pytest.raises(lv.PromptError, match=why):
        tiny.generate_each(requests, **arguments)


def test_a_generator_may_reuse_its_buffer(tiny):
    def requests(buffer):
        for seed in range(8):
            buffer[:] = noise(seed)
            yield "What?", buffer

    for seed, reply in tiny.generate_each(requests(noise(0)), max_tokens=2, logprobs=3):
        assert_fresh(tiny, tiny.prepare("What?", noise(seed)), reply)


@pytest.mark.parametrize("is_lazy", [True, False])
def test_a_generator_may_reuse_its_file(tiny, tmp_path, is_lazy):
    def requests(path):
        for seed in range(8):
            Image.fromarray(noise(seed)).save(path)
            yield "What?", path

    replies = (tiny.generate_each if is_lazy else tiny.generate_batch)(
        requests(tmp_path / "a.png"), max_tokens=2, logprobs=3
    )
    for seed, reply in replies if is_lazy else enumerate(replies):
        assert_fresh(tiny, tiny.prepare("What?", noise(seed)), reply)


@pytest.mark.parametrize("name", ["text.png", "missing.png"])
def test_an_error_names_a_generators_file(tiny, tmp_path, name):
    (tmp_path / "text.png").write_text("no picture")
    with pytest.raises(lv.ImageError, match=name):
        tiny.generate_batch(iter([("What?", tmp_path / name)]))


@pytest.mark.parametrize(
    "start",
    [lambda m: m.generate_each(["Hi"], max_tokens=2), lambda m: m.watch([noise(0)], "Hi", max_tokens=2)],
)
def test_a_lazy_result_keeps_its_model_open(tiny_files, start):
    assert len(list(start(lv.load(tiny_files(), threads=1)))) == 1
