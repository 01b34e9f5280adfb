"""GStreamer pipelines and CSI cameras, from GStreamer's own test source."""

import logging
import os
import shutil
import sys
import traceback
from contextlib import closing
from itertools import islice

import numpy as np
import psutil
import pytest

import llamavision as lv
from llamavision._media.cameras import live_input, open_live
from tests.engine.tools import descendants, has_ended, run_python, wait_until
from tests.media.videos import number_of, numbered

LAUNCHER = shutil.which("gst-launch-1.0")
ORANGE = "videotestsrc pattern=solid-color foreground-color=0xffe08020"

# In place of JetPack's elements, those that take the same settings.
JETPACK = f"""#!{sys.executable}
import os, sys
line = " ".join(sys.argv[1:]).replace("(memory:NVMM)", "").replace("nvvidconv", "videoconvert")
line = line.replace("nvarguscamerasrc sensor-id=1", "{ORANGE} is-live=true num-buffers=5")
os.execv("{LAUNCHER}", ["gst-launch-1.0", *line.split()])
"""

pytestmark = pytest.mark.skipif(not LAUNCHER, reason="this system lacks GStreamer's tools and good plugins")


@pytest.fixture(autouse=True)
def _leaves_nothing_behind():
    yield
    wait_until(lambda: not descendants("gst-launch"), seconds=20, interval=0.02)


def assert_orange(frame):
    assert np.abs(frame.astype(int) - [0xE0, 0x80, 0x20]).max() <= 7  # the wrong matrix gives 9 or more


def frames_of(pipeline):
    with closing(open_live(live_input(f"gst://{pipeline}"))) as reader:
        return [frame.read() for frame in reader.frames()]


@pytest.mark.parametrize("pixel_format", ["I420", "NV12", "YUY2", "BGRx", "RGB"])
@pytest.mark.parametrize(("width", "height"), [(320, 240), (1280, 720), (102, 75)])
def test_frames_keep_their_colours_and_shape(pixel_format, width, height):
    caps = f"video/x-raw,format={pixel_format},width={width},height={height}"
    first, _ = frames_of(f"{ORANGE} num-buffers=2 ! {caps}")
    assert first.shape[:2] == pytest.approx((height, width), abs=height % 2 * 2)
    assert_orange(first)


@pytest.mark.parametrize("colorimetry", ["bt601", "bt709", "1:4:0:0"], ids=["SD", "HD", "JPEG"])
def test_each_colour_space_is_converted(colorimetry):
    caps = f"video/x-raw,format=RGB ! videoconvert ! video/x-raw,format=I420,colorimetry={colorimetry}"
    [frame] = frames_of(f"{ORANGE} num-buffers=1 ! {caps}")
    assert_orange(frame)


def test_a_recording_gives_its_frames_by_their_times(tiny, tmp_path):
    (path := tmp_path / "my caf\u00e9, 2.raw").write_bytes(
        np.array([numbered(n) for n in range(25)]).tobytes()
    )
    source = f'gst://filesrc location="{path}" ! rawvideoparse format=rgb width=96 height=64 framerate=10/1'
    seen = list(tiny.watch(source, "?", max_tokens=1))
    assert [(one.time, number_of(one.frame)) for one in seen] == [(0, 0), (1, 10), (2, 20)]


def test_a_pipeline_that_was_written_for_opencv_works():
    caps = "video/x-raw, width=(int)64, height=(int)48 ! videoconvert ! video/x-raw, format=(string)BGR"
    [frame] = frames_of(f"{ORANGE} num-buffers=1 ! {caps} ! appsink drop=true max-buffers=1")
    assert_orange(frame)


@pytest.mark.parametrize("gap", [" ! ", " \\\n  ! ", "\r\n\t! "], ids=["plain", "shell", "CRLF"])
def test_a_pipeline_may_be_pasted_from_a_script(gap):
    [frame] = frames_of(
        gap.join([f" {ORANGE} num-buffers=1", "'video/x-raw, width=64, height=48'", "queue\n"])
    )
    assert frame.shape == (48, 64, 3)


def test_leaving_the_loop_ends_the_pipeline(tiny):
    descriptors = len(os.listdir("/dev/fd"))  # noqa: PTH208
    with closing(tiny.watch("gst://videotestsrc is-live=true pattern=ball", "?", max_tokens=1)) as watching:
        times = [seen.time for seen in islice(watching, 3)]
        assert len(descendants("gst-launch")) == 1
    assert times == sorted(set(times))
    wait_until(lambda: len(os.listdir("/dev/fd")) <= descriptors, seconds=20)  # noqa: PTH208


