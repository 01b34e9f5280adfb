"""The events that a watch's answers and outages add up to."""

import asyncio
import logging
import threading
import time
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

import numpy as np
import pytest

import llamavision as lv
from llamavision._media.cameras import live_input
from llamavision._media.capture import Link
from llamavision._media.video_reader import VideoReader
from llamavision._requests.watch_events import EventTracker
from llamavision._tasks.keywords import task_for
from tests.api.test_watch import endless
from tests.engine.tools import wait_until
from tests.media.cameras import HttpCamera, RawCamera, RtspCamera, SnapshotCamera
from tests.media.videos import counting_video, distinct, number_of, numbered
from tests.pictures import CAT, COFFEE
from tests.systems import needs_linux_cameras

PERSON = {"properties": {"person": {"type": "boolean"}}}
# With a single option, every answer is sure of it.
ALWAYS = {"options": ["here"]}


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.delenv("http_proxy", raising=False)


def observed(second, *, reused=False, **result):
    frame = numbered(second)
    times = {"time": second, "timestamp": time.time(), "latency": 0}
    return lv.Observation(frame=frame, whole_frame=frame, reused=reused, **times, **result)


def extracted(second, data, confidence, **keywords):
    return observed(second, extraction=lv.Extraction(data, confidence, {}, {}, {}), **keywords)


def person(second, chance, **keywords):
    return extracted(second, {"person": chance > 0.5}, {"person": max(chance, 1 - chance)}, **keywords)


def tracked(sightings, **task):
    return list(EventTracker(task_for({}, **task or {"extract": PERSON})).events(sightings))


def edges(events):
    return [(event.name, event.start, event.end) for event in events]


def spans(events):
    return [edge for edge in edges(events) if edge[2] is not None]


@pytest.mark.parametrize(
    ("chances", "expected"),
    [
        ([0, 0.99, 0.99, 0], [(1, 3)]),
        ([0, 0.82, 0, 0], [(1, 2)]),
        ([0, 0.6, 0, 0.75, 0.75, 0.75, 0], []),
        ([0.9, 0.4, 0.9, 0.25, 0.9, 0.01], [(0, 5)]),
        ([0.9, 0.25, 0.25, 0.25], [(0, 2)]),
        ([0.9, *[0.4] * 9], [(0, 5)]),
        ([0.9, 0.01, 0.9, 0.9], [(0, 1), (2, 3)]),
    ],
    ids=["plain", "one sure", "never sure", "one miss", "two misses", "lasting doubt", "open at the end"],
)
def test_when_a_state_begins_and_ends(chances, expected):
    events = tracked(person(*pair) for pair in enumerate(chances))
    assert edges(events) == [("person", start, one) for start, end in expected for one in (None, end)]


@pytest.mark.parametrize(("chance", "end"), [(0.4, 19), (0.18, 2)])
def test_only_a_sure_answer_counts_again_when_it_is_reused(chance, end):
    sightings = [person(0, 0.9), *(person(second, chance, reused=second > 1) for second in range(1, 20))]
    assert spans(tracked(sightings)) == [("person", 0, end)]


def test_an_event_ends_with_its_best_frame_whatever_the_caller_did_to_the_first():
    sightings = [person(*pair) for pair in enumerate([0, 0.8, 0.95, 0.9, 0, 0.9, 0.8])]
    shown = []
    for event in EventTracker(task_for({}, extract=PERSON)).events(sightings):
        shown.append((number_of(event.frame), event.confidence))
        event.frame[:] = 0
    assert shown == [(1, 0.8), (2, 0.95), (5, 0.9), (5, 0.9)]


def test_one_option_ends_when_another_begins():
    scores = [{"open": 0.9, "shut": 0.1}, {"shut": 0.55, "open": 0.45}, {"shut": 0.81, "open": 0.19}]
    events = tracked((observed(n, scores=one) for n, one in enumerate(scores)), options=["open", "shut"])
    assert edges(events) == [("open", 0, None), ("open", 0, 2), ("shut", 2, None), ("shut", 2, 2)]


@dataclass
class Pet:
    kind: Literal["cat", "dog"]
    is_wet: bool


@dataclass
class Yard:
    gate: Literal["wide_open", "shut"]
    pet: Pet | None
    tools: list[Literal["rake", "hose"]]
    note: str


