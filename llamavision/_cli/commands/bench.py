"""`llamavision bench`: the speed of each stage, on the user's own model and device."""

import statistics
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np

import llamavision as lv
from llamavision import _core
from llamavision._cli import flags, output

_PREFILL_TOKENS = 512
_PROMPT_TOKENS, _STEPS = 64, 32
_SEQUENCES = (1, 4, 8)


def add_bench_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("picture", nargs="?", help="a file or URL (default: 512x384 of noise)")
    parser.add_argument("--detail", type=flags.parse_detail, default="auto", help="as for ask")
    parser.add_argument("--rounds", type=int, default=3, help="measure this often, after a warm-up")
    parser.add_argument("--json", action="store_true", help="print every measurement as JSON")
    flags.add_model_arguments(parser)


def run_bench(arguments: Namespace) -> None:
    if arguments.rounds < 1:
        raise lv.PromptError("--rounds is 1 or more.")
    noise = np.random.default_rng(0).integers(0, 256, (384, 512, 3), np.uint8)
    image = lv.read_image(arguments.picture or noise)

    with flags.load_model(arguments, cache_bytes=0, reuse_prefix=False) as model:
        on_cpu = arguments.accelerate and "cpu" in (model.device, model.vision_device)
        setup = {
            "model": model.files.model.name,
            "device": model.device,
            "vision_device": model.vision_device,
            "threads": arguments.threads or _core.default_threads(),
            "kernels": _core.kernel_name() if on_cpu else None,
        }
        print(", ".join(f"{name} {value}" for name, value in setup.items() if value), file=sys.stderr)
        results = {}
        for name, measure in _measures(model, image, arguments.detail).items():
            values = results[name] = [measure() for _ in range(arguments.rounds + 1)][1:]
            if not arguments.json:
                spread = f"({min(values):.4g} to {max(values):.4g})"
                print(f"{name:<34}{statistics.median(values):>8.4g}  {spread}", flush=True)
    if arguments.json:
        output.print_json(setup | {"results": results})


def _measures(model: lv.Model, image: lv.ImageSource, detail: lv.Detail) -> dict[str, Callable[[], float]]:
    def first_token() -> float:
        return model.generate("What is this?", [image], detail=detail, max_tokens=1).timings.first_token

    measures: dict[str, Callable[[], float]] = {}
    if model.vision_device:
        measures["first_token_seconds"] = first_token
        measures["tile_seconds"] = lambda: tile_seconds(model, image, detail)
    measures["prefill_tokens_per_second"] = lambda: prefill_rate(
        model, min(_PREFILL_TOKENS, model.context_size)
    )
    for count in _SEQUENCES:
        if count * (_PROMPT_TOKENS + _STEPS) <= model.context_size:
            measures[f"generation_x{count}_tokens_per_second"] = partial(generation_rate, model, count)
    return measures


def tile_seconds(model: lv.Model, image: lv.ImageSource, detail: lv.Detail) -> float:
    started = time.perf_counter()
    n_tiles = model.encode_image(image, detail=detail).n_tiles
    return (time.perf_counter() - started) / n_tiles


def prefill_rate(model: lv.Model, n_tokens: int) -> float:
    with model.sequence() as sequence:
        started = time.perf_counter()
        model.decode_batch({sequence: _any_tokens(model, n_tokens, seed=0)})
        return n_tokens / (time.perf_counter() - started)


def generation_rate(model: lv.Model, n_sequences: int, prompt_tokens: int = _PROMPT_TOKENS) -> float:
    """Tokens per second over all the sequences, each with a prompt of its own."""
    with ExitStack() as stack:
        sequences = [stack.enter_context(model.sequence()) for _ in range(n_sequences)]
        logits = model.decode_batch(
            {one: _any_tokens(model, prompt_tokens, seed) for seed, one in enumerate(sequences)}
        )
        started = time.perf_counter()
        for _ in range(_STEPS):
            logits = model.decode_batch(
                {one: [int(row.argmax())] for one, row in zip(sequences, logits, strict=True)}
            )
        return n_sequences * _STEPS / (time.perf_counter() - started)


def _any_tokens(model: lv.Model, count: int, seed: int) -> list[int]:
    return list(np.random.default_rng(seed).integers(0, model.vocab_size, count).tolist())
