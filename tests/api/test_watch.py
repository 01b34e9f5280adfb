"""Watching files, lists and generators."""

import threading
import time
from contextlib import closing
from itertools import count, islice, pairwise

import numpy as np
import pytest
from PIL import Image

import llamavision as lv
from tests.engine.tools import assert_fresh
from tests.media.videos import counting_video, distinct, number_of, numbered, write_video
from tests.pictures import CAT, COFFEE, noise

BRIEF = {"max_tokens": 3}


def test_answers_follow_the_scenes_of_a_video(smolvlm, tmp_path):
    cat, coffee = (lv.read_image(photo)[:300, :450] for photo in (CAT, COFFEE))
    video = write_video(tmp_path / "scenes.mp4", [cat] * 10 + [coffee] * 10 + [cat] * 5, fps=5)
    seen = list(smolvlm.watch(video, "What is this? Answer in one word.", options=["cat", "coffee", "car"]))
    assert [str(each) for each in seen] == ["cat", "cat", "coffee", "coffee", "cat"]
    assert [each.reused for each in seen] == [False, True, False, True, False]
    assert [each.time for each in seen] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("every", "numbers"),
    [(None, [0, 10, 20]), (0.7, [0, 7, 14, 21]), (0.25, [0, 3, 5, 8, 10, 13, 15, 18, 20, 23]), (60, [0])],
)
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.h264"])
def test_a_file_is_sampled_by_every(tiny, tmp_path, name, every, numbers):
    seen = list(tiny.watch(counting_video(tmp_path / name, 24), "?", every=every, **BRIEF))
    assert [number_of(each.frame) for each in seen] == numbers
    assert [each.time for each in seen] == pytest.approx([number / 10 for number in numbers], abs=1e-3)


def test_a_slow_reader_of_a_file_misses_nothing(tiny, tmp_path):
    numbers = []
    for seen in tiny.watch(counting_video(tmp_path / "a.mp4", 12, fps=1000), "?", every=0, **BRIEF):
        numbers.append(number_of(seen.frame))
        time.sleep(0.01)
    assert numbers == list(range(12))


def test_a_file_can_play_as_a_camera_would(tiny, tmp_path):
    started, numbers = time.perf_counter(), []
    for seen in tiny.watch(counting_video(tmp_path / "a.mp4", 50, fps=100), "?", live=True, **BRIEF):
        numbers.append(number_of(seen.frame))
        time.sleep(0.1)
    assert time.perf_counter() - started > 0.49
    assert numbers == sorted(set(numbers))
    assert len(numbers) < 25
    assert numbers[-1] == 49


def test_answers_are_those_of_generate_at_low_detail(tiny):
    frames = [noise(seed, 96, 64) for seed in range(3)]
    for seen, frame in zip(tiny.watch(frames, "What?", **BRIEF), frames, strict=True):
        expected = tiny.generate("What?", frame, detail="low", **BRIEF)
        assert (seen.reply.tokens, seen.reply.usage.image_tokens, seen.scores) == (expected.tokens, 4, None)
    assert next(tiny.watch(frames, "What?", detail="high", **BRIEF)).reply.usage.image_tokens > 4


def test_only_the_last_frames_stay_in_the_cache_and_the_prompts_own_images_do(load_tiny):
    tiny = load_tiny(reuse_prefix=False)
    frames = [noise(seed) for seed in range(40)]
    assert len(list(tiny.watch(frames, [noise(99), "Is it this?"], reuse=False, **BRIEF))) == 40
    assert tiny.stats.tiles_encoded == 41
    assert tiny.stats.cache_bytes == (32 + 1) * tiny.encode_image(noise(99), detail="low").embeddings.nbytes


def test_frames_take_only_a_quarter_of_the_cache(load_tiny):
    n_bytes = load_tiny("qwen2-vl").encode_image(noise(0)).embeddings.nbytes
    model = load_tiny("qwen2-vl", cache_bytes=8 * n_bytes)
    list(model.watch(map(noise, range(9)), "?", live=False, reuse=False, **BRIEF))
    assert model.stats.cache_bytes == 2 * n_bytes


@pytest.mark.parametrize("family", ["smolvlm-fast", "qwen2-vl", "gemma4", "hybrid", "llava-1.6"])
@pytest.mark.parametrize("region", [None, (8, 8, 60, 50)])
def test_a_second_question_about_a_frame_does_not_encode_it_again(load_tiny, family, region):
    model = load_tiny(family)
    for seen in model.watch(
        [noise(seed, 96, 64) for seed in (0, 1)], "?", region=region, reuse=False, **BRIEF
    ):
        n_encoded = model.stats.tiles_encoded
        model.generate("And now?", seen.frame, system="No prefix is shared.", detail="low", **BRIEF)
        assert model.stats.tiles_encoded == n_encoded


