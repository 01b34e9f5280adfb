"""An encoding that was saved before its family's layout changed keeps the layout that it was made with."""

import hashlib
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import llamavision as lv
from llamavision._engine.content import tiles_of
from llamavision._store.gguf.header import read_header
from tests.tiny.language import WIDTH

# What the release gave: a family, the size that it stored, and each tile's tokens and positions.
RELEASED = [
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


def write_version_1(path, model, size, tiles):
    embeddings = np.random.default_rng(0).standard_normal((sum(n for n, _ in tiles), WIDTH), np.float32)
    layout = {"size": size, "n_tiles": len(tiles), "projector": read_header(model.files.mmproj).fingerprint()}
    digest = hashlib.sha256(repr(tuple(layout.values())).encode() + embeddings.tobytes()).hexdigest()
    metadata = {"format": "llamavision.encoded-image", "version": "1", "sha256": digest}
    save_file({"embeddings": embeddings}, path, metadata | {"layout": json.dumps(layout)})
    return path


@pytest.mark.parametrize(("family", "size", "tiles"), RELEASED)
def test_it_opens_answers_and_survives_being_saved_again(load_tiny, tmp_path, family, size, tiles):
    model = load_tiny(family)
    opened = lv.EncodedImage.load(write_version_1(tmp_path / "old", model, size, tiles))
    opened.with_embeddings(opened.embeddings).save(tmp_path / "again")
    for image in (opened, lv.EncodedImage.load(tmp_path / "again")):
        prompt = model.prepare("Hi", image)
        assert [
            (tile.geometry.n_tokens, tile.geometry.n_positions) for tile in tiles_of(prompt._content)
        ] == tiles
        assert model.generate(prompt, max_tokens=1).usage.image_tokens == image.n_tokens
