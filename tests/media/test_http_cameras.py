"""Snapshot URLs, Motion JPEG as small boards send it, and logins."""

import hashlib
import logging
import re
import time
from contextlib import closing
from itertools import chain, islice, pairwise, repeat

import pytest
from PIL import Image

import llamavision as lv
from llamavision._media.cameras import live_input, open_live
from tests.media.cameras import RawCamera, SnapshotCamera, encoded, part
from tests.media.videos import counting_video, number_of, numbered

OK = b"HTTP/1.1 200 OK\r\nConnection: close\r\n"
MULTIPART = OK + b"Content-Type: multipart/x-mixed-replace;boundary=frame\r\n\r\n"
JPEGS = [encoded(numbered(number)) for number in range(1, 6)]


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.delenv("http_proxy", raising=False)


def numbers_from(*pieces):
    with RawCamera(lambda _: pieces) as camera, closing(open_live(live_input(camera.url()))) as reader:
        return [number_of(frame.read()) for frame in reader.frames()]


def whole(data):
    return OK + b"Content-Length: %d\r\n\r\n%s" % (len(data), data)


def chunked(data, size):
    chunks = [*(data[start : start + size] for start in range(0, len(data), size)), b""]
    return (
        OK
        + b"Transfer-Encoding: chunked\r\n\r\n"
        + b"".join(b"%x\r\n%s\r\n" % (len(one), one) for one in chunks)
    )


def with_thumbnail(jpeg):
    thumbnail = b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0" + encoded(numbered(99))
    return jpeg[:2] + b"\xff\xe1" + (len(thumbnail) + 2).to_bytes(2, "big") + thumbnail + jpeg[2:]


BOARDS = {
    "by the rules": part,
    "boundary last": lambda jpeg: part(jpeg).removeprefix(b"--frame\r\n") + b"--frame\r\n",
    "another boundary": lambda jpeg: part(jpeg).replace(b"--frame", b"other"),
    "no length": lambda jpeg: b"--frame\r\nContent-Type: image/jpeg\r\n\r\n%s\r\n" % jpeg,
    "a short length": lambda jpeg: b"--frame\r\nContent-Length: 99\r\n\r\n%s\r\n" % jpeg,
    "a long length": lambda jpeg: b"--frame\r\nContent-Length: 99999\r\n\r\n%s\r\n" % jpeg,
    "bare line feeds": lambda jpeg: b"\n--frame\ncontent-type:image/jpg\n\n%s" % jpeg,
    "no headers": lambda jpeg: jpeg,
    "padded": lambda jpeg: part(jpeg + bytes(300)),
    "no end marker": lambda jpeg: part(jpeg[:-2]),
    "a thumbnail": lambda jpeg: part(with_thumbnail(jpeg)),
}


@pytest.mark.parametrize("board", BOARDS)
def test_motion_jpeg_opens_however_it_is_framed(board):
    assert numbers_from(MULTIPART, *map(BOARDS[board], JPEGS)) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("size", [1, 7])
def test_a_picture_may_arrive_in_any_pieces(size):
    small = [with_thumbnail(encoded(numbered(n, (16, 8)), progressive=True, optimize=True)) for n in (1, 2)]
    assert numbers_from(chunked(b"".join(map(part, small)), size)) == [1, 2]


def test_a_frame_is_given_before_the_next_one_starts():
    with (
        RawCamera(lambda _: chain([MULTIPART, BOARDS["no length"](JPEGS[0])], repeat(b""))) as camera,
        closing(open_live(live_input(camera.url()))) as reader,
    ):
        assert number_of(next(reader.frames()).read()) == 1


@pytest.mark.parametrize("kept", [30, 200, -60])
def test_a_damaged_picture_is_skipped(kept):
    numbers = numbers_from(MULTIPART, part(JPEGS[0]), part(JPEGS[1][:kept]), *map(part, JPEGS[2:]))
    assert numbers in ([1, 3, 4, 5], [1, 4, 5])  # a cut within a header also takes the next picture with it


def test_a_camera_that_sends_no_whole_picture_is_lost(monkeypatch):
    monkeypatch.setattr("llamavision._media.cameras._READ_TIMEOUT", 1.0)
    with (
        RawCamera(lambda _: chain([MULTIPART, part(JPEGS[0])], repeat(b"--frame\r\n"))) as camera,
        closing(open_live(live_input(camera.url()))) as reader,
        pytest.raises(lv.ImageError, match="No whole picture"),
    ):
        list(reader.frames())


def test_other_video_is_read_from_a_single_connection(tmp_path):
    video = counting_video(tmp_path / "a.ts", 20).read_bytes()
    with RawCamera(lambda _: [OK + b"\r\n", video]) as camera:
        with closing(open_live(live_input(camera.url()))) as reader:
            assert [number_of(frame.read()) for frame in reader.frames()] == list(range(20))
        assert camera.visits == 1


def test_a_playlist_is_followed(tiny, tmp_path):
    video = counting_video(tmp_path / "a.ts", 20).read_bytes()
    playlist = (
        b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:2,\na.ts\n#EXT-X-ENDLIST\n"
    )
    with RawCamera(lambda request: [whole(video) if "a.ts" in request else chunked(playlist, 64)]) as camera:
        seen = tiny.watch(camera.url(path="/a.m3u8"), "?", max_tokens=1)
        assert [number_of(one.frame) for one in seen] == [0, 10]


