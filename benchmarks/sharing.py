"""Many callers at once: the server's throughput, the wait behind a large request, and two busy models."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count

import numpy as np
from PIL import Image

import llamavision as lv
from benchmarks.support.harness import row, seconds, table
from benchmarks.support.rivals import LLAMA_SERVER, chat, llama_server, question, serving
from tests.pictures import CAT, SMOLVLM, noise

MODEL = SMOLVLM
CLIENTS = 8
PROMPT = "Describe this picture."


def picture_request(number):
    # Two tiles and an overview make the smallest picture that both servers cut in the same way.
    return question(PROMPT, noise(number, 32, 16).repeat(32, 0).repeat(32, 1), "JPEG", detail=3 * 64)


def text_request(number):
    return [{"role": "user", "content": f"{str(number)[::-1]} is a number. Tell a story about it."}]


# Each has its request, the tokens of its answer, and its rounds. No two requests start alike.
WORKLOADS = {"A new picture of 3 tiles": (picture_request, 32, 3), "23 tokens of text": (text_request, 64, 5)}


def measure_rates(run, urls, make_request, rounds, fields):
    token_counts = {name: [] for name in urls}

    def rate(name, numbers):
        def ask(messages):
            usage = chat(urls[name], messages, **fields)["usage"]
            return usage["prompt_tokens"], usage["completion_tokens"]

        requests = [make_request(next(numbers)) for _ in range(CLIENTS)]
        with ThreadPoolExecutor(CLIENTS) as clients:
            return CLIENTS / seconds(lambda: token_counts[name].extend(clients.map(ask, requests)))

    for url in urls.values():
        chat(url, make_request(0), **fields)
    rates = run.interleave({name: partial(rate, name, count(1000)) for name in urls}, rounds, warm_up=0)
    # The servers' templates differ by a token around a picture. A tile more or less would be 64.
    assert np.ptp(list(token_counts.values()), axis=0).max() <= 1, "the servers did not do the same work"
    return rates


def server(run):
    with lv.load(run.model) as model:
        files, no_end = model.files, dict.fromkeys(map(str, model.end_tokens), -100)
    with ExitStack() as stack:
        ours = [sys.executable, "-m", "llamavision", "serve", "-m", run.model, "--device", "cpu"]
        urls = {"llamavision": stack.enter_context(serving(ours))}
        if LLAMA_SERVER:
            flags = "--parallel", str(CLIENTS), "--image-max-tokens", "128"
            urls["llama-server"] = stack.enter_context(llama_server(files, *flags))
        table(f"Requests a second, from {CLIENTS} clients", "Tokens out", *urls)
        for work, (make_request, n_tokens, rounds) in WORKLOADS.items():
            fields = {"max_tokens": n_tokens, "logit_bias": no_end}
            rates = measure_rates(run, urls, make_request, rounds, fields)
            row(work, n_tokens, *(f"{sample:.3f}" for sample in rates.values()))
            best = max(sample.median for sample in rates.values())
            run.expect(rates["llamavision"].median == best, "at least llama-server's rate")


def waiting(run):
    cat, changes = np.asarray(Image.open(CAT).convert("RGB").resize((1024, 1024))), count()

    def new_picture():
        """Tiles are cached one by one, so this moves the pixels of every tile."""
        return np.roll(cat, next(changes), axis=1)

    def small():
        return seconds(partial(model.generate, PROMPT, new_picture(), detail="low", max_tokens=16))

    def behind_large():
        before = model.stats.tiles_encoded
        large = model.stream(PROMPT, new_picture(), detail="high", max_tokens=16)
        time.sleep(0.1)
        waited = small()
        assert large.reply.tokens
        assert model.stats.tiles_encoded == before + 17 + 1
        return waited

    with lv.load(run.model) as model:
        alone, behind = run.interleave({"alone": small, "behind": behind_large}, rounds=5).values()
    table("Seconds for a request of one tile", "Alone", "Behind one of 17 tiles")
    row("llamavision", f"{alone:.2f}", f"{behind:.2f}")
    run.expect(behind.median <= 3 * alone.median, "at most 3 times as long behind a large request")


def two_models(run):
    sources, numbers = [run.model, run.size("smolvlm-500m", quick=run.model)], count(1000)
    with lv.load(run.model) as model:
        no_end = dict.fromkeys(map(str, model.end_tokens), -100)
    pictures, text = (workload[:2] for workload in WORKLOADS.values())
    # Each model's request, answer's tokens and number of requests, which keep both busy for about as long.
    mixes = {
        "Text": [(*text, 24), (*text, 10)],
        "Pictures": [(*pictures, 8), (*pictures, 6)],
        "Pictures for the first, text for the second": [(*pictures, 6), (*text, 12)],
    }

    def keep_busy(name, make_request, n_tokens, n_requests):
        ask = partial(chat, url, model=name, max_tokens=n_tokens, logit_bias=no_end)
        with ThreadPoolExecutor(2) as clients:
            list(
                clients.map(ask, [make_request(next(numbers)) for _ in range(run.size(n_requests, quick=1))])
            )

    def finish(mix, n_at_once):
        with ThreadPoolExecutor(n_at_once) as models:
            return seconds(lambda: list(models.map(keep_busy, "ab", *zip(*mix, strict=True))))

    command = [sys.executable, "-m", "llamavision", "serve", "--device", "cpu"]
    table("Seconds for two models' requests", "In turn", "At once", "Work at once, as a share of in turn")
    with serving([*command, "-m", sources[0], "--name", "a", "-m", sources[1], "--name", "b"]) as url:
        for name, mix in mixes.items():
            ways = {"in turn": partial(finish, mix, 1), "at once": partial(finish, mix, 2)}
            in_turn, at_once = run.interleave(ways, rounds=5).values()
            share = in_turn.median / at_once.median
            row(name, f"{in_turn:.1f}", f"{at_once:.1f}", f"{share:.0%}")
            run.expect(share >= 0.85, "together, at least 85% of the work that they do in turn")


PARTS = [server, waiting, two_models]
