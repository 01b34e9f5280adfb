"""A large, slow or cancelled request does not hold up the others, or use up their time."""

import asyncio
import io
import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from PIL import Image

import llamavision as lv
from llamavision._engine import job
from llamavision._engine.batch import Batch
from tests.engine.tools import assert_fresh, assert_idle, paused, wait_until
from tests.media.samples import saved
from tests.pictures import noise


def on_each_tile(model, monkeypatch, action):
    encoder = model._engine._scheduler._encoder
    encode = encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda tiles: (action(tiles[0]), encode(tiles))[1])


def test_a_small_picture_does_not_wait_for_all_of_a_large_one(tiny, monkeypatch):
    indexes = []
    on_each_tile(tiny, monkeypatch, lambda tile: indexes.append(tile.index))
    prompts = [tiny.prepare("What?", noise(0), detail="high"), tiny.prepare("What?", noise(1), detail="low")]
    with paused(tiny):
        streams = [tiny.stream(prompt, max_tokens=3, logprobs=3) for prompt in prompts]
    replies = [stream.reply for stream in streams]
    assert indexes == [0, *range(17)]
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_fresh(tiny, prompt, reply)


def test_a_crowd_of_small_pictures_does_not_starve_a_large_one(tiny, monkeypatch):
    indexes = []
    on_each_tile(tiny, monkeypatch, lambda tile: indexes.append(tile.index))
    with paused(tiny):
        streams = [tiny.stream("What?", noise(0), detail="high", max_tokens=1)]
        streams += [tiny.stream("What?", noise(seed), detail="low", max_tokens=1) for seed in range(1, 40)]
    assert all(stream.reply.tokens for stream in streams)
    assert indexes[1:32:2] == list(range(16))


@pytest.fixture
def batches(monkeypatch):
    """For each batch, the number of tokens of each sequence in it."""
    seen, decode = [], Batch.decode

    def record(batch):
        seen.append([len(segment.tokens) for segment in batch._segments])
        decode(batch)

    monkeypatch.setattr(Batch, "decode", record)
    return seen


def test_long_prompts_leave_a_running_answer_a_token_in_every_short_batch(load_tiny, batches):
    model = load_tiny(reuse_prefix=False, speculate=False, device="cpu")  # a GPU fills its batches
    prompts = [model.prepare(text) for text in ["Hi", "a b " * 200, "c d " * 200, "e f " * 200]]
    with paused(model):
        streams = [model.stream(prompt, max_tokens=1, logprobs=2) for prompt in prompts[1:]]
        streams.insert(0, model.stream(prompts[0], max_tokens=100, logprobs=2))
    replies = [stream.reply for stream in streams]
    assert max(map(sum, batches)) <= 128 + 1
    # The short prompt came last, and waits for one turn of each of the others.
    assert len(batches) == 3 + 100
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_fresh(model, prompt, reply)


def test_a_prompt_alone_fills_its_batches(tiny, batches):
    tiny.generate("g h " * 400, max_tokens=1)
    assert batches[0] == [512]


def test_a_shared_system_message_does_not_make_a_request_wait_for_anothers_picture(tiny, monkeypatch):
    indexes, system = [], "Be brief. " * 20
    on_each_tile(tiny, monkeypatch, lambda tile: indexes.append(tile.index))
    with paused(tiny):
        large = tiny.stream("What?", noise(0), detail="high", system=system, max_tokens=1)
        small = tiny.stream("What?", noise(1), detail="low", system=system, max_tokens=1)
    assert large.reply.tokens
    assert small.reply.usage.cached_tokens > len(system) / 2
    assert indexes[:3].count(0) == 2


def test_streams_that_wait_to_share_a_picture_do_not_keep_a_small_one_unprepared(tiny, monkeypatch):
    indexes, submitted, all_submitted = [], [], threading.Event()
    scheduler = tiny._engine._scheduler
    submit = scheduler.submit

    def counted(*arguments):
        submit(*arguments)
        submitted.append(arguments)
        if len(submitted) == 4:
            all_submitted.set()

    monkeypatch.setattr(scheduler, "submit", counted)
    # The large picture takes as long as the other requests need to be prepared, if they can be.
    on_each_tile(tiny, monkeypatch, lambda tile: (indexes.append(tile.index), all_submitted.wait(0.5)))

    async def main():
        large = [tiny.stream("What?", [noise(0), noise(n)], detail="high", max_tokens=1) for n in (1, 2, 3)]
        await tiny.stream("What?", noise(4), detail="low", max_tokens=1)
        await asyncio.gather(*large)

    asyncio.run(main())
    assert indexes[: indexes.index(16)].count(0) == 2


@pytest.fixture
def stalled():
    """A server that answers no request. `n_open` counts the clients that are waiting."""
    clients = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            clients.append(self)
            self.rfile.read(1)
            clients.remove(self)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}/a.png", n_open=clients.__len__)
        server.shutdown()


async def awaited(model, image, **options):
    return await model.stream("What?", image, **options)


