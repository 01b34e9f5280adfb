"""Reading a video into a Clip."""

import base64
import gc
import io
import os
import pickle
import sys

import numpy as np
import pytest
from starlette.datastructures import UploadFile

import llamavision as lv
from tests.media.videos import counting_video, number_of, numbered, write_video
from tests.pictures import CAT, noise, plain


def numbers(clip):
    return [number_of(frame) for frame in clip.frames]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"options": {"x264-params": "keyint=7:open-gop=1:scenecut=0:b-adapt=0"}}),
        ("a.mp4", {"options": {"x264-params": "keyint=1000:scenecut=0"}}),
        ("a.mov", {}),
        ("a.mkv", {}),
        ("a.ts", {}),
        ("a.flv", {}),
        ("a.h264", {}),
        ("a.avi", {}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.avi", {"codec": "mjpeg"}),
        ("a.webm", {"codec": "libvpx", "options": {"g": "12", "deadline": "realtime", "threads": "1"}}),
        ("a 100%d:é.mp4" if sys.platform != "win32" else "a 100%d é.mp4", {}),
    ],
)
def test_frames_are_even_and_in_order(tmp_path, name, options):
    clip = lv.Clip(counting_video(tmp_path / name, 101, **options), max_frames=6)
    assert numbers(clip) == [0, 20, 40, 60, 80, 100]
    assert clip.times == pytest.approx([0, 2, 4, 6, 8, 10], abs=1e-3)
    assert clip.duration == pytest.approx(10.1)


@pytest.mark.parametrize(("count", "max_frames", "kept"), [(3, 8, [0, 1, 2]), (1, 8, [0]), (21, 1, [10])])
def test_few_frames(tmp_path, count, max_frames, kept):
    assert numbers(lv.Clip(counting_video(tmp_path / "a.mp4", count), max_frames=max_frames)) == kept


def test_a_varying_rate_is_sampled_by_time(tmp_path):
    times = [*range(0, 1000, 50), 2000, 3000, 4000]
    clip = lv.Clip(counting_video(tmp_path / "a.mkv", len(times), times=times), max_frames=3)
    assert (numbers(clip), clip.times) == ([0, 20, 22], (0, 2, 4))


def test_joined_recordings_whose_clock_starts_again(tmp_path):
    halves = [write_video(tmp_path / "a.ts", map(numbered, range(n, n + 11))).read_bytes() for n in (0, 11)]
    assert numbers(lv.Clip(b"".join(halves), max_frames=4)) == [0, 7, 14, 21]


@pytest.mark.parametrize(("codec", "mirrored"), [("libx264", False), ("libx264", True), ("mpeg4", False)])
@pytest.mark.parametrize("turns", range(4))
def test_a_phone_video_is_upright(tiny, tmp_path, turns, codec, mirrored):
    stored = np.zeros((64, 96, 3), np.uint8)
    stored[:32, :32] = (255, 0, 0)
    video = write_video(
        tmp_path / "a.mp4",
        [stored] * 30,
        codec=codec,
        prepare=lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored),
    )
    upright = np.rot90(stored, turns)[:, :: -1 if mirrored else 1]
    for frame in [*lv.Clip(video).frames, next(tiny.watch(video, "?", max_tokens=1)).frame]:
        assert frame.shape == upright.shape
        assert np.abs(frame.astype(int) - upright).mean() < 3


def test_a_picture_with_a_colour_profile_is_a_video_of_one_frame():
    (frame,) = lv.Clip(CAT).frames
    gc.collect()  # where a double free in PyAV would show
    assert (frame == lv.read_image(CAT)).all()


def test_pixels_that_are_not_square_are_stretched(tmp_path):
    video = counting_video(
        tmp_path / "a.mp4", 2, prepare=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", 2)
    )
    assert lv.Clip(video).frames[0].shape == (64, 192, 3)


