"""Each benchmark runs to its end on tiny models, and prints its tables. Nothing here is timed."""

import re
import subprocess
import sys
from importlib import import_module

import pytest

from benchmarks.__main__ import BENCHMARKS, HERE
from benchmarks.support.harness import Run
from tests.cli.receivers import MOSQUITTO

TABLE_WITH_A_FIGURE = re.compile(r"^(?:\|---)+\|\n\|.*\| \d", re.MULTILINE)


def run(*words):
    command = [sys.executable, "-m", "benchmarks", *words]
    return subprocess.run(command, cwd=HERE.parent, capture_output=True, text=True)


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_quick_run_prints_a_table_for_each_part(name, monkeypatch):
    if name == "cameras" and not MOSQUITTO:
        pytest.skip("Mosquitto is not installed")
    for rival in "LLAMA_SERVER", "PEER_PYTHON":
        monkeypatch.delenv(rival, raising=False)
    result = run(name, "--quick")
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(TABLE_WITH_A_FIGURE.findall(result.stdout)) >= len(import_module(f"benchmarks.{name}").PARTS)


def test_an_unknown_name_gets_the_list():
    result = run("nothing")
    assert result.returncode == 2
    assert re.findall(r"^(\w+) +[A-Z]", result.stdout, re.MULTILINE) == list(BENCHMARKS)


def test_contestants_take_turns_and_the_warm_up_is_left_out(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    clock = iter(range(6))
    samples = Run(quick=False, rounds=None).interleave(dict.fromkeys("ab", clock.__next__), rounds=2)
    assert {name: sample.values for name, sample in samples.items()} == {"a": [3, 4], "b": [2, 5]}
