"""A GPU that runs out of memory, at each of its allocations in turn."""

import json

import pytest

FAIL_EACH_ALLOCATION = """
import ctypes, itertools, json, sys, numpy, llamavision as lv
lv.devices()
gpu = ctypes.CDLL(sys.argv[1])
allowed, failures = (ctypes.c_int.in_dll(gpu, name) for name in (sys.argv[2], "failures"))
picture = numpy.random.default_rng(0).integers(0, 256, (300, 900, 3), numpy.uint8)

def ask(model):
    prompt = model.prepare("What?", picture, detail="high")
    with model.sequence() as sequence:
        rows = model.decode_batch({sequence: prompt}, all_logits=True)[0]
    return [int(rows[-1].argmax()), *model.generate(prompt, max_tokens=2).tokens]

outcomes = []
for count in itertools.count():
    allowed.value, failures.value, model, message = count, 0, None, None
    try:
        model = lv.load(sys.argv[3], device="cuda", threads=1)
        ask(model)
    except lv.DeviceError as error:
        message = str(error)
    allowed.value = -1
    outcomes.append([message, model and ask(model)])
    if not failures.value:
        break
print(json.dumps(outcomes))
"""

LOAD = """
import json, sys, llamavision as lv
try:
    print(lv.load(sys.argv[1], threads=1, **json.loads(sys.argv[2])).device)
except lv.DeviceError as error:
    print(error)
"""


@pytest.fixture
def library(install):
    install.add_driver()
    return install.add_cuda()


@pytest.mark.parametrize(
    ("family", "counter", "failures"),
    [
        ("smolvlm-fast", "allocations_left", ["load the projector", "make a context", "vision encoder"]),
        ("hybrid", "allocations_left", ["Could not load", "make a context", "vision encoder"]),
        # CUDA allocates while it computes too, and there it asserts.
        ("qwen2-vl", "graphs_left", ["vision encoder", "language model"]),
    ],
)
def test_each_failure_is_an_error_that_the_model_outlives(
    install, library, tiny_files, family, counter, failures
):
    output = install.output("-c", FAIL_EACH_ALLOCATION, library, counter, tiny_files(family).model)
    *failed, (no_message, expected) = json.loads(output)
    assert no_message is None
    assert all(answer in (None, expected) for _, answer in failed)
    messages = [message for message, _ in failed if message]
    assert all("memory ran out" in message for message in messages)
    assert all(any(failure in message for message in messages) for failure in failures), messages


def test_tiles_that_do_not_fit_together_go_one_by_one(install, library, tiny_files):
    output = install.output("-c", FAIL_EACH_ALLOCATION, library, "graphs_left", tiny_files("internvl").model)
    (message, answer), *_, (_, expected) = json.loads(output)
    assert (message, answer) == (None, expected)


def test_a_small_gpu_is_told_what_to_lower(install, library, tiny_files):
    install.environment["STAND_IN_MEMORY"] = str(200 << 20)

    def load(**options):
        return install.output("-c", LOAD, tiny_files(dtype="F16").model, json.dumps(options))

    refusal = load(context_size=1 << 20)
    assert "on cuda:0, which has 0.20 GiB free" in refusal
    assert "0.25 GiB for the context" in refusal
    assert "fewer gpu_layers" in refusal
    assert load(context_size=1 << 10) == "cuda:0\n"
    report = install.doctor()
    assert (report["aliases_that_fit"]["cuda:0"], report["best_alias"]["cuda:0"]) == ([], None)
    install.environment["STAND_IN_MEMORY"] = str(3 << 30)
    fitting, _, too_large = install.output("-m", "llamavision", "doctor").partition("too large now")
    assert "smolvlm-500m" in fitting
    assert "best that fits  qwen3.5-2b" in fitting
    assert "gemma-3-4b (4.7 GiB)" in too_large
