"""Pictures whose right pixels are known."""

import io
import struct
import zlib

import numpy as np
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
    picture.save(file, kind, **options)
    return file.getvalue()


def png(width, height, depth, colour_type, rows, *, key=b""):
    """A PNG made by hand, for the kinds and sizes that Pillow does not write."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    chunks = [b"IHDR" + header, *([b"tRNS" + key] if key else []), b"IDAT" + data, b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def assert_alike(found, expected):
    """For lossy formats."""
    assert found.shape == expected.shape
    assert np.abs(found.astype(int) - expected).mean() < 8
