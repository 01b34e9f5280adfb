"""Real servers on loopback ports, and requests to send them."""

import base64
import io
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal

import httpx2
import openai
import pydantic
import uvicorn
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.engine import tools
from tests.pictures import noise
from tests.systems import OWN_CONSOLE, kill

CHAT = "/v1/chat/completions"
COUNT = "/v1/chat/completions/input_tokens"
HELLO = [{"role": "user", "content": "Hello"}]
# A tiny model never ends an answer, so this runs until it is stopped.
ENDLESS = {"messages": HELLO, "max_tokens": 30_000}


class Sighting(pydantic.BaseModel):
    animal: Literal["cat", "dog"]
    is_asleep: bool


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return "data:image/png;base64," + encoded(data)


def picture(seed, width=32, height=32):
    return data_url(png(noise(seed, width, height)))


def about(*urls, text="What is this?", **options):
    images = [{"type": "image_url", "image_url": {"url": url, **options}} for url in urls]
    return [{"role": "user", "content": [*images, {"type": "text", "text": text}]}]


wait_until = partial(tools.wait_until, seconds=60, interval=0.01)


def refusal(response, status):
    """The error in a response, which must have this status and OpenAI's shape."""
    assert response.status_code == status, response.text
    return openai.types.ErrorObject.model_validate(response.json()["error"], strict=True)


class Server:
    def __init__(self, url):
        self.url = url
        self.port = httpx2.URL(url).port
        self.http = httpx2.Client(base_url=url, timeout=120, trust_env=False, verify=False)

    def client(self, key="unused"):
        """The official client, checking every response against its own types."""
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key,
            max_retries=0,
            http_client=self.http,
            _strict_response_validation=True,
        )

    def ask(self, messages=HELLO, *, headers=None, **fields):
        return self.http.post(CHAT, json={"messages": messages, "max_tokens": 2} | fields, headers=headers)

    def metric(self, name, **labels):
        """The sum of the metric's samples that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == f"llamavision_{name}" and labels.items() <= s.labels.items()
        )

    def send_raw(self, body, *headers, length=None, route=CHAT):
        """A connection that has sent a request, whole or in part."""
        lines = [f"POST {route} HTTP/1.1", "Host: localhost", "Content-Type: application/json", *headers]
        head = "\r\n".join([*lines, f"Content-Length: {length or len(body)}", "", ""])
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(head.encode() + body)
        return connection


def serve_command(files, *flags):
    model = ["-m", str(files.model), "--mmproj", str(files.mmproj), "--threads", "1"]
    return [sys.executable, "-m", "llamavision", "serve", "--port", "0", *model, *flags]


@contextmanager
def in_process(files, *flags, **environment):
    """`llamavision serve`. Its `Server` also has `.process`, and `.log`, the path of its standard error."""
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w") as log:
        command, env = serve_command(files, *flags), os.environ | environment
        options = {"stdout": subprocess.PIPE, "stderr": log, "text": True, "env": env, **OWN_CONSOLE}
        with subprocess.Popen(command, **options) as process:
            try:
                address = re.search(r"http://[^/]+", process.stdout.readline())
                assert address, Path(log.name).read_text()
                server = Server(address[0])
                server.process, server.log = process, Path(log.name)
                with server.http:
                    yield server
            finally:
                if process.poll() is None:
                    kill(process)


@contextmanager
def in_thread(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            app, ws="none", log_config=None, access_log=False, timeout_graceful_shutdown=5
        )
        runner, server = uvicorn.Server(config), Server(f"http://127.0.0.1:{listener.getsockname()[1]}")
        thread = threading.Thread(target=runner.run, args=[[listener]])
        thread.start()
        try:
            with server.http:
                yield server
        finally:
            runner.should_exit = True
            thread.join()
