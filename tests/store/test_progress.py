"""`progress=` as a function: what it is told, and that raising in it cancels."""

import dataclasses
import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby

import hf_xet
import psutil
import pytest
from huggingface_hub import constants, hf_hub_download

import llamavision as lv
from llamavision._gguf.header import read_header
from llamavision._store.convert import quantizer
from llamavision._store.hub.transfer import transfer
from tests.engine.tools import run_python
from tests.store.samples import write_smolvlm_checkpoint

pytestmark = pytest.mark.usefixtures("cache")

NAME = "m-Q8_0.gguf"
WEIGHTS = bytes(range(250)) * 4
# Our own handlers and the hub client's catch each of these somewhere.
ERRORS = [OSError, ValueError, lv.ModelError, StopIteration, KeyboardInterrupt]


@pytest.fixture
def hub(hub, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 400)
    hub.publish("owner/m", {NAME: WEIGHTS})
    return hub


@pytest.fixture
def xet(hub, tmp_path, monkeypatch):
    """Has the real hf_xet fetch the weights, from a store in a folder."""
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setenv("HF_XET_TELEMETRY_ENABLED", "0")
    hub.xet_stores.append(f"local://{tmp_path / 'store'}")
    with hf_xet.XetSession().new_upload_commit(endpoint=hub.xet_stores[0]) as commit:
        upload = commit.start_upload_bytes(WEIGHTS)
    hub.xet_hashes[NAME] = upload.result().xet_info.hash
    return hub


@pytest.fixture
def stalled_store():
    """A server that never answers, and its address."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        yield server, f"http://127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def checkpoint(tmp_path):
    return write_smolvlm_checkpoint(tmp_path / "tiny")


def steps(call):
    """Each stage and name in turn. It checks that each counts up to its total, on the caller's thread."""
    seen, threads = [], set()
    call(progress=lambda progress: (seen.append(progress), threads.add(threading.current_thread())))
    assert threads <= {threading.current_thread()}
    runs = [(step, list(run)) for step, run in groupby(seen, lambda one: (one.stage, one.name))]
    for _, run in runs:
        counts = [one.done for one in run]
        assert counts == sorted(counts)
        assert (counts[0], {one.total for one in run}) == (0, {counts[-1]})
    return [step for step, _ in runs]


def assert_cancels(call, when, kind=OSError):
    error, children = kind("stop"), set(psutil.Process().children())
    calls_after = []

    def cancel(progress):
        if calls_after or when(progress):
            calls_after.append(progress)
            raise error

    with pytest.raises(kind) as caught:
        call(progress=cancel)
    assert caught.value is error
    assert len(calls_after) == 1
    assert set(psutil.Process().children()) <= children


def test_a_download_reports_its_bytes_and_prints_nothing(hub, capsys):
    seen = []
    lv.download("owner/m", progress=seen.append)
    assert {one.done for one in seen if one.stage == "download"} == {0, 400, 800, 1000}
    assert seen[-1] == lv.Progress("check", NAME, 1000, 1000)
    assert capsys.readouterr() == ("", "")
    assert steps(partial(lv.download, "owner/m")) == []
    with pytest.raises(dataclasses.FrozenInstanceError):
        seen[0].done = 1


def test_load_reports_every_stage_but_no_small_file(hub, checkpoint):
    hub.publish("owner/tiny", {path.name: path.read_bytes() for path in checkpoint.iterdir()})
    assert steps(lambda progress: lv.load("owner/tiny:Q4_0", threads=1, progress=progress).close()) == [
        ("download", "model.safetensors"),
        ("check", "model.safetensors"),
        ("convert", "tiny-Q4_0.gguf"),
        ("quantize", "tiny-Q4_0.gguf"),
        ("convert", "mmproj-tiny-F16.gguf"),
    ]


@pytest.mark.parametrize("kind", ERRORS)
def test_raising_cancels_a_download(hub, tmp_path, kind):
    assert_cancels(partial(lv.download, "owner/m"), lambda one: one.done == 800, kind)
    assert hub.downloads == [NAME]
    assert not [*tmp_path.glob("hub/*/blobs/*"), *tmp_path.glob("hub/*/snapshots/*/*")]
    assert lv.download("owner/m").model.read_bytes() == WEIGHTS


def test_a_cancelled_check_is_made_by_the_next_call(hub):
    hub.corrupt[NAME] = 1
    assert_cancels(partial(lv.download, "owner/m"), lambda one: one.stage == "check")
    assert lv.download("owner/m").model.read_bytes() == WEIGHTS


def test_hf_xet_reports_on_the_callers_thread(xet):
    assert steps(partial(lv.download, "owner/m")) == [("download", NAME), ("check", NAME)]
    assert lv.download("owner/m").model.read_bytes() == WEIGHTS
    assert xet.downloads == []


def test_what_hf_xet_counts_is_passed_on_while_it_runs(xet):
    is_counted = threading.Event()

    def download(tqdm_class):
        hf_hub_download("owner/m", NAME, tqdm_class=tqdm_class)
        assert is_counted.wait(60)

    transfer(download, lambda done: done >= len(WEIGHTS) and is_counted.set(), is_on_xet=True)


