import gc
import os
import signal
from contextlib import ExitStack
from functools import cache

import pytest
from PIL import Image

import llamavision as lv
from llamavision._core import default_threads
from llamavision._engine.draft_planner import PassCosts
from tests.pictures import SMOLVLM, noise
from tests.scripted import REASONED, write_scripted
from tests.tiny import build_family, write_family
from tests.tiny.files import write_pair
from tests.tiny.siglip import write_siglip

# A test with one of these marks is in a slow tier, and gets the mark `long` too.
TIERS = ["real", "browser", "packaging", "native", "fuzz", "emulated"]
FIXTURE_TIERS = {
    "smolvlm": "real",
    "smolvlm2": "real",
    "docling": "real",
    "siglip": "real",
    "install": "packaging",
}
# Each worker loads the real models for itself.
MAX_WORKERS = 8


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the slow tiers, which are marked long")
    parser.addoption("--device", default="cpu", help="where a model runs if its test names no device")
    parser.addoption("--kv-cache-type", default="f16", help="a model's KV cache, if its test names no type")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """The whole suite runs on every core. Tests that are named run in this process, unless -n is given."""
    if not config.pluginmanager.hasplugin("xdist") or hasattr(config, "workerinput"):
        return
    is_whole = config.args_source == pytest.Config.ArgsSource.TESTPATHS
    if is_whole and config.option.numprocesses is None and not config.option.usepdb:
        config.option.numprocesses = min(default_threads(), MAX_WORKERS)
    if config.option.numprocesses and config.option.dist == "no":
        config.option.dist = "worksteal"  # it keeps neighbours together, so they share their fixtures


def pytest_configure(config):
    # Most tests expect the CPU's rounding. This names it for them, and for the processes that they start.
    os.environ["LLAMAVISION_DEVICE"] = config.getoption("--device")
    lv.load.__kwdefaults__["kv_cache_type"] = config.getoption("--kv-cache-type")
    # Hundreds of tests start a Python, which without cached bytecode would compile the whole checkout.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # A background job starts with SIGINT ignored, and the tests of Ctrl-C need it.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        for fixture in FIXTURE_TIERS.keys() & item.fixturenames:
            item.add_marker(FIXTURE_TIERS[fixture])
        if any(map(item.get_closest_marker, TIERS)) and not item.get_closest_marker("smoke"):
            item.add_marker("long")
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


def pytest_collection_finish():
    # Otherwise each full collection of garbage walks through thousands of tests and all that they import.
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A real model takes every core that it may use, so each worker gives it only that worker's share."""
    worker = getattr(item.config, "workerinput", None)
    if not worker or not item.get_closest_marker("real") or not hasattr(os, "sched_setaffinity"):
        return (yield)
    cores = sorted(os.sched_getaffinity(0))
    index = int(worker["workerid"].removeprefix("gw")) % worker["workercount"]
    os.sched_setaffinity(0, cores[index :: worker["workercount"]] or cores)
    try:
        return (yield)
    finally:
        os.sched_setaffinity(0, cores)


@pytest.fixture(scope="session")
def smolvlm():
    """The real 256M model. A tile takes a good part of a second, so use a tiny model where one will do."""
    with lv.load(SMOLVLM, progress=False) as model:
        yield model


@pytest.fixture(scope="session")
def docling():
    """The real document model. A page takes a quarter of a minute."""
    with lv.load("granite-docling", progress=False) as model:
        yield model


@pytest.fixture(scope="session")
def siglip():
    """The real default embedder."""
    with lv.load_embedder(progress=False) as embedder:
        yield embedder


def write_sliding(folder, dtype):
    """Gemma 3 with no feed-forward output, for exact tests of its sliding window.

    llama.cpp looks GELU up in a 16-bit table, which now and then turns a difference of 1e-6 into one of 1e-3.
    """
    model, projector = build_family("gemma3")
    for name, tensor in model.tensors.items():
        if "post_ffw_norm" in name:
            tensor[:] = 0
    return write_pair(folder, model, projector, dtype)


@pytest.fixture(scope="session")
def tiny_files(tmp_path_factory):
    """`tiny_files(family, dtype)` gives the files of a random model with that family's geometry."""

    @cache
    def files(family, dtype):
        folder = tmp_path_factory.mktemp("tiny")
        if family == "sliding":
            return write_sliding(folder, dtype)
        return lv.ModelFiles(*write_family(family, folder, dtype=dtype))

    return lambda family="smolvlm-fast", dtype="F32": files(family, dtype)


@pytest.fixture
def load_tiny(tiny_files):
    """`load_tiny(family, dtype=..., **options)` gives a model that is closed after the test."""
    models = []

    def load(family="smolvlm-fast", *, dtype="F32", **options):
        models.append(lv.load(tiny_files(family, dtype), **{"threads": 1} | options))
        return models[-1]

    yield load
    for model in models:
        model.close()


@pytest.fixture(scope="session")
def tiny_embedder_file(tmp_path_factory):
    """`tiny_embedder_file(quant, seed)` gives the converted file of a random SigLIP."""

    @cache
    def file(quant="F32", seed=0):
        folder = tmp_path_factory.mktemp("siglip")
        return lv.convert(write_siglip(folder / "tiny", seed), folder, quant=quant, progress=False).model

    return file


@pytest.fixture
def load_tiny_embedder(tiny_embedder_file):
    with ExitStack() as embedders:

        def load(quant="F32", *, seed=0, **options):
            loaded = lv.load_embedder(tiny_embedder_file(quant, seed), **{"threads": 1} | options)
            return embedders.enter_context(loaded)

        yield load


@pytest.fixture
def embedder(load_tiny_embedder):
    return load_tiny_embedder()


@pytest.fixture
def untimed(monkeypatch):
    """Drafts' lengths do not depend on how long passes take, and so are the same on every run."""
    monkeypatch.setattr(PassCosts, "_learn", lambda *_: None)


@pytest.fixture
def tiny(load_tiny):
    return load_tiny()


@pytest.fixture
def scripted(tmp_path_factory):
    """`scripted(script, ...)` gives a model of `write_scripted`. By default it reasons, and then answers."""
    with ExitStack() as models:

        def load(script=REASONED, *detours, **options):
            files = write_scripted(tmp_path_factory.mktemp("scripted"), script, *detours, **options)
            return models.enter_context(lv.load(files, threads=1))

        yield load


@pytest.fixture
def fill(tmp_path):
    """`fill(*names)` gives a folder with a different picture under each name."""

    def fill(*names):
        for seed, name in enumerate(names):
            path = tmp_path / "photos" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(noise(seed)).save(path, "PNG")
        return tmp_path / "photos"

    return fill


@pytest.fixture
def one_malloc_arena(monkeypatch):
    """Makes the memory use of the test's child processes repeatable.

    By default glibc gives threads separate heaps, called arenas. The amount of freed memory that those keep
    varies from run to run.
    """
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")


@pytest.fixture
def set_available(monkeypatch):
    def set_available(n_bytes):
        for module in ("_core", "_core.context"):
            monkeypatch.setattr(f"llamavision.{module}.available_memory", lambda _: n_bytes)

    return set_available