CALLS = {
    "generate": lambda model, image, **options: model.generate("What?", image, **options),
    "async": lambda model, image, **options: asyncio.run(awaited(model, image, **options)),
    "batch": lambda model, image, **options: model.generate_batch([("What?", image)], **options),
    "each": lambda model, image, **options: list(model.generate_each([("What?", image)], **options)),
    "choose": lambda model, image, **options: model.choose("What?", image, options=["a", "b"], **options),
    "encode": lambda model, image, **options: model.encode_image(image, **options),
    "chat": lambda model, image, **options: model.chat().ask("What?", image, **options),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_timeout_covers_a_download_and_ends_it(tiny, stalled, call):
    with pytest.raises(lv.DeadlineError):
        call(tiny, stalled.url, timeout=0.3)
    wait_until(lambda: not stalled.n_open(), seconds=20)  # a download gives up by itself only after 30
    assert_idle(tiny)


@pytest.mark.parametrize("name", ["generate", "batch", "choose", "encode", "chat"])
def test_a_timeout_covers_a_read_that_cannot_be_interrupted(tiny, name):
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as pipe, os.fdopen(writing, "wb"), pytest.raises(lv.DeadlineError):
        CALLS[name](tiny, pipe, timeout=0.1)
    assert_idle(tiny)


def test_a_file_is_left_alone_once_its_request_has_timed_out(tiny):
    readers = set()

    class Watched(io.BytesIO):
        def read(self, *size):
            readers.add(threading.current_thread())
            return super().read(*size)

    for image in (Watched(saved(noise(0), "PNG")), Image.open(Watched(saved(noise(0), "PNG")))):
        assert tiny.generate("What?", image, timeout=100, max_tokens=1).usage.image_tokens == 4
    assert readers == {threading.current_thread()}


def test_slow_and_cancelled_downloads_delay_no_other_stream(tiny, stalled):
    async def main():
        for _ in range(3):
            slow = [tiny.stream("What?", stalled.url) for _ in range(20)]
            assert (await tiny.stream("What?", noise(0), max_tokens=1)).tokens
            assert tiny.stats.pending == 20
            for stream in slow:
                stream.close()

    asyncio.run(main())
    wait_until(lambda: not stalled.n_open(), seconds=20)


def test_async_streams_are_prepared_only_a_little_ahead(tiny, fill):
    opened = set()

    class Watched:
        def __init__(self, path):
            self.path = path

        def __fspath__(self):
            opened.add(self.path)
            return str(self.path)

    async def main():
        with paused(tiny):
            streams = [tiny.stream("What?", Watched(path), max_tokens=1) for path in paths]
            await asyncio.to_thread(wait_until, lambda: len(opened) >= 2)
            await asyncio.sleep(0.3)
            assert opened == set(paths[:2])
        return await asyncio.gather(*streams)

    paths = sorted(fill(*(f"{number}.png" for number in range(100))).iterdir())
    assert [reply.usage.image_tokens for reply in asyncio.run(main())] == [4] * 100


def test_streams_of_one_array_share_a_copy_until_it_changes(tiny):
    picture = noise(0, 1000, 1000)

    async def main():
        with paused(tiny):
            tracemalloc.start()
            streams = [
                tiny.stream("What?", picture, detail="low", max_tokens=2, logprobs=3) for _ in range(50)
            ]
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            picture[:] = noise(1, 1000, 1000)
            streams.append(tiny.stream("What?", picture, detail="low", max_tokens=2, logprobs=3))
        return peak, await asyncio.gather(*streams)

    peak, (*_, before, after) = asyncio.run(main())
    assert peak < 15 * picture.nbytes
    assert_fresh(tiny, tiny.prepare("What?", noise(0, 1000, 1000), detail="low"), before)
    assert_fresh(tiny, tiny.prepare("What?", picture, detail="low"), after)


def test_streams_of_one_pil_image_see_it_as_it_was_at_each_call(tiny):
    picture = Image.fromarray(noise(0, 64, 32))

    def stream():
        return tiny.stream("What?", picture, max_tokens=2, logprobs=3), tiny.prepare(
            "What?", lv.read_image(picture)
        )

    async def main():
        with paused(tiny):
            # These take the turns, so that the later copies are all held at once.
            asked = [(tiny.stream(prompt), None) for prompt in (tiny.prepare("?", noise(n)) for n in (5, 6))]
            asked += [stream(), stream()]
            picture.getexif()[0x0112] = 3
            asked.append(stream())
            picture.paste("red", (0, 0, 32, 32))
            asked.append(stream())
        return [(prompt, await stream) for stream, prompt in asked[2:]]

    for prompt, reply in asyncio.run(main()):
        assert_fresh(tiny, prompt, reply)


@pytest.fixture
def ten_seconds_a_tile(tiny, monkeypatch):
    """Jobs' clocks move only as tiles are encoded."""
    tiles = []
    monkeypatch.setattr(job, "time", SimpleNamespace(perf_counter=lambda: 10.0 * len(tiles)))
    on_each_tile(tiny, monkeypatch, tiles.append)


@pytest.mark.usefixtures("ten_seconds_a_tile")
def test_a_batchs_timeout_counts_only_each_requests_own_work(tiny):
    requests = [
        tiny.prepare("What?", noise(seed), detail="high" if seed == 3 else "low") for seed in range(8)
    ]
    each = tiny.generate_each(requests, timeout=45, max_tokens=2, return_exceptions=True)
    # The clock leaps with each tile, so none is encoded while a request is still being submitted.
    with closing(each), ThreadPoolExecutor() as pool:
        with paused(tiny):
            reading = pool.submit(dict, each)
            wait_until(lambda: tiny.stats.pending == len(requests), seconds=20)
        results = reading.result()
    assert [type(results[index]) for index in range(8)] == [lv.Reply] * 3 + [lv.DeadlineError] + [
        lv.Reply
    ] * 4


@pytest.mark.usefixtures("ten_seconds_a_tile")
def test_a_single_requests_timeout_counts_its_wait_for_others(tiny):
    with paused(tiny):
        streams = [tiny.stream("What?", noise(seed), timeout=45, max_tokens=1) for seed in range(8)]
    with pytest.raises(lv.DeadlineError):
        _ = streams[-1].reply