def test_raising_stops_hf_xet_and_another_download_goes_on(xet, stalled_store, tmp_path):
    server, address = stalled_store
    xet.xet_stores[:0] = [address, address]
    xet.publish("owner/other", {NAME: WEIGHTS})
    with ThreadPoolExecutor(2) as pool:
        other = pool.submit(lv.download, "owner/other", progress=False)
        with server.accept()[0]:
            connected = pool.submit(server.accept)
            assert_cancels(partial(lv.download, "owner/m"), lambda _: connected.done())
            connected.result()[0].close()
            assert other.result().model.read_bytes() == WEIGHTS
    assert not list(tmp_path.glob("hub/models--owner--m/blobs/*"))
    assert lv.download("owner/m").model.read_bytes() == WEIGHTS


@pytest.mark.parametrize("kind", ERRORS)
def test_raising_cancels_a_conversion(checkpoint, tmp_path, cache, kind):
    convert = partial(lv.convert, checkpoint, tmp_path / "out")
    assert_cancels(convert, lambda one: one.name.startswith("mmproj") and one.done > 0, kind)
    assert not list((tmp_path / "out").iterdir())
    assert_cancels(partial(lv.load, checkpoint), lambda one: one.done > 0, kind)
    assert [path.name for path in cache.rglob("*") if path.is_file()] in ([], [".lock"])


@pytest.fixture
def on_import(checkpoint, tmp_path, monkeypatch):
    """Has llama.cpp's script convert the checkpoint, with this source in place of the `convert` extra."""

    def install(source):
        (extra := tmp_path / "extra").mkdir()
        for name in ("torch", "transformers"):
            (extra / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(extra)
        monkeypatch.setenv("PYTHONPATH", str(extra))
        (checkpoint / "config.json").write_text(json.dumps({"model_type": "qwen2"}))

    return install


def test_a_script_that_fails_after_a_report_gives_its_last_line(checkpoint, tmp_path, on_import):
    told = tmp_path / "told"
    on_import(f"import os, sys\nwhile not os.path.exists({str(told)!r}): pass\nsys.exit('first\\nlast')")
    seen = []

    def tell_on_second(progress):
        seen.append(progress)
        if len(seen) == 2:
            told.touch()

    with pytest.raises(lv.ModelError, match=r"Converting the model failed .*: last$"):
        lv.convert(checkpoint, tmp_path / "out", progress=tell_on_second)


def test_raising_ends_llama_cpps_script(checkpoint, tmp_path, on_import):
    started = tmp_path / "started"
    on_import(f"import threading\nopen({str(started)!r}, 'w').close()\nthreading.Event().wait()")
    running = lv.Progress("convert", "tiny-Q8_0.gguf", 0, None)
    convert = partial(lv.convert, checkpoint, tmp_path / "out")
    assert_cancels(convert, lambda one: one == running and started.exists())
    assert not list((tmp_path / "out").iterdir())


def test_quantising_counts_each_tensor(tiny_files, tmp_path, caplog):
    source = tiny_files(dtype="F16").model
    with caplog.at_level("DEBUG", "llamavision"):
        assert [stage for stage, _ in steps(partial(lv.quantize, source, tmp_path))] == ["quantize"]
    counted = [match[1] for line in caplog.messages if (match := quantizer._WRITTEN.match(line))]
    assert sorted(counted) == sorted(read_header(source).tensors)


@pytest.mark.parametrize("at_end", [False, True])
def test_raising_cancels_quantising(tiny_files, tmp_path, at_end):
    quantize = partial(lv.quantize, tiny_files(dtype="F16").model, tmp_path / "out")
    assert_cancels(quantize, lambda one: one.done == one.total or not at_end)
    assert not list((tmp_path / "out").iterdir())


def test_a_program_with_no_python_quantises_the_same(tiny_files, tmp_path, monkeypatch):
    quantize = partial(lv.quantize, tiny_files(dtype="F16").model)
    expected = quantize(tmp_path / "helper").model
    monkeypatch.setattr(sys, "executable", "frozen")
    monkeypatch.setattr(sys, "exec_prefix", str(tmp_path))
    assert steps(partial(quantize, tmp_path / "own")) == [("quantize", expected.name)]
    assert (tmp_path / "own" / expected.name).read_bytes() == expected.read_bytes()


async def never_awaited(progress):
    pass


@pytest.mark.parametrize("progress", [None, 1, "no", never_awaited])
def test_another_value_is_refused(checkpoint, tmp_path, progress):
    writers = [partial(function, out_dir=tmp_path / "out") for function in (lv.convert, lv.quantize)]
    for call in (lv.load, lv.download, *writers):
        with pytest.raises(lv.ModelError, match="progress is True, False or a function"):
            call(checkpoint, progress=progress)


def test_bars_that_the_environment_turns_off_do_no_harm(tiny_files, tmp_path, monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", "1")
    source = "import sys, llamavision as lv; print(lv.quantize(*sys.argv[1:], quant='Q8_0').model.exists())"
    child = run_python(source, tiny_files().model, tmp_path)
    assert (child.stdout, child.stderr) == ("True\n", "")