def test_a_snapshot_needs_no_stated_length(tiny, caplog):
    with RawCamera(lambda _: [OK + b"\r\n" + JPEGS[0]]) as camera:
        assert len(list(islice(tiny.watch(camera.url(), "?", every=0, max_tokens=1), 3))) == 3
    assert "Trying again" not in caplog.text


def test_a_snapshots_own_preview_is_not_a_frame():
    preview = Image.fromarray(numbered(9, (32, 24)))
    assert numbers_from(whole(encoded(numbered(1), "MPO", save_all=True, append_images=[preview]))) == [1]


def test_a_web_page_is_no_camera(tiny):
    with (
        RawCamera(lambda _: [OK + b"\r\n<html><body>Please log in.</body></html>"]) as camera,
        pytest.raises(lv.ImageError, match="Check the address"),
    ):
        next(tiny.watch(camera.url(), "?"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP"])
def test_a_snapshot_is_fetched_once_for_each_frame_with_no_warning(tiny, caplog, kind):
    caplog.set_level(logging.INFO, "llamavision")
    with SnapshotCamera() as camera:
        camera.format, camera.showing, started = kind, None, time.perf_counter()
        with tiny.watch(camera.url(), "?", every=0.1, max_tokens=1) as watching:
            numbers = [number_of(seen.frame) for seen in islice(watching, 5)]
        assert camera.visits <= 2 + (time.perf_counter() - started) / 0.1
    assert all(earlier < later for earlier, later in pairwise(numbers))
    assert caplog.text == ""


class Digest:
    """A camera's check of a Digest login, for the user "admin"."""

    def __init__(self, *challenges, password="sesame"):
        self.challenges, self.password, self.requests = challenges, password, []

    def __call__(self, request):
        self.requests.append(request)
        if (header := re.search("Authorization: Digest (.*)", request)) and self._is_right(
            header[1], request
        ):
            return [whole(JPEGS[0])]
        offers = "".join(f"WWW-Authenticate: {one}\r\n" for one in self.challenges).encode()
        return [b"HTTP/1.1 401 Unauthorized\r\nConnection: close\r\nContent-Length: 0\r\n%s\r\n" % offers]

    def _is_right(self, header, request):
        given = {
            name: quoted or bare for name, quoted, bare in re.findall(r'(\w+)=(?:"(.*?)"|([\w-]+))', header)
        }
        algorithm = given.get("algorithm", "MD5").lower()

        def digest(text):
            return hashlib.new("sha256" if "sha" in algorithm else "md5", text.encode()).hexdigest()

        key = digest(f"admin:a camera, here:{self.password}")
        key = digest(f"{key}:abc:{given['cnonce']}") if "sess" in algorithm else key
        counting = f"{given['nc']}:{given['cnonce']}:auth:" if "qop" in self.challenges[-1] else ""
        is_whole = given["uri"] == request.split()[1] and ("opaque" in given) == (
            "opaque" in self.challenges[-1]
        )
        return is_whole and given["response"] == digest(
            f"{key}:abc:{counting}{digest('GET:' + given['uri'])}"
        )


DIGEST = 'Digest realm="a camera, here", nonce="abc"'


@pytest.mark.parametrize(
    "challenges",
    [
        [DIGEST],
        [f'{DIGEST}, qop="auth", opaque=""'],
        [f'{DIGEST}, qop="auth-int, auth", algorithm=MD5-sess'],
        [f'{DIGEST}, qop="auth", algorithm=SHA-256'],
        ['Basic realm="camera"', f"{DIGEST}, algorithm=NEW", f'{DIGEST}, qop="auth"'],
    ],
)
def test_read_image_logs_in_with_digest_and_never_sends_the_password(challenges):
    with RawCamera(check := Digest(*challenges, password="sé@same")) as camera:
        assert number_of(lv.read_image(camera.url("admin:s%C3%A9%40same@", "/snap.jpg?size=2"))) == 1
        with pytest.raises(lv.ImageError, match="401") as raised:
            lv.read_image(camera.url("admin:wrong@"))
    assert "wrong" not in str(raised.value)
    assert len(check.requests) == 4
    assert "Basic" not in "".join(check.requests)


def test_watch_logs_in_with_digest(tiny):
    with RawCamera(Digest(f'{DIGEST}, qop="auth"')) as camera:
        seen = islice(tiny.watch(camera.url("admin:sesame@"), "?", every=0, max_tokens=1), 3)
        assert [number_of(one.frame) for one in seen] == [1, 1, 1]


def test_read_image_logs_in_with_basic():
    with SnapshotCamera("sesame") as camera:
        assert number_of(lv.read_image(camera.url("admin:sesame@"))) == 0


def test_a_login_does_not_follow_a_redirect_to_another_host():
    with RawCamera(check := Digest('Basic realm="other"')) as other:
        moved = f"HTTP/1.1 302 Found\r\nLocation: {other.url()}\r\nContent-Length: 0\r\n\r\n".encode()
        with RawCamera(lambda _: [moved]) as camera, pytest.raises(lv.ImageError, match="401"):
            lv.read_image(camera.url("admin:sesame@"))
    assert ["Authorization" in request for request in check.requests] == [False]
