"""Frames from a GStreamer pipeline. It runs in the system's own gst-launch, which has JetPack's plugins."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from shutil import which

from llamavision._isolation import run_program, was_killed
from llamavision._media.video_reader import Frame, VideoInput, VideoReader
from llamavision.errors import ImageError

_LAUNCHER = "gst-launch-1.0"
_CSI_CAMERA = (
    "nvarguscamerasrc sensor-id={} ! video/x-raw(memory:NVMM),width=1280,height=720,framerate=30/1 "
    "! nvvidconv ! video/x-raw,format=I420"
)
# Frames are sent as Matroska, which carries each one's size, time and stated colour space. Matroska cannot
# hold padded rows, so the width is made a multiple of 8 and the height even.
_OUTPUT = (
    "! videoconvert ! videoscale "
    "! video/x-raw,format=I420,colorimetry=bt709,width=[8,16384,8],height=[2,16384,2] "
    "! matroskamux streamable=true ! fdsink sync=false fd={}"
)
_FINAL_APPSINK = re.compile(r"!\s*appsink\b[^!]*$")
_FILE_READERS = ("filesrc", "multifilesrc", "splitfilesrc", "splitmuxsrc", "imagesequencesrc")
_ERROR = re.compile(r"^(?:ERROR:|WARNING: erroneous pipeline:|Error generated\.) *(.+)", re.MULTILINE)
_READ_TIMEOUT, _EXIT_SECONDS = 10.0, 1.0
_PIPE_BYTES, _LOG_BYTES = 1 << 20, 1 << 16


@dataclass(frozen=True)
class GstPipeline:
    words: list[str] = field(repr=False)  # they may hold a password
    name: str
    remedy: str
    may_end: bool  # if False, the end of the pipeline is a fault and not the end of the video

    @property
    def reads_files(self) -> bool:
        return any(word in _FILE_READERS or word.startswith("uri=file:") for word in self.words)


def csi_camera(number: str) -> GstPipeline:
    if not re.fullmatch(r"[0-9]{1,3}", number):
        raise ImageError("A CSI camera is named by its number alone, as csi://0.")
    remedy = (
        "It needs a Jetson with nvidia-l4t-gstreamer. Check the cable, that no other program has the camera, "
        "and `systemctl status nvargus-daemon`."
    )
    return GstPipeline(_words(_CSI_CAMERA.format(int(number))), f"the CSI camera {number}", remedy, False)


def gst_pipeline(description: str) -> GstPipeline:
    """A pipeline that was written for OpenCV ends in an appsink, which is replaced by our own sink."""
    words = _words(_FINAL_APPSINK.sub("", description))
    remedy = f"Try it in {_LAUNCHER}, with `! videoconvert ! fakesink` after it."
    return GstPipeline(words, f"the GStreamer pipeline of {words[0]}", remedy, True)


def _words(description: str) -> list[str]:
    if sys.platform == "win32" or not which(_LAUNCHER):
        raise ImageError(
            f"This source needs GStreamer's {_LAUNCHER}, on Linux or macOS. On a Jetson, Ubuntu or Debian: "
            "sudo apt install gstreamer1.0-tools gstreamer1.0-plugins-good"
        )
    try:
        words = shlex.split(description)
    except ValueError as error:
        raise ImageError(f"Cannot read the GStreamer pipeline: {error}.") from None
    if not words or not re.fullmatch(r"\w[\w-]*", words[0]) or "\0" in description:
        raise ImageError(
            "A GStreamer pipeline starts with an element, as in 'gst://videotestsrc ! videoflip'."
        )
    return words


class PipelineReader(VideoReader):
    """Runs a pipeline in a process of its own, and reads its frames. Closing the reader stops it."""

    def __init__(self, pipeline: GstPipeline) -> None:
        self._pipeline = pipeline
        self._resources = ExitStack()
        try:
            pipe = self._start()
            options = {"protocol_whitelist": "pipe", "analyzeduration": "1", "probesize": "32"}
            video = VideoInput(
                f"pipe:{pipe}", pipeline.name, pipeline.remedy, options, "matroska", _READ_TIMEOUT
            )
            with self._gstreamer_errors():
                super().__init__(video)
        except BaseException:
            self._resources.close()
            raise

    def frames(self, *, drop_backlog: bool = False) -> Iterator[Frame]:
        with self._gstreamer_errors():
            yield from super().frames(drop_backlog=drop_backlog)
            if self._exit_status() != 0:
                raise ImageError(f"GStreamer stopped while reading {self._pipeline.name}.")

    def close(self) -> None:
        with self._resources:
            super().close()

    def _start(self) -> int:
        """Starts the pipeline, and returns its pipe of frames. Some elements print to stdout."""
        self._log = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        ours, theirs = os.pipe()
        self._resources.callback(os.close, ours)
        try:
            # FFmpeg keeps to its timeout only if a read cannot block.
            os.set_blocking(ours, False)
            _enlarge(ours)
            running = run_program(
                [_LAUNCHER, "--quiet", *self._pipeline.words, *_OUTPUT.format(theirs).split()],
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs],
                env=os.environ | {"LC_ALL": "C.UTF-8", "LANGUAGE": ""},  # _ERROR matches only English
            )
            self._process = self._resources.enter_context(running)
            self._resources.callback(self._interrupt, ours)
        except OSError as error:
            raise ImageError(f"Cannot start {_LAUNCHER}: {error.strerror}.") from None
        finally:
            os.close(theirs)
        return ours

    def _interrupt(self, pipe: int) -> None:
        """Sends SIGINT, so that GStreamer releases the camera. After a kill, Argus may keep the camera."""
        self._process.send_signal(signal.SIGINT)
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(BlockingIOError):
                os.read(pipe, _PIPE_BYTES)  # GStreamer may be blocked in writing a frame
            time.sleep(0.005)

    def _exit_status(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        return self._process.returncode

    @contextmanager
    def _gstreamer_errors(self) -> Iterator[None]:
        """FFmpeg sees only that the pipe has ended. GStreamer's log says why."""
        try:
            yield
        except ImageError:
            name, remedy = self._pipeline.name, self._pipeline.remedy
            if was_killed(status := self._exit_status() or 0):
                raise ImageError(f"{_LAUNCHER} was killed ({status}) while it ran {name}.") from None
            log = os.pread(self._log.fileno(), _LOG_BYTES, 0).decode(errors="replace")
            if not (error := _ERROR.search(log)):
                raise
            reason = re.sub(r"://\S+", "://...", error[1].replace("/GstPipeline:pipeline0/", ""))
            raise ImageError(f"Cannot read {name}: {reason.rstrip('.')}. {remedy}") from None


def _enlarge(pipe: int) -> None:
    """Enlarges the pipe, since a small one is often empty and FFmpeg then sleeps for a millisecond."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
