"""What the benchmarks share. Times drift, so contestants take turns and only their ratios are compared."""

import base64
import io
import json
import os
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from PIL import Image

import llamavision as lv

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@dataclass(frozen=True)
class Sample:
    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({min(self.values):{spec}} to {max(self.values):{spec}})"


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def interleave(
    contestants: Mapping[str, Callable[[], float]], rounds: int, warm_up: int = 1
) -> dict[str, Sample]:
    """Each contestant returns its own measurement. The order reverses every round."""
    values: dict[str, list[float]] = {name: [] for name in contestants}
    for turn in range(warm_up + rounds):
        for name in reversed(values) if turn % 2 else values:
            time.sleep(0.2)  # the last contestant's threads spin for a moment
            values[name].append(contestants[name]())
    return {name: Sample(measured[warm_up:]) for name, measured in values.items()}


def data_url(image: object, kind: str = "PNG") -> str:
    file = io.BytesIO()
    Image.fromarray(lv.read_image(image)).save(file, kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def question(text: str, image_url: str) -> list[dict]:
    parts = [{"type": "image_url", "image_url": {"url": image_url}}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def chat(url: str, messages: list[dict], **fields: object) -> dict:
    """One request to an OpenAI-compatible server."""
    body = json.dumps({"model": "any", "messages": messages, "temperature": 0, **fields}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    with _direct.open(request) as response:
        return json.load(response)


@contextmanager
def serving(command: list[str]) -> Iterator[str]:
    """Runs a server that takes --port and answers /health, and gives its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(
        [*command, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while not _healthy(url):
                if server.poll() is not None:
                    sys.exit(f"This ended with code {server.returncode}: {' '.join(command)}")
                time.sleep(0.1)
            yield url
        finally:
            server.terminate()


@contextmanager
def llama_server(files: lv.ModelFiles, threads: int, *flags: str) -> Iterator[str]:
    """Upstream's server, built from the same pinned core."""
    program = os.environ.get("LLAMA_SERVER") or sys.exit("Set LLAMA_SERVER to llama-server's path.")
    command = [program, "-m", str(files.model), "--mmproj", str(files.mmproj), "--host", "127.0.0.1"]
    with serving([*command, "-t", str(threads), "-c", "8192", "--flash-attn", "on", *flags]) as url:
        yield url


_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _healthy(url: str) -> bool:
    with suppress(OSError), _direct.open(f"{url}/health"):
        return True
    return False
