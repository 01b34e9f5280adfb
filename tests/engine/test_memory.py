"""What is reserved at the start, what is added later, and the estimate that comes before both."""

import json
import logging
import re

import numpy as np
import psutil
import pytest

import llamavision as lv
from llamavision import _core
from llamavision._cli import main
from llamavision._core import OutOfMemoryError
from llamavision._core.resources import host_memory
from llamavision._store.hub.sources import ALIASES, MEMORY_GIB
from tests.engine.tools import (
    MEMORY_KINDS,
    TOLERANCE,
    assert_fresh,
    assert_idle,
    context_of,
    fresh_logits,
    paused,
)
from tests.pictures import noise
from tests.systems import only_linux_has
from tests.tiny import build_family, vocabulary
from tests.tiny.files import Gguf
from tests.tiny.language import LAYERS, WIDTH, llama

MIB = 1 << 20


@pytest.fixture
def large_states(monkeypatch):
    """A tiny model's recurrent states count as large, as Qwen3.5's do."""
    monkeypatch.setattr("llamavision._core.context._FIRST_STATES_BYTES", 1)


def test_logits_are_not_reserved_for_a_whole_batch(tmp_path):
    vocabulary.smollm(file := Gguf(0))
    vocabulary.add_tokens(file, 1, [f"t{number}" for number in range(50_000)])
    llama(file)
    with lv.load(file.write(tmp_path / "model.gguf"), context_size=512, threads=1) as model:
        reserved = sum(use.compute for use in context_of(model).memory_use().values())
        assert reserved < 100 * 4 * model.vocab_size


@only_linux_has("pages that are zeroed only when used")
def test_the_context_takes_memory_only_as_it_fills(load_tiny):
    before = psutil.Process().memory_info().rss
    model = load_tiny("text", context_size=1 << 19, device="cpu")
    assert psutil.Process().memory_info().rss - before < context_of(model).memory_use()["cpu"].context / 2


@pytest.mark.parametrize("family", ["smolvlm-fast", "gemma3"])
def test_a_batch_may_ask_for_more_logits_than_are_reserved(load_tiny, family):
    model = load_tiny(family)
    prompt = model.prepare("What?", noise(0, 64, 64), detail="high")
    every_row = fresh_logits(model, prompt)
    assert len(every_row) > 100
    with model.sequence() as sequence:
        np.testing.assert_allclose(every_row[-1], model.decode_batch({sequence: prompt})[0], atol=TOLERANCE)


@pytest.mark.parametrize("family", MEMORY_KINDS)
def test_one_sequence_serves_every_request_in_turn(load_tiny, family):
    model, roomy = load_tiny(family, max_sequences=1), load_tiny(family)
    prompts = [model.prepare(f"{seed}?", noise(seed % 2), detail="low") for seed in range(4)]
    for prompt, reply in zip(prompts, model.generate_batch(prompts, max_tokens=3, logprobs=2), strict=True):
        assert_fresh(model, prompt, reply)
    options = ["one thing", "another", "a third"]
    expected = roomy.choose("Which?", options=options)
    assert model.choose("Which?", options=options) == pytest.approx(expected, abs=TOLERANCE)
    with model.sequence(), pytest.raises(lv.BusyError, match="max_sequences"):
        model.sequence()


def test_more_sequences_than_the_default_can_be_had(load_tiny):
    model = load_tiny(max_sequences=256)
    logits = model.decode_batch({model.sequence(): [40 + number % 2] for number in range(256)})
    np.testing.assert_allclose(logits[254:], logits[:2], atol=TOLERANCE)


@pytest.mark.usefixtures("large_states")
class TestLargeRecurrentStates:
    def test_they_are_added_when_requests_need_them(self, load_tiny):
        model = load_tiny("hybrid")
        prompts = [model.prepare(f"{number}?", noise(number), detail=4) for number in range(7)]
        for prompt in prompts:
            model.generate(prompt, max_tokens=1)
        assert context_of(model).n_sequences == 4
        with paused(model):
            streams = [model.stream(prompt, max_tokens=5, logprobs=2) for prompt in prompts]
        for prompt, reply in zip(prompts, [stream.reply for stream in streams], strict=True):
            assert_fresh(model, prompt, reply)
        assert context_of(model).n_sequences == 8
        assert_idle(model)

    def test_open_sequences_keep_what_they_hold_and_share(self, load_tiny):
        model, alone = load_tiny("hybrid", context_size=256), load_tiny("hybrid")
        image, trunk = model.encode_image(noise(0, 320, 256)), model.sequence()
        model.decode_batch({trunk: [40, image, 41]})
        forks = []
        for number in range(15):
            forks.append(trunk.fork())
            # When the context is made again, some forks share the trunk's state and some have their own.
            model.decode_batch({forks[-1]: [50 + number]} if number % 2 else {})
        before = model.stats.tokens_decoded
        found = model.decode_batch({fork: [99] for fork in forks})
        assert model.stats.tokens_decoded - before == len(forks)
        for number, logits in enumerate(found):
            expected = fresh_logits(alone, 40, image, 41, *[50 + number] * (number % 2), 99)[-1]
            np.testing.assert_allclose(logits, expected, atol=TOLERANCE)
        with pytest.raises(lv.BusyError, match="All 16 sequences"):
            trunk.fork()

    def test_a_stated_number_is_allocated_at_once(self, load_tiny):
        assert context_of(load_tiny("hybrid", max_sequences=10)).n_sequences == 10

    @pytest.mark.parametrize("is_foreseen", [True, False])
    def test_without_memory_for_more_requests_take_turns(
        self, load_tiny, set_available, monkeypatch, is_foreseen
    ):
        model = load_tiny("hybrid")
        context = context_of(model)
        reopen = context._open

        def fail_halfway():
            reopen()
            raise OutOfMemoryError

        set_available(0) if is_foreseen else monkeypatch.setattr(context, "_open", fail_halfway)
        prompts = [model.prepare(f"{number}?") for number in range(9)]
        with paused(model):
            streams = [model.stream(prompt, max_tokens=5, logprobs=2) for prompt in prompts]
        for prompt, reply in zip(prompts, [stream.reply for stream in streams], strict=True):
            assert_fresh(model, prompt, reply)
        assert context.n_sequences == 4


