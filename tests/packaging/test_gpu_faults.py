"""What real GPUs are known to do, played by the stand-in."""

import json

import pytest

from tests.tiny import build_family
from tests.tiny.files import write_pair

ASK = """
import sys, numpy, llamavision as lv
model = lv.load(sys.argv[1], device="cuda", threads=1)
picture = numpy.random.default_rng(0).integers(0, 256, (64, 64, 3), numpy.uint8)
try:
    print(len(model.generate("What?", picture, max_tokens=2).tokens))
except lv.ModelError as error:
    print(error)
"""

FAIL_TO_LOAD = """
import ctypes, sys, llamavision as lv
lv.devices()
ctypes.c_int.in_dll(ctypes.CDLL(sys.argv[1]), "allocations_left").value = 0
try:
    lv.load(sys.argv[2], device="cuda", threads=1)
except lv.DeviceError as error:
    print(error)
"""

COUNT_CACHED = """
import json, sys, llamavision as lv
model = lv.load(sys.argv[1], device="cuda", threads=1)
prompts = [f"{number}" + " is" * 800 for number in range(6)]
for prompt in prompts:
    model.generate(prompt, max_tokens=1)
usages = [model.generate(prompt, max_tokens=1).usage for prompt in reversed(prompts)]
print(json.dumps([usage.cached_tokens == usage.prompt_tokens - 1 for usage in usages]))
"""


@pytest.fixture
def library(install):
    install.add_driver()
    return install.add_cuda()


@pytest.mark.usefixtures("library")
def test_an_error_that_ends_the_process_is_printed_with_its_reason(install, tiny_files):
    install.environment["STAND_IN_FAULT"] = "error"
    result = install.python("-c", ASK, tiny_files().model)
    assert result.returncode < 0
    assert "no kernel image is available" in result.stderr


def ask_with_large_sums(install, folder, family):
    model, projector = build_family(family)
    for name in "v.blk.0.ffn_up.weight", "v.blk.0.ffn_down.weight":
        projector.tensors[name] *= 2000
    install.environment["STAND_IN_FAULT"] = "f16 sums"
    return install.output("-c", ASK, write_pair(folder, model, projector, "F16").model).strip()


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("family", ["qwen2-vl", "qwen2.5-vl", "qwen3-vl"])
def test_qwens_encoder_does_not_sum_in_f16(install, tmp_path, family):
    assert ask_with_large_sums(install, tmp_path, family) == "2"


@pytest.mark.usefixtures("library")
def test_another_encoders_overflow_is_not_blamed_on_its_file(install, tmp_path):
    assert 'overflowed. Try vision_device="cpu"' in ask_with_large_sums(install, tmp_path, "smolvlm-fast")


@pytest.mark.parametrize("is_shared", [False, True])
def test_fewer_gpu_layers_are_advised_only_where_they_save_memory(install, library, tiny_files, is_shared):
    install.environment |= {} if is_shared else {"STAND_IN_MEMORY": str(8 << 30)}
    message = install.output("-c", FAIL_TO_LOAD, library, tiny_files().model)
    assert "memory ran out" in message
    assert ("shares the system's memory" in message) == is_shared
    assert ("gpu_layers" in message or "vision_device" in message) != is_shared


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize(("fault", "n_kept"), [("", 6), ("no lists of cells", 3)])
def test_few_idle_prefixes_are_kept_where_attention_scans_them(install, tiny_files, fault, n_kept):
    install.environment["STAND_IN_FAULT"] = fault
    is_cached = json.loads(install.output("-c", COUNT_CACHED, tiny_files(dtype="F16").model))
    assert is_cached == [True] * n_kept + [False] * (6 - n_kept)
