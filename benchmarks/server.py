"""Requests a second from 8 clients: `llamavision serve` against llama-server with 8 slots.

    LLAMA_SERVER=path/to/llama-server python benchmarks/server.py pictures

Both get the same files, threads and requests, and must count the same tokens. No request shares a picture or
the start of its text with another, so no cache helps. Target: a ratio of 1 or more.
"""

import itertools
import sys
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from harness import SMOLVLM, chat, data_url, interleave, llama_server, question, seconds, serving

import llamavision as lv

CLIENTS = 8


def picture_request(number: int) -> list[dict]:
    # Two tiles and an overview: the smallest picture that both servers cut in the same way.
    pixels = np.random.default_rng(number).integers(0, 256, (16, 32, 3), np.uint8).repeat(32, 0).repeat(32, 1)
    messages = question("Describe this picture.", data_url(pixels, "JPEG"))
    messages[0]["content"][0]["image_url"]["detail"] = 3 * 64
    return messages


def text_request(number: int) -> list[dict]:
    return [{"role": "user", "content": f"{str(number)[::-1]} is a number. Tell a story about it."}]


# The request, and the tokens in its answer.
WORKLOADS = {"pictures": (picture_request, 32), "text": (text_request, 64)}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=CLIENTS, help="in each round")
    arguments = parser.parse_args()

    make, n_tokens = WORKLOADS[arguments.workload]
    files = lv.download(SMOLVLM)
    with lv.load(files) as model:
        fields = {"max_tokens": n_tokens, "logit_bias": dict.fromkeys(map(str, model.end_tokens), -100)}
    counts: dict[str, list[tuple[int, int]]] = {}

    def rate(name: str, url: str, numbers: itertools.count) -> float:
        def ask(messages: list[dict]) -> tuple[int, int]:
            usage = chat(url, messages, **fields)["usage"]
            return usage["prompt_tokens"], usage["completion_tokens"]

        requests = [make(next(numbers)) for _ in range(arguments.requests)]
        with ThreadPoolExecutor(CLIENTS) as clients:
            return len(requests) / seconds(
                lambda: counts.setdefault(name, []).extend(clients.map(ask, requests))
            )

    ours = [sys.executable, "-m", "llamavision", "serve", "-m", SMOLVLM, "--device", "cpu"]
    theirs = ["--parallel", str(CLIENTS), "--image-max-tokens", "128"]
    with (
        serving([*ours, "--threads", str(arguments.threads)]) as our_url,
        llama_server(files, arguments.threads, *theirs) as their_url,
    ):
        urls = {"llamavision": our_url, "llama-server": their_url}
        for url in urls.values():
            chat(url, make(0), **fields)
        contestants = {name: partial(rate, name, url, itertools.count(1000)) for name, url in urls.items()}
        rates = interleave(contestants, arguments.rounds, warm_up=0)

    for name, sample in rates.items():
        print(f"{name:13} {sample:.3f} requests a second; {counts[name][0]} tokens in and out")
    # Their templates differ by a token around a picture; a tile more or less would be 64.
    if np.abs(np.subtract(*counts.values())).max() > 1:
        sys.exit("The servers' token counts differ, so they did not do the same work.")
    ratio = rates["llamavision"].median / rates["llama-server"].median
    print(f"ratio {ratio:.2f} (target: 1 or more)")
    sys.exit(ratio < 1)


if __name__ == "__main__":
    main()
