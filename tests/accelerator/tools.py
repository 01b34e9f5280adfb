"""Builds and runs the programs that compare our kernels with the stock ones."""

import os
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

from filelock import FileLock

HERE = Path(__file__).parent
VENDOR = HERE.parents[1] / "vendor" / "llama.cpp"
SEEDS = int(os.environ.get("LLAMAVISION_TEST_SEEDS", "15"))

QUIRKS = ["plain", "outliers", "extreme-rows", "not-finite"]
_QUANTISED = [
    "q4_0",
    "q5_0",
    "q8_0",
    "q4_k",
    "q5_k",
    "q6_k",
    "iq4_nl",
    "iq4_xs",
    "mxfp4",
    "converted",
    "experts",
]
# The largest relative error of any row, against F32. The stock GELU rounds to F16.
TOLERANCES = {
    **dict.fromkeys(["f16", "bf16", "attention", "q8_0-attention"], 2e-3),
    **dict.fromkeys(_QUANTISED, 1e-2),
    "converted": 2e-2,  # the weights are rounded to 8 bits too
    "experts": 2e-2,  # a gated product of two matmuls has the rounding of both
    **dict.fromkeys(["int8-matmul", "int8-attention"], 5e-2),
    **dict.fromkeys(["decode-attention", "q8_0-decode-attention", "convolution", "delta-net"], 1e-4),
    "norm": 1e-5,
    "cast": 0,
}


def operations_of(kernels):
    """A set leaves some operations to the stock kernels, and the set for Zen 5 shares most with another."""
    if kernels == "avx512-zen5":
        return ["f16", "bf16", "attention", "int8-attention"]
    left = ["f16", "bf16"] * kernels.startswith("neon") + ["converted"] * (kernels != "avx512")
    return [name for name in TOLERANCES if name not in left]


def run(*command):
    tools = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | {"PATH": tools}
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(source, folder, *definitions):
    """The workers of one run share the folder, so only the first of them builds."""
    stamp, this_run = folder / "run.txt", os.environ.get("PYTEST_XDIST_TESTRUNUID", uuid4().hex)
    with FileLock(folder / "build.lock"):
        if not stamp.exists() or stamp.read_text() != this_run:
            run(sys.executable, VENDOR / "fetch.py")
            definitions = [f"-Dcore_dir={VENDOR / 'upstream'}", *definitions]
            run("cmake", "--fresh", "-G", "Ninja", "-S", source, "-B", folder, *definitions)
            run("cmake", "--build", folder)
            stamp.write_text(this_run)
    return folder


def assert_kernel_is_right(command, kernels, operation, quirk, seeds=SEEDS):
    lines = run(*command, kernels, operation, quirk, seeds).splitlines()
    assert len(lines) == seeds
    tolerance = TOLERANCES[operation]
    if quirk == "outliers" and operation in _QUANTISED:
        tolerance = 0.1  # as in the stock kernels, an outlier shares its int8 scale with other inputs
    if quirk in ("outliers", "extreme-rows") and "attention" in operation:
        tolerance *= 2  # scores are up to six times as large, and so is their rounding error
    for seed, error, taken, expected in map(str.split, lines):
        assert float(error) <= tolerance, f"seed {seed}"
        assert taken == expected, f"seed {seed} was not all computed by our kernels"
