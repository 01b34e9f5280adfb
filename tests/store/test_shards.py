"""A model's type is that of all its shards. `llama-gguf-split` can leave the first with only metadata."""

import numpy as np
import pytest

import llamavision as lv
from llamavision._gguf.checks import is_all_f32
from llamavision._gguf.header import read_header
from tests.families.reference import last_logits
from tests.store.samples import write_shards
from tests.tiny import write_family


@pytest.mark.parametrize("first_has_tensors", [True, False])
@pytest.mark.parametrize("dtype", ["F32", "F16", "Q8_0"])
def test_only_f32_shards_are_taken_for_f32(tmp_path, dtype, first_has_tensors):
    header = read_header(write_shards(tmp_path, dtype=dtype, first_has_tensors=first_has_tensors)[0])
    assert bool(header.tensors) == first_has_tensors
    assert is_all_f32(header) == (dtype == "F32")


def test_shards_run_on_the_same_kernels_as_the_whole_file(tmp_path):
    def logits(path):
        with lv.load(path, threads=1, device="cpu") as model:
            return last_logits(model, model.prepare("What is the capital of France?", raw=True))

    whole, _ = write_family("text", tmp_path / "whole", dtype="Q8_0")
    first, *_ = write_shards(tmp_path / "shards", dtype="Q8_0", first_has_tensors=False)
    np.testing.assert_array_equal(logits(first), logits(whole))


@pytest.mark.parametrize(("dtype", "warns"), [("F16", False), ("Q8_0", True)])
def test_quantize_sees_that_later_shards_are_quantised(tmp_path, caplog, dtype, warns):
    first, *_ = write_shards(tmp_path, dtype=dtype, first_has_tensors=False)
    lv.quantize(first, tmp_path / "out", quant="Q4_0")
    assert ("already quantised" in caplog.text) == warns