def test_every_way_of_giving_a_video(tmp_path):
    path = counting_video(tmp_path / "a.mp4", 5)
    data = path.read_bytes()
    reading, writing = os.pipe()
    os.write(writing, data)
    os.close(writing)
    url = "data:video/mp4;base64," + base64.b64encode(data).decode()
    with path.open("rb") as file, os.fdopen(reading, "rb") as pipe:
        for source in [path, str(path), data, bytearray(data), io.BytesIO(data), file, file, pipe, url]:
            assert numbers(lv.Clip(source)) == [0, 1, 2, 3, 4]
    assert numbers(lv.Clip(UploadFile(io.BytesIO(data)))) == [0, 1, 2, 3, 4]


def test_a_list_of_frames():
    frames = [numbered(number) for number in range(9)]
    clip = lv.Clip(frames, max_frames=3, fps=2)
    frames[0][:] = 255
    assert (numbers(clip), clip.times, clip.duration) == ([0, 4, 8], (0, 2, 4), 4.5)
    assert not clip.frames[0].flags.writeable
    assert numbers(pickle.loads(pickle.dumps(clip))) == [0, 4, 8]
    assert (lv.Clip(noise(0)[None, :, :, ::-1], channels="bgr").frames[0] == noise(0)).all()
    assert lv.Clip([CAT, plain("red", (4096, 64))]).frames[1].shape == (32, 2048, 3)


def test_a_recording_that_was_cut_short_gives_what_it_has(tmp_path):
    data = counting_video(tmp_path / "a.ts", 100).read_bytes()
    kept = numbers(lv.Clip(data[: len(data) // 2]))
    assert kept == sorted(set(kept))
    assert (kept[0], len(kept)) == (0, 8)


def test_damage_never_escapes_as_another_error(tmp_path):
    outcomes = set()
    for name in ("a.mp4", "a.mkv", "a.ts"):
        data = np.frombuffer(counting_video(tmp_path / name, 30).read_bytes(), np.uint8)
        for seed in range(30):
            random, damaged = np.random.default_rng(seed), data.copy()
            damaged[random.integers(len(data), size=40)] = random.integers(256, size=40)
            try:
                outcomes.add(bool(lv.Clip(damaged.tobytes()).frames))
            except lv.ImageError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_a_playlist_does_not_lead_to_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    counting_video(tmp_path / "private.mp4", 3)
    with pytest.raises(lv.ImageError, match="Cannot open"):
        lv.Clip(b"ffconcat version 1.0\nfile private.mp4\n")


def test_a_text_file_is_no_video(tmp_path):
    (tmp_path / "notes.txt").write_text("Only words.\n" * 500)
    with pytest.raises(lv.ImageError, match=r"notes\.txt"):
        lv.Clip(tmp_path / "notes.txt")


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ("missing.mp4", {}, "No such file"),
        ("a\0.mp4", {}, "Cannot open"),
        (".", {}, "Cannot open"),
        (b"", {}, "Cannot open"),
        (b"not a video", {}, "format that FFmpeg reads"),
        (io.StringIO("text"), {}, "open as text"),
        ("rtsp://127.0.0.1/live", {}, "use Model.watch"),
        (None, {}, "not NoneType"),
        (noise(0), {}, "one image"),
        ([], {}, "at least one frame"),
        (iter([noise(0)]), {}, "come in a list"),
        ([noise(0)], {"max_frames": 0}, "max_frames"),
        ([noise(0)], {"max_frames": 2.5}, "max_frames"),
        ([noise(0)], {"fps": 0}, "fps is a number"),
        ("a.mp4", {"fps": 2}, "knows its own"),
    ],
)
def test_mistakes(source, options, words):
    with pytest.raises(lv.ImageError, match=words):
        lv.Clip(source, **options)


def test_without_pyav_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(lv.ImageError, match=r"pip install .\.\[video\]"):
        lv.Clip(b"video")
    assert len(lv.Clip([noise(0)]).frames) == 1


@pytest.mark.parametrize("is_file", [True, False])
def test_max_pixels_is_for_each_frame_and_for_those_kept(tmp_path, is_file):
    source = counting_video(tmp_path / "a.mp4", 9) if is_file else [numbered(number) for number in range(9)]
    assert len(lv.Clip(source, max_frames=3, max_pixels=3 * 96 * 64).frames) == 3
    with pytest.raises(lv.ImageError, match="Lower max_frames"):
        lv.Clip(source, max_frames=4, max_pixels=3 * 96 * 64)
    with pytest.raises(lv.ImageError, match="is 96x64"):
        lv.Clip(source, max_frames=1, max_pixels=96 * 64 - 1)


@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.h264", "a.avi", "list"])
def test_start_and_end_choose_a_part_and_keep_the_videos_clock(tmp_path, name):
    is_list = name == "list"
    source = list(map(numbered, range(101))) if is_list else counting_video(tmp_path / name, 101)

    def clip(**part):
        return lv.Clip(source, max_frames=3, fps=10 if is_list else None, **part)

    part = clip(start=3, end=5.1)
    assert numbers(part) == [30, 40, 50]
    assert (*part.times, part.duration) == pytest.approx((3, 4, 5, 10.1), abs=1e-3)
    assert numbers(clip(start=9.8, end=60)) == [98, 99, 100]
    assert numbers(clip(end=0.2)) == [0, 1]
    with pytest.raises(lv.ImageError, match=r"last is at 10\.00 s"):
        clip(start=11)


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ({"start": -1}, "start is a number from 0 up, not -1"),
        ({"start": 2, "end": 2}, "start and end are seconds, in that order"),
        ({"end": "1:30"}, "end is a number from 0 up, not '1:30'"),
        ({"start": float("nan")}, "start is a number"),
        ({"end": True}, "end is a number"),
    ],
)
def test_a_bad_start_or_end_is_refused(part, words):
    with pytest.raises(lv.ImageError, match=words):
        lv.Clip([noise(0)], **part)


