"""The workers that Windows uses for constraints. They run on any system, so they are tested on all."""

import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import llamavision as lv
from llamavision._constraints import compiler, shared_workers
from tests.engine.tools import has_ended, paused, run_python, wait_until
from tests.generation.costly_constraints import ENDLESS, KNOWN
from tests.systems import ON_WINDOWS

DIGITS = "[0-9]{3}"


@pytest.fixture
def tiny(load_tiny, monkeypatch):
    monkeypatch.setattr(compiler, "SystemWorkers", shared_workers.SharedWorkers)
    return load_tiny()


def processes(model):
    return model._pipeline.constraints._workers._processes


def assert_constrains(model):
    assert re.fullmatch(DIGITS, model.generate("?", regex=DIGITS).text)


def test_one_process_serves_request_after_request_and_outlasts_a_mistake(tiny):
    assert_constrains(tiny)
    (first,) = processes(tiny)
    with pytest.raises(lv.PromptError, match="cannot be enforced"):
        tiny.generate("?", regex="(")
    assert tiny.generate("?", grammar='root ::= "ab"').text == "ab"
    assert tiny.generate("?", tools=[{"name": "f"}], tool_choice="f").tool_calls[0].name == "f"
    assert processes(tiny) == [first]
    tiny.close()
    wait_until(lambda: has_ended(first.pid))


def test_many_requests_share_a_few_processes_and_each_keeps_its_own_constraint(tiny):
    with paused(tiny):
        streams = [tiny.stream("?", regex=f"{number}![a-z]{{9}}") for number in range(20)]
    assert [stream.reply.text.partition("!")[0] for stream in streams] == list(map(str, range(20)))
    assert len(processes(tiny)) == shared_workers.MAX_PROCESSES
    wait_until(lambda: not any(one.constraints for one in processes(tiny)))


def test_running_out_of_memory_fails_only_that_request(tiny, monkeypatch):
    monkeypatch.setattr(shared_workers, "MAX_STEP_SECONDS", 1000)
    with pytest.raises(lv.PromptError, match=r"too costly to enforce.*512 MiB"):
        tiny.generate("?", **KNOWN["optional letters"], logit_bias={ord("a"): 50})
    assert_constrains(tiny)


def test_an_endless_step_is_ended_and_its_neighbour_goes_on(tiny, monkeypatch):
    monkeypatch.setattr(shared_workers, "MAX_STEP_SECONDS", 1)
    monkeypatch.setattr(shared_workers, "MAX_PROCESSES", 1)
    expected = tiny.generate("?", regex="[a-z]{200}").text

    def start_both():
        with paused(tiny):
            streams.append(tiny.stream("?", regex="[a-z]{200}"))
            return tiny.stream("?", **ENDLESS, logit_bias={ord("a"): 50, ord(" "): 40})

    streams = []
    with pytest.raises(lv.PromptError, match="too costly to enforce"):  # as it compiles, or at a token
        _ = start_both().reply
    (neighbour,) = streams
    assert neighbour.reply.text == expected


def test_an_endless_step_holds_up_no_one_and_stops_with_its_request(tiny):
    with ThreadPoolExecutor() as pool, tiny.stream("?", **ENDLESS) as stuck:
        pool.submit(list, stuck)
        wait_until(lambda: processes(tiny)[0].is_slow)
        slow = processes(tiny)[0]
        assert_constrains(tiny)
        assert not has_ended(slow.pid)
    wait_until(lambda: has_ended(slow.pid), seconds=10)


def test_a_process_that_is_killed_is_replaced_and_the_answer_goes_on(tiny):
    expected = tiny.generate("?", regex="[a-z]{9}[0-9]{9}").text
    with paused(tiny):
        stream = tiny.stream("?", regex="[a-z]{9}[0-9]{9}")
        psutil.Process(killed := processes(tiny)[0].pid).kill()
    assert stream.reply.text == expected
    assert processes(tiny)[0].pid != killed


@pytest.mark.skipif(not ON_WINDOWS, reason="only Windows has job objects")
def test_a_busy_process_ends_when_its_program_is_killed(tiny_files):
    source = f"""
        import os, sys, threading, llamavision as lv
        from tests.generation.test_shared_workers import processes, wait_until
        model = lv.load(sys.argv[1], threads=1)
        threading.Thread(target=model.generate, args=["?"], kwargs={ENDLESS}).start()
        wait_until(lambda: any(one.is_slow for one in processes(model)))
        print(processes(model)[0].pid, flush=True)
        os.kill(os.getpid(), 9)
    """
    orphan = int(run_python(source, tiny_files().model).stdout)
    wait_until(lambda: has_ended(orphan), seconds=10)


def test_a_request_outlasts_any_number_of_neighbours_that_end_its_process(tiny, monkeypatch):
    expected, step, n_ended = tiny.generate("?", regex="[a-z]{9}").text, shared_workers._Process.step, 0

    def end_and_step(process, *arguments):
        nonlocal n_ended
        if (n_ended := n_ended + 1) <= 5:
            process.close()
        return step(process, *arguments)

    monkeypatch.setattr(shared_workers._Process, "step", end_and_step)
    assert tiny.generate("?", regex="[a-z]{9}").text == expected


def test_a_constraint_is_not_blamed_for_the_memory_of_one_that_has_ended(tiny, monkeypatch):
    monkeypatch.setattr(shared_workers, "MAX_PROCESSES", 1)
    with paused(tiny):
        streams = [tiny.stream("?", regex=DIGITS) for _ in range(2)]
        (process,) = processes(tiny)
        held = process.max_memory - (100 << 20)
        monkeypatch.setattr(process, "memory", lambda: held)
    assert all(stream.reply.text for stream in streams)
    assert_constrains(tiny)