def test_each_kind_of_field_names_its_states():
    def yard(second, gate, pet, tools):
        names = ["gate", "pet", "pet.kind", "pet.is_wet", "tools", "tools.rake", "tools.hose", "note"]
        data = {"gate": gate, "pet": pet, "tools": tools, "note": "x"}
        return extracted(second, data, dict.fromkeys(names, 0.95))

    sightings = [
        yard(0, "wide_open", {"kind": "cat", "is_wet": True}, ["hose"]),
        yard(1, "shut", None, ["hose", "rake"]),
        yard(2, "shut", None, []),
    ]
    assert set(spans(tracked(sightings, extract=Yard))) == {
        *((name, 0, 1) for name in ("gate=wide_open", "pet.kind=cat", "pet.is_wet")),
        ("tools=rake", 1, 2),
        ("tools=hose", 0, 2),
        ("gate=shut", 1, 2),
    }


def test_the_states_of_a_unions_member_end_with_it():
    def member(tag, key):
        return {"properties": {"kind": {"const": tag}, key: {"type": "boolean"}}, "required": ["kind"]}

    schema = {"oneOf": [member("car", "is_parked"), member("bike", "has_rider")]}
    sightings = [
        extracted(0, {"kind": "car", "is_parked": True}, {"kind": 0.9, "is_parked": 0.9}),
        extracted(1, {"kind": "bike", "has_rider": False}, {"kind": 0.9, "has_rider": 0.9}),
        extracted(2, {"kind": "bike", "has_rider": False}, {"kind": 0.9, "has_rider": 0.9}),
    ]
    assert spans(tracked(sightings, extract=schema)) == [
        ("kind=car", 0, 1),
        ("is_parked", 0, 1),
        ("kind=bike", 1, 2),
    ]


def test_a_doubtful_no_is_never_taken_for_a_yes():
    """A nested field's confidence includes its owner's, so it may be far under a half."""
    schema = {
        "properties": {"pet": {"type": ["object", "null"], "properties": {"is_wet": {"type": "boolean"}}}}
    }
    assert (
        tracked([extracted(0, {"pet": {"is_wet": False}}, {"pet": 0.28, "pet.is_wet": 0.28})], extract=schema)
        == []
    )


def test_no_state_is_claimed_during_an_outage():
    now = time.perf_counter()
    sightings = [person(0, 0.9), Link(False, now - 12, 3), Link(True, now, 15), person(15, 0.9)]
    events = tracked(sightings)
    assert spans(events) == [("person", 0, 3), ("offline", 3, 15), ("person", 15, 15)]
    assert [events[3].timestamp - event.timestamp for event in events[1:3]] == pytest.approx(
        [12, 12], abs=0.5
    )


def test_an_outage_that_is_open_at_the_end_has_lasted_until_then():
    _, ended = tracked([Link(False, time.perf_counter() - 101, 3)])
    assert (ended.frame, ended.end >= 103) == (None, True)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"prompt": "What?"}, "Events need options"),
        ({"extract": {"properties": {"note": {"type": "string"}}}}, "Events need options"),
        ({"prompt": "?", "options": ["online", "offline"]}, "Rename your own 'offline'"),
        (
            {"extract": {"properties": {"a": {"enum": ["b", "c"]}, "a=b": {"type": "boolean"}}}},
            "both be named",
        ),
    ],
)
def test_a_watch_without_clear_states_is_refused(tiny, keywords, words):
    with pytest.raises(lv.PromptError, match=words):
        tiny.watch(distinct(1), **keywords).events()


def test_a_real_model_finds_a_visit(smolvlm):
    schema = {"properties": {"cat": {"type": "boolean", "description": "Is there a cat?"}}}
    began, ended = smolvlm.watch([COFFEE, CAT, CAT, COFFEE], extract=schema, region=(0, 0, 450, 300)).events()
    assert edges([began, ended]) == [("cat", 1, None), ("cat", 1, 3)]
    assert np.array_equal(ended.whole_frame, lv.read_image(CAT))
    assert ended.frame.shape == (300, 450, 3)


@pytest.mark.parametrize("is_async_view", [False, True])
def test_async_for_gives_what_for_gives(tiny, is_async_view):
    async def main():
        watch = (tiny.aio if is_async_view else tiny).watch(distinct(3), "?", **ALWAYS)
        return [event async for event in watch.events()]

    expected = [("here", 0, None), ("here", 0, 2)]
    assert edges(asyncio.run(main())) == edges(tiny.watch(distinct(3), "?", **ALWAYS).events()) == expected


def test_open_events_end_before_a_sources_error(tiny):
    def failing():
        yield from distinct(2)
        raise KeyError("unplugged")

    events = tiny.watch(failing(), "?", **ALWAYS).events()
    assert edges([next(events), next(events)]) == [("here", 0, None), ("here", 0, 1)]
    with pytest.raises(KeyError, match="unplugged"):
        next(events)


def test_closing_the_watch_ends_its_open_events(tiny):
    watch = tiny.watch(endless(released := []), "?", live=True, **ALWAYS)
    next(events := watch.events())
    watch.close()
    assert ([event.end is None for event in events], released) == ([False], ["released"])


