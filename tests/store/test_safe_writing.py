"""`convert` and `quantize` replace no file, and run nothing of a checkpoint's, unless they are told to."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import llamavision as lv
from llamavision._files import locked
from llamavision._store.convert import llama_cpp_scripts
from tests.store.samples import contents, write_smolvlm_checkpoint

convert, quantize = partial(lv.convert, progress=False), partial(lv.quantize, progress=False)


@pytest.fixture
def out(tmp_path):
    """A folder with an F16 model and its projector."""
    convert(write_smolvlm_checkpoint(tmp_path / "tiny"), tmp_path / "out", quant="F16")
    return tmp_path / "out"


def test_a_model_and_a_projector_are_replaced_only_with_overwrite(out, tmp_path):
    before, other = contents(out), write_smolvlm_checkpoint(tmp_path / "other/tiny", seed=1)
    for quant, name in [("F16", r"[/\\]tiny-F16.gguf"), ("Q8_0", "mmproj-tiny-F16.gguf")]:
        with pytest.raises(lv.ModelError, match=f"{name} exists.*overwrite=True"):
            convert(other, out, quant=quant)
    assert contents(out) == before
    convert(other, out, quant="F16", overwrite=True)
    assert contents(out) == contents(convert(other, tmp_path / "fresh", quant="F16").model.parent) != before


def test_another_type_of_the_same_model_shares_its_projector(out, tmp_path):
    before = contents(out)
    files = convert(tmp_path / "tiny", out)
    assert contents(out) == before | {"tiny-Q8_0.gguf": files.model.read_bytes()}


def test_quantising_back_does_not_replace_the_original(out):
    small = quantize(out / "tiny-F16.gguf", out, quant="Q4_0").model
    before = contents(out)
    with pytest.raises(lv.ModelError, match=r"tiny-F16.gguf exists"):
        quantize(small, out, quant="F16")
    with pytest.raises(lv.ModelError, match="its own source"):
        quantize(small, out, quant="Q4_0", overwrite=True)
    with pytest.raises(lv.ModelError, match="overwrite is True or False"):
        quantize(small, out, quant="F16", overwrite="no")
    with locked(out / "tiny-F16.gguf"), pytest.raises(lv.BusyError, match="Another run"):
        quantize(small, out, quant="F16", overwrite=True)
    assert contents(out) == before
    assert quantize(small, out, quant="F16", overwrite=True).model.read_bytes() != before["tiny-F16.gguf"]


def test_a_file_that_appears_during_the_work_is_kept(out):
    with pytest.raises(lv.ModelError, match="exists"):
        quantize(out / "tiny-F16.gguf", out, progress=lambda _: (out / "tiny-Q4_K_M.gguf").write_text("mine"))
    assert (out / "tiny-Q4_K_M.gguf").read_text() == "mine"


def test_pickled_weights_need_trust(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2"}))
    (tmp_path / "pytorch_model.bin").write_bytes(b"anything")
    with pytest.raises(lv.ModelError, match=r"would unpickle pytorch_model.bin.*trust_remote_code=True"):
        convert(tmp_path, tmp_path / "out")
    with pytest.raises(lv.ModelError, match="trust_remote_code is True or False"):
        convert(tmp_path, tmp_path / "out", trust_remote_code="false")


def test_no_script_runs_if_its_guard_cannot_be_set(tmp_path):
    """convert_with_torch.py tests the guard itself. Here transformers lacks what the guard patches."""
    (tmp_path / "transformers.py").touch()
    (script := tmp_path / "script.py").write_text("print('ran')")
    guard = Path(llama_cpp_scripts.__file__).with_name("scripts") / "run_untrusted.py"
    command, environment = [sys.executable, guard, script], {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout, "dynamic_module_utils" in result.stderr) == (1, "", True)
