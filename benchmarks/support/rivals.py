"""Starts other programs to compare with. llama-server needs LLAMA_SERVER, and the libraries PEER_PYTHON."""

import base64
import io
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from PIL import Image

import llamavision as lv
from llamavision import _core

LLAMA_SERVER, PEER_PYTHON = os.environ.get("LLAMA_SERVER"), os.environ.get("PEER_PYTHON")
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def question(text: str, image: lv.ImageSource, kind: str = "PNG", **fields: object) -> list[dict]:
    """OpenAI-style messages, with the image as a data URL."""
    Image.fromarray(lv.read_image(image)).save(file := io.BytesIO(), kind)
    url = f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url, **fields}}, {"type": "text", "text": text}]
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
            while not _is_healthy(url):
                if server.poll() is not None:
                    sys.exit(f"This ended with code {server.returncode}: {' '.join(command)}")
                time.sleep(0.1)
            yield url
        finally:
            server.terminate()


def llama_server(files: lv.ModelFiles, *flags: str):
    command = [LLAMA_SERVER, "-m", str(files.model), "--mmproj", str(files.mmproj), "--host", "127.0.0.1"]
    return serving([*command, "-t", str(_core.default_threads()), "-c", "8192", "--flash-attn", "on", *flags])


@contextmanager
def peer(name: str, repo: str) -> Iterator[Callable]:
    """Runs a library of peers.py. The function that this gives sends it a request and returns its report."""
    files, script = lv.download(repo), Path(__file__).with_name("peers.py")
    command = [PEER_PYTHON, script, name, repo, files.model, str(files.mmproj), str(_core.default_threads())]
    limit = {} if "AVX512" in _core.cpu_features() else {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, env=os.environ | limit, **pipes) as process:
        if not process.stdout.readline():
            sys.exit(f"This did not start: {' '.join(map(str, command))}")

        def measure(request):
            print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield measure


def _is_healthy(url: str) -> bool:
    with suppress(OSError), _direct.open(f"{url}/health"):
        return True
    return False
