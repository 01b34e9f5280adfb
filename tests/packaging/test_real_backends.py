"""Builds that CI does not make. Each test runs wherever its build is installed."""

import ctypes
import json
import sys

import pytest

from llamavision._core import LIBRARY_DIR
from tests.engine.tools import run_python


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
