"""What a crowd does to the server: 64 clients send new pictures without pause, and 4 are let in at a time.

    python benchmarks/server_overload.py

Targets: only 200s and 429s; memory in the last third within 5% of the middle third's; and /health answered
in under a tenth of the time that an answer takes.
"""

import itertools
import statistics
import sys
import time
import urllib.request
from argparse import ArgumentParser
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import numpy as np
import psutil
from harness import SMOLVLM, chat, data_url, question, seconds, serving

CLIENTS = 64


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=45)
    arguments = parser.parse_args()

    frames = (np.random.default_rng(seed).integers(0, 256, (384, 512, 3), np.uint8) for seed in range(600))
    pictures = itertools.cycle([data_url(frame, "JPEG") for frame in frames])
    times: dict[int, list[float]] = defaultdict(list)
    health, memory = [], []

    def crowd(url: str, end: float) -> None:
        while (started := time.perf_counter()) < end:
            try:
                chat(url, question("What is this?", next(pictures)), max_tokens=8)
                times[200].append(time.perf_counter() - started)
            except HTTPError as error:
                error.close()
                times[error.code].append(time.perf_counter() - started)
                time.sleep(0.25)

    command = [sys.executable, "-m", "llamavision", "serve", "-m", SMOLVLM, "--max-pending", "4"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with serving(command) as url, ThreadPoolExecutor(CLIENTS) as pool:
        (server,) = psutil.Process().children()
        end = time.perf_counter() + arguments.seconds
        clients = [pool.submit(crowd, url, end) for _ in range(CLIENTS)]
        while time.perf_counter() < end:
            health.append(seconds(lambda: direct.open(f"{url}/health").close()))
            memory.append(server.memory_info().rss / 2**20)
            time.sleep(0.1)
        for client in clients:
            client.result()

    for status, measured in sorted(times.items()):
        print(f"{status}: {len(measured)} requests, median {statistics.median(measured) * 1000:.0f} ms")
    _, middle, last = (part.max() for part in np.array_split(memory, 3))
    slow = np.percentile(health, 99)
    print(f"memory: {middle:.0f} MiB in the middle third, {last:.0f} MiB in the last")
    print(f"/health: median {statistics.median(health) * 1000:.0f} ms, 99th percentile {slow * 1000:.0f} ms")
    sys.exit(
        int(set(times) != {200, 429} or last > 1.05 * middle or slow > statistics.median(times[200]) / 10)
    )


if __name__ == "__main__":
    main()
