"""The estimate that `load` checks, against the memory that a process then takes. See docs/memory.md.

    python -m benchmarks.memory FOLDER

The random models, about 2 GB, are written to the folder and used again. It needs Linux.
"""

import argparse
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import llamavision as lv
from benchmarks.full_width import PAIRS, pair_files
from llamavision import _core
from llamavision._families import check_files
from llamavision._loading.plan import LoadPlan, context_settings, place_model
from tests.pictures import noise


def estimated(files):
    model, projector = check_files(files)
    placement = place_model(model, "cpu", _core.CpuRuntime(1, accelerate=True))
    plan = LoadPlan(model, projector, placement, "cpu", None, context_settings(model, None, None))
    return plan.estimate_memory()["cpu"].total


def measured(files):
    """How far the resident memory rises, at its peak, for loading and one answer about a 1080p picture."""

    def status(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    picture = noise(0, 1920, 1080)
    lv.devices()
    before = status("VmRSS")
    with lv.load(files, device="cpu") as model:
        model.generate("What is this?", picture, max_tokens=8)
    return status("VmHWM") - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    models = {"SmolVLM-500M": lv.download("smolvlm-500m")} | {
        name: pair_files(name, folder) for name in PAIRS
    }
    print("| Model | Estimated, MiB | Measured | Ratio |\n|---|---|---|---|")
    for name, files in models.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            peak = fresh_process.submit(measured, files).result()
        estimate = estimated(files)
        print(f"| {name} | {estimate >> 20:,} | {peak >> 20:,} | {estimate / peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
