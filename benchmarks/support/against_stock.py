"""What the comparisons with llama.cpp's stock kernels share: their table, the peak, and the limit to AVX2."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import gguf

import llamavision as lv
from benchmarks.support.harness import load_uncached, row, table
from llamavision import _core
from tests.tiny.files import Gguf

PEAK = "the processor's peak"
HAS_PEAK = platform.machine() == "x86_64"  # peak.c is written for x86


def load_stock_q8(repo):
    """The stock kernels' own way to 8 bits, which is a projector in Q8_0."""
    reader, projector = gguf.GGUFReader(lv.download(f"{repo}:F32").mmproj), Gguf(0)
    own_keys = ("GGUF.", "general.file_type")  # the writer adds these
    projector.metadata = {
        key: one.contents() for key, one in reader.fields.items() if not key.startswith(own_keys)
    }
    projector.tensors = {one.name: one.data for one in reader.tensors}
    with tempfile.TemporaryDirectory() as folder:
        mmproj = projector.write(Path(folder, "mmproj.gguf"), "Q8_0")
        return load_uncached(repo, mmproj=mmproj, accelerate=False)


def start_table():
    table("Work", "Contestant", "Median (range)", "Speed against the first")


def compare(work, samples, *, are_rates=False):
    first = next(iter(samples.values())).median
    for name, sample in samples.items():
        speed = sample.median / first if are_rates else first / sample.median
        row(work, name, f"{sample:.4g}", f"{speed:.2f}")


@cache
def _peak_program(folder):
    program = folder / "peak"
    subprocess.run(["cc", "-O2", "-pthread", Path(__file__).with_name("peak.c"), "-o", program], check=True)
    return program


def _peak_gops(run, bits):
    """Billions of operations a second on integers of this size, with the current kernels' instructions."""
    arguments = [_core.kernel_name(), str(bits), str(_core.default_threads())]
    return float(subprocess.check_output([_peak_program(run.scratch), *arguments]))


def encoder_peaks(run, matmul_gop, attention_gop):
    """Contestants that give the seconds of an encoder that did nothing but multiply."""
    # An int8 encoder keeps half of attention, the values, in 16 bits.
    values_gop, gops = attention_gop / 2, partial(_peak_gops, run)
    peaks = {
        f"{PEAK}, 16-bit": lambda: (matmul_gop + attention_gop) / gops(16),
        f"{PEAK}, int8": lambda: (matmul_gop + values_gop) / gops(8) + values_gop / gops(16),
    }
    return peaks if HAS_PEAK else {}


def language_peak(run, token_gop):
    """A contestant that gives the tokens a second of a language model that did nothing but multiply."""
    return {PEAK: lambda: _peak_gops(run, 8) / token_gop} if HAS_PEAK else {}


def limit_to_avx2():
    """Runs this program again on a copy of the install that has no other CPU variant, unless this is one."""
    if _core.kernel_name() == "avx2" and not {"AVX512", "AVX_VNNI"} & set(_core.cpu_features()):
        return
    if not any(_core.LIBRARY_DIR.glob("*ggml-cpu-haswell*")):
        sys.exit("--avx2 needs every CPU variant: install a release wheel, or with LLAMAVISION_PORTABLE=ON.")

    def other_variants(folder, names):
        return [name for name in names if "ggml-cpu" in name and "haswell" not in name]

    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(_core.LIBRARY_DIR.parent, Path(folder, "llamavision"), ignore=other_variants)
        limited = os.environ | {"PYTHONPATH": folder, "LLAMAVISION_KERNELS": "avx2"}
        sys.exit(subprocess.run([sys.executable, *sys.orig_argv[1:]], env=limited).returncode)
