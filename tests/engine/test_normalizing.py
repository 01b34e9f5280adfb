"""Tiles are normalised once, a pass ahead, and not by the scheduler's thread."""

import threading

import pytest

from llamavision._core import MtmdEncoder
from llamavision._families.mllama_encoder import MllamaEncoder
from tests.pictures import noise


@pytest.mark.parametrize("family", ["smolvlm-fast", "internvl", "llava-1.6", "qwen2-vl", "mllama"])
def test_the_scheduler_normalises_nothing(load_tiny, monkeypatch, family):
    target = (MllamaEncoder, "normalize") if family == "mllama" else (MtmdEncoder, "tokenize")
    model, threads, normalize = load_tiny(family), [], getattr(*target)

    def recording(*arguments):
        threads.append(threading.current_thread().name)
        return normalize(*arguments)

    monkeypatch.setattr(*target, recording)
    model.generate("What?", [noise(0, 640, 480), noise(1)], max_tokens=1, detail="high")
    model.encode_image(noise(2, 480, 640), detail="high")
    assert len(threads) == model.stats.tiles_encoded >= 3
    assert "llamavision" not in threads


def test_a_job_holds_only_its_next_tiles_normalised(tiny, monkeypatch):
    prompt, held = tiny.prepare("What?", noise(0, 64, 64), detail="high"), []
    encoder = tiny._engine._scheduler._encoder
    encode, inputs = encoder.encode, []

    def counting(tiles):
        inputs[:] = inputs or [tile.input for tile in tiny._engine._scheduler._jobs[0].operation.tiles]
        held.append(sum(one._normalized is not None for one in inputs))
        return encode(tiles)

    monkeypatch.setattr(encoder, "encode", counting)
    tiny.generate(prompt, max_tokens=1)
    assert len(held) == 17
    assert set(held) <= {1, 2}
    assert not any(one._normalized for one in inputs)
