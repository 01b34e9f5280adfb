"""Paths, buffers, open files and URLs."""

import asyncio
import base64
import io
import json
import logging
import os
import threading
import time
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote
from urllib.request import Request

import numpy as np
import pytest
from PIL import Image
from starlette.datastructures import UploadFile

from llamavision._media import file_sources
from llamavision._media.file_sources import is_data_url
from llamavision._media.http_client import HttpClient
from llamavision._media.images import is_image_source, read_image, snapshot
from llamavision.errors import FetchError, ImageError
from tests.engine.tools import wait_until
from tests.media.samples import noise, saved

PIXELS = noise(7, 9)
DATA = saved(PIXELS, "PNG") + b"\0"
TEXT = base64.b64encode(DATA).decode()
URL = "data:image/png;base64," + TEXT


def pipe(_):
    reading, writing = os.pipe()
    os.write(writing, DATA)
    os.close(writing)
    return os.fdopen(reading, "rb")


def just_written(_):
    file = io.BytesIO()
    file.write(DATA)
    return file


SOURCES = [
    str,
    lambda path: path,
    lambda path: path.open("rb"),
    lambda path: DATA,
    lambda path: bytearray(DATA),
    lambda path: memoryview(DATA),
    just_written,
    pipe,
    Image.open,
]


@pytest.mark.parametrize("make", SOURCES)
@pytest.mark.parametrize("keep", [lambda source: source, snapshot])
def test_every_source(make, keep, tmp_path):
    (tmp_path / "a.png").write_bytes(DATA)
    source = make(tmp_path / "a.png")
    assert is_image_source(source) != isinstance(source, str)
    assert np.array_equal(read_image(keep(source), channels="bgr"), PIXELS)
    getattr(source, "close", int)()


def test_an_open_file_is_left_as_it_was():
    file = io.BytesIO(DATA)
    file.seek(5)
    assert np.array_equal(read_image(file), PIXELS)
    assert file.tell() == 5


@pytest.mark.filterwarnings("error")
def test_a_web_frameworks_upload():
    upload = UploadFile(io.BytesIO(DATA))  # FastAPI's is a subclass
    assert np.array_equal(read_image(upload), PIXELS)
    assert np.array_equal(read_image(snapshot(upload)), PIXELS)
    assert asyncio.run(upload.read()) == DATA


@pytest.mark.filterwarnings("error")
def test_an_asynchronous_file_is_named():
    class Wrapper:
        def read(self, size):
            return asyncio.sleep(0, DATA[:size])

    async def read():
        for file in (asyncio.StreamReader(), Wrapper()):
            with pytest.raises(ImageError, match=r"await file\.read\(\)"):
                read_image(file)

    asyncio.run(read())


def test_snapshots_outlive_changes():
    array, buffer, file, picture = PIXELS.copy(), bytearray(DATA), io.BytesIO(DATA), Image.fromarray(PIXELS)
    lazy = Image.open(io.BytesIO(DATA))
    kept = [snapshot(source) for source in (array, memoryview(buffer), file, picture, lazy)]
    assert lazy.tile, "the snapshot decoded it"
    array[:] = 0
    buffer[:] = bytes(len(buffer))
    file.close()
    picture.paste("red", (0, 0, 5, 5))
    lazy.close()
    for source in kept:
        assert np.array_equal(read_image(source), PIXELS)


def closed(source):
    source.close()
    return source


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("missing.png", "missing.png"),
        (".", "Cannot open"),
        ("a\0b", "Cannot open"),
        ("\ud800", "Cannot open"),
        (TEXT, "base64"),
        ("file:///a.png", "Only data, http and https"),
        (None, "not NoneType"),
        ([[0, 0]], "not list"),
        (io.StringIO("text"), '"rb"'),
        (closed(io.BytesIO(DATA)), "closed"),
        (closed(Image.open(io.BytesIO(DATA))), "PIL image"),
        ("data:image/png;base64", "comma"),
        (URL[:80] + "...", "not valid base64"),
        (URL[:83], "cut short"),
        (URL[:122], "cut short"),
    ],
)
def test_bad_sources_say_what_is_wrong(source, why):
    with pytest.raises(ImageError, match=why):
        read_image(snapshot(source))


