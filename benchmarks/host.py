"""The time that the CPU spends around each pass, which no GPU can shorten.

A tiny model with a vocabulary of 150,000 runs on the tests' stand-in GPU, which hands back random numbers at
once. The time that is left goes on graphs, copies, sampling and scheduling.
"""

import ctypes
import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import numpy as np

import llamavision as lv
from benchmarks.support.harness import Run, row, table
from tests.packaging.installs import ROOT, Install, compile_stand_in
from tests.pictures import noise
from tests.tiny import language, templates, vision, vocabulary
from tests.tiny.files import Gguf

VOCAB_SIZE, N_TOKENS, N_FRAMES = 150_000, 200, 10


def add_arguments(parser):
    parser.add_argument(
        "--compute",
        action="store_true",
        help="make the stand-in compute, which empties the CPU's caches; its own time is not counted",
    )


def write_model(folder):
    """SmolVLM, with its real tile of 512 px."""
    vocabulary.smolvlm(model := Gguf(0))
    n_missing = VOCAB_SIZE - len(model.metadata["tokenizer.ggml.tokens"])
    vocabulary.add_tokens(model, 1, [f"t{number}" for number in range(n_missing)])
    language.llama(model)
    model.metadata["tokenizer.chat_template"] = templates.SMOLVLM
    vision.idefics3(projector := Gguf(1), language.WIDTH)
    return lv.ModelFiles(
        model.write(folder / "model.gguf", "Q8_0"), projector.write(folder / "mmproj.gguf", "F16")
    )


def measure(run, library):
    model = lv.load(write_model(Path.cwd()), device="cuda", threads=1, speculate=False)
    computing = ctypes.c_double.in_dll(ctypes.CDLL(library), "seconds_computing")
    result = np.random.default_rng(0).normal(0, 3, VOCAB_SIZE).astype(np.float32)
    result[list(model.end_tokens)] = -100
    if not run.compute:
        ctypes.c_void_p.in_dll(ctypes.CDLL(library), "canned_result").value = result.ctypes.data

    def scheduler_seconds():
        future = Future()
        model._engine._scheduler.post(lambda: future.set_result(time.thread_time()))
        return future.result()

    def milliseconds(clock, work, count):
        started = clock() - computing.value
        work()
        return (clock() - computing.value - started) / count * 1000

    def answer(**options):
        assert len(model.generate("Hi", max_tokens=N_TOKENS, **options).tokens) == N_TOKENS

    frames = [noise(seed, 1280, 720) for seed in range(N_FRAMES)]

    def watch():
        frames[:] = [frame + 1 for frame in frames]  # new pixels, so that no prefix is reused
        assert len(list(model.watch(frames, "Anyone there?", reuse=False, max_tokens=1))) == N_FRAMES

    token = partial(milliseconds, time.perf_counter, count=N_TOKENS)
    contestants = {
        "A token, greedy": partial(token, partial(answer, temperature=0)),
        "A token, `top_k=40`": partial(token, partial(answer, temperature=0.8, top_k=40, seed=0)),
        "A 720p frame, on the scheduler's thread": partial(milliseconds, scheduler_seconds, watch, N_FRAMES),
        "A 720p frame, on every thread": partial(milliseconds, time.process_time, watch, N_FRAMES),
    }
    table("Work", "Milliseconds")
    for name, sample in run.interleave(contestants, rounds=7).items():
        row(name, f"{sample:.2f}")


def overhead(run):
    """The stand-in GPU is found only by a process that runs from a private install."""
    install = Install(run.scratch, partial(compile_stand_in, folder=run.scratch))
    install.add_driver()
    install.environment["PYTHONPATH"] += f":{ROOT}"
    own_run = Run(quick=run.quick, rounds=run.rounds, compute=run.compute)
    source = f"from benchmarks.host import Run, measure; measure({own_run!r}, {str(install.add_cuda())!r})"
    print(install.output("-c", source), end="")


PARTS = [overhead]
