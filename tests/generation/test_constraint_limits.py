"""A costly constraint is refused or stopped, and never takes the model or the process with it."""

import asyncio
import gc
import random
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
import pytest

import llamavision as lv
from tests.cases import long, mostly_long
from tests.engine.tools import (
    MEMORY_KINDS,
    assert_fresh,
    assert_idle,
    descendants,
    has_ended,
    paused,
    run_python,
    wait_until,
)
from tests.generation.costly_constraints import ENDLESS, KNOWN, pattern_properties, random_constraint
from tests.pictures import noise
from tests.store.samples import write_shards
from tests.systems import only_linux_has

needs_workers = only_linux_has("forked workers with a limit on their address space")
DIGITS = "[0-9]{3}"
OTHER_MODELS = set()  # their processes


def helpers():
    """The fork server, and then its workers."""
    return [child for child in descendants("_workers") if child not in OTHER_MODELS]


@pytest.fixture(autouse=True)
def ignore_other_models():
    OTHER_MODELS.update(helpers())


def assert_constrains(model):
    assert re.fullmatch(DIGITS, model.generate("?", regex=DIGITS).text)


def doubled(times):
    schema = {"type": "null"}
    for _ in range(times):
        schema = {"anyOf": [schema, schema]}
    return schema


@pytest.mark.parametrize(
    ("constraint", "limit"),
    [
        ({"regex": "a" * 2_000_001}, "2,000,000 characters"),
        ({"grammar": "#" * 2_000_001}, "2,000,000 characters"),
        ({"schema": {"const": "a" * 2_000_001}}, "2,000,000 characters"),
        ({"schema": doubled(60)}, "2,000,000 characters"),
        ({"schema": {"type": "array", "items": pattern_properties(301)}}, "the limit is 300"),
    ],
    ids=["regex", "grammar", "schema", "shared parts", "patternProperties"],
)
def test_what_is_past_a_limit_is_refused_before_it_is_compiled(tiny, constraint, limit):
    with pytest.raises(lv.PromptError, match=limit):
        tiny.stream("?", **constraint)
    assert not helpers()


def test_large_constraints_of_real_use_still_work(tiny):
    words = [f"word number {n}" for n in range(5000)]
    assert tiny.generate("?", schema={"enum": words}).parsed in words
    assert tiny.generate("?", regex="|".join(words)).text in words
    assert tiny.generate("?", grammar="root ::= " + " | ".join(f'"{word}"' for word in words)).text in words
    assert tiny.generate("?", schema=pattern_properties(30), max_tokens=5).text.startswith("{")


@needs_workers
def test_running_out_of_memory_fails_only_that_request(tiny, capfd):
    with pytest.raises(lv.PromptError, match=r"too costly to enforce.*512 MiB"):
        tiny.generate("?", **KNOWN["optional letters"], logit_bias={ord("a"): 50})
    assert_constrains(tiny)
    assert capfd.readouterr() == ("", "")


@needs_workers
@pytest.mark.parametrize(
    "constraint",
    [long(ENDLESS), KNOWN["hidden left recursion"]],
    ids=["repeats of nothing", "hidden left recursion"],
)
def test_an_endless_grammar_ends_with_no_timeout(tiny, constraint):
    with pytest.raises(lv.PromptError, match="too costly to enforce"):
        tiny.generate("?", **constraint, logit_bias={ord("a"): 50, ord(" "): 40})
    assert_constrains(tiny)


@needs_workers
@pytest.mark.parametrize("ending", ["deadline", "cancel", "close"])
def test_an_endless_grammar_holds_up_no_one_and_stops_with_its_request(load_tiny, ending):
    tiny = load_tiny(context_size=512)

    async def main():
        # It reserves the whole context.
        timeout = 3 if ending == "deadline" else None
        stuck = tiny.stream("?", **ENDLESS, max_tokens=10**6, timeout=timeout)
        wait_until(lambda: any(worker.nice() == 19 for worker in helpers()[1:]), interval=0.02)
        assert len((await tiny.stream("Hi", max_tokens=20)).tokens) == 20
        assert tiny.stats.pending == 1
        if ending == "cancel":
            stuck.close()
            assert (await stuck).finish_reason == "cancelled"
            return
        if ending == "close":
            tiny.close()
        with pytest.raises(lv.ModelError if ending == "close" else lv.DeadlineError):
            await stuck

    assert_constrains(tiny)
    wait_until(lambda: len(helpers()) == 1)
    asyncio.run(main())
    wait_until(lambda: len(helpers()) == (ending != "close"), seconds=10)


