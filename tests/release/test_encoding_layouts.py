"""A saved encoding keeps the layout that it was made with, though its family's may have changed since."""

import hashlib
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import llamavision as lv
from llamavision._engine.content import tiles_of
from llamavision._gguf.header import read_header
from tests.tiny.language import WIDTH

# What the releases gave: a family, the size that was stored, and each tile's tokens and positions.
VERSION_1 = [
    ("llava-1.6", (451, 300), [(576, 576)] * 3),
    ("llava-1.6", (336, 252), [(576, 576)]),
    ("internvl", (451, 300), [(256, 256)] * 3),
    ("internvl", (100, 20), [(256, 256)]),
    ("gemma4", (451, 300), [(77, 77)]),
    ("gemma4", (640, 480), [(130, 130)]),
    ("qwen2-vl", (40, 30), [(12, 4)]),
    ("qwen2-vl", (100, 20), [(14, 7)]),
    ("qwen2-vl", (300, 1200), [(473, 43)]),
    ("hybrid", (336, 336), [(100, 10)]),
]
VERSION_2 = [
    ("llava-1.6", (451, 300), [(1464, 1464)]),
    ("llava-1.6", (336, 252), [(1368, 1368)]),
    ("internvl", (896, 448), [(256, 256)] * 3),
    ("internvl", (1344, 448), [(256, 256)] * 4),
    ("gemma4", (960, 624), [(260, 260)]),
    ("qwen2-vl", (84, 56), [(6, 3)]),
    ("qwen2-vl", (112, 28), [(4, 4)]),
    ("hybrid", (320, 320), [(100, 10)]),
]


def write_encoding(path, version, model, size, tiles):
    embeddings = np.random.default_rng(0).standard_normal((sum(n for n, _ in tiles), WIDTH), np.float32)
    layout = {"size": size, "n_tiles": len(tiles), "projector": read_header(model.files.mmproj).fingerprint()}
    fields = tuple(layout.values()) if version == 1 else (*layout.values(), version)
    digest = hashlib.sha256(repr(fields).encode() + embeddings.tobytes()).hexdigest()
    metadata = {"format": "llamavision.encoded-image", "version": str(version), "sha256": digest}
    save_file({"embeddings": embeddings}, path, metadata | {"layout": json.dumps(layout)})
    return path


@pytest.mark.parametrize(
    ("version", "family", "size", "tiles"),
    [*((1, *case) for case in VERSION_1), *((2, *case) for case in VERSION_2)],
)
def test_it_opens_answers_and_survives_being_saved_again(load_tiny, tmp_path, version, family, size, tiles):
    model = load_tiny(family)
    opened = lv.EncodedImage.load(write_encoding(tmp_path / "old", version, model, size, tiles))
    opened.with_embeddings(opened.embeddings).save(tmp_path / "again")
    for image in (opened, lv.EncodedImage.load(tmp_path / "again")):
        prompt = model.prepare("Hi", image)
        assert [
            (tile.geometry.n_tokens, tile.geometry.n_positions) for tile in tiles_of(prompt._content)
        ] == tiles
        assert model.generate(prompt, max_tokens=1).usage.image_tokens == image.n_tokens
