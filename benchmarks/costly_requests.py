"""Whether costly requests end on time and spare the others, under a cap of 4 GB. It needs Linux.

    python -m benchmarks.costly_requests

Targets: each ends in an answer or a typed error within a second of its deadline; another caller's tokens
never pause for a second; and `close()` and SIGTERM still end the model and the server.
"""

import random
import resource
import signal
import sys
import threading
import time
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial

import psutil

import llamavision as lv
from benchmarks.harness import SMOLVLM, chat, seconds, serving
from tests.generation.costly_constraints import KNOWN, random_constraint

CAP_BYTES = 4_000_000_000
AT_ONCE = 4


@contextmanager
def another_caller(model: lv.Model) -> Iterator[list[float]]:
    """Gives the seconds between its tokens, across the starts of its answers too."""
    pauses, done = [], threading.Event()

    def read() -> None:
        last = time.perf_counter()
        while not done.is_set():
            for _ in model.stream("Count to a hundred.", max_tokens=64):
                pauses.append(-last + (last := time.perf_counter()))

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        try:
            yield pauses
        finally:
            done.set()
            reading.result()


def outcome(request: Callable[..., object], timeout: float) -> tuple[str, float]:
    """How it ended, and how long after its deadline. An error that is not ours ends the benchmark."""
    started = time.perf_counter()
    try:
        request(timeout=timeout)
        name = "answer"
    except lv.Error as error:
        name = type(error).__name__
    return name, time.perf_counter() - started - timeout


def run(
    model: lv.Model, name: str, makers: list[Callable[[], Callable[..., object]]], timeout: float
) -> bool:
    with another_caller(model) as pauses, ThreadPoolExecutor(AT_ONCE) as pool:
        outcomes = list(pool.map(lambda make: outcome(make(), timeout), makers))
    late, counts = max(late for _, late in outcomes), dict(Counter(name for name, _ in outcomes))
    print(
        f"{name}: {counts}; latest {late:+.2f} s from its deadline; longest pause {max(pauses):.2f} s",
        flush=True,
    )
    return late < 1 and max(pauses) < 1


def check_library(n_random: int, timeout: float) -> list[bool]:
    with lv.load(SMOLVLM, progress=False) as model:
        ask = partial(model.generate, "Say something.", max_tokens=32)

        def ask_at_random(seed: int) -> Callable[..., object]:
            return partial(ask, temperature=1, seed=seed, **random_constraint(random.Random(seed)))

        messages = [{"role": role, "content": "Hi"} for role in ["user", "assistant"] * 20_000]
        known = {name: partial(ask, **constraint) for name, constraint in KNOWN.items()} | {
            "repeats of nothing, reserving the context": partial(
                ask, **KNOWN["repeats of nothing"], max_tokens=model.context_size
            ),
            "40,000 messages": partial(model.generate, messages),
        }
        passed = [run(model, name, [lambda one=one: one] * AT_ONCE, 10) for name, one in known.items()]
        # The deadline is long enough for them to be scored.
        choose = partial(model.choose, "Which?", options=[f"item {n}" for n in range(3000)])
        passed.append(run(model, "3,000 options", [lambda: choose] * AT_ONCE, 40))
        passed.append(
            run(model, "random", [partial(ask_at_random, seed) for seed in range(n_random)], timeout)
        )

        with ThreadPoolExecutor(len(KNOWN)) as pool:
            running = [pool.submit(ask, **constraint) for constraint in KNOWN.values()]
            time.sleep(1)
            n_running = sum(not one.done() for one in running)
            closing = seconds(lambda: (model.close(), wait(running)))
    left = psutil.Process().children(recursive=True)
    print(f"close() with {n_running} running: {closing:.2f} s, and {len(left)} processes left")
    return [*passed, n_running > 0 and closing < 1 and not left]


def check_server() -> bool:
    schemas = [constraint["schema"] for constraint in KNOWN.values() if "schema" in constraint]
    fields = [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": one}}}
        for one in schemas
    ]
    hello = [{"role": "user", "content": "Say something."}]
    command = [sys.executable, "-m", "llamavision", "serve", "-m", SMOLVLM]
    with serving(command) as url, ThreadPoolExecutor(AT_ONCE * len(fields)) as pool:
        (server,) = psutil.Process().children()
        running = [pool.submit(chat, url, hello, **one) for one in fields * AT_ONCE]
        time.sleep(1)
        answering = seconds(partial(chat, url, hello, max_tokens=8))
        n_running, family = sum(not one.done() for one in running), [server, *server.children(recursive=True)]
        server.send_signal(signal.SIGTERM)
        started, (_, left) = time.perf_counter(), psutil.wait_procs(family, 30)
        with suppress(psutil.Error):
            left = [one for one in left if one.status() != psutil.STATUS_ZOMBIE]
    statuses = dict(Counter(getattr(one.exception(), "code", one.exception() or 200) for one in running))
    print(
        f"Server with {n_running} running: another answer in {answering:.2f} s; "
        f"gone {time.perf_counter() - started:.1f} s after SIGTERM; statuses {statuses}"
    )
    return n_running > 0 and not left


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--random", type=int, default=2000, help="how many random constraints")
    parser.add_argument("--timeout", type=float, default=2, help="the deadline of each random one")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
    sys.exit(not all([*check_library(arguments.random, arguments.timeout), check_server()]))


if __name__ == "__main__":
    main()