def test_too_many_bytes(monkeypatch, tmp_path):
    monkeypatch.setattr(file_sources, "MAX_BYTES", 100)
    (tmp_path / "a.png").write_bytes(DATA)
    with pipe(None) as stream:
        for source in (DATA, io.BytesIO(DATA), tmp_path / "a.png", URL, stream):
            with pytest.raises(ImageError, match="limit of 100 bytes"):
                read_image(source)


WRAPPED = "data:image/png;base64," + base64.encodebytes(DATA).decode()
VALID = {
    "plain": URL,
    "wrong type": "data:image/jpeg;base64," + TEXT,
    "no type": "data:;base64," + TEXT,
    "parameters": "DATA:image/PNG;charset=utf-8;name=a.png;BASE64, " + TEXT,
    "wrapped": WRAPPED,
    "wrapped on Windows": WRAPPED.replace("\n", "\r\n"),
    "unpadded": URL.rstrip("="),
    "URL-safe": "data:image/png;base64," + base64.urlsafe_b64encode(DATA).decode(),
    "escaped": "data:image/png;base64," + quote(TEXT, safe=""),
    "not base64": "data:image/png," + quote(DATA),
}


@pytest.mark.parametrize("name", VALID)
def test_data_urls(name):
    assert set("+/=") < set(TEXT)
    assert is_data_url(VALID[name])
    assert np.array_equal(read_image(VALID[name]), PIXELS)


@pytest.mark.parametrize("text", [f"\ufeff{URL}", f" {URL}", f'"{URL}"', f"url('{URL}');"], ids=range(4))
def test_text_around_a_data_url_is_named_and_is_refused_in_a_message(tiny, text):
    assert not is_data_url(text)
    with pytest.raises(ImageError, match='remove the quotes, spaces or hidden characters before "data:"'):
        read_image(text)
    with pytest.raises(ImageError, match="must be a data URL"):
        tiny.prepare([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": text}}]}])


MANGLED = {
    "from JSON": json.dumps(WRAPPED).strip('"'),
    "from a form": URL.replace("+", " "),
    "formatted bytes": f"data:image/png;base64,{base64.b64encode(DATA)}",
    "indented": WRAPPED.replace("\n", "\n    "),
    "not ASCII": URL[:40] + "\ud800\u200b" + URL[40:],
}


@pytest.mark.parametrize("name", MANGLED)
def test_mangled_base64_is_refused_and_never_guessed_at(name):
    with pytest.raises(ImageError, match=r"not valid base64.*quotes, spaces or backslashes"):
        read_image(MANGLED[name])


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        ok = b"HTTP/1.0 200 OK\r\n"
        missing = b"HTTP/1.0 404 Not Found\r\n\r\n", b"", 0
        is_me = self.headers["Authorization"] == "Basic " + base64.b64encode(b"me:se@cret").decode()
        start, more, pause = {
            "/a%20caf%C3%A9.png?size=2": (ok + b"\r\n" + DATA, b"", 0),
            "/moved": (
                b"HTTP/1.0 302 Found\r\nLocation: /a%20caf%C3%A9.png?size=2\r\n\r\n",
                bytes(999),
                0.01,
            ),
            "/loop": (b"HTTP/1.0 302 Found\r\nLocation: /loop\r\n\r\n", b"", 0),
            "/ftp": (
                b"HTTP/1.0 302 Found\r\nLocation: ftp://%s/\r\n\r\n" % self.headers["Host"].encode(),
                b"",
                0,
            ),
            "/sloppy": (ok + b"Pragma : no-cache\r\n\r\n" + DATA, b"", 0),
            "/private": (ok + b"\r\n" + DATA, b"", 0) if is_me else missing,
            "/page": (ok + b"\r\n<html>", b"", 0),
            "/cut": (ok + b"Content-Length: 9999\r\n\r\n" + DATA, b"", 0),
            "/vast": (ok + b"Content-Length: 999999999999\r\n\r\n", b"", 0),
            "/endless": (ok + b"\r\n", bytes(99999), 0),
            "/slow-body": (ok + b"\r\n", b"x", 0.02),
            "/slow-head": (ok + b"Header: ", b"x", 0.02),
        }.get(self.path, missing)
        with suppress(OSError):
            self.wfile.write(start)
            while more and not self.server.closing:
                self.wfile.write(more)
                time.sleep(pause)


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        server.closing = False
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.closing = True
        server.shutdown()


@pytest.mark.parametrize(
    "path", ["/a café.png?size=2", "/a%20caf%C3%A9.png?size=2#top\n", "/moved", "/sloppy"]
)
def test_downloads(site, path):
    assert np.array_equal(read_image(site + path), PIXELS)


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("/absent?token=secret", "404"),
        ("/loop", "redirect"),
        ("/ftp", "other than http"),
        ("/page", "web page"),
        ("/cut", "before the end"),
        ("/vast", "over the limit"),
        ("/endless", "over the limit"),
    ],
)
def test_bad_downloads(site, path, why, monkeypatch):
    monkeypatch.setattr(file_sources, "MAX_DOWNLOAD_BYTES", 1 << 20)
    with pytest.raises(ImageError, match=why) as caught:
        read_image(site + path)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("path", ["/slow-body", "/slow-head"])
