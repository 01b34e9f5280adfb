"""Input past a limit is refused before it is paid for."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import llamavision as lv
from llamavision._prompt import builder
from tests.engine.tools import run_python
from tests.families.reference import last_logits
from tests.pictures import noise
from tests.systems import needs_address_space_limit

_UNDER_A_CAP = """
import resource, sys
import numpy as np, psutil
import llamavision as lv
from tests.media.samples import png, saved

model = lv.load(sys.argv[1], threads=1, context_size=256)
model.generate("Hi", np.zeros((9, 9), np.uint8), max_tokens=1)
with open(sys.argv[2], "wb") as sparse:
    sparse.truncate(2 << 30)
requests = {
    "pixels in a file": ("Hi", png(50_000, 50_000, 1, 0, [bytes(6250)] * 100)),
    "pixels in an array": ("Hi", np.broadcast_to(np.uint8(0), (50_000, 50_000, 3))),
    "bytes at a path": ("Hi", sys.argv[2]),
    "bytes in a file": ("Hi", open(sys.argv[2], "rb")),
    "text": ("word " * 10_000_000, ()),
    "images": ("Hi", [saved(np.zeros((1000, 2000), np.uint8), "BMP")] * 100),
}
cap = psutil.Process().memory_info().vms + (400 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for name, request in requests.items():
    try:
        model.generate(*request, detail="low")
    except lv.Error as error:
        print(name, type(error).__name__, "limit" in str(error) or "context" in str(error), sep=": ")
print(len(model.generate("Hi", max_tokens=2).tokens))
"""


@needs_address_space_limit
def test_refusals_under_a_memory_cap(tiny_files, tmp_path):
    command = [sys.executable, "-c", _UNDER_A_CAP, tiny_files().model, tmp_path / "vast.png"]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert child.stdout.splitlines() == [
        "pixels in a file: PixelLimitError: True",
        "pixels in an array: PixelLimitError: True",
        "bytes at a path: ImageError: True",
        "bytes in a file: ImageError: True",
        "text: ContextOverflowError: True",
        "images: ContextOverflowError: True",
        "2",
    ], child.stderr


def test_a_prompt_of_too_many_images_is_still_counted_exactly(load_tiny):
    images = [noise(seed, 100, 60) for seed in range(20)]
    counted = load_tiny(context_size=64).prepare("Hi", images)
    assert counted.tokens.tolist() == load_tiny().prepare("Hi", images).tokens.tolist()


@pytest.mark.parametrize("family", ["smolvlm-fast", "qwen2-vl", "minicpm-v-2.6"])
def test_pictures_shrunk_early_to_save_memory_give_the_same_logits(load_tiny, family, monkeypatch):
    model = load_tiny(family, cache_bytes=0, reuse_prefix=False)
    expected = last_logits(model, model.prepare("Hi", noise(0, 900, 500), detail="low"))
    monkeypatch.setattr(builder, "_MAX_UNRESIZED_BYTES", 0)
    assert np.array_equal(last_logits(model, model.prepare("Hi", noise(0, 900, 500), detail="low")), expected)


def test_a_million_special_tokens_are_tokenized(tiny_files):
    """In quadratic time this would take an hour, and the child is given five minutes."""
    source = """
        import sys, llamavision as lv
        model = lv.load(sys.argv[1], threads=1)
        one, many = (model.tokenize("<|im_end|>" * times, special=True) for times in (1, 1_000_000))
        print(len(one), many == one * 1_000_000)
    """
    assert run_python(source, tiny_files().model).stdout == "1 True\n"


def test_too_many_messages_are_refused_before_they_are_read(tiny):
    messages = [{"role": "user", "content": "Hi"}, *[{"role": "no such role"}] * 39_999]
    with pytest.raises(lv.ContextOverflowError, match="40,000 messages") as caught:
        tiny.generate(messages)
    assert (caught.value.needed, caught.value.available) == (40_000, tiny.context_size)