def test_closing_lets_the_pipeline_end_by_itself(monkeypatch):
    monkeypatch.setattr("llamavision._media.gstreamer._EXIT_SECONDS", 60)
    with closing(open_live(live_input("gst://videotestsrc ! video/x-raw,width=1280,height=720"))) as reader:
        next(reader.frames())
    assert reader._process.returncode == 0


@pytest.mark.parametrize("state", ["silent", "stopped"])
def test_a_pipeline_ends_when_its_program_is_killed_and_a_fork_lives_on(state):
    source = """
        import os, sys, time, psutil
        from llamavision._media.cameras import live_input, open_live
        reader = open_live(live_input("gst://videotestsrc is-live=true ! video/x-raw,framerate=1/600"))
        children = [child.pid for child in psutil.Process().children()]
        if sys.argv[1] == "stopped":  # so that it cannot heed an interrupt
            psutil.Process(reader._process.pid).suspend()
        if not (fork := os.fork()):
            os.closerange(1, 3)
            time.sleep(300)
            os._exit(0)
        print(fork, *children, flush=True)
        os.kill(os.getpid(), 9)
    """
    fork, *children = map(int, run_python(source, state).stdout.split())
    try:
        assert len(children) == 2  # the pipeline, and the shell that watches for it
        wait_until(lambda: all(map(has_ended, children)), seconds=30)
    finally:
        psutil.Process(fork).kill()


def test_a_launcher_that_is_killed_is_not_blamed_on_the_pipeline(tmp_path, monkeypatch):
    (launcher := tmp_path / "gst-launch-1.0").write_text("#!/bin/sh\nkill -9 $$\n")
    launcher.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(lv.ImageError, match=r"^gst-launch-1\.0 was killed"):
        frames_of(ORANGE)


def test_a_pipeline_that_ends_ends_the_watch(tiny):
    assert list(tiny.watch("gst://videotestsrc is-live=true num-buffers=5", "?", max_tokens=1))


@pytest.mark.parametrize("fault", ["error", "killed", "silent"])
def test_a_pipeline_that_fails_is_started_again(tiny, caplog, monkeypatch, fault):
    monkeypatch.setattr("llamavision._media.gstreamer._READ_TIMEOUT", 2.0)
    source = "gst://videotestsrc is-live=true" + " ! identity error-after=9" * (fault == "error")
    with closing(tiny.watch(source, "?", max_tokens=1)) as watching:
        next(watching)
        if fault != "error":
            [process] = descendants("gst-launch")
            process.kill() if fault == "killed" else process.suspend()
        assert any("are coming from the GStreamer" in caplog.text for _ in islice(watching, 500))
    assert "Trying again" in caplog.text


def test_a_csi_camera_is_read_through_argus_and_reopened(tiny, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "llamavision")
    (launcher := tmp_path / "gst-launch-1.0").write_text(JETPACK)
    launcher.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with closing(tiny.watch("csi://1", "?", max_tokens=1)) as watching:
        seen = list(islice(watching, 6))
    assert seen[-1].frame.shape == (720, 1280, 3)
    assert_orange(seen[-1].frame)
    assert "coming from the CSI camera 1 again" in caplog.text


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("csi://999", "CSI camera 999.*Jetson"),
        ("csi://0 ! filesink location=x", "number alone"),
        ("gst://", "starts with an element"),
        ("gst://--version", "starts with an element"),
        ("gst://videotestsrc name='a", "No closing quotation"),
        ("gst://videotestsrc ! nosuchelement", 'no element "nosuchelement"'),
        ("gst://audiotestsrc", "could not link"),
        ("gst://filesrc location=/no/such/file ! decodebin", "Resource not found"),
        ("gst://videotestsrc num-buffers=0", "the GStreamer pipeline of videotestsrc"),
        ("videotestsrc ! videoflip", "put gst:// before it"),
    ],
)
def test_a_bad_pipeline_says_why(tiny, source, words):
    with pytest.raises(lv.ImageError, match=words):
        next(tiny.watch(source, "?"))


def test_a_pipelines_password_is_not_shown(tiny):
    source = "gst://uridecodebin uri=nosuchscheme://admin:" + "hunter2@camera/live"
    with pytest.raises(lv.ImageError) as raised:
        next(tiny.watch(source, "?"))
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_without_gstreamer_the_error_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(lv.ImageError, match=r"apt install gstreamer1.0-tools"):
        lv.check_watch_source("csi://0")