@needs_workers
@pytest.mark.parametrize("family", mostly_long(MEMORY_KINDS, quick=["smolvlm-fast", "hybrid"]))
@pytest.mark.parametrize("reuse_prefix", [True, False])
def test_a_request_that_made_room_for_another_goes_on_where_it_was(load_tiny, family, reuse_prefix):
    model = load_tiny(family, reuse_prefix=reuse_prefix, cache_bytes=0, context_size=512)
    prompt = model.prepare("What?", noise(0), detail="low")
    with paused(model):
        slow = model.stream(prompt, regex="[a-z]{40}", max_tokens=10**6, logprobs=2)
        worker, generation = helpers()[1], slow._generation
        slow._handle.job.listeners.append(lambda: len(generation.logprobs) == 3 and worker.suspend())
    assert model.generate("Hi", max_tokens=3).finish_reason == "length"
    assert model.stats.pending == 1
    worker.resume()
    assert re.fullmatch("[a-z]{40}", slow.reply.text)
    assert slow.reply.usage.cached_tokens == 0
    assert_fresh(model, prompt, slow.reply)


@needs_workers
def test_workers_and_their_files_go_with_their_requests(tiny):
    assert_constrains(tiny)
    assert_idle(tiny)
    gc.collect()
    n_files = psutil.Process().num_fds()
    requests = ["?", ("?", b"no picture")] * 20
    kept = [tiny.generate_batch(requests, regex=regex, return_exceptions=True) for regex in (DIGITS, "(")]
    assert [set(map(type, results)) for results in kept] == [{lv.Reply, lv.ImageError}, {lv.PromptError}]
    wait_until(lambda: len(helpers()) == 1 and psutil.Process().num_fds() <= n_files, seconds=20)
    wait_until(lambda: not helpers()[0].children(), seconds=20)


@needs_workers
def test_a_queue_of_constrained_requests_holds_few_workers(tiny):
    with paused(tiny):
        streams = [tiny.stream("?", regex=f"{number}!") for number in range(80)]
        wait_until(lambda: len(helpers()) == 1 + 32, seconds=20)
    assert [stream.reply.text for stream in streams] == [f"{number}!" for number in range(80)]


@needs_workers
def test_a_fork_server_that_was_killed_is_started_again(tiny):
    assert_constrains(tiny)
    (server := helpers()[0]).send_signal(signal.SIGKILL)
    wait_until(lambda: server.status() == psutil.STATUS_ZOMBIE)
    assert_constrains(tiny)
    assert helpers()[0] != server


@needs_workers
@pytest.mark.parametrize("victims", [slice(1, 2), slice(0, 2)], ids=["the worker", "the server too"])
@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "[a-z]{9}[0-9]{9}"},
        {"grammar": "root ::= [a-z]{9} [0-9]{9}"},
        {"tools": [{"name": "lookup"}], "tool_choice": "lookup"},
    ],
    ids=["regex", "grammar", "tools"],
)
def test_a_worker_that_is_killed_is_replaced_and_the_answer_goes_on(tiny, constraint, victims):
    expected = tiny.generate("?", **constraint, max_tokens=100)
    wait_until(lambda: len(helpers()) == 1)
    killed = []

    def kill_midway():
        if len(generation.logprobs) >= 5 and not killed:
            killed.extend(helpers()[victims])
            for process in killed:
                process.kill()

    with paused(tiny):
        stream = tiny.stream("?", **constraint, max_tokens=100, logprobs=0)
        generation = stream._generation
        stream._handle.job.listeners.append(kill_midway)
    assert stream.reply.tokens == expected.tokens
    assert killed


@needs_workers
def test_workers_that_are_killed_again_and_again_are_not_blamed_on_the_grammar(tiny):
    def slow_workers():
        with suppress(psutil.NoSuchProcess):
            return [worker for worker in helpers()[1:] if worker not in killed and worker.nice() == 19]
        return []

    killed = []
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(tiny.generate, "?", **ENDLESS)
        while not reply.done():
            wait_until(lambda: reply.done() or slow_workers(), interval=0.02)
            for worker in slow_workers():
                worker.kill()
                killed.append(worker)
        with pytest.raises(lv.BusyError, match="was killed"):
            reply.result()
    assert len(killed) >= 3
    assert_constrains(tiny)


