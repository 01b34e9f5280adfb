"""How each kind of camera and stream is to be opened."""

import os
import re
import sys
from pathlib import Path
from typing import TypeAlias

from llamavision._addresses import without_secrets
from llamavision._media.gstreamer import GstPipeline, PipelineReader, csi_camera, gst_pipeline
from llamavision._media.http_cameras import PictureReader, open_http
from llamavision._media.video_reader import VideoInput, VideoReader, import_av
from llamavision.errors import ImageError

LiveInput: TypeAlias = VideoInput | GstPipeline
LiveReader: TypeAlias = VideoReader | PictureReader

_READ_TIMEOUT = 10.0
_PIPELINES = {"csi": csi_camera, "gst": gst_pipeline}
_SCHEMES = ("rtsp", "rtsps", "http", "https", "rtmp", "rtmps", "srt", "tcp", "udp")
_STREAM_OPTIONS = {"analyzeduration": "200000"}  # microseconds; the default would delay the first frame
_RTSP_OPTIONS = {"rtsp_flags": "prefer_tcp"}  # over UDP, a busy machine loses packets and gets smeared frames
_STREAM_REMEDY = "Check the address and the password, and that the stream is running."
_CAMERA_REMEDY = "Check that it is plugged in and not in use, and that this user may use it."


def live_input(source: object, *, may_be_unplugged: bool = False) -> LiveInput | None:
    """The camera or stream that `source` names, or None if it names neither. Nothing is opened."""
    if isinstance(source, int) and not isinstance(source, bool):
        return _camera(source, may_be_unplugged)
    if not isinstance(source, str | os.PathLike):
        return None
    text = os.fsdecode(source).strip()
    if re.match(r"/dev/(video\d|v4l/)", text) or _is_device(text):
        return _linux_camera(text, may_be_unplugged)
    if match := re.match(r"([A-Za-z][\w+]+)://(.*)", text, re.DOTALL):
        scheme, rest = match[1].lower(), match[2]
        return _PIPELINES[scheme](rest) if scheme in _PIPELINES else _stream(scheme, rest)
    return None


def open_live(video: LiveInput) -> LiveReader:
    if isinstance(video, GstPipeline):
        return PipelineReader(video)
    return open_http(video) if str(video.target).startswith(("http://", "https://")) else VideoReader(video)


def _stream(scheme: str, rest: str) -> VideoInput:
    if scheme not in _SCHEMES:
        known = ", ".join([*_SCHEMES, *_PIPELINES])
        raise ImageError(f"Cannot watch a {scheme}:// address. Use a path, or one of {known}.")
    url = f"{scheme}://{rest}"
    name = f"the stream {without_secrets(url)}"
    options = _STREAM_OPTIONS | (_RTSP_OPTIONS if scheme.startswith("rtsp") else {})
    return VideoInput(url, name, _STREAM_REMEDY, options, timeout=_READ_TIMEOUT)


def _camera(index: int, may_be_unplugged: bool) -> VideoInput:
    if index < 0:
        raise ImageError(f"Cameras are numbered from 0, so there is no camera {index}.")
    if sys.platform == "darwin":
        # The driver's own default, 29.97, is one that most cameras refuse.
        return _device(f"{index}:none", f"camera {index}", "avfoundation", framerate="30")
    if sys.platform == "win32":
        import_av()
        from av.device import enumerate_input_devices

        cameras = [device for device in enumerate_input_devices("dshow") if "video" in device.media_types]
        if index >= len(cameras):
            raise ImageError(f"There is no camera {index}: {len(cameras)} found. {_CAMERA_REMEDY}")
        return _device(f"video={cameras[index].name}", f"camera {index}", "dshow")
    return _linux_camera(f"/dev/video{index}", may_be_unplugged)


def _linux_camera(path: str, may_be_unplugged: bool) -> VideoInput:
    if not (may_be_unplugged or _is_device(path)):
        found = ", ".join(sorted(map(str, Path("/dev").glob("video*")))) or "none"
        raise ImageError(
            f"There is no camera at {path} (found: {found}). Plug it in; in a container, also pass --device."
        )
    return _device(path, f"the camera {path}", "v4l2")


def _device(target: str, name: str, driver: str, **options: str) -> VideoInput:
    return VideoInput(target, name, _CAMERA_REMEDY, options, driver, _READ_TIMEOUT)


def _is_device(path: str) -> bool:
    try:
        return sys.platform == "linux" and Path(path).is_char_device()
    except (OSError, ValueError):
        return False
