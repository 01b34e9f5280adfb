"""What goes wrong on the scheduler's thread reaches the log."""

import logging

import pytest

import llamavision as lv
from llamavision._core import InvalidBatchError
from tests.engine.tools import ENDLESS, assert_fresh
from tests.pictures import noise


def test_a_crash_of_the_scheduler_is_logged_with_its_traceback(tiny, caplog):
    stream = tiny.stream("What?", max_tokens=ENDLESS)
    tiny._engine._scheduler.post(lambda: 1 / 0)
    with pytest.raises(lv.ModelError, match="ZeroDivisionError"):
        _ = stream.reply
    (record,) = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert (record.levelname, record.exc_info[0]) == ("ERROR", ZeroDivisionError)


def test_falling_back_from_mixed_batches_is_logged_once(tiny, caplog, monkeypatch):
    context = tiny._engine._scheduler._context
    decode = context.decode

    def refusing_mixed(segments, **options):
        if len({segment.tokens is None for segment in segments}) > 1:
            raise InvalidBatchError
        decode(segments, **options)

    monkeypatch.setattr(context, "decode", refusing_mixed)
    caplog.set_level(logging.DEBUG, "llamavision")
    for prompt in (tiny.prepare("What?", noise(seed)) for seed in range(2)):
        assert_fresh(tiny, prompt, tiny.generate(prompt, max_tokens=2, logprobs=3))
    assert caplog.text.count("text and image tokens in one batch") == 1
    assert max(record.levelno for record in caplog.records) < logging.WARNING
