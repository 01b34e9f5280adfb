"""Pictures whose right pixels are known."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
from PIL import Image

WHITE = (255, 255, 255)


def noise(height=24, width=40, channels=3):
    return np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)


def quarters(height=32, width=64):
    """Four flat colours, which survive lossy formats and tell every turn and mirror apart."""
    colours = np.array([[(200, 30, 30), (30, 200, 30)], [(30, 30, 200), (220, 220, 40)]], np.uint8)
    return colours.repeat(height // 2, axis=0).repeat(width // 2, axis=1)


def saved(picture, kind, **options):
    file = io.BytesIO()
    if isinstance(picture, np.ndarray):
        picture = Image.fromarray(picture)
    if kind == "HEIC":  # without registering it with Pillow
        pillow_heif.from_pillow(picture).save(file, **options)
    else:
        picture.save(file, kind, **options)
    return file.getvalue()


def png(width, height, depth, colour_type, rows, *, key=b""):
    """A PNG made by hand, for the kinds and sizes that Pillow does not write."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    chunks = [b"IHDR" + header, *([b"tRNS" + key] if key else []), b"IDAT" + data, b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiff(width, height, strips, tags, order="<"):
    """A TIFF made by hand. `tags` maps each number to one or several shorts."""
    data = b"".join(strips)
    offsets = np.cumsum([8, *map(len, strips[:-1])])
    tags = {256: width, 257: height, 259: 1, 273: offsets, 278: height, 279: list(map(len, strips))} | tags
    entries = b""
    for tag, values in sorted(tags.items()):
        body = np.array(values, order + "u2").tobytes()
        count = len(body) // 2
        if count > 2:
            body, data = struct.pack(order + "I", 8 + len(data)), data + body
        entries += struct.pack(order + "HHI4s", tag, 3, count, body)
    header = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8 + len(data))
    return header + data + struct.pack(order + "H", len(tags)) + entries + bytes(4)


def with_properties(data, **properties):
    """An AVIF or HEIC of one picture, with more properties. Its `meta` moves to the end, so offsets hold."""

    def box(kind, body):
        return struct.pack(">I4s", len(body) + 8, kind) + body

    def find(kind):
        start = data.index(kind) - 4
        return start, start + int.from_bytes(data[start : start + 4], "big")

    (meta, meta_end), (iprp, iprp_end) = find(b"meta"), find(b"iprp")
    listed, links = (data[start + 8 : end] for start, end in (find(b"ipco"), find(b"ipma")))
    links = bytearray(links)  # ten bytes of header, a count, and then each property's number
    for kind, body in properties.items():
        listed += box(kind.encode(), body)
        links[10] += 1
        links.append(links[10] | (0 if kind == "pasp" else 0x80))
    groups = box(b"iprp", box(b"ipco", listed) + box(b"ipma", links))
    moved = box(b"meta", data[meta + 8 : iprp] + groups + data[iprp_end:meta_end])
    return data.replace(b"meta", b"free", 1) + moved


def assert_alike(found, expected):
    """For lossy formats."""
    assert found.shape == expected.shape
    assert np.abs(found.astype(int) - expected).mean() < 8
