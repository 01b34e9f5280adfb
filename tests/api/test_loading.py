"""`load`'s options, llama.cpp's log, and the default number of threads."""

import logging
import os

import pytest

import llamavision as lv
from llamavision._core import default_threads
from tests.engine.tools import run_python
from tests.pictures import CAT, noise


def test_a_model_says_where_it_runs_and_what_it_is(load_tiny, tiny_files):
    model = load_tiny(device="cpu", context_size=300)
    assert (model.device, model.vision_device, model.context_size) == ("cpu", "cpu", 300)
    assert model.files == tiny_files()
    assert "cpu" in [device.name for device in lv.devices()]
    assert set(model.tokenize("<end_of_utterance>", special=True)) <= model.end_tokens


def test_the_default_context_is_the_models_own_up_to_8192(load_tiny):
    assert [load_tiny(family).context_size for family in ("mobilevlm", "minicpm")] == [2048, 8192]


@pytest.mark.parametrize("option", ["device", "vision_device"])
def test_a_missing_device_raises_before_any_download(option):
    with pytest.raises(lv.DeviceError, match="cuda"):
        lv.load("no/such-model", **{option: "cuda:99"})


def test_gpu_layers_never_fall_back_to_the_cpu(load_tiny):
    with pytest.raises(lv.DeviceError, match="gpu_layers"):
        load_tiny(device="cpu", gpu_layers=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("context_size", value) for value in (0, -1, 2**31, "big", 1.0)],
        *[("threads", 0), ("threads", 10**6), ("cache_bytes", -1), ("cache_bytes", None), ("max_pending", 0)],
        *[("max_sequences", value) for value in (0, 257, "4")],
    ],
)
def test_a_bad_option_raises_and_names_itself(load_tiny, name, value):
    with pytest.raises(lv.ModelError, match=name):
        load_tiny(**{name: value})


def test_importing_loading_and_answering_print_nothing(tiny_files):
    source = "import sys, llamavision as lv; lv.load(sys.argv[1], threads=1).generate('Hi', max_tokens=2)"
    result = run_python(source, tiny_files().model)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_the_cores_log_goes_to_logging_without_the_prompt(load_tiny, caplog):
    with caplog.at_level(logging.DEBUG, "llamavision"):
        load_tiny().generate("A secret", noise(0), max_tokens=2)
    assert "llama_context" in caplog.text
    assert "secret" not in caplog.text
    assert max(record.levelno for record in caplog.records) < logging.WARNING


def test_an_error_carries_the_cores_reason(tiny):
    with pytest.raises(lv.PromptError, match="left recursion"):
        tiny.generate("Hi", grammar='root ::= root "a"')


def test_a_missing_compiled_part_says_how_to_build_it():
    result = run_python("import sys; sys.modules['llamavision._native'] = None; import llamavision")
    assert "pip install ." in result.stderr.splitlines()[-1]


@pytest.fixture
def threads_with(tmp_path, monkeypatch):
    """The default on a Linux machine of 16 usable CPUs that has these files."""
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)

    def threads(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return default_threads(tmp_path)

    return threads


def version_2(own, parent="max"):
    limits = {
        "sys/fs/cgroup/pod/app/cpu.max": f"{own} 100000",
        "sys/fs/cgroup/pod/cpu.max": f"{parent} 100000",
    }
    return {"proc/self/cgroup": "0::/pod/app"} | limits


def version_1(quota):
    folder = "sys/fs/cgroup/cpu,cpuacct"
    limits = {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "100000"}
    return {"proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc"} | limits


SIBLINGS = {
    f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)
}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        (SIBLINGS, 8),
        (version_2("max"), 16),
        (version_2(250_000), 2),
        (version_2(10_000), 1),
        (version_2(800_000, parent=300_000), 3),
        (version_1(-1), 16),
        (version_1(400_000), 4),
    ],
)
def test_the_default_threads_follow_affinity_and_quotas(threads_with, files, expected):
    assert threads_with(files) == expected


@pytest.mark.parametrize("opening", ["{", '\ufeff{\r\n  "bos_token": null,\r\n  '])
@pytest.mark.parametrize("ending", ["}", ",}"])
def test_a_json_file_is_not_taken_for_a_template(load_tiny, opening, ending):
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    assert load_tiny(chat_template=template).prepare("Hi").n_tokens >= 2
    with pytest.raises(lv.ModelError, match="whole JSON file"):
        load_tiny(chat_template=f'{opening}"chat_template": "{template}"{ending}')


def test_a_templates_byte_order_mark_is_not_in_the_prompt(load_tiny):
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    clean, marked = (load_tiny(chat_template=mark + template).prepare("Hi") for mark in ("", "\ufeff"))
    assert marked.tokens.tolist() == clean.tokens.tolist()


def test_asking_imports_nothing_that_only_other_work_needs(tiny_files):
    code = "import sys, llamavision._cli as c; c.main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    result = run_python(code, "ask", CAT, "What?", "--max-tokens", 2, "-m", tiny_files().model)
    modules = set(result.stderr.split())
    assert "llamavision._tasks.ask" in modules
    assert not modules & {
        "llamavision._tasks.extract.extractor",
        "tqdm",
        "huggingface_hub",
        "llguidance",
        "babel",
        "sentencepiece",
    }
