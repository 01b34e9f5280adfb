"""What the benchmarks of the kernels share: their table, the processor's peak, and the limit to AVX2."""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import gguf

import llamavision as lv
from benchmarks.harness import interleave
from llamavision import _core
from tests.tiny.files import Gguf

PEAK = "the processor's peak"


def load(source, **options):
    return lv.load(source, cache_bytes=0, reuse_prefix=False, progress=False, **options)


def load_stock_q8(repo):
    """The stock kernels' own way to 8 bits, which is a projector in Q8_0."""
    reader, projector = gguf.GGUFReader(lv.download(f"{repo}:F32").mmproj), Gguf(0)
    own_keys = ("GGUF.", "general.file_type")  # the writer adds these
    projector.metadata = {
        key: one.contents() for key, one in reader.fields.items() if not key.startswith(own_keys)
    }
    projector.tensors = {one.name: one.data for one in reader.tensors}
    with tempfile.TemporaryDirectory() as folder:
        return load(repo, mmproj=projector.write(Path(folder, "mmproj.gguf"), "Q8_0"), accelerate=False)


def start_table():
    print(f"{_core.kernel_name()} kernels against stock {' '.join(_core.cpu_features())}\n")
    print("| Work | Contestant | Median (range) | Speed against the first |\n|---|---|---|---|")


def compare(work, contestants, rounds, *, warm_up=1, are_rates=False):
    samples = interleave(contestants, rounds, warm_up)
    first = next(iter(samples.values())).median
    for name, sample in samples.items():
        speed = sample.median / first if are_rates else first / sample.median
        print(f"| {work} | {name} | {sample:.4g} | {speed:.2f} |", flush=True)


@cache
def _peak_program():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    program = Path(folder, "peak")
    subprocess.run(["cc", "-O2", "-pthread", Path(__file__).with_name("peak.c"), "-o", program], check=True)
    return program


def peak_gops(bits):
    """Billions of operations a second on integers of this size, with the current kernels' instructions."""
    arguments = [_core.kernel_name(), str(bits), str(_core.default_threads())]
    return float(subprocess.check_output([_peak_program(), *arguments]))


def encoder_peaks(matmul_gop, attention_gop):
    """Contestants that give the seconds of an encoder that did nothing but multiply."""
    # An int8 encoder keeps half of attention, the values, in 16 bits.
    values_gop = attention_gop / 2
    return {
        f"{PEAK}, 16-bit": lambda: (matmul_gop + attention_gop) / peak_gops(16),
        f"{PEAK}, int8": lambda: (matmul_gop + values_gop) / peak_gops(8) + values_gop / peak_gops(16),
    }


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