@pytest.mark.parametrize("first", [0, 100, 1_800_000_000])
@pytest.mark.parametrize("hold", [list, np.array])
def test_frames_may_have_their_own_times(first, hold):
    frames, times = list(map(numbered, range(5))), hold([first + one for one in (0, 0.5, 1, 6, 12)])
    clip = lv.Clip(frames, times=times)
    assert (numbers(clip), clip.times, clip.duration) == ([0, 1, 2, 3, 4], (0, 0.5, 1, 6, 12), 14.75)
    assert numbers(lv.Clip(frames, times=times, max_frames=3)) == [0, 3, 4]
    assert numbers(lv.Clip(frames, times=times, start=1, end=7)) == [2, 3]


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"times": [0]}, "a list of 2 numbers"),
        ({"times": "01"}, "a list of 2 numbers"),
        ({"times": [1, 1]}, "later than the one before"),
        ({"times": [0, float("nan")]}, "Each of times is a number"),
        ({"times": [0, float("inf")]}, "Each of times is a number"),
        ({"times": [0, "1"]}, "Each of times is a number"),
        ({"times": [0, 1], "fps": 2}, "only one of fps and times"),
    ],
)
def test_bad_times_are_refused(keywords, words):
    with pytest.raises(lv.ImageError, match=words):
        lv.Clip([noise(0)] * 2, **keywords)


def test_a_video_takes_no_times():
    with pytest.raises(lv.ImageError, match="times is for a list of frames"):
        lv.Clip(b"video", times=[0])


def test_tags_that_are_not_utf_8(tmp_path):
    video = counting_video(tmp_path / "a.mkv", 2, prepare=lambda stream: stream.metadata.update(title="Cafe"))
    assert numbers(lv.Clip(video.read_bytes().replace(b"Cafe", b"Caf\xe9")))[0] == 0