def test_the_time_limit_is_on_the_whole_download(site, path, monkeypatch):
    monkeypatch.setattr(file_sources, "DOWNLOAD_SECONDS", 0.2)
    with pytest.raises(ImageError, match=r"more than 0\.2 seconds"):
        read_image(site + path)


def test_fetch_keeps_to_its_hosts_and_size(site):
    def get(**limits):
        return asyncio.run(file_sources.fetch(site + "/moved", **limits))

    host = site.removeprefix("http://")
    assert get(allowed_hosts=[host], max_bytes=len(DATA)) == get(allowed_hosts=host) == DATA
    for limits, reason in [
        ({"allowed_hosts": []}, "host"),
        ({"allowed_hosts": ["127.0.0.1"]}, "host"),
        ({}, "host"),
        ({"allowed_hosts": host, "max_bytes": len(DATA) - 1}, "size"),
        ({"allowed_hosts": host, "max_bytes": "1"}, "failed"),
        ({"allowed_hosts": 5}, "failed"),
    ]:
        with pytest.raises(FetchError) as caught:
            get(**limits)
        assert caught.value.reason == reason


@pytest.mark.parametrize("path", ["/slow-body", "/slow-head"])
def test_a_cancelled_fetch_hangs_up(site, path):
    async def cancel():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(
                file_sources.fetch(site + path, allowed_hosts=site.removeprefix("http://"), timeout=600), 0.1
            )

    earlier = set(threading.enumerate())
    asyncio.run(cancel())
    # The site's own thread ends only when its connection does.
    wait_until(lambda: not set(threading.enumerate()) - earlier)


@pytest.mark.parametrize(
    ("url", "listed", "is_allowed"),
    [
        ("http://A.test/", "a.test", True),
        ("http://a.test:80/", "a.test", True),
        ("https://a.test/", "a.test:443", True),
        ("http://[::1]/", "[::1]", True),
        ("http://bücher.test/", "xn--bcher-kva.test", True),
        ("http://a.test/", "a.test:443", False),
        ("http://a.test:443/", "a.test", False),
        ("http://a.test:81:80/", "a.test:81", False),
        ("http://a.test.b.test/", "a.test", False),
    ],
)
def test_how_hosts_are_matched(url, listed, is_allowed):
    with nullcontext() if is_allowed else pytest.raises(FetchError, match="not allowed"):
        assert (
            HttpClient([listed], Future(), only_public=False)._checked(Request(url), "it names").full_url
            == url
        )


def test_a_password_is_sent_and_never_logged_or_shown(site, caplog):
    with caplog.at_level(logging.DEBUG):
        assert np.array_equal(read_image(site.replace("//", "//me:se%40cret@") + "/private"), PIXELS)
        with pytest.raises(ImageError, match="404") as caught:
            read_image(site.replace("//", "//me:secret@") + "/private")
    assert "cret" not in caplog.text + str(caught.value)
