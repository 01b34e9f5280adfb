"""The memory that `load` estimates against what it takes, and whether memory grows over a long run.

`estimate` writes 6 GB of random weights. The other parts use tiny models.
"""

import json
import sys
import time
from contextlib import suppress
from itertools import count, islice

import psutil
from PIL import Image
from reportlab.lib.utils import ImageReader

import llamavision as lv
from benchmarks.support.full_width import PAIRS, llama_vision_files, pair_files
from benchmarks.support.harness import in_new_process, row, seconds_and_mib, table
from llamavision import _core
from llamavision._families import check_files
from llamavision._loading.plan import LoadPlan, context_settings, place_model
from llamavision._runs.scan import Reading
from tests.documents.samples import SCRIPT, drawn
from tests.pictures import noise
from tests.scripted import write_scripted
from tests.tiny import write_family

MODEL = "smolvlm-500m"
CONTEXT_SIZE = 4096


def estimated_mib(files, context_size):
    model, projector = check_files(files)
    placement = place_model(model, "cpu", _core.CpuRuntime(1, accelerate=True))
    settings = context_settings(model, context_size, None, speculate=True)
    plan = LoadPlan(model, projector, placement, "cpu", None, settings)
    return plan.estimate_memory()["cpu"].total / 2**20


def measured_mib(files, context_size):
    """The peak for loading the model, answering about one 1080p picture, and filling the context."""
    picture = noise(0, 1920, 1080)
    lv.devices()  # loads the libraries, which the estimate leaves out

    def answer():
        model = lv.load(files, device="cpu", context_size=context_size)
        model.generate("What?", picture, max_tokens=8)
        with model.sequence() as sequence:
            model.decode_batch({sequence: [0] * context_size})

    return seconds_and_mib(answer)[1]


def estimate(run):
    models = {run.model: lv.download(run.model)}
    models |= {name: pair_files(run, name) for name in run.size(PAIRS, quick=[])}
    cases = {name: (files, CONTEXT_SIZE) for name, files in models.items()}
    # One of its pictures takes 6,404 tokens.
    cases["Llama 3.2 Vision, Q4_K_M"] = llama_vision_files(run), 2 * CONTEXT_SIZE
    table("Model", "Estimated, MiB", "Measured", "Ratio")
    for name, case in cases.items():
        estimated, measured = estimated_mib(*case), in_new_process(measured_mib, *case)
        row(name, f"{estimated:,.0f}", f"{measured:,.0f}", f"{estimated / measured:.2f}")
        run.expect(abs(estimated / measured - 1) <= 0.15, f"{name}: the estimate is within 15%")


def camera():
    for seed in count():
        yield noise(seed, 160, 120)
        time.sleep(0.001)


def watch(run):
    lengths, sizes = run.size((1_000, 10_000), quick=(2, 20)), []
    source = write_family("smolvlm-fast", run.scratch / "watch")[0]
    with (
        lv.load(source, threads=1) as model,
        model.watch(camera(), "What?", live=True, max_tokens=2) as watching,
    ):
        for n_frames in lengths:
            assert not any(seen.reused for seen in islice(watching, n_frames))
            sizes.append(psutil.Process().memory_info().rss / 1e6)
    table("watch", "Resident MB")
    row(f"After {lengths[0]:,} distinct frames", f"{sizes[0]:.1f}")
    row(f"After {lengths[1]:,} more", f"{sizes[1]:.1f}")
    run.expect(sizes[1] < 1.02 * sizes[0], "memory grows by under 2%")


def peak_mb(words, is_enough=lambda: False):
    """Runs a command until it ends or `is_enough()`, and gives its peak memory with that of its helpers."""
    peak = 0
    with psutil.Popen([sys.executable, "-m", "llamavision", *words, "-q"]) as command:
        try:
            while command.poll() is None and not is_enough():
                with suppress(psutil.Error):
                    peak = max(
                        peak, sum(one.memory_full_info().pss for one in [command, *command.children()])
                    )
                time.sleep(0.02)
            assert not command.returncode
        finally:
            with suppress(psutil.NoSuchProcess):
                command.kill()
    return peak / 1e6


def scan(seed):
    """Draws a page with half a megabyte of pixels of its own."""
    image = ImageReader(Image.fromarray(noise(seed, 350, 400)))
    return lambda canvas: canvas.drawImage(image, 0, 0, 595, 842)


def parse(run):
    model, pdf = write_scripted(run.scratch / "parse", SCRIPT, doctags=True).model, run.scratch / "scan.pdf"
    table("parse", "Peak MB")
    for n_pages in run.size((50, 500), quick=(2,)):
        pdf.write_bytes(drawn(*map(scan, range(n_pages))))
        peak = peak_mb(["parse", pdf, "-o", run.scratch / "scan.md", "-m", model])
        row(f"{n_pages} scanned pages", f"{peak:.0f}")


def fill(folder, n_files):
    folder.mkdir()
    for number in range(n_files):
        if number < 1000:
            Image.fromarray(noise(number)).save(folder / f"{number:06}.png")
        else:
            (folder / f"{number:06}.png").hardlink_to(folder / f"{number % 1000:06}.png")
    return folder


def mark_done(folder, n_files):
    """Fills the folder's output with stand-ins for the lines of a long run."""
    output = folder.with_suffix(".jsonl")
    line = json.loads(output.read_text().splitlines()[0])
    with output.open("w") as file:
        for name in (f"{number:06}.png" for number in range(n_files)):
            fingerprint = Reading(str(folder / name)).fingerprint._asdict()
            print(json.dumps(line | {"image": name, "file": fingerprint}), file=file)
    return folder


def batch(run):
    model = write_family("smolvlm-fast", run.scratch / "batch")[0]
    few, many, n_answers = run.size((1_000, 100_000, 500), quick=(20, 40, 1))

    def measure(folder):
        """The seconds to the first new line, and the peak memory until there are `n_answers` of them."""
        output, started, line_times = folder.with_suffix(".jsonl"), time.perf_counter(), []

        def is_enough():
            line_times.extend([time.perf_counter() - started] * file.read().count(b"\n"))
            return len(line_times) >= n_answers

        with output.open("a+b") as file:
            peak = peak_mb(
                ["batch", folder, "What?", "-o", output, "-m", model, "--max-tokens", "2"], is_enough
            )
            is_enough()
        return line_times[0], peak

    small, huge = fill(run.scratch / "small", few), fill(run.scratch / "huge", many)
    results = {f"{few:,} files": measure(small), f"{many:,} files": measure(huge)}
    results[f"{many:,} files, of which {many - few:,} are done"] = measure(mark_done(huge, many - few))
    table("batch", "Seconds to the first new line", "Peak MB")
    for name, (first, peak) in results.items():
        row(name, f"{first:.1f}", f"{peak:.0f}")
    firsts, peaks = zip(*results.values(), strict=True)
    run.expect(max(firsts) <= 10, "the first line comes within 10 seconds")
    run.expect(max(peaks) <= 1.1 * peaks[0], "a huge folder takes at most 10% more memory")


PARTS = [estimate, watch, parse, batch]
