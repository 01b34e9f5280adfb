"""The Arm sets under qemu and AddressSanitizer. On Debian, install qemu-user and g++-aarch64-linux-gnu."""

import shutil
import subprocess

import pytest

from tests.accelerator.tools import HERE, QUIRKS, assert_kernel_is_right, build, operations_of, run

pytestmark = [
    pytest.mark.emulated,
    pytest.mark.timeout(3600),  # the first test builds llama.cpp
    pytest.mark.skipif(
        not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-g++"])),
        reason="needs qemu and a cross compiler",
    ),
]
PROCESSORS = {"neon-dotprod": "cortex-a76", "neon-i8mm": "max,pauth=off"}


@pytest.fixture(scope="module")
def folder(request):
    return build(HERE / "arm", request.config.cache.mkdir("accelerator-arm"))


def emulated(processor, program):
    # The leak detector cannot work under qemu.
    qemu = ["env", "ASAN_OPTIONS=detect_leaks=0", "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
    return [*qemu, "-cpu", processor, program]


@pytest.mark.parametrize("quirk", QUIRKS)
@pytest.mark.parametrize("operation", operations_of("neon"))
@pytest.mark.parametrize("kernels", PROCESSORS)
def test_kernel_agrees_with_f32(folder, kernels, operation, quirk):
    command = [*emulated(PROCESSORS[kernels], folder / "compare_kernels"), folder]
    assert_kernel_is_right(command, kernels, operation, quirk, seeds=3)


@pytest.mark.parametrize(("dtype", "int8"), [("F16", 0), ("F16", 1), ("Q8_0", 0)])
@pytest.mark.parametrize("family", ["qwen2.5-vl", "hybrid"])
@pytest.mark.parametrize("kernels", PROCESSORS)
def test_a_model_agrees_with_stock(folder, tiny_files, kernels, family, dtype, int8):
    files = tiny_files(family, dtype=dtype)
    command = emulated(PROCESSORS[kernels], folder / "compare_model")
    *cosines, encoding, decoding = map(float, run(*command, kernels, int8, files.model, files.mmproj).split())
    assert min(cosines) > 0.99
    assert min(encoding, decoding) > 0


def test_a_processor_is_not_given_a_set_that_it_lacks(folder):
    command = [*emulated("cortex-a76", folder / "compare_kernels"), folder, "neon-i8mm", "norm", "plain", "1"]
    assert subprocess.run(command, capture_output=True, text=True).stderr == "no such kernels\n"
