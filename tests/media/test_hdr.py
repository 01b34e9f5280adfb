"""HDR video and stills. Their signals are made here from sRGB colours, by BT.2100 and BT.2408."""

import io
import struct

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin

import llamavision as lv
from llamavision._media.images import read_image, snapshot
from tests.media.samples import saved

SRGB, PQ, HLG = 13, 16, 18
BT2020, UNSTATED = 9, 2
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
LUMA = np.array([0.2627, 0.6780, 0.0593])
COLOURS = np.array(
    [(0, 0, 0), (40, 40, 40), (128, 128, 128), (190, 40, 40), (60, 160, 70), (50, 70, 190), (198, 150, 120)]
)
SIDE = 32


def linear(colours):
    shares = np.asarray(colours) / 255
    return np.where(shares < 0.04045, shares / 12.92, ((shares + 0.055) / 1.055) ** 2.4)


def signal(light, transfer):
    """A row of squares from 0 to 1. `light` is in sRGB's primaries, with white at 1."""
    nits = 203 * light @ TO_BT2020.T
    if transfer == PQ:
        power = (nits / 10_000) ** 0.1593017578
        values = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene = nits / 1000 * np.maximum(nits @ LUMA / 1000, 1e-9)[:, None] ** (-0.2 / 1.2)
        high = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        values = np.where(scene < 1 / 12, np.sqrt(3 * scene), high)
    return values[None].repeat(2 * SIDE, axis=0).repeat(SIDE, axis=1)


def squares(picture):
    return picture[SIDE, SIDE // 2 :: SIDE].astype(int)


def write_hdr(path, rgb, transfer, codec="libx264", *, stated=BT2020, full_range=False):
    luma = rgb @ LUMA
    blue, red = (rgb[::2, ::2, 2] - luma[::2, ::2]) / 1.8814, (rgb[::2, ::2, 0] - luma[::2, ::2]) / 1.4746
    black, span, chroma = (0, 1023, 1023) if full_range else (64, 876, 896)
    planes = [black + span * luma, 512 + chroma * blue, 512 + chroma * red]
    options = {"crf": "4", "threads": "1"}
    if codec == "libx265":
        options["x265-params"] = "log-level=none:pools=none:bframes=0"
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 10, options)
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = *luma.shape, "yuv420p10le"
        context.colorspace, context.color_primaries, context.color_trc = stated, stated, transfer
        frame = av.VideoFrame(context.width, context.height, "yuv420p10le")
        context.color_range = frame.color_range = 1 + full_range
        frame.colorspace = stated
        for plane, values in zip(frame.planes, planes, strict=True):
            padding = plane.line_size // 2 - plane.width
            plane.update(np.pad(np.rint(values).astype("<u2"), [(0, 0), (0, padding)]).tobytes())
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


@pytest.mark.parametrize("transfer", [PQ, HLG])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mov", {"codec": "libx265"}),
        ("a.mkv", {}),
        ("a.mp4", {"full_range": True}),
        ("a.mp4", {"stated": UNSTATED}),
    ],
)
def test_video_has_the_colours_of_its_scene(tmp_path, transfer, name, options):
    video = write_hdr(tmp_path / name, signal(linear(COLOURS), transfer), transfer, **options)
    assert np.abs(squares(lv.Clip(video).frames[0]) - COLOURS).max() <= 5


def test_a_watched_video_too(tiny, tmp_path):
    video = write_hdr(tmp_path / "a.mp4", signal(linear(COLOURS), HLG), HLG)
    assert np.abs(squares(next(tiny.watch(video, "?", max_tokens=1)).frame) - COLOURS).max() <= 5


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_highlights_stay_apart_and_keep_their_hue(tmp_path, transfer):
    light = np.array([(1, 1, 1), (2, 2, 2), (4.5, 4.5, 4.5), (3, 1.5, 0.3)])
    video = write_hdr(tmp_path / "a.mp4", signal(light, transfer), transfer)
    *whites, orange = squares(lv.Clip(video).frames[0])
    assert np.abs(np.array(whites) - [[231], [245], [251]]).max() <= 2
    assert linear(orange) / linear(orange)[0] == pytest.approx([1, 0.5, 0.1], abs=0.03)


def test_ten_bit_video_that_is_not_hdr_is_left_alone(tmp_path):
    rgb = (COLOURS / 255)[None].repeat(2 * SIDE, axis=0).repeat(SIDE, axis=1)
    assert np.abs(squares(lv.Clip(write_hdr(tmp_path / "a.mp4", rgb, SRGB)).frames[0]) - COLOURS).max() <= 4


def with_cicp_tag(transfer):
    """An ICC profile whose first tag is replaced."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    struct.pack_into(">4sII", profile, 132, b"cicp", len(profile), 12)
    profile += b"cicp" + bytes([0, 0, 0, 0, BT2020, transfer, 0, 1])
    struct.pack_into(">I", profile, 0, len(profile))
    return bytes(profile)


def still(rgb, kind, transfer):
    picture = np.rint(rgb * 255).astype(np.uint8)
    if kind == "PNG":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([BT2020, transfer, 0, 1]))
        return saved(picture, kind, pnginfo=chunks)
    if kind == "AVIF":
        data = bytearray(saved(picture, kind, quality=100))
        struct.pack_into(">HH", data, data.index(b"nclx") + 4, BT2020, transfer)
        return data
    if kind == "HEIC":
        file, deep = io.BytesIO(), np.rint(rgb * 65535).astype("<u2")
        colours = {"color_primaries": BT2020, "transfer_characteristics": transfer, "matrix_coefficients": 9}
        pillow_heif.encode("RGB;16", deep.shape[1::-1], deep.tobytes(), file, quality=-1, **colours)
        return file.getvalue()
    return saved(picture, kind, icc_profile=with_cicp_tag(transfer))


@pytest.mark.parametrize("kind", ["PNG", "AVIF", "HEIC", "TIFF"])
@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_stills(kind, transfer):
    data = still(signal(linear(COLOURS), transfer), kind, transfer)
    opened = (pillow_heif.HeifImageFile if kind == "HEIC" else Image.open)(io.BytesIO(data))
    for source in (data, snapshot(opened), opened, opened):
        assert np.abs(squares(read_image(source)) - COLOURS).max() <= 9


@pytest.mark.parametrize("kind", ["PNG", "AVIF", "HEIC", "TIFF"])
def test_a_still_that_is_not_hdr_is_left_alone(kind):
    rgb = (COLOURS / 255)[None].repeat(2 * SIDE, axis=0).repeat(SIDE, axis=1)
    assert np.abs(squares(read_image(still(rgb, kind, SRGB))) - COLOURS).max() <= 2
