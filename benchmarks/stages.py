"""Each stage with our kernels against the stock ones, with caches off. See docs/speed.md.

With --avx2 it measures one tile with both sides limited to AVX2, which needs an install of a release wheel.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import SMOLVLM, interleave

import llamavision as lv
from llamavision import _core
from llamavision._cli.commands.bench import generation_rate, prefill_rate, tile_seconds

HERE = Path(__file__).parent
PHOTO = lv.read_image(HERE.parent / "examples" / "photos" / "cat.png")
PROMPT_TOKENS = 875
TILE_GFLOP = 215  # the encoder of the 256M and 500M models: 176 in matmuls, 39 in attention


def load(source, **options):
    return lv.load(source, cache_bytes=0, reuse_prefix=False, **options)


def compare(work, contestants, rounds, warm_up=1):
    """The first contestant is the one that the others' rates are divided by."""
    samples = interleave(contestants, rounds, warm_up)
    base = next(iter(samples.values())).median
    for name, sample in samples.items():
        print(f"| {work} | {name} | {sample:.4g} | {sample.median / base:.2f} |", flush=True)


def tiles(models, rounds):
    contestants = {name: partial(tile_seconds, model, PHOTO, "low") for name, model in models.items()}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["cc", "-O2", "-pthread", HERE / "peak.c", "-o", f"{folder}/peak"], check=True)
        peak = [f"{folder}/peak", _core.kernel_name(), str(_core.default_threads())]
        contestants["the processor's peak"] = lambda: TILE_GFLOP / float(subprocess.check_output(peak))
        compare("One tile, seconds", contestants, rounds)


def peak_memory(repo, accelerate):
    """In MiB, of a new process that answers one question."""
    command = [sys.executable, __file__, "-m", repo, "--peak-memory", str(int(accelerate))]
    return float(subprocess.check_output(command))


def all_stages(repo, rounds):
    # First, as a child's peak starts from its parent's.
    sides = {"stock": False, "llamavision": True}
    compare("Peak memory, MiB", {name: partial(peak_memory, repo, on) for name, on in sides.items()}, 1, 0)

    ours, stock = load(repo), load(repo, accelerate=False)
    encoders = {
        "llamavision": ours,
        "llamavision, one thread": load(repo, threads=1),
        "stock F16": stock,
        "stock BF16": load(f"{repo}:BF16", accelerate=False),
    }
    tiles(encoders, rounds)
    prefills = {"stock": stock, "llamavision": ours}
    compare(
        f"Prefill of {PROMPT_TOKENS}, tokens/s",
        {name: partial(prefill_rate, model, PROMPT_TOKENS) for name, model in prefills.items()},
        rounds,
    )
    single = {name: partial(generation_rate, model, 1) for name, model in prefills.items()}
    compare("Generation, tokens/s", single, rounds)
    for work, model, counts, prompt_tokens in [
        ("Q8_0", ours, (1, 2, 4, 8), 64),
        (f"Q8_0 after {PROMPT_TOKENS} tokens each", ours, (1, 2, 4, 8), PROMPT_TOKENS),
        ("F16", load(f"{repo}:F16"), (1, 8), 64),
    ]:
        batches = {
            f"{count} at once": partial(generation_rate, model, count, prompt_tokens) for count in counts
        }
        compare(f"Sequences in {work}, total tokens/s", batches, rounds, 0)


def limit_to_avx2():
    """Runs this script again on a copy of the install that has no other CPU variant."""
    if not any(_core.LIBRARY_DIR.glob("*ggml-cpu-haswell*")):
        sys.exit(
            "--avx2 needs an install with every CPU variant: a release wheel, or LLAMAVISION_PORTABLE=ON."
        )

    def other_variants(folder, names):
        return [name for name in names if "ggml-cpu-" in name and "haswell" not in name]

    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(_core.LIBRARY_DIR.parent, Path(folder, "llamavision"), ignore=other_variants)
        limited = {"PYTHONPATH": folder, "LLAMAVISION_KERNELS": "avx2"}
        subprocess.run([sys.executable, *sys.argv], env=os.environ | limited, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default=SMOLVLM)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--avx2", action="store_true")
    parser.add_argument("--peak-memory", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    repo, rounds = arguments.model, arguments.rounds

    if arguments.peak_memory is not None:
        load(repo, accelerate=bool(arguments.peak_memory)).generate("What is this?", [PHOTO], detail="high")
        print(
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)
        )
    elif arguments.avx2 and "AVX512" in _core.cpu_features():
        limit_to_avx2()
    else:
        print(f"{_core.kernel_name()} kernels against stock {' '.join(_core.cpu_features())}\n")
        print("| Work | Contestant | Median (range) | Ratio |\n|---|---|---|---|")
        if arguments.avx2:
            tiles({"llamavision": load(repo), "stock F16": load(repo, accelerate=False)}, rounds)
        else:
            all_stages(repo, rounds)


if __name__ == "__main__":
    main()
