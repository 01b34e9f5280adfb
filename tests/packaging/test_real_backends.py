"""Builds that CI does not make. Each test runs wherever its build is installed."""

import ctypes
import json
import shutil
import sys

import pytest

from llamavision._core import LIBRARY_DIR
from llamavision._core.backends.loader import find_companions
from tests.engine.tools import run_python
from tests.packaging.installs import CUDA_HEADERS

FAIL_A_CAPTURE = """
import ctypes, faulthandler, sys, llamavision as lv
faulthandler.dump_traceback_later(30, exit=True)
runtime = ctypes.CDLL(sys.argv[1])
should_fail = ctypes.c_int.in_dll(runtime, "should_fail_capture")
launched = ctypes.c_int.in_dll(runtime, "graphs_launched")
model = lv.load(sys.argv[2], mmproj=False, device="cuda", speculate=False, kv_cache_type=sys.argv[3])
should_fail.value = 1
try:
    model.generate("Hi", max_tokens=8, logit_bias={100: 50})
except lv.DeviceError as error:
    print(error)
print(len(model.generate("Hi", max_tokens=8, logit_bias={100: 50}).tokens), launched.value > 0)
model.close()
"""


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows has DLLs")
def test_a_dll_exports_only_its_api():
    library = ctypes.CDLL(str(LIBRARY_DIR / "llamavision-ggml-base.dll"))
    assert hasattr(library, "ggml_init")
    assert not hasattr(library, "atexit")


@pytest.mark.packaging
@pytest.mark.skipif(not any(LIBRARY_DIR.glob("*ggml-opencl.*")), reason="it needs an OpenCL build")
@pytest.mark.parametrize("variable", ["GGML_OPENCL_PLATFORM", "GGML_OPENCL_DEVICE"])
def test_opencl_says_why_it_has_no_device(monkeypatch, variable):
    monkeypatch.setenv(variable, "no such thing")
    result = run_python("from llamavision._cli import main; main(['doctor', '--json'])")
    problems = {backend["name"]: backend["problem"] for backend in json.loads(result.stdout)["backends"]}
    assert "It needs a Qualcomm Adreno or an Intel GPU" in problems["opencl"]


@pytest.mark.packaging
@pytest.mark.skipif(
    "cuda13" not in find_companions() or not CUDA_HEADERS.is_dir(),
    reason="it needs the cuda13 companion, and the toolkit's headers",
)
@pytest.mark.parametrize("kv_cache_type", ["f16", "q8_0"])
def test_a_model_goes_on_and_closes_after_a_failed_capture(
    stand_in, tiny_files, tmp_path, monkeypatch, kv_cache_type
):
    shutil.copy(stand_in("driver"), tmp_path / "libcuda.so.1")
    variables = {"LD_PRELOAD": stand_in("runtime"), "LD_LIBRARY_PATH": tmp_path}
    for name, value in (variables | {"STAND_IN_GPUS": 90, "STAND_IN_CUDA": 13000}).items():
        monkeypatch.setenv(name, str(value))
    result = run_python(FAIL_A_CAPTURE, stand_in("runtime"), tiny_files(dtype="F16").model, kv_cache_type)
    assert result.returncode == 0, result.stderr
    failure, answer = result.stdout.splitlines()
    assert ("memory ran out" in failure, answer) == (True, "8 True")
