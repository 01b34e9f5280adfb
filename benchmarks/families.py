"""Our kernels against the stock ones at the larger families' widths, on 14 GB of random weights."""

from functools import partial

import llamavision as lv
from benchmarks.support.against_stock import compare, encoder_peaks, language_peak, start_table
from benchmarks.support.full_width import (
    ENCODERS,
    encoder_files,
    hybrid_files,
    language_files,
    llama_vision_files,
)
from benchmarks.support.harness import load_uncached, seconds
from llamavision._cli.commands.bench import generation_rate, prefill_rate
from llamavision._gguf.header import read_header
from tests.pictures import noise

QUANTS = ["Q4_K_M", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "F16"]
# A picture's width and height, and its patches and tokens.
PICTURES = {
    "Qwen3-VL-2B": (1024, 768, 3072, 768),
    "Qwen2.5-VL": (896, 672, 3072, 768),
    "Gemma 3": (896, 896, 4096, 256),
    "Gemma 4": (768, 768, 2304, 256),
}
WINDOW_PATCHES = 64


def add_arguments(parser):
    names = [*ENCODERS, *QUANTS]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="these encoders and types")
    parser.add_argument("--hybrid-type", default="Q4_K_M", help="the type of Qwen3.5's weights")


def chosen(run, names):
    names = [name for name in names if name in run.only]
    return run.size(names, quick=names[:1])


def count_weights(path, *prefixes):
    tensors = read_header(path).tensors.items()
    return sum(
        one.shape[0] * one.shape[1]
        for name, one in tensors
        if len(one.shape) == 2 and name.startswith(prefixes)
    )


def compare_encoder(run, name):
    files, (width, height, n_patches, n_tokens) = encoder_files(run, name), PICTURES[name]
    picture = noise(0, width, height)

    def encode(model):
        assert len(model.encode_image(picture, detail=n_tokens).embeddings) == n_tokens

    models = {"stock": load_uncached(files, accelerate=False)}
    models |= {precision: load_uncached(files, precision=precision) for precision in ("16-bit", "int8")}
    contestants = {side: partial(seconds, partial(encode, model)) for side, model in models.items()}

    _, channels, _, n_layers, settings = ENCODERS[name]
    n_full = n_layers // settings.get("n_wa_pattern", 1)
    attention = 4 * channels * n_patches * (n_full * n_patches + (n_layers - n_full) * WINDOW_PATCHES)
    matmul = 2 * n_patches * count_weights(files.mmproj, "v.blk")
    matmul += 2 * n_tokens * count_weights(files.mmproj, "mm.", "v.deepstack")
    contestants |= encoder_peaks(run, matmul / 1e9, attention / 1e9)
    compare(f"{name}'s encoder, seconds", run.interleave(contestants, rounds=3))


def compare_language(run, quant):
    files = language_files(run, quant)
    models = {"stock": load_uncached(files, accelerate=False), "llamavision": load_uncached(files)}
    works = {"one sequence": (partial(generation_rate, n_sequences=1), ("blk", "token_embd"))}
    if quant == "Q4_K_M":
        works["8 sequences"] = (partial(generation_rate, n_sequences=8), ("blk", "token_embd"))
        works["prefill of 768"] = (partial(prefill_rate, n_tokens=768), ("blk",))
    for work, (measure, used) in works.items():
        rates = {name: partial(measure, model) for name, model in models.items()}
        rates |= language_peak(run, 2 * count_weights(files.model, *used) / 1e9)
        # These rounds are short and noisy, so there are many.
        compare(f"{quant}, {work}, tokens/s", run.interleave(rates, rounds=21), are_rates=True)


def encoders(run):
    start_table()
    for name in chosen(run, ENCODERS):
        compare_encoder(run, name)


def language(run):
    start_table()
    for quant in chosen(run, QUANTS):
        compare_language(run, quant)


def hybrids(run):
    """Qwen3.5-2B's shape, and the same with experts."""
    start_table()
    for name, experts in {"Qwen3.5": False, "Qwen3.5 with experts": True}.items():
        files = hybrid_files(run, run.hybrid_type, experts=experts)
        models = {"stock": load_uncached(files, accelerate=False), "llamavision": load_uncached(files)}
        for work, (measure, rounds) in {
            "prefill of 772": (partial(prefill_rate, n_tokens=772), 7),
            "one sequence": (partial(generation_rate, n_sequences=1, prompt_tokens=16), 15),
            "8 sequences": (partial(generation_rate, n_sequences=8, prompt_tokens=16), 3),
        }.items():
            rates = {side: partial(measure, model) for side, model in models.items()}
            compare(f"{name}, {work}, tokens/s", run.interleave(rates, rounds), are_rates=True)


def llama_vision(run):
    files = llama_vision_files(run)
    models = {"stock": load_uncached(files, accelerate=False)}
    models |= {precision: load_uncached(files, precision=precision) for precision in ("16-bit", "int8")}
    start_table()
    for work, detail in {"four tiles": "auto", "one tile": "low"}.items():
        encode = partial(lv.Model.encode_image, image=noise(0, 1920, 1080), detail=detail)
        samples = run.interleave(
            {side: partial(seconds, partial(encode, one)) for side, one in models.items()}, 3, warm_up=0
        )
        compare(f"Llama 3.2 Vision's encoder, {work}, seconds", samples)
        run.expect(samples["stock"].median >= 2 * samples["16-bit"].median, f"{work}: twice as fast as stock")


PARTS = [encoders, language, hybrids, llama_vision]
