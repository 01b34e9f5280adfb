"""What can only be seen from outside: exits, forks and the process's memory."""

import json

import pytest

from tests.devices import ON_CPU
from tests.engine.tools import run_python
from tests.pictures import CAT, SMOLVLM
from tests.systems import needs_fork

OPENING = """
import asyncio, os, sys, threading
import numpy as np
import llamavision as lv

model = lv.load(sys.argv[1], threads=int(sys.argv[2]))
picture = np.zeros((128, 128, 3), np.uint8)
"""

LEAVING_MIDWAY = """
def ask():
    while True:
        try:
            model.generate("What?", picture, max_tokens=7000, temperature=1, grammar="root ::= [a-z]{500}")
        except lv.ModelError:
            return

async def abandon():
    global abandoned
    abandoned = model.stream("What?", picture + 1, max_tokens=100)

sequence, stream = model.sequence(), model.stream("What?", max_tokens=3000)
next(stream)
threading.Thread(target=ask, daemon=True).start()
asyncio.run(abandon())
sys.exit(7)
"""

FORKING = """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)
sequence, chat, stream = model.sequence(), model.chat(), model.stream("What?", max_tokens=5)
if not os.fork():
    uses = [lambda: model.generate("a"), lambda: chat.ask("a"), sequence.fork, lambda: list(stream)]
    for use in uses:
        try:
            use()
        except lv.ModelError as error:
            print("spawn" in str(error))
    stream.close(), sequence.close(), model.close()
    own = lv.load(sys.argv[1], threads=1, device="cpu")
    print(len(own.generate("What?", picture, max_tokens=3).tokens))
    sys.exit()
print(os.wait()[1], len(stream.reply.tokens))
"""

ROUNDS = """
import json, sys, time
import psutil
import llamavision as lv

process, kept = psutil.Process(), []

def one_round():
    # Closing must be enough: the model and its reply stay referenced.
    with lv.load(sys.argv[1]) as model:
        kept.extend([model, model.generate("What is this?", sys.argv[2], detail="low", max_tokens=2)])
    return process.num_threads()

# The system still counts a thread for a moment after Python has joined it, so one count may be too high.
threads = min(one_round() for _ in range(5))
memory = process.memory_info().rss
for _ in range(20):
    one_round()
deadline = time.monotonic() + 10
while process.num_threads() > threads and time.monotonic() < deadline:
    time.sleep(0.01)
print(json.dumps([memory, threads, process.memory_info().rss, process.num_threads()]))
"""


def test_leaving_the_interpreter_mid_generation_is_quiet(tiny_files):
    result = run_python(OPENING + LEAVING_MIDWAY, tiny_files().model, 1)
    assert (result.returncode, result.stdout, result.stderr) == (7, "", "")


@needs_fork
def test_a_forked_child_is_told_to_load_its_own_model(tiny_files):
    result = run_python(OPENING + FORKING, tiny_files().model, 2)
    assert (result.stdout.split(), result.stderr) == (["True"] * 4 + ["3", "0", "5"], "")


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.real)], ids=["tiny", "real"])
@pytest.mark.usefixtures("one_malloc_arena")
def test_twenty_rounds_of_load_answer_and_close_leak_nothing(tiny_files, real):
    """Five rounds come first, because the allocator takes four to reach its working size."""
    result = run_python(ROUNDS, SMOLVLM if real else tiny_files().model, CAT)
    assert result.returncode == 0, result.stderr
    memory, threads, last_memory, last_threads = json.loads(result.stdout)
    print(f"{memory:,} bytes before the twenty rounds, {last_memory:,} after them")
    assert last_memory <= 1.05 * memory
    assert last_threads <= threads + (0 if ON_CPU else 4)  # a driver may start some of its own late
