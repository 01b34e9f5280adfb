"""Network streams and cameras."""

import functools
import http.server
import logging
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest

import llamavision as lv
from llamavision._media.cameras import live_input, open_live
from llamavision._media.http_cameras import PictureReader
from llamavision._media.video_reader import VideoInput, VideoReader
from tests.engine.tools import wait_until
from tests.media.cameras import HttpCamera, RtspCamera
from tests.media.videos import counting_video, number_of, numbered
from tests.systems import needs_linux_cameras

PASSWORD = "hunter2"

each_protocol = pytest.mark.parametrize("kind", [HttpCamera, RtspCamera])


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.delenv("http_proxy", raising=False)


until = partial(wait_until, seconds=60, interval=0.01)


def first_showing(watching, number):
    return next(seen for seen in islice(watching, 1000) if number_of(seen.frame) == number)


@each_protocol
def test_a_watch_survives_its_server_restarting(tiny, kind, caplog):
    caplog.set_level(logging.INFO, "llamavision")
    camera = kind(PASSWORD)
    with camera:
        camera.showing = 5
        watching = tiny.watch(camera.url(f"admin:{PASSWORD}@"), "?", max_tokens=4)
        before = first_showing(watching, 5)
    until(lambda: "again in 0.5 s" in caplog.text)
    camera.showing = 200
    with camera, closing(watching):
        after = first_showing(watching, 200)
    assert not after.reused
    assert after.reply.tokens == tiny.generate("?", after.frame, detail="low", max_tokens=4).tokens
    assert after.time > before.time + 0.75
    assert "again in 0.25 s" in caplog.text
    assert "are coming from the stream" in caplog.text
    assert PASSWORD not in caplog.text


@each_protocol
def test_leaving_the_loop_hangs_up(tiny, kind):
    with kind() as camera:
        for _ in tiny.watch(camera.url(), "?", max_tokens=1):
            assert camera.viewers == 1
            break
        assert "llamavision-capture" not in [thread.name for thread in threading.enumerate()]
        until(lambda: camera.viewers == 0)


@each_protocol
def test_no_backlog_forms_behind_a_slow_reader(tiny, kind, monkeypatch):
    reader = PictureReader if kind is HttpCamera else VideoReader
    captured, frames = [], reader.frames

    def recorded(*arguments, **options):
        for frame in frames(*arguments, **options):
            number = number_of(frame.read())
            yield frame
            captured.append(number)

    monkeypatch.setattr(reader, "frames", recorded)
    with kind() as camera, closing(tiny.watch(camera.url(), "?", max_tokens=1)) as watching:
        next(watching)
        enough = len(captured) + 15
        until(lambda: len(captured) >= enough)
        camera.showing = 77
        until(lambda: 77 in captured)
        assert number_of(next(watching).frame) == 77


@each_protocol
def test_no_backlog_forms_behind_a_slow_decoder(kind):
    with kind() as camera, closing(open_live(live_input(camera.url()))) as footage:
        frames = footage.frames(drop_backlog=True)
        for _ in islice(frames, 12):
            time.sleep(0.2)  # ten frames' time, so that a hundred would pile up
        camera.showing = 77
        assert 77 in (number_of(frame.read()) for frame in islice(frames, 50))


def test_a_stream_that_falls_silent_is_reopened(tiny, monkeypatch):
    monkeypatch.setattr("llamavision._media.cameras._READ_TIMEOUT", 1.0)
    with HttpCamera() as camera, closing(tiny.watch(camera.url(), "?", max_tokens=1)) as watching:
        next(watching)
        camera.frozen = True
        until(lambda: camera.visits > 1)
        camera.showing, camera.frozen = 77, False
        assert not first_showing(watching, 77).reused


def test_closing_the_model_ends_the_wait_for_a_lost_stream(tiny):
    with HttpCamera() as camera:
        watching = tiny.watch(camera.url(), "?", max_tokens=1)
        next(watching)
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(list, watching)
        time.sleep(0.2)
        tiny.close()
        assert isinstance(rest.exception(20), lv.ModelError)


@each_protocol
@pytest.mark.parametrize(
    ("login", "path"),
    [
        (f"admin:{PASSWORD}@", "/live"),
        (f"admin:a@{PASSWORD}@", "/live"),
        ("", f"/live?user=admin&password={PASSWORD}"),
        ("", f"/user=admin&password=a@{PASSWORD}/live"),
    ],
)
def test_a_wrong_password_is_an_error_that_does_not_show_it(tiny, kind, login, path):
    with kind("another") as camera:
        url = camera.url(login, path)
        with pytest.raises(lv.ImageError, match=r"401.*Check the address and the password") as raised:
            next(tiny.watch(url, "?"))
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


def test_a_mistyped_address_does_not_show_its_password(tiny):
    url = f"rtsp:/admin:{PASSWORD}@127.0.0.1/live"
    with pytest.raises(lv.ImageError, match="No such file") as raised:
        tiny.watch(url, "?")
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


def test_a_recording_on_a_web_server_is_a_file(tiny, tmp_path):
    counting_video(tmp_path / "a.mkv", 25)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/a.mkv"
            assert [number_of(seen.frame) for seen in tiny.watch(url, "?", max_tokens=1)] == [0, 10, 20]
            assert list(map(number_of, lv.Clip(url, max_frames=3).frames)) == [0, 12, 24]
        finally:
            server.shutdown()


@needs_linux_cameras
@pytest.mark.parametrize(
    ("source", "words"),
    [
        (9999, "no camera at /dev/video9999.*Plug it in"),
        ("/dev/video9999", "no camera at /dev/video9999"),
        ("/dev/null", "Cannot open the camera /dev/null.*plugged in"),
    ],
)
def test_a_missing_camera_is_a_clear_error(tiny, source, words):
    with pytest.raises(lv.ImageError, match=words):
        next(tiny.watch(source, "?"))


def test_frames_from_a_driver_outlive_it(tmp_path):
    """FFmpeg's reader of raw pixels hands over packets as a camera's driver does."""
    path = tmp_path / "raw"
    path.write_bytes(b"".join(numbered(number).tobytes() for number in range(3)))
    options = {"video_size": "96x64", "pixel_format": "rgb24"}
    with closing(VideoReader(VideoInput(str(path), "raw", options=options, driver="rawvideo"))) as footage:
        frames = list(footage.frames())
    assert [number_of(frame.read()) for frame in frames] == [0, 1, 2]


def test_a_protocol_that_pyav_lacks_is_not_blamed_on_the_password():
    # PyAV's wheels lack SRT, but another build may have it. None has this one.
    with pytest.raises(lv.ImageError, match=r"built without that protocol.*gst://") as raised:
        VideoReader(replace(live_input("srt://127.0.0.1:1"), target="nosuch://127.0.0.1:1"))
    assert "password" not in str(raised.value)
