"""What speculative decoding gains on real pages, and what it loses where there is nothing to gain.

    python -m benchmarks.drafts rows|useless|answers
    python -m benchmarks.drafts pages FOLDER    # with LLAMA_SERVER set, against that too

FOLDER is as for `benchmarks.documents`.
"""

import argparse
import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import mean, median

import numpy as np

import llamavision as lv
from benchmarks.documents import real_pages
from benchmarks.harness import SMOLVLM, chat, data_url, interleave, llama_server, question, seconds
from llamavision import _core
from llamavision._tasks.parse.doctags import read_doctags
from llamavision._tasks.parse.parser import FramedPage
from tests.documents.samples import PROSE
from tests.documents.similarity import word_similarity
from tests.pictures import CAT, COFFEE, ROCKET

PAGES_AT_ONCE = 4  # as `parse` takes in the default context


def rows(_):
    model = lv.load("granite-docling", mmproj=False)
    with model.sequence() as sequence:
        model.decode_batch({sequence: range(1000, 2200)})

        def one_pass(n_rows):
            taken = seconds(lambda: model.decode_batch({sequence: range(n_rows)}, all_logits=True))
            sequence.truncate(1200)
            return 1000 * taken

        def passes(n_rows):
            return median(one_pass(n_rows) for _ in range(15))

        samples = interleave({n: partial(passes, n) for n in (1, 2, 4, 8, 16)}, rounds=15)
    for n_rows, sample in samples.items():
        print(f"{n_rows} rows: {sample:.1f} ms, {sample.median / samples[1].median:.2f} times one")


def compare_generation(work, contestants, rounds):
    """Each round's own ratio, as times drift between rounds."""
    plain, *others = (samples := interleave(contestants, rounds)).values()
    for name, sample in zip(list(samples)[1:], others, strict=True):
        ratios = [before / after for before, after in zip(plain.values, sample.values, strict=True)]
        print(f"{work}, {name}: {median(ratios):.3f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})")


def useless(_):
    """The penalty keeps the model from repeating itself, which drafts would gain from."""
    plain, drafting = (lv.load(SMOLVLM, speculate=one) for one in (False, True))
    no_end = dict.fromkeys(plain.end_tokens, -np.inf)
    for max_tokens, rounds in (16, 151), (128, 15):
        options = {"max_tokens": max_tokens, "repeat_penalty": 1.5, "logit_bias": no_end, "detail": "low"}

        def generate(model, prediction=None, options=options):
            ask = partial(model.generate, "Describe it.", prediction=prediction, **options)
            return sum(ask(picture).timings.generate for picture in (CAT, COFFEE, ROCKET))

        contestants = {
            "off": partial(generate, plain),
            "no prediction": partial(generate, drafting),
            "a useless one": partial(generate, drafting, PROSE * 20),
        }
        compare_generation(f"{max_tokens} tokens", contestants, rounds)


def answers(_):
    fields = {"main_subject": {"type": "string", "maxLength": 20}, "is_outdoors": {"type": "boolean"}}
    fields |= {"number_of_people": {"enum": [0, 1, 2]}, "dominant_colour": {"enum": ["red", "blue", "brown"]}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    frames = [np.roll(lv.read_image(CAT), 3 * step, axis=1) for step in range(6)]

    def describe(model, **options):
        ask = partial(model.generate, "Describe it.", detail="low", max_tokens=128, **options)
        return sum(ask(picture).timings.generate for picture in (CAT, COFFEE, ROCKET))

    def watch(model):
        seen = model.watch(frames, "What is in the picture?", reuse=False, max_tokens=32)
        return sum(one.reply.timings.generate for one in seen)

    models = {"off": lv.load(SMOLVLM, speculate=False), "drafts": lv.load(SMOLVLM)}
    for name, work in {
        "Prose": describe,
        "A schema": partial(describe, schema=schema),
        "watch": watch,
    }.items():
        compare_generation(name, {key: partial(work, model) for key, model in models.items()}, 9)


def parse_with(model, group):
    """Gives each page's DocTags, and the seconds of each stage."""
    replies = [page.reply for page in model.parse(group)]
    stages = ["encode", "prefill", "generate"] if len(group) == 1 else ["encode"]
    totals = {name: sum(getattr(reply.timings, name) for reply in replies) for name in stages}
    for name in "prompt_tokens", "completion_tokens", "draft_tokens", "accepted_draft_tokens":
        totals[name] = sum(getattr(reply.usage, name) for reply in replies)
    return [reply.text for reply in replies], totals


def parse_with_server(url, requests, group):
    with ThreadPoolExecutor(PAGES_AT_ONCE) as pool:
        ask = partial(chat, url, max_tokens=2000, cache_prompt=False)
        results = list(pool.map(ask, [requests[page] for page in group]))
    totals = {
        name: sum(one["usage"][name] for one in results) for name in ("prompt_tokens", "completion_tokens")
    }
    if len(group) == 1:
        totals["generate"] = results[0]["timings"]["predicted_ms"] / 1000
    return [one["choices"][0]["message"]["content"] for one in results], totals


def server_request(model, page):
    """The very picture that `parse` shows the model, so that both cut the same tiles."""
    encoder = model._pipeline.builder.encoder
    task = encoder.family.page_task
    return question(task.prompt, data_url(encoder.read(FramedPage(page, task), task.detail).pixels))


def accuracy(doctags, page):
    blocks = read_doctags(doctags)[1]
    return word_similarity(" ".join(block.text for block in blocks), page.text.replace("-\n", ""))


def pages(arguments):
    document = list(real_pages(arguments.folder, arguments.numbers))
    for title, groups in {"One by one": [[page] for page in document], "Together": [document]}.items():
        with ExitStack() as stack:
            off, on = (
                stack.enter_context(lv.load("granite-docling", speculate=one)) for one in (False, True)
            )
            contestants = {"speculate=False": partial(parse_with, off), "drafts": partial(parse_with, on)}
            if "LLAMA_SERVER" in os.environ:
                flags = "--special", "--parallel", str(PAGES_AT_ONCE), "--kv-unified", "--cache-ram", "0"
                url = stack.enter_context(llama_server(on.files, _core.default_threads(), *flags))
                requests = {page: server_request(on, page) for page in document}
                contestants["llama-server"] = partial(parse_with_server, url, requests)
            print(f"{title}, for each page:")
            take_turns(contestants, groups)


def take_turns(contestants, groups):
    totals, answers = defaultdict(lambda: defaultdict(float)), defaultdict(list)
    for turn, group in enumerate(groups):
        for name in reversed(contestants) if turn % 2 else contestants:

            def run(name=name, group=group):
                texts, figures = contestants[name](group)
                answers[name] += texts
                for key, value in figures.items():
                    totals[name][key] += value

            totals[name]["seconds"] += seconds(run)
    every_page = [page for group in groups for page in group]
    for name in contestants:
        figures = ", ".join(f"{key} {value / len(every_page):.2f}" for key, value in totals[name].items())
        n_same = sum(ours == theirs for ours, theirs in zip(answers["drafts"], answers[name], strict=True))
        score = mean(map(accuracy, answers[name], every_page))
        print(f"  {name}: {figures}; accuracy {score:.3f}; {n_same} answers as with drafts", flush=True)


def main():
    benchmarks = {one.__name__: one for one in (rows, useless, answers, pages)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=benchmarks)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--numbers", type=int, nargs="+", default=[40, 60], help="the pages of each manual")
    arguments = parser.parse_args()
    print(f"The {_core.kernel_name()} kernels")
    benchmarks[arguments.what](arguments)


if __name__ == "__main__":
    main()
