"""A closed model lets go of its tables, even while it, a Prompt and a Reply are still held."""

import gc
import weakref

import pytest

import llamavision as lv
from llamavision._gguf.header import GgufHeader, TensorInfo
from tests.pictures import CAT, noise


def count_headers():
    gc.collect()
    return sum(type(one) in (GgufHeader, TensorInfo) for one in gc.get_objects())


@pytest.mark.parametrize("family", ["smolvlm-fast", "llava-1.6", "qwen2-vl", "mllama"])
def test_it_keeps_no_header_and_no_table_of_tokens(load_tiny, family):
    before, model = count_headers(), load_tiny(family)
    prompt = model.prepare("Hi", noise(0), detail="low")
    reply = model.generate(prompt, max_tokens=1)
    table = weakref.ref(model._vocab.control_tokens)
    model.close()
    assert count_headers() <= before
    assert table() is None
    assert reply.usage.prompt_tokens == prompt.n_tokens
    with pytest.raises(lv.ModelError, match="closed"):
        model.generate(prompt)


def test_a_close_in_the_middle_of_a_call_gives_a_model_error(load_tiny):
    model = load_tiny()

    class ClosesWhenRead(type(model.files.model)):
        def __fspath__(self):
            model.close()
            return super().__fspath__()

    with pytest.raises(lv.ModelError, match="closed"):
        model.prepare("<|im_start|>", ClosesWhenRead(CAT))
    for table in ("control_tokens", "special_tokens", "special_ids"):
        with pytest.raises(lv.ModelError, match="closed"):
            getattr(model._vocab, table)
