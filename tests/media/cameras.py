"""Network cameras on the loopback interface, which can be switched off and on again."""

import base64
import io
import re
import socket
import struct
import threading
from contextlib import suppress
from fractions import Fraction
from itertools import count

import av
from PIL import Image

from tests.media.videos import numbered

_RATE = 50


class Camera:
    """Shows the number `showing`, or a new one in each frame if that is None.

    With a `password` it lets in only the user "admin".
    """

    def __init__(self, password=None):
        self._numbers = count()
        self.showing, self.viewers, self.visits, self.port = 0, 0, 0, 0
        self.frozen = False
        self._login = password and base64.b64encode(f"admin:{password}".encode()).decode()

    def __enter__(self):
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._listener.settimeout(0.02)
        self.port = self._listener.getsockname()[1]
        self._off = threading.Event()
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()
        return self

    def __exit__(self, *exception):
        self._off.set()
        for thread in self._threads:
            thread.join()

    def url(self, login="", path="/live"):
        return f"{self.scheme}://{login}127.0.0.1:{self.port}{path}"

    def frame(self):
        return numbered(next(self._numbers) % 256 if self.showing is None else self.showing)

    def _accept(self):
        with self._listener:
            while not self._off.is_set():
                with suppress(TimeoutError):
                    self._threads.append(threading.Thread(target=self._visit, args=self._listener.accept()))
                    self._threads[-1].start()

    def _visit(self, connection, _address):
        self.visits += 1
        connection.settimeout(5)
        with suppress(OSError), connection, connection.makefile("r") as lines:
            if self._greet(iter(lambda: _request(lines), ""), connection.sendall):
                self.viewers += 1
                try:
                    for data in self._pictures():
                        connection.sendall(b"" if self.frozen else data)
                        if self._off.wait(1 / _RATE):
                            return
                finally:
                    self.viewers -= 1

    def _refusal(self, request):
        if self._login and self._login not in request:
            return '401 Unauthorized\r\nWWW-Authenticate: Basic realm="camera"'
        return None


class HttpCamera(Camera):
    """Motion JPEG."""

    scheme = "http"

    def _greet(self, requests, send):
        refusal = self._refusal(next(requests, ""))
        head = refusal or "200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame"
        send(f"HTTP/1.0 {head}\r\nConnection: close\r\n\r\n".encode())
        return not refusal

    def _pictures(self):
        while True:
            yield part(encoded(self.frame()))


class SnapshotCamera(Camera):
    """One picture for each request."""

    scheme, format = "http", "JPEG"

    def _greet(self, requests, send):
        if refusal := self._refusal(next(requests, "")):
            send(f"HTTP/1.0 {refusal}\r\nContent-Length: 0\r\n\r\n".encode())
        else:
            data = encoded(self.frame(), self.format)
            send(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data))
        return False


class RawCamera(Camera):
    """Sends the pieces of `answer(request)`, exactly as they are."""

    scheme = "http"

    def __init__(self, answer):
        super().__init__()
        self._answer = answer

    def _greet(self, requests, send):
        for piece in self._answer(next(requests, "")):
            send(piece)
            if self._off.wait(0.002):
                break
        return False


class RtspCamera(Camera):
    """H.264 in RTP, over the control connection."""

    scheme = "rtsp"
    _DESCRIPTION = "v=0\r\ns=camera\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"

    def _greet(self, requests, send):
        for request in requests:
            method, refusal = request.split()[0], self._refusal(request)
            body = self._DESCRIPTION if method == "DESCRIBE" and not refusal else ""
            head = [f"RTSP/1.0 {refusal or '200 OK'}", re.search(r"CSeq: \d+", request)[0], "Session: 1"]
            if method == "SETUP":
                head.append("Transport: RTP/AVP/TCP;unicast;interleaved=0-1")
            send("\r\n".join([*head, f"Content-Length: {len(body)}", "", body]).encode())
            if method == "PLAY" and not refusal:
                return True
        return False

    def _pictures(self):
        encoder, sequence = av.CodecContext.create("libx264", "w"), count()
        encoder.height, encoder.width = numbered(0).shape[:2]
        encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, _RATE)
        encoder.options = {"tune": "zerolatency", "g": "10"}
        for index in count():
            frame = av.VideoFrame.from_ndarray(self.frame())
            frame.pts = index
            units = re.split(b"\0?\0\0\1", b"".join(map(bytes, encoder.encode(frame))))[1:]
            data = b""
            for left, unit in zip(reversed(range(len(units))), units, strict=True):
                kind = 96 | (0 if left else 0x80)  # the mark ends a picture
                rtp = struct.pack(">BBHII", 0x80, kind, next(sequence), index * 90000 // _RATE, 1) + unit
                data += struct.pack(">cBH", b"$", 0, len(rtp)) + rtp
            yield data


def encoded(frame, kind="JPEG", **options):
    Image.fromarray(frame).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def part(jpeg):
    return b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(jpeg), jpeg)


def _request(lines):
    return "".join(iter(lambda: lines.readline().lstrip("\n"), ""))
