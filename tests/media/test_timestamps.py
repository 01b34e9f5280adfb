"""Videos whose timestamps are not to be taken at their word."""

import struct

import pytest

import llamavision as lv
from llamavision._search.shots import Shot, list_shots
from tests.media.videos import counting_video, number_of

TEN_HOURS = 36_000
TS_PACKET, TS_RATE = 188, 90_000


def shifted(path, shifts):
    """Writes six seconds of MPEG-TS at 10 fps, and adds `shifts[n]` seconds to the timestamp of frame n."""
    data = bytearray(counting_video(path, 60, options={"bf": "0", "g": "12"}).read_bytes())
    headers = [
        data.find(b"\0\0\1\xe0", at, at + 32) for at in range(0, len(data), TS_PACKET) if data[at + 1] & 0x40
    ]
    for number, start in enumerate(at + 9 for at in headers if at >= 0):
        high, middle, low = struct.unpack_from(">BHH", data, start)
        stamp = ((high & 14) << 29 | middle >> 1 << 15 | low >> 1) + shifts.get(number, 0) * TS_RATE
        fields = high & 0xF1 | stamp >> 29 & 14, stamp >> 14 & 0xFFFE | 1, stamp << 1 & 0xFFFE | 1
        struct.pack_into(">BHH", data, start, *fields)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    "shifts",
    [
        {25: TEN_HOURS},
        {25: 30},
        dict.fromkeys(range(25, 29), TEN_HOURS),
        dict.fromkeys(range(25, 60), TEN_HOURS),
        dict.fromkeys(range(1, 60), TEN_HOURS),
        {59: TEN_HOURS},
        {59: 1800},
        {0: 30},
    ],
    ids=[
        "one",
        "near",
        "burst",
        "the rest",
        "all but the first",
        "the last",
        "the last, nearer",
        "the first",
    ],
)
def test_a_stray_timestamp_changes_no_time(tiny, tmp_path, shifts):
    path = shifted(tmp_path / "a.ts", shifts)
    clip = lv.Clip(path, max_frames=3)
    assert clip.duration == pytest.approx(6, abs=0.01)
    assert clip.times == pytest.approx([number_of(frame) / 10 for frame in clip.frames], abs=0.01)
    seen = list(tiny.watch(path, "?", max_tokens=1))
    assert [(round(one.time, 2), number_of(one.frame)) for one in seen] == [(n, 10 * n) for n in range(6)]
    assert all(isinstance(shot, Shot) for shot in list_shots(str(path), lambda pixels: pixels, lambda: None))


@pytest.mark.parametrize(
    "seconds",
    [
        [0, 0.1, 0.2, 600, 600.1, 600.2],
        [0, 1, 2, 3, 7200, 7201],
        [0, 0.1, 0.2, 300],
        [0, 7200, 14_400, 21_600],
    ],
    ids=["a pause", "a long pause", "a still ending", "a time lapse"],
)
def test_real_gaps_are_kept(tiny, tmp_path, seconds):
    path = counting_video(tmp_path / "a.mkv", len(seconds), times=[round(1000 * one) for one in seconds])
    assert lv.Clip(path).times == pytest.approx(seconds)
    assert [one.time for one in tiny.watch(path, "?", every=0, max_tokens=1)] == pytest.approx(seconds)
