"""A watch in an event loop, and closed from elsewhere."""

import asyncio
import threading

import pytest

from tests.api.test_watch import BRIEF, endless
from tests.engine.tools import ENDLESS, assert_idle, wait_until
from tests.media.videos import distinct, number_of, numbered


def test_async_for_gives_what_for_gives(tiny):
    async def main():
        return [seen.reply.tokens async for seen in tiny.watch(distinct(3), "?", **BRIEF)]

    assert asyncio.run(main()) == [seen.reply.tokens for seen in tiny.watch(distinct(3), "?", **BRIEF)]


def test_the_loop_runs_while_the_source_waits(tiny):
    released = threading.Event()

    def frames():
        assert released.wait(120)
        yield numbered(7)
        raise KeyError("unplugged")

    async def main():
        watching = tiny.watch(frames(), "?", live=False, **BRIEF)
        asyncio.get_running_loop().call_soon(released.set)
        assert number_of((await anext(watching)).frame) == 7
        await anext(watching)

    with pytest.raises(KeyError, match="unplugged"):
        asyncio.run(main())


@pytest.mark.parametrize("live", [True, False])
def test_leaving_releases_the_source(tiny, live):
    first, second = [], []

    async def main():
        async with tiny.watch(endless(first), "?", live=live, **BRIEF) as watching:
            await anext(watching)
        assert first == ["released"]
        assert [seen async for seen in watching] == []
        async for _ in tiny.watch(endless(second), "?", live=live, **BRIEF):
            break

    asyncio.run(main())
    wait_until(lambda: second)


def test_cancelling_the_task_stops_the_answer_and_releases_the_source(tiny):
    events = []
    watching = tiny.watch(endless(events), "?", max_tokens=ENDLESS)

    async def main():
        reading = asyncio.ensure_future(anext(watching))
        await asyncio.to_thread(wait_until, lambda: tiny.stats.tokens_decoded)
        reading.cancel()
        await asyncio.wait([reading])

    asyncio.run(main())
    wait_until(lambda: events)
    assert_idle(tiny)
    assert tiny.stats.tokens_decoded < ENDLESS


@pytest.mark.parametrize("live", [True, False])
def test_another_thread_can_end_a_watch_that_waits_for_a_frame(tiny, live):
    events, seen = [], []
    watching = tiny.watch(endless(events), "?", live=live, every=1e9, **BRIEF)
    reader = threading.Thread(target=lambda: seen.extend(watching))
    reader.start()
    wait_until(lambda: seen)
    watching.close()
    reader.join(120)
    assert (len(seen), events, reader.is_alive()) == (1, ["released"], False)