@pytest.mark.parametrize(
    "region",
    [(10, 20, 50, 60), [10.9, 20.2, 49.1, 59.5], np.array([10, 20, 50, 60]), lv.Box("gate", 10, 20, 50, 60)],
)
def test_only_the_region_is_compared_and_shown(tiny, region):
    frames = [noise(seed, 96, 64) for seed in range(3)]
    frames[0][20:60, 10:50] = frames[1][20:60, 10:50] = frames[2][20:60, 10:50] = noise(9, 40, 40)
    frames[2][20:40, 10:30] = 0
    seen = list(tiny.watch(frames, "?", region=region, logprobs=True, **BRIEF))
    assert [each.reused for each in seen] == [False, True, False]
    assert np.array_equal(seen[2].frame, frames[2][20:60, 10:50])
    assert np.array_equal(seen[2].whole_frame, frames[2])
    assert_fresh(tiny, tiny.prepare("?", seen[2].frame, detail="low"), seen[2].reply)


def test_a_region_that_leaves_the_frame_is_reported(tiny):
    with pytest.warns(UserWarning, match="cut off by the frame, which is 96 x 64"):
        (seen,) = tiny.watch([noise(0, 96, 64)], "?", region=(90, 0, 200, 10), **BRIEF)
    assert seen.frame.shape == (10, 6, 3)
    with pytest.raises(lv.ImageError, match="outside the frame, which is 96 x 64"):
        next(tiny.watch([noise(0, 96, 64)], "?", region=(96, 0, 200, 10)))


def test_one_frame_answers_several_questions(tiny):
    schema = {"properties": {"is_wet": {"type": "boolean"}, "sky": {"enum": ["clear", "grey"]}}}
    first, again = tiny.watch([noise(0)] * 2, extract=schema)
    assert tiny.stats.tiles_encoded == 1
    expected = tiny.extract(noise(0), schema=schema, detail="low")
    assert (first.extraction.value, str(first)) == (expected.value, str(expected))
    assert (again.extraction, again.reply, again.scores) == (first.extraction, None, None)
    with pytest.raises(lv.PromptError, match="either a prompt, or a schema"):
        tiny.watch([])


def test_options_give_scores_and_a_schema_gives_data(tiny):
    frames = distinct(2)
    for seen, frame in zip(tiny.watch(frames, "?", options=iter(["yes", "no"])), frames, strict=True):
        assert seen.reply is None
        assert seen.scores == pytest.approx(
            tiny.choose("?", frame, options=["yes", "no"], detail="low"), 1e-3
        )
    assert all(seen.reply.parsed in (7, 8) for seen in tiny.watch(frames, "?", schema={"enum": [7, 8]}))


@pytest.mark.parametrize("hold", [list, iter, np.stack])
def test_opencv_frames_are_turned_to_rgb(tiny, hold):
    (seen,) = tiny.watch(hold([noise(0)[:, :, ::-1]]), "?", channels="bgr", **BRIEF)
    assert (seen.frame == noise(0)).all()


def test_frames_with_no_clock_count_as_a_second_apart(tiny):
    seen = list(tiny.watch(map(numbered, range(7)), "?", live=False, every=3, **BRIEF))
    assert [(each.time, number_of(each.frame)) for each in seen] == [(0, 0), (3, 3), (6, 6)]


@pytest.mark.parametrize("live", [True, False])
def test_a_frames_timestamp_is_when_it_arrived(tiny, live):
    times = []

    def camera():
        times.append(time.time())
        yield noise(0)

    (seen,) = tiny.watch(camera(), "?", live=live, **BRIEF)
    assert times[0] - 0.01 <= seen.timestamp <= time.time() - seen.latency + 0.01


class Stepped:
    """A camera that takes frames when told to, all into one buffer."""

    def __init__(self):
        self.go, self.done = threading.Semaphore(0), threading.Semaphore(0)

    def __iter__(self):
        buffer = numbered(0)
        for number in count(1):
            yield buffer
            buffer[:] = numbered(255)
            self.done.release()
            if not self.go.acquire(timeout=0.5):
                return
            buffer[:] = numbered(number)

    def take(self, frames):
        for _ in range(frames):
            self.go.release()
            self.done.acquire()


def test_an_iterable_loses_no_frame(tiny, tmp_path):
    frames = list(map(numbered, range(20)))
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"{number}.png")

    def refilling(buffer):
        for buffer[:] in frames:
            yield buffer

    for source in (
        iter(frames),
        tmp_path.glob("*.png"),
        dict(enumerate(frames)).values(),
        refilling(numbered(0)),
    ):
        seen = list(tiny.watch(source, "?", **BRIEF))
        assert sorted(number_of(one.frame) for one in seen) == list(range(20))


