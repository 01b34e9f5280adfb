import logging
from contextlib import ExitStack

import pytest

import llamavision as lv
from llamavision.server import create_app
from llamavision.server.errors import log_once
from tests.scripted import CALLS
from tests.server.running import in_process, in_thread


@pytest.fixture(scope="package")
def server(tiny_files):
    """`llamavision serve` with its defaults, on a tiny model."""
    with in_process(tiny_files(), "--context-size", "4096") as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="package")
def twin(tiny_files):
    """The model that `server` has, to ask directly."""
    with lv.load(tiny_files(), threads=1, context_size=4096) as model:
        yield model


@pytest.fixture
def serve(twin, load_tiny):
    """`serve(model=twin, **options)` runs `create_app` until the test ends, and before its models close."""
    with ExitStack() as servers:
        yield lambda model=twin, **options: servers.enter_context(in_thread(create_app(model, **options)))


@pytest.fixture
def serve_all(serve, twin, embedder):
    """Like `serve`, with the embedder "vectors" beside the model, which is called "any"."""
    return lambda model=twin, **options: serve({"any": model, "vectors": embedder}, **options)


@pytest.fixture
def log(caplog):
    """What the server logs, including the lines that it logs only once."""
    log_once.cache_clear()
    caplog.set_level(logging.INFO, "llamavision.server")
    return caplog


@pytest.fixture
def caller(serve, scripted):
    """A server whose model reasons if it is asked to, writes a sentence, and then calls two tools."""
    script = ["Hm", " so.", "</think>", "\n\n", "Let me", " check.", "\n<tool_call>", *CALLS]
    return serve(scripted(script))
