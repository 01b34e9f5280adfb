"""Which backend a build chooses. CMake runs our own scripts, with stand-ins for NVIDIA's two programs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.packaging.installs import ROOT
from tests.systems import windows_lacks

pytestmark = [
    pytest.mark.packaging,
    windows_lacks("a shell for the stand-ins"),
]

PROJECT = """
cmake_minimum_required(VERSION 3.26)
project(choice LANGUAGES NONE)
include("{root}/cmake/backend.cmake")
foreach(backend CUDA HIP)
  if(GGML_${{backend}})
    message(NOTICE "chosen: ${{backend}}")
  endif()
endforeach()
foreach(architecture IN LISTS CMAKE_CUDA_ARCHITECTURES)
  message(NOTICE "chosen: ${{architecture}}")
endforeach()
"""
CUDA_13 = "75 80 86 87 89 90 100 120"


@pytest.fixture
def configure(tmp_path):
    """`configure(*flags, gpus=..., toolkit=..., **variables)` gives the backends and architectures chosen."""
    (tmp_path / "CMakeLists.txt").write_text(PROJECT.format(root=ROOT.as_posix()))
    cmake = shutil.which("cmake", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")

    def program(name, lines, status=0):
        (tmp_path / name).write_text(f"#!/bin/sh\nprintf '%s\\n' {lines}\nexit {status}\n")
        (tmp_path / name).chmod(0o755)

    def configure(*flags, gpus="", toolkit=CUDA_13, compiles=True, **variables):
        program("nvidia-smi", gpus)
        program("nvcc", " ".join(f"sm_{one}" for one in toolkit.split()), status=int(not compiles))
        environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"} | variables
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        result = subprocess.run([cmake, "--fresh", "-B", "build", *flags], **options)
        if result.returncode:
            return " ".join(result.stderr.split())
        subprocess.run([cmake, "--install", "build", "--component", "python"], check=True, **options)
        return [line.split()[1] for line in result.stderr.splitlines() if line.startswith("chosen: ")]

    return configure


@pytest.mark.parametrize(
    ("machine", "chosen"),
    [
        ({}, []),
        ({"gpus": "8.6 8.6"}, ["CUDA", "86-real"]),
        ({"LLAMAVISION_JETPACK": "6.2"}, ["CUDA", "87-real"]),
        ({"gpus": "6.1 8.9"}, ["CUDA", "89-real"]),
        ({"gpus": "12.0", "toolkit": "61 75 90"}, ["CUDA", "90-virtual"]),
        ({"gpus": "8.6", "CUDACXX": "nvcc -allow-unsupported-compiler"}, ["CUDA", "86-real"]),
        ({"gpus": "6.1"}, []),
        ({"gpus": "8.6", "compiles": False}, []),
        ({"gpus": "8.6", "CUDACXX": "/nowhere/nvcc"}, []),
        ({"gpus": "'No devices were found'"}, []),
    ],
    ids=str,
)
def test_by_default_cuda_is_built_where_it_can_be(configure, machine, chosen):
    assert configure(**machine) == chosen


def test_a_portable_build_ignores_this_machine_and_its_last_install(configure):
    assert configure("-DGGML_HIP=ON") == ["HIP"]
    assert configure("-DLLAMAVISION_PORTABLE=ON", gpus="8.6") == []
    assert configure() == ["HIP"]


def test_asking_for_cuda_with_too_old_a_gpu_is_an_error(configure):
    assert "compute capability is 61. Install an older" in configure("-DLLAMAVISION_BACKEND=cuda", gpus="6.1")


def test_the_next_install_keeps_the_backend_until_another_is_named(configure, tmp_path):
    assert configure("-DLLAMAVISION_BACKEND=cuda", CUDAARCHS="86;89") == ["CUDA", "86", "89"]
    shutil.rmtree(tmp_path / "build")
    assert configure() == ["CUDA", "86", "89"]
    assert configure(CUDAARCHS="90") == ["CUDA", "90"]
    assert "use auto, cpu" in configure("-DLLAMAVISION_BACKEND=cdua")
    assert configure() == ["CUDA", "90"]
    assert configure("-DLLAMAVISION_BACKEND=cpu", gpus="8.6") == configure(gpus="8.6") == []
    assert configure("-DLLAMAVISION_BACKEND=auto", gpus="8.6") == ["CUDA", "86-real"]


def test_a_toolkit_that_is_installed_later_is_used(configure):
    assert configure(gpus="8.6", compiles=False) == []
    assert configure(gpus="8.6") == ["CUDA", "86-real"]


def test_ggmls_own_flag_turns_cuda_off_for_later_installs_too(configure):
    assert configure(gpus="8.6") == ["CUDA", "86-real"]
    assert configure("-DGGML_CUDA=OFF", gpus="8.6") == configure(gpus="8.6") == []