def test_the_newest_frame_wins_and_is_safe_from_a_reused_buffer(tiny):
    camera = Stepped()
    watching = tiny.watch(camera, "?", live=True, **BRIEF)
    numbers = [number_of(next(watching).frame)]
    camera.done.acquire()
    for frames in (5, 1, 20):
        camera.take(frames)
        time.sleep(0.05)
        seen = next(watching)
        numbers.append(number_of(seen.frame))
        assert seen.latency >= 0.05
    assert numbers == [0, 5, 6, 26]
    assert list(watching) == []


def endless(events):
    try:
        for number in count():
            yield numbered(number % 256)
            time.sleep(0.002)
    finally:
        events.append("released")


def test_every_spaces_out_a_live_source(tiny):
    with closing(tiny.watch(endless([]), "?", live=True, every=0.1, **BRIEF)) as watching:
        started = time.perf_counter()
        times = [seen.time for seen in islice(watching, 4)]
        assert time.perf_counter() - started >= 0.3
    assert all(earlier < later for earlier, later in pairwise(times))


@pytest.mark.parametrize("live", [True, False])
def test_leaving_the_loop_releases_the_source(tiny, live):
    events = []
    frames = endless(events)
    for _ in tiny.watch(frames, "?", live=live, **BRIEF):
        break
    assert events == ["released"]
    assert "llamavision-capture" not in [thread.name for thread in threading.enumerate()]


def test_a_failed_answer_releases_the_source(tiny):
    events = []
    with pytest.raises(lv.PromptError) as kept:
        next(tiny.watch(endless(events), "?", regex="("))
    assert events == ["released"], kept


def test_the_error_of_a_source_comes_after_its_last_frame(tiny):
    def failing():
        yield numbered(9)
        raise KeyError("unplugged")

    watching = tiny.watch(failing(), "?", live=True, **BRIEF)
    assert number_of(next(watching).frame) == 9
    with pytest.raises(KeyError, match="unplugged"):
        next(watching)


def test_closing_the_model_ends_a_watch_of_a_still_scene(tiny):
    watching = tiny.watch([noise(0)] * 3, "?", **BRIEF)
    next(watching)
    tiny.close()
    with pytest.raises(lv.ModelError, match="closed"):
        next(watching)


@pytest.mark.parametrize(
    ("source", "options", "error", "words"),
    [
        ("missing.mp4", {}, lv.ImageError, "missing.mp4.*No such file"),
        ("ftp://example/a.mp4", {}, lv.ImageError, "Cannot watch a ftp"),
        (-1, {}, lv.ImageError, "numbered from 0"),
        (None, {}, lv.ImageError, "not NoneType"),
        (True, {}, lv.ImageError, "not bool"),
        (b"bytes", {}, lv.ImageError, "not bytes"),
        (noise(0), {}, lv.ImageError, "one image"),
        ([], {"every": -1}, lv.PromptError, "every is a number"),
        ([], {"every": float("nan")}, lv.PromptError, "every is a number"),
        ([], {"live": "yes"}, lv.PromptError, "live is"),
        ([], {"channels": "grb"}, lv.ImageError, "channels"),
        ([], {"max_token": 3}, lv.PromptError, "Did you mean"),
        ([], {"region": (1, 2, 3)}, lv.PromptError, "left, top, right, bottom"),
        ([], {"region": "1234"}, lv.PromptError, "left, top, right, bottom"),
        ([], {"region": (-1, 0, 5, float("nan"))}, lv.PromptError, "from 0 up"),
        ([], {"region": (0.1, 0.1, 0.5, 1)}, lv.PromptError, "not in fractions"),
        ([], {"region": (300, 200, 100, 100)}, lv.PromptError, "not a corner and a size"),
        ([], {"ignore": [(1, 2, 3)]}, lv.PromptError, "Each box of ignore is .left, top"),
        ([], {"ignore": "1234"}, lv.PromptError, "Each box of ignore is .left, top"),
        ([], {"ignore": 5}, lv.PromptError, "Each box of ignore is .left, top"),
        ([], {"extract": {"properties": {"a": {}}}}, lv.PromptError, "either a prompt, or a schema"),
        ([], {"options": ["a", "b"], "schema": {}}, lv.PromptError, "schema cannot go"),
    ],
)
def test_mistakes_are_refused_at_the_call(tiny, source, options, error, words):
    with pytest.raises(error, match=words):
        tiny.watch(source, "?", **options)


def test_a_text_only_model_is_refused(load_tiny):
    with pytest.raises(lv.ImageError, match="only text"):
        load_tiny("text").watch(distinct(1), "?")
