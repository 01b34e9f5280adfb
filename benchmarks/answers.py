"""The wait for an answer about a new picture: llamavision against its peers, on the same files and threads.

Needs LLAMA_SERVER, and a Python with the peer libraries: PEER_PYTHON, or this one. See docs/speed.md.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path

from harness import SMOLVLM, Sample, chat, data_url, interleave, llama_server, question
from peers import MAX_TOKENS

import llamavision as lv
from llamavision import _core

HERE = Path(__file__).parent
PHOTO = lv.read_image(HERE.parent / "examples" / "photos" / "cat.png")
FIRST, SECOND = "What animal is this?", "What colour is it?"
SAME_TILES, FEWEST_TILES, SECOND_QUESTION = (
    "New picture, 13 tiles",
    "New picture, fewest tiles",
    "Second question",
)


def timed(answer):
    def measure(messages):
        started = time.perf_counter()
        prompt_tokens = answer(messages)
        return time.perf_counter() - started, prompt_tokens

    return measure


@contextmanager
def ours(files, threads, detail, **options):
    with lv.load(files, threads=threads, **options) as model:
        yield timed(
            lambda messages: (
                model.generate(messages, detail=detail, max_tokens=MAX_TOKENS).usage.prompt_tokens
            )
        )


@contextmanager
def server(files, threads, *flags):
    with llama_server(files, threads, *flags) as url:
        yield timed(lambda messages: chat(url, messages, max_tokens=MAX_TOKENS)["usage"]["prompt_tokens"])


@contextmanager
def peer(name, repo, files, threads):
    python = os.environ.get("PEER_PYTHON", sys.executable)
    command = [python, HERE / "peers.py", name, repo, files.model, files.mmproj, str(threads)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as process:
        if not process.stdout.readline():
            sys.exit(f"This did not start: {' '.join(map(str, command))}")

        def measure(messages):
            print(json.dumps(messages), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield measure


def contestants(repo, threads):
    files = lv.download(repo)
    bf16 = lv.ModelFiles(files.model, lv.download(f"{repo}:BF16").mmproj)
    return {
        (SAME_TILES, "llamavision"): ours(files, threads, "high"),
        (SAME_TILES, "llamavision, 16-bit"): ours(files, threads, "high", precision="16-bit"),
        (SAME_TILES, "llamavision, accelerate=False"): ours(files, threads, "high", accelerate=False),
        (SAME_TILES, "llama-server"): server(files, threads),
        (SAME_TILES, "llama-server, BF16 projector"): server(bf16, threads),
        (SAME_TILES, "llama-cpp-python"): peer("llama-cpp-python", repo, files, threads),
        (SAME_TILES, "xllamacpp"): peer("xllamacpp", repo, files, threads),
        (SAME_TILES, "transformers"): peer("transformers", repo, files, threads),
        (FEWEST_TILES, "llamavision"): ours(files, threads, "auto"),
        (FEWEST_TILES, "llama-server"): server(files, threads, "--image-max-tokens", "64"),
        (FEWEST_TILES, "transformers"): peer("transformers-unsplit", repo, files, threads),
    }


def run(repo, threads, rounds, names):
    lengths, follow_ups = {}, {(SAME_TILES, "llamavision"): [], (SAME_TILES, "llama-server"): []}

    def turn(key, measure, edits):
        # One changed pixel defeats every cache.
        pixels = PHOTO.copy()
        pixels[0, 0, 0] = next(edits)
        url = data_url(pixels)
        seconds, lengths[key] = measure(question(FIRST, url))
        if key in follow_ups:
            follow_ups[key].append(measure(question(SECOND, url))[0])
        return seconds

    with ExitStack() as stack:
        turns = {
            key: partial(turn, key, stack.enter_context(contestant), count())
            for key, contestant in contestants(repo, threads).items()
            if not names or key[1] in ("llamavision", *names)
        }
        # A round takes minutes, so the median stands in for a warm-up.
        samples = interleave(turns, rounds, warm_up=0)
    samples |= {(SECOND_QUESTION, name): Sample(values) for (_, name), values in follow_ups.items() if values}
    return samples, lengths


def plot(samples, title, path):
    from matplotlib import pyplot

    bars = sorted(
        ((name, sample) for (work, name), sample in samples.items() if work == SAME_TILES),
        key=lambda bar: -bar[1].median,
    )
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7.5, 0.36 * len(bars) + 1), layout="constrained")
    for name, sample in bars:
        spread = [[sample.median - min(sample.values)], [max(sample.values) - sample.median]]
        axes.barh(name, sample.median, xerr=spread, color="#e8590c" if name == "llamavision" else "#adb5bd")
        axes.annotate(f"  {sample.median:.1f} s", (max(sample.values), name), va="center")
    axes.set(title=title, xlabel="Seconds to an answer (median and range; less is better)")
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Date": None} if path.endswith(".svg") else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these contestants, beside llamavision")
    parser.add_argument("-m", "--model", default=SMOLVLM)
    parser.add_argument("--threads", type=int, default=_core.default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", help="write the bar chart to this file")
    arguments = parser.parse_args()

    samples, lengths = run(arguments.model, arguments.threads, arguments.rounds, arguments.names)
    print("| Work | Contestant | Prompt tokens | Seconds | Against llamavision |\n|---|---|---|---|---|")
    for (work, name), sample in samples.items():
        ratio = sample.median / samples[work, "llamavision"].median
        print(f"| {work} | {name} | {lengths.get((work, name), '')} | {sample:.3g} | {ratio:.2f} |")
    if arguments.plot:
        model = arguments.model.rpartition("/")[2]
        plot(samples, f"{model}, a new photo in 13 tiles, {arguments.threads} CPU threads", arguments.plot)


if __name__ == "__main__":
    main()