@pytest.mark.parametrize("family", [*MEMORY_KINDS, "gemma4"])
def test_the_estimate_has_the_context_that_is_then_allocated(load_tiny, set_available, monkeypatch, family):
    options = {"dtype": "F16", "context_size": 1 << 20 if family == "smolvlm-fast" else 1 << 18}
    set_available(MIB)
    with pytest.raises(lv.DeviceError, match=r"needs about .* which has 0.00 GiB free") as raised:
        load_tiny(family, device="cpu", **options)
    monkeypatch.setenv("LLAMAVISION_SKIP_MEMORY_CHECK", "1")
    allocated = context_of(load_tiny(family, device="cpu", **options)).memory_use()["cpu"].context
    assert f"{allocated / 2**30:.2f} GiB for the context" in str(raised.value)
    assert allocated > 10 * MIB


def test_a_model_that_cannot_fit_is_refused_before_it_is_read(tmp_path, set_available, caplog):
    path = build_family("text")[0].write(tmp_path / "model.gguf")
    set_available(1 << 30)
    with caplog.at_level(logging.DEBUG, "llamavision"), pytest.raises(lv.DeviceError) as raised:
        lv.load(path, context_size=1 << 22, device="cpu")
    assert re.search("1.00 GiB free.*a context_size below 4,194,304, a smaller model", str(raised.value))
    sizes = re.findall(r"(model|KV) buffer size = +(\S+)", caplog.text)
    assert set(sizes) == {("model", "0.00"), ("KV", "0.00")}


def test_a_table_that_stays_on_disk_does_not_count(tmp_path, set_available):
    model, width, n_layers = build_family("gemma4")[0], 16384, 2
    model.set("gemma4", {"embedding_length_per_layer_input": width})
    model.noise("per_layer_token_embd.weight", len(model.tensors["token_embd.weight"]), n_layers * width)
    model.linear("per_layer_model_proj", n_layers * width, WIDTH)
    model.norm("per_layer_proj_norm", width)
    for layer in LAYERS:
        model.linear(f"{layer}.inp_gate", width, WIDTH)
        model.linear(f"{layer}.proj", WIDTH, width)
        model.norm(f"{layer}.post_norm", WIDTH)
    path = model.write(tmp_path / "model.gguf")
    set_available(1)
    rest = path.stat().st_size - model.tensors["per_layer_token_embd.weight"].nbytes
    with pytest.raises(lv.DeviceError, match=f"{rest / 2**30:.2f} GiB for weights"):
        lv.load(path, device="cpu")


@pytest.mark.parametrize(
    ("files", "mebibytes"),
    [
        ({}, 4096 + 1024),
        ({"proc/self/cgroup": "0::/pod", "sys/fs/cgroup/pod/memory.max": "max"}, 4096 + 1024),
        (
            {
                "proc/self/cgroup": "0::/pod/app",
                "sys/fs/cgroup/pod/memory.max": 2048 * MIB,
                "sys/fs/cgroup/pod/memory.stat": f"anon {512 * MIB}\nfile {1000 * MIB}",
            },
            1536 + 1024,
        ),
        (
            {
                "proc/self/cgroup": "5:memory:/docker/1",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": 1024 * MIB,
                "sys/fs/cgroup/memory/memory.stat": f"cache {MIB}\ntotal_rss {24 * MIB}",
            },
            1000 + 1024,
        ),
    ],
    ids=["bare", "unlimited", "version-2", "version-1"],
)
def test_the_hosts_memory_is_within_the_containers_limit(tmp_path, files, mebibytes):
    meminfo = "MemTotal: 8388608 kB\nMemFree: 1 kB\nMemAvailable:    4194304 kB\nSwapFree: 1048576 kB"
    for name, text in (files | {"proc/meminfo": meminfo}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory(tmp_path) == mebibytes * MIB
    assert host_memory(tmp_path, swap=False) == (mebibytes - 1024) * MIB


def test_every_alias_has_a_size():
    assert list(MEMORY_GIB) == list(ALIASES)


@pytest.mark.parametrize(
    ("gib", "best"), [(0.5, None), (0.7, "smolvlm-256m"), (2, "qwen3.5-0.8b"), (64, "qwen3.5-4b")]
)
def test_doctor_names_the_best_alias_that_fits(monkeypatch, capsys, gib, best):
    monkeypatch.setattr(_core, "available_memory", lambda device: gib * 1024 * MIB)
    assert main(["doctor", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["best_alias"]["cpu"] == best
