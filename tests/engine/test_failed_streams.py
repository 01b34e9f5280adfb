import gc
import weakref
from contextlib import suppress

import llamavision as lv


def test_a_stream_that_raised_is_freed(tiny):
    """Its error's traceback leads back to it, so nothing that lives for ever may hold that error."""

    def fail():
        stream = tiny.stream("Hello", timeout=0)
        with suppress(lv.DeadlineError):
            return list(stream)
        return weakref.ref(stream)

    failed = fail()
    tiny.generate("Hello", max_tokens=1)
    gc.collect()
    assert failed() is None
