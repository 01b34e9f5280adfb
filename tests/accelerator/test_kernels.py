"""Each kernel against the stock operation, on odd shapes, strides and thread counts, under AddressSanitizer.

LLAMAVISION_TEST_SEEDS sets how many random cases each gets.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from llamavision import _core

HERE = Path(__file__).parent
VENDOR = HERE.parents[1] / "vendor" / "llama.cpp"
SEEDS = int(os.environ.get("LLAMAVISION_TEST_SEEDS", "40"))

# The largest relative error of any row. Stock rounds its input to the weights' type and GELU to F16.
# BF16 attention keeps 8 bits of each operand.
TOLERANCES = {"f16": 2e-3, "bf16": 1e-2, "q8": 2e-3, "attention": 2e-3, "norm": 1e-5, "cast": 0}
BF16_TOLERANCES = TOLERANCES | {"attention": 2e-2}


def run(*command):
    tools = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | {"PATH": tools}
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def compare(request):
    build = request.config.cache.mkdir("accelerator")
    run(sys.executable, VENDOR / "fetch.py")
    folders = [f"-Dcore_dir={VENDOR / 'upstream'}", f"-Dlibrary_dir={_core.LIBRARY_DIR}"]
    run("cmake", "--fresh", "-G", "Ninja", "-S", HERE, "-B", build, *folders)
    run("cmake", "--build", build)
    return build / "compare"


@pytest.mark.parametrize("operation", TOLERANCES)
@pytest.mark.parametrize("kernels", _core.kernel_names())
def test_kernel_agrees_with_stock(compare, kernels, operation):
    lines = run(compare, _core.LIBRARY_DIR, kernels, operation, 0, SEEDS).splitlines()
    assert len(lines) == SEEDS
    tolerance = (BF16_TOLERANCES if "bf16" in kernels else TOLERANCES)[operation]
    for seed, error, taken, expected in map(str.split, lines):
        assert float(error) <= tolerance, f"seed {seed}"
        assert taken == expected, f"seed {seed} was not all computed by our kernels"
