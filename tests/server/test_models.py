"""Several models behind one port: their names, and loading and unloading them."""

import json
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import psutil
import pytest

import llamavision as lv
from llamavision._profiles import fetch_profile
from llamavision.server import create_app, pool
from tests.server.routes import RESPONSES, error_of
from tests.server.running import (
    CHAT,
    ENDLESS,
    HELLO,
    about,
    in_process,
    picture,
    refusal,
    serve_command,
    wait_until,
)
from tests.systems import ON_WINDOWS, press_ctrl_c
from tests.tiny import build_family
from tests.tiny.files import write_pair

NAMES = ["a", "b", "c"]
SETTINGS = {"threads": 1, "context_size": 131072}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Three models of one size, whose answers differ."""
    return {
        name: write_pair(tmp_path_factory.mktemp(name), *build_family("smolvlm-fast", seed=seed))
        for seed, name in enumerate(NAMES)
    }


@pytest.fixture(scope="module")
def model_gib(files):
    profile, _ = fetch_profile({"source": files["a"], **SETTINGS})
    return profile.memory["cpu"] / 2**30


@pytest.fixture
def with_room(serve, files, model_gib):
    """`with_room(n)` serves the three models with memory for n of them."""
    models = {name: {"source": source, **SETTINGS} for name, source in files.items()}
    return lambda count: serve(models, max_memory_gib=(count + 0.5) * model_gib)


def loaded(server):
    return "".join(one["name"] for one in server.http.get("/api/ps").json()["models"])


def unload(server, name, keep_alive=0):
    return server.http.post("/api/generate", json={"model": name, "keep_alive": keep_alive})


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def own_answer(source, messages=HELLO):
    with lv.load(source, threads=1) as model:
        return model.generate(messages, max_tokens=6).text


def endless(server, name):
    """A connection whose request runs until it is closed."""
    return server.send_raw(json.dumps(ENDLESS | {"model": name, "max_tokens": 100_000}).encode())


def wait_until_used(server, name, count=1):
    wait_until(lambda: server.metric("model_requests", model=name) == count)


def test_all_are_listed_and_each_is_loaded_when_it_is_asked_for(with_room, files):
    server = with_room(3)
    assert [model.id for model in server.client().models.list()] == NAMES
    assert server.http.post("/api/show", json={"model": "b"}).json()["name"] == "b"
    assert server.http.post("/api/pull", json={"model": "b"}).json() == {"status": "success"}
    assert (loaded(server), server.http.get("/health").status_code) == ("", 200)
    expected = {name: own_answer(files[name]) for name in NAMES}
    assert len(set(expected.values())) == 3
    for count, name in enumerate(NAMES, 1):
        response = server.ask(model=f"{name.upper()}:latest", max_tokens=6)
        assert (text_of(response), response.json()["model"]) == (expected[name], name)
        assert loaded(server) == "abc"[:count]
        assert server.metric("completion_tokens_total", model=name) == 6


@pytest.mark.parametrize("route", [CHAT, RESPONSES, "/api/chat", "/api/show", "/api/pull"])
@pytest.mark.parametrize("name", ["smolvlm-256m", ""])
def test_a_name_that_is_not_listed_gets_the_list(with_room, route, name):
    response = with_room(3).http.post(route, json={"model": name, "messages": HELLO, "input": "Hello"})
    assert error_of(response, 404).endswith("This server has 'a', 'b', 'c'.")


def test_the_least_recently_used_makes_room(with_room):
    server = with_room(2)
    for name, expected in zip("abacbb", ["a", "ab", "ab", "ac", "bc", "bc"], strict=True):
        text_of(server.ask(model=name))
        assert loaded(server) == expected
    assert [server.metric("model_loads_total", model=name) for name in NAMES] == [1, 2, 1]
    assert [server.metric("model_loaded", model=name) for name in NAMES] == [0, 1, 1]


def test_memory_that_other_programs_have_taken_counts(with_room, model_gib, monkeypatch):
    server = with_room(3)
    text_of(server.ask(model="a"))
    monkeypatch.setattr(pool, "free_memory", lambda device: model_gib * 2**29)
    text_of(server.ask(model="b"))
    assert loaded(server) == "b"


def test_a_bad_request_loads_nothing(with_room):
    server = with_room(1)
    text_of(server.ask(model="a"))
    refusal(server.ask(model="b", grammar="root ::= 'a'", response_format={"type": "json_object"}), 400)
    assert loaded(server) == "a"


def test_a_model_in_use_stays_although_it_was_asked_for_first(with_room):
    server = with_room(2)
    with endless(server, "a"):
        wait_until_used(server, "a")
        for name in "bcb":
            text_of(server.ask(model=name))
            assert loaded(server) == f"a{name}"
        unloading = unload(server, "a")
        assert (unloading.json()["done_reason"], loaded(server)) == ("load", "ab")
        assert server.metric("model_requests", model="a") == 1


def test_a_request_waits_for_room_and_later_ones_cannot_keep_it_out(with_room):
    server = with_room(1)
    with ThreadPoolExecutor(1) as thread, ExitStack() as later:
        with endless(server, "a"):
            wait_until_used(server, "a")
            waiting = thread.submit(server.ask, model="b")
            wait_until(lambda: server.metric("pending_requests") == 2)
            later.enter_context(endless(server, "a"))
            wait_until(lambda: server.metric("pending_requests") == 3)
            assert (loaded(server), waiting.done()) == ("a", False)
        assert waiting.result().json()["model"] == "b"
        wait_until(lambda: server.metric("model_loads_total", model="a") == 2)


def test_two_busy_models_cannot_keep_a_third_out(with_room):
    server = with_room(2)
    with ThreadPoolExecutor(1) as thread, ExitStack() as clients:
        oldest = []
        for name, count in zip("aabb", [1, 2, 1, 2], strict=True):
            oldest.append(clients.enter_context(endless(server, name)))
            wait_until_used(server, name, count)
        text_of(server.ask(model="b"))
        waiting = thread.submit(server.ask, model="c")
        wait_until(lambda: server.metric("pending_requests") == 5)
        # "a" is to make room. As its first request ends, it becomes the model that was used last.
        oldest[0].close()
        wait_until_used(server, "a")
        clients.enter_context(endless(server, "a"))
        wait_until(lambda: server.metric("pending_requests") == 5)
        oldest[1].close()
        assert waiting.result(30).json()["model"] == "c"


def test_a_client_that_stops_waiting_for_room_holds_no_one_up(with_room):
    server = with_room(1)
    with endless(server, "a"):
        wait_until_used(server, "a")
        with endless(server, "b"):
            wait_until(lambda: server.metric("pending_requests") == 2)
        text_of(server.ask(model="a"))
    assert (loaded(server), server.metric("model_loads_total")) == ("a", 1)


def test_a_model_that_is_still_loading_for_a_client_who_left_can_be_unloaded(with_room, monkeypatch):
    server, begun, may_load, in_order = with_room(1), Event(), Event(), pool._in_order

    def held_back(work):
        begun.set()
        return in_order(lambda: may_load.wait(30) and work())

    monkeypatch.setattr(pool, "_in_order", held_back)
    with endless(server, "a"):
        assert begun.wait(30)
    wait_until(lambda: server.metric("pending_requests") == 0)
    with ThreadPoolExecutor(1) as thread:
        unloading = thread.submit(unload, server, "a")
        wait_until(lambda: unloading.done() or server.metric("pending_requests") == 1)
        may_load.set()
        assert unloading.result().json()["done_reason"] == "unload"
    wait_until(lambda: server.metric("model_loads_total") == 1)
    assert loaded(server) == ""


def test_a_model_whose_file_has_gone_fails_alone_and_comes_back(serve, files, tmp_path):
    copy = lv.ModelFiles(shutil.copy(files["b"].model, tmp_path / "b.gguf"), files["b"].mmproj)
    server = serve({"a": files["a"], "b": copy})
    away = copy.model.rename(tmp_path / "away")
    error = refusal(server.ask(model="b"), 503)
    assert (error.code, str(tmp_path) in error.message) == ("model_not_loaded", False)
    text_of(server.ask(model="a"))
    away.rename(copy.model)
    assert text_of(server.ask(model="b", max_tokens=6)) == own_answer(files["b"])


def test_the_callers_own_model_is_never_unloaded(serve, tiny, files, model_gib):
    listed = [tiny, *({"source": files[name], "name": name, **SETTINGS} for name in "ab")]
    server, own = serve(listed, max_memory_gib=1.5 * model_gib), tiny.files.model.stem
    for name in (own, "a", "b"):
        text_of(server.ask(model=name))
    unload(server, own)
    assert (loaded(server), len(tiny.generate("?", max_tokens=2).tokens)) == (f"{own}b", 2)


def test_one_models_keywords_are_not_taken_for_names(serve, files):
    server = serve({"source": files["a"], "context_size": 512, "name": "mine"})
    (card,) = server.http.get("/v1/models").json()["data"]
    assert (card["id"], card["context_size"], loaded(server)) == ("mine", 512, "mine")


def test_models_that_cannot_be_served_are_refused_at_the_start(files, tiny, model_gib):
    a = {"source": files["a"], **SETTINGS}
    for models, options, problem in [
        ([], {}, "at least one"),
        ([tiny, tiny], {}, "Two models have the name"),
        ([tiny, a], {"name": "both"}, "for a single model"),
        ([tiny, 7], {}, "not int"),
        ({7: tiny}, {}, "name is a string"),
        ([tiny, a | {"thread": 1}], {}, "keywords of llamavision.load"),
        ({"own": tiny, "a": a}, {"max_memory_gib": model_gib / 2}, "a needs about"),
    ]:
        with pytest.raises(ValueError, match=problem):
            create_app(models, **options)
    with pytest.raises(lv.Error, match="missing"):
        create_app([tiny, "missing.gguf"])


def flags_for(files, names):
    own = (["-m", files[name].model, "--mmproj", files[name].mmproj, "--name", name] for name in names)
    return [str(flag) for flags in own for flag in flags]


def test_each_m_of_the_command_has_its_own_flags(files):
    others = [*flags_for(files, "b"), "-m", str(files["c"].model), "--no-mmproj", "--context-size", "512"]
    with in_process(files["a"], "--name", "a", *others) as server:
        cards = server.http.get("/v1/models").json()["data"]
        described = [(card["id"], card["vision_device"], card["context_size"]) for card in cards]
        assert described == [("a", "cpu", 512), ("b", "cpu", 512), (files["c"].model.stem, None, 512)]
        asked = about(picture(0))
        assert text_of(server.ask(asked, model="b", max_tokens=6)) == own_answer(files["b"], asked)
        press_ctrl_c(server.process) if ON_WINDOWS else server.process.terminate()
        status = server.process.wait(60)
        assert (status, "Traceback" in server.log.read_text()) == (130 if ON_WINDOWS else 0, False)


@pytest.mark.parametrize(
    ("flags", "problem"), [(["--name", "a", "-m", "a", "-m", "b"], "after its model's -m"), ([], "--name")]
)
def test_the_command_refuses_names_that_are_unclear(files, flags, problem):
    twice = serve_command(files["a"], "-m", str(files["a"].model))
    command = [sys.executable, "-m", "llamavision", "serve", *flags] if flags else twice
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode > 0, problem in result.stderr) == (True, True), result.stderr


def post_and_read(server, route, name, messages, stream):
    """Returns the name and the text of an answer of six tokens, in either API."""
    limit = {"max_tokens": 6} if route == CHAT else {"options": {"num_predict": 6}}
    if route != CHAT:
        *images, text = messages[0]["content"]
        urls = [image["image_url"]["url"] for image in images]
        messages = [{"role": "user", "content": text["text"], "images": urls}]
    response = server.http.post(route, json={"model": name, "messages": messages, "stream": stream} | limit)
    assert response.status_code == 200, response.text
    lines = (line.removeprefix("data: ") for line in response.text.split("\n"))
    pieces = [json.loads(line) for line in lines if line.startswith("{")]
    holders = [piece["choices"][0] if route == CHAT else piece for piece in pieces]
    text = "".join((one.get("message") or one["delta"]).get("content", "") for one in holders)
    return pieces[0]["model"], text


@pytest.mark.long
@pytest.mark.usefixtures("one_malloc_arena")
def test_a_thousand_mixed_requests_with_memory_for_two_models(files, model_gib):
    questions = [about(*map(picture, range(n % 3)), text=f"What is {n}?") for n in range(6)]
    expected = {name: [own_answer(files[name], question) for question in questions] for name in NAMES}
    assert all(len(set(answers)) == 3 for answers in zip(*expected.values(), strict=True))
    limits = ["--context-size", str(SETTINGS["context_size"]), "--max-memory-gib", str(2.5 * model_gib)]

    def send(seed):
        chance = random.Random(seed)
        name, number = chance.choice(NAMES), chance.randrange(len(questions))
        if chance.random() < 0.2:
            with endless(server, name):
                time.sleep(chance.uniform(0, 0.1))
            return "left"
        route, stream = chance.choice([CHAT, "/api/chat"]), chance.random() < 0.5
        assert post_and_read(server, route, name, questions[number], stream) == (name, expected[name][number])
        assert len(loaded(server)) <= 2
        return "answered"

    def run(seeds):
        """Then unloads every model, and measures what the process holds."""
        with ThreadPoolExecutor(6) as clients:
            outcomes = Counter(clients.map(send, seeds))
        wait_until(lambda: server.metric("pending_requests") == 0)
        for name in NAMES:
            unload(server, name, "0ms")
        assert loaded(server) == ""
        process = psutil.Process(server.process.pid)
        assert [one.path for one in process.memory_maps() if one.path.endswith(".gguf")] == []
        return outcomes, process.memory_info().rss / 2**20, process.num_threads()

    with in_process(files["a"], "--name", "a", *flags_for(files, "bc"), *limits) as server:
        _, first_mib, first_threads = run(range(-100, 0))
        outcomes, last_mib, last_threads = run(range(1000))
        loads = server.metric("model_loads_total")
        assert "Traceback" not in server.log.read_text()
    print(
        outcomes,
        f"{loads:.0f} loads, from {first_mib:.1f} to {last_mib:.1f} MiB",
        first_threads,
        last_threads,
    )
    assert outcomes["left"] > 150
    assert loads > 100
    assert last_mib - first_mib < 5
    assert last_threads <= first_threads + 2
