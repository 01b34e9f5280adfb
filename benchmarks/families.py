"""Qwen's and Gemma's shapes with our kernels against the stock ones, on random weights. See docs/speed.md.

    python -m benchmarks.families FOLDER

The models, about 4 GB, are written to the folder and used again. --avx2 is as for `stages`.
"""

import argparse
from functools import partial
from pathlib import Path

from benchmarks.full_width import ENCODERS, encoder_files, language_files
from benchmarks.harness import seconds
from benchmarks.kernel_harness import (
    PEAK,
    compare,
    encoder_peaks,
    limit_to_avx2,
    load,
    peak_gops,
    start_table,
)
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


def count_weights(path, *prefixes):
    tensors = read_header(path).tensors.items()
    return sum(
        one.shape[0] * one.shape[1]
        for name, one in tensors
        if len(one.shape) == 2 and name.startswith(prefixes)
    )


def compare_encoder(name, folder, rounds):
    files, (width, height, n_patches, n_tokens) = encoder_files(name, folder), PICTURES[name]
    picture = noise(0, width, height)

    def encode(model):
        assert len(model.encode_image(picture, detail=n_tokens).embeddings) == n_tokens

    options = {
        "stock": {"accelerate": False},
        "16-bit": {"precision": "16-bit"},
        "int8": {"precision": "int8"},
    }
    contestants = {
        side: partial(seconds, partial(encode, load(files, **one))) for side, one in options.items()
    }

    _, channels, _, n_layers, settings = ENCODERS[name]
    n_full = n_layers // settings.get("n_wa_pattern", 1)
    attention = 4 * channels * n_patches * (n_full * n_patches + (n_layers - n_full) * WINDOW_PATCHES)
    matmul = 2 * n_patches * count_weights(files.mmproj, "v.blk")
    matmul += 2 * n_tokens * count_weights(files.mmproj, "mm.", "v.deepstack")
    compare(f"{name}'s encoder, seconds", contestants | encoder_peaks(matmul / 1e9, attention / 1e9), rounds)


def compare_language(quant, folder, rounds):
    files = language_files(quant, folder)
    models = {"stock": load(files, accelerate=False), "llamavision": load(files)}
    works = {"one sequence": (partial(generation_rate, n_sequences=1), ("blk", "token_embd"))}
    if quant == "Q4_K_M":
        works["8 sequences"] = (partial(generation_rate, n_sequences=8), ("blk", "token_embd"))
        works["prefill of 768"] = (partial(prefill_rate, n_tokens=768), ("blk",))
    for work, (measure, used) in works.items():
        gop = 2 * count_weights(files.model, *used) / 1e9
        rates = {name: partial(measure, model) for name, model in models.items()}
        rates[PEAK] = lambda gop=gop: peak_gops(8) / gop
        # These rounds are short, and so noisier.
        compare(f"{quant}, {work}, tokens/s", rates, 7 * rounds, are_rates=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*ENCODERS, *QUANTS], default=[*ENCODERS, *QUANTS])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--avx2", action="store_true")
    arguments = parser.parse_args()
    if arguments.avx2:
        limit_to_avx2()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    start_table()
    for name in arguments.only:
        (compare_encoder if name in ENCODERS else compare_language)(name, arguments.folder, arguments.rounds)


if __name__ == "__main__":
    main()
