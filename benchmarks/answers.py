"""The wait for an answer about a new picture, against other libraries with the same files and threads."""

import time
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count

import llamavision as lv
from benchmarks.support.harness import Sample, row, table
from benchmarks.support.peers import MAX_TOKENS
from benchmarks.support.rivals import LLAMA_SERVER, PEER_PYTHON, chat, llama_server, peer, question
from llamavision import _core
from tests.pictures import CAT, SMOLVLM

MODEL = SMOLVLM
FIRST, SECOND = "What animal is this?", "What colour is it?"
SAME_TILES, FEWEST_TILES = "New picture, 13 tiles", "New picture, fewest tiles"


def add_arguments(parser):
    parser.add_argument("--plot", help="write a bar chart to this file, with matplotlib")


def timed(answer):
    def measure(messages):
        started = time.perf_counter()
        prompt_tokens = answer(messages)
        return time.perf_counter() - started, prompt_tokens

    return measure


@contextmanager
def ours(files, detail, **settings):
    with lv.load(files, **settings) as model:
        generate = partial(model.generate, detail=detail, max_tokens=MAX_TOKENS)
        yield timed(lambda messages: generate(messages).usage.prompt_tokens)


@contextmanager
def server(files, *flags):
    with llama_server(files, *flags) as url:
        yield timed(lambda messages: chat(url, messages, max_tokens=MAX_TOKENS)["usage"]["prompt_tokens"])


def contestants(repo):
    files = lv.download(repo)
    yield SAME_TILES, "llamavision", ours(files, "high")
    yield SAME_TILES, "llamavision, 16-bit", ours(files, "high", precision="16-bit")
    yield SAME_TILES, "llamavision, accelerate=False", ours(files, "high", accelerate=False)
    yield FEWEST_TILES, "llamavision", ours(files, "auto")
    if LLAMA_SERVER:
        bf16 = lv.ModelFiles(files.model, lv.download(f"{repo}:BF16").mmproj)
        yield SAME_TILES, "llama-server", server(files)
        yield SAME_TILES, "llama-server, BF16 projector", server(bf16)
        yield FEWEST_TILES, "llama-server", server(files, "--image-max-tokens", "64")
    if PEER_PYTHON:
        for name in "llama-cpp-python", "xllamacpp", "transformers":
            yield SAME_TILES, name, peer(name, repo)
        yield FEWEST_TILES, "transformers", peer("transformers-unsplit", repo)


def answers(run):
    lengths, follow_ups = {}, {(SAME_TILES, "llamavision"): [], (SAME_TILES, "llama-server"): []}

    def turn(key, measure, edits):
        # Tiles are cached one by one, so every tile gets a changed pixel.
        pixels = lv.read_image(CAT).copy()
        pixels[::40, ::40, 0] = next(edits)
        seconds, lengths[key] = measure(question(FIRST, pixels))
        if key in follow_ups:
            follow_ups[key].append(measure(question(SECOND, pixels))[0])
        return seconds

    with ExitStack() as stack:
        turns = {
            (work, name): partial(turn, (work, name), stack.enter_context(contestant), count(0, 10))
            for work, name, contestant in contestants(run.model)
        }
        # A round takes minutes, so the median stands in for a warm-up.
        samples = run.interleave(turns, rounds=3, warm_up=0)
    samples |= {("Second question", name): Sample(one) for (_, name), one in follow_ups.items() if one}

    table("Work", "Contestant", "Prompt tokens", "Seconds", "Against llamavision")
    for (work, name), sample in sorted(samples.items(), key=lambda item: (item[0][0], item[1].median)):
        ratio = sample.median / samples[work, "llamavision"].median
        row(work, name, lengths.get((work, name), ""), f"{sample:.3g}", f"{ratio:.2f}")
    if run.plot:
        name = run.model.rpartition("/")[2]
        plot(samples, f"{name}, a new photo in 13 tiles, {_core.default_threads()} CPU threads", run.plot)


def plot(samples, title, path):
    from matplotlib import pyplot

    bars = sorted(
        ((name, sample) for (work, name), sample in samples.items() if work == SAME_TILES),
        key=lambda bar: -bar[1].median,
    )
    figure, axes = pyplot.subplots(figsize=(7.5, 0.36 * len(bars) + 1), layout="constrained")
    for name, sample in bars:
        spread = [[sample.median - min(sample.values)], [max(sample.values) - sample.median]]
        axes.barh(name, sample.median, xerr=spread, color="#e8590c" if name == "llamavision" else "#adb5bd")
        axes.annotate(f"  {sample.median:.1f} s", (max(sample.values), name), va="center")
    axes.set(title=title, xlabel="Seconds to an answer (median and range; less is better)")
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


PARTS = [answers]