@needs_workers
def test_workers_end_when_their_program_is_killed(tiny_files):
    source = f"""
        import os, sys, threading, time, psutil
        import llamavision as lv
        model = lv.load(sys.argv[1], threads=1)
        threading.Thread(target=model.generate, args=["?"], kwargs={KNOWN["repeats of nothing"]}).start()
        while len(children := psutil.Process().children(recursive=True)) < 2:
            time.sleep(0.01)
        print(*(child.pid for child in children), flush=True)
        os.kill(os.getpid(), 9)
    """
    orphans = list(map(int, run_python(source, tiny_files().model).stdout.split()))
    assert len(orphans) == 2
    wait_until(lambda: all(map(has_ended, orphans)), seconds=10)


@needs_workers
@pytest.mark.parametrize("cause", ["no python", "missing", "not importable"])
def test_without_workers_constraints_still_work_and_the_log_says_why(
    tiny_files, tmp_path, monkeypatch, caplog, cause
):
    with lv.load(tiny_files(), threads=1) as model:
        if cause == "not importable":
            monkeypatch.setattr(lv, "__path__", [str(tmp_path)])
        else:
            monkeypatch.setattr(
                sys, "executable", str(tmp_path / ("app" if cause == "no python" else "python"))
            )
            monkeypatch.setattr(sys, "exec_prefix", str(tmp_path))
        assert_constrains(model)
        assert model.generate("?", grammar='root ::= "ab"').text == "ab"
    reasons = {
        "no python": "no Python executable",
        "missing": "No such file",
        "not importable": "cannot import",
    }
    (message,) = [message for message in caplog.messages if "no limit on time or memory" in message]
    assert reasons[cause] in message


@needs_workers
@pytest.mark.parametrize("cause", ["deleted", "replaced", "embedded"])
def test_the_limits_hold_without_the_models_file_and_in_a_program_that_embeds_python(
    tmp_path, monkeypatch, caplog, cause
):
    shards = write_shards(tmp_path)
    with lv.load(shards[0], threads=1) as model:
        if cause == "embedded":
            monkeypatch.setattr(sys, "executable", "/usr/bin/uwsgi")
        else:
            for path in shards:
                path.unlink()
                if cause == "replaced":
                    path.write_text("another file")
        for _ in range(2):  # the second fork server reads the same open file again
            assert_constrains(model)
            with pytest.raises(lv.PromptError, match="too costly"):
                model.generate("?", **KNOWN["hidden left recursion"])
            (server := helpers()[0]).kill()
            wait_until(partial(has_ended, server.pid))
    assert "no limit" not in caplog.text


@needs_workers
def test_a_fork_server_that_fails_to_start_is_tried_again(tiny, tmp_path, monkeypatch):
    (failing := tmp_path / "python").write_text("#!/bin/sh\nexit 1\n")
    failing.chmod(0o755)
    with monkeypatch.context() as patched:
        patched.setattr(sys, "executable", str(failing))
        with pytest.raises(lv.BusyError, match="status 1"):
            assert_constrains(tiny)
    assert_constrains(tiny)
    assert helpers()


@needs_workers
def test_at_the_limit_of_open_files_a_constraint_is_busy_and_then_works(tiny_files):
    source = """
        import os, resource, sys
        import llamavision as lv
        model = lv.load(sys.argv[1], threads=1)
        model.generate("?", max_tokens=1)
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for limit in [*range(3, 16), 3, 6, 100]:
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            try:
                print(model.generate("?", regex="ab").text)
            except lv.BusyError:
                print("busy")
        print(len(os.listdir("/proc/self/fd")) < 10)
    """
    result = run_python(source, tiny_files().model)
    first, *middle, last, few_files_are_open = result.stdout.split()
    assert (first, set(middle), last, few_files_are_open) == ("busy", {"busy", "ab"}, "ab", "True"), (
        result.stderr
    )


@needs_workers
def test_random_costly_constraints_end_in_an_answer_or_a_typed_error(tiny):
    outcomes = set()
    for seed in range(40):
        try:
            tiny.generate("?", **random_constraint(random.Random(seed)), max_tokens=8, timeout=1)
            outcomes.add("answer")
        except (lv.PromptError, lv.DeadlineError):
            outcomes.add("refused")
    assert outcomes == {"answer", "refused"}
    assert_constrains(tiny)


@needs_workers
def test_the_helper_process_loads_no_image_library(tiny):
    before = set(psutil.Process().children())
    tiny.generate("?", tools=[{"name": "f"}], tool_choice="f")
    (helper,) = set(psutil.Process().children()) - before
    assert [one.path for one in helper.memory_maps() if "/PIL/" in one.path] == []