def test_leaving_or_cancelling_the_loop_releases_the_source(tiny):
    for _ in tiny.watch(endless(left := []), "?", live=True, **ALWAYS).events():
        break
    assert left == ["released"]

    next(watch := tiny.watch(endless(unread := []), "?", live=True, **ALWAYS))
    watch.events().close()
    assert unread == ["released"]

    async def main(released):
        events = tiny.watch(endless(released), "?", live=True, **ALWAYS).events()
        await anext(events)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(events), 0.05)
        await asyncio.to_thread(wait_until, lambda: released)

    asyncio.run(main([]))


def next_edges(events, count):
    return [(event.name, event.end is None) for event in map(next, [events] * count)]


@pytest.mark.parametrize("kind", [HttpCamera, RtspCamera, SnapshotCamera])
def test_an_outage_is_one_event_even_if_it_is_read_late(tiny, kind, caplog):
    caplog.set_level(logging.INFO, "llamavision")
    camera = kind()
    with tiny.watch(camera.__enter__().url(), "?", every=0.05, **ALWAYS).events() as events:
        assert next_edges(events, 1) == [("here", True)]
        camera.__exit__()
        wait_until(lambda: "Trying again in 0.5 s" in caplog.text)
        with camera:
            wait_until(lambda: "are coming from" in caplog.text)
            gone, lost, back, again = (next(events) for _ in range(4))
    assert [event.name for event in (gone, lost, back, again)] == ["here", "offline", "offline", "here"]
    assert gone.end == lost.start == back.start < back.end <= again.start
    assert number_of(lost.frame) == 0


@pytest.mark.parametrize("kind", [HttpCamera, RtspCamera])
def test_a_silent_camera_is_offline_without_waiting_for_the_next_frame(tiny, kind, monkeypatch):
    monkeypatch.setattr("llamavision._media.cameras._READ_TIMEOUT", 1.0)
    with kind() as camera, tiny.watch(camera.url(), "?", every=3600, **ALWAYS).events() as events:
        next(events)
        camera.frozen = True
        assert next_edges(events, 2) == [("here", False), ("offline", True)]
        camera.frozen = False
        assert next_edges(events, 2) == [("offline", False), ("here", True)]


def test_the_frame_that_a_decoder_held_back_does_not_hide_a_silence():
    with RtspCamera() as camera, closing(VideoReader(replace(live_input(camera.url()), timeout=1))) as reader:
        next(frames := reader.frames(drop_backlog=True))
        camera.frozen = True
        threading.Timer(1.6, setattr, [camera, "frozen", False]).start()
        with pytest.raises(lv.ImageError, match="does not answer"):
            list(islice(frames, 100))


@pytest.mark.parametrize(("pause", "names"), [(0, set()), (0.6, {"offline"})])
def test_a_camera_that_hangs_up_has_an_outage_only_if_it_is_slow_to_answer_again(
    tiny, monkeypatch, pause, names
):
    monkeypatch.setattr("llamavision._media.capture._STALLED_SECONDS", 0.5 if pause else 60)

    class Restless(HttpCamera):
        def _pictures(self):
            time.sleep(pause)
            yield from [next(super()._pictures())] * 3

    with Restless() as camera:
        watch = tiny.watch(camera.url(), "?", **ALWAYS)
        next(events := watch.events())
        threading.Thread(target=lambda: (wait_until(lambda: camera.visits > 2), watch.close())).start()
        assert {event.name for event in events} - {"here"} == names


def test_a_camera_can_be_waited_for(tiny):
    with HttpCamera() as camera:
        url = camera.url()
    with pytest.raises(lv.ImageError, match="Cannot open"):
        next(tiny.watch(url, "?", **ALWAYS).events())
    with tiny.watch(url, "?", wait_for_camera=True, **ALWAYS).events() as events:
        assert edges([next(events)]) == [("offline", 0, None)]
        with camera:
            assert next_edges(events, 2) == [("offline", False), ("here", True)]


@needs_linux_cameras
def test_an_unplugged_camera_can_be_waited_for(tiny):
    with tiny.watch(9999, "?", wait_for_camera=True, **ALWAYS).events() as events:
        assert next_edges(events, 1) == [("offline", True)]


def test_a_recording_that_was_waited_for_plays_once(tiny, tmp_path):
    video = counting_video(tmp_path / "a.mkv", 5).read_bytes()

    def answer(_):
        found = b"200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(video), video)
        return [b"HTTP/1.0 " + (found if server.visits > 2 else b"503 Busy\r\n\r\n")]

    with RawCamera(answer) as server:
        events = tiny.watch(server.url(), "?", wait_for_camera=True, **ALWAYS).events()
        assert [event.name for event in islice(events, 9)] == ["offline", "offline", "here", "here"]
