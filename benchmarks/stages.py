"""Each stage of a real model, with our kernels against the stock ones. OpenVINO takes part as a peer."""

from contextlib import ExitStack
from functools import partial

import llamavision as lv
from benchmarks.support.against_stock import compare, encoder_peaks, load_stock_q8, start_table
from benchmarks.support.harness import in_new_process, load_uncached, seconds_and_mib
from benchmarks.support.rivals import PEER_PYTHON, peer
from llamavision._cli.commands.bench import generation_rate, prefill_rate, tile_seconds
from tests.pictures import CAT, SMOLVLM

MODEL = SMOLVLM
PROMPT_TOKENS = 875
TILE_GOP = (176, 39)  # in matmuls and in attention, for the encoder of the 256M and 500M models


def tile(run):
    models = {
        "stock F16": load_uncached(run.model, accelerate=False),
        "llamavision, int8": load_uncached(run.model, precision="int8"),
        "llamavision, 16-bit": load_uncached(run.model, precision="16-bit"),
        "stock Q8_0": load_stock_q8(run.model),
    }
    photo = lv.read_image(CAT)
    contestants = {name: partial(tile_seconds, model, photo, "low") for name, model in models.items()}
    with ExitStack() as stack:
        if PEER_PYTHON:
            openvino = stack.enter_context(peer("openvino-tile", run.model))
            contestants["OpenVINO"] = lambda: openvino([])[0]
        start_table()
        compare("One tile, seconds", run.interleave(contestants | encoder_peaks(run, *TILE_GOP), rounds=7))


def language(run):
    models = {"stock": load_uncached(run.model, accelerate=False), "llamavision": load_uncached(run.model)}
    models["llamavision, 8-bit cache"] = load_uncached(run.model, kv_cache_type="q8_0")
    start_table()
    for work, measure in {
        f"Prefill of {PROMPT_TOKENS}": partial(prefill_rate, n_tokens=PROMPT_TOKENS),
        "One sequence": partial(generation_rate, n_sequences=1),
        "8 sequences": partial(generation_rate, n_sequences=8),
    }.items():
        rates = {name: partial(measure, model) for name, model in models.items()}
        compare(f"{work}, tokens/s", run.interleave(rates, rounds=7), are_rates=True)


def mib_for_an_answer(source, accelerate):
    load = partial(load_uncached, source, accelerate=accelerate)
    return seconds_and_mib(lambda: load().generate("What is this?", CAT, detail="high", max_tokens=16))[1]


def memory(run):
    sides = {"stock": False, "llamavision": True}
    peaks = {name: partial(in_new_process, mib_for_an_answer, run.model, on) for name, on in sides.items()}
    start_table()
    compare("Peak memory, MiB", run.interleave(peaks, rounds=1, warm_up=0))


PARTS = [tile, language, memory]
