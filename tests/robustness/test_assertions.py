"""The net under our own checks: a failed assertion in llama.cpp is an error, and the process lives."""

from dataclasses import replace

import numpy as np
import pytest

import llamavision as lv
from llamavision._families import FAMILIES
from tests.pictures import noise
from tests.robustness.test_aborts import answer
from tests.tiny import build_family
from tests.tiny.files import write_pair


@pytest.mark.parametrize("tensor", ["v.blk.0.attn_q.weight", "v.blk.0.ln1.weight", "v.position_embd.weight"])
def test_a_misshapen_projector_of_an_unlisted_family(load_tiny, tmp_path, monkeypatch, tensor):
    healthy = load_tiny()
    before = answer(healthy)
    model, projector = build_family("smolvlm-fast")
    projector.tensors[tensor] = np.ascontiguousarray(projector.tensors[tensor][..., 1:])
    monkeypatch.setattr("llamavision._families.FAMILIES", [replace(one, projector=None) for one in FAMILIES])

    with lv.load(write_pair(tmp_path, model, projector), threads=2) as damaged:
        for seed in range(2):
            with pytest.raises(lv.ModelError, match="GGML_ASSERT"):
                damaged.generate("Hi", noise(seed))
        assert len(damaged.generate("Hi", max_tokens=2).tokens) == 2
    assert answer(healthy) == before
