"""A seeded run of random calls and damaged files. Each must succeed or raise one of llamavision's errors.

    python -m tests.robustness.fuzz --calls 10000 --files 4000

The cases run in a child process, which is started again after an abort or a hang, so that one run lists
every fault. `--first N` repeats a run from the case that a fault names.
"""

import argparse
import faulthandler
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np

import llamavision as lv
from tests.pictures import noise
from tests.robustness.calls import CONTEXT_SIZE, Caller
from tests.robustness.damage import damaged_files
from tests.tiny import write_family

_FAMILIES = ["smolvlm-fast", "qwen2-vl", "hybrid", "gemma4", "mobilevlm", "mllama"]
_CALLS_PER_MODEL = 100
_HANG_SECONDS = 120


def run(kind, cases, seed=0):
    """Prints each fault, and returns how often each outcome came."""
    outcomes, first = Counter(), cases.start
    while first < cases.stop:
        command = ["--child", kind, f"--{kind}={cases.stop - first}", f"--first={first}", f"--seed={seed}"]
        child = subprocess.run(
            [sys.executable, "-m", "tests.robustness.fuzz", *command],
            cwd=Path(__file__).parents[2],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        case = None
        for line in child.stdout.splitlines():
            word, _, rest = line.partition(" ")
            if word == "case":
                case, first = rest, int(rest.split()[0]) + 1
                continue
            outcomes[word] += 1
            if word == "fault":
                print(f"{kind} {case}: {rest}", flush=True)
        if child.returncode:
            outcomes["fault"] += 1
            print(f"{kind} {case}: died with {child.returncode}: {child.stderr[-1500:]!a}", flush=True)
        if case is None:
            break
    return outcomes


def _attempt(number, description, action):
    print("case", number, ascii(description), flush=True)
    faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
    try:
        action()
        outcome = "done"
    except Exception as error:
        # The scheduler turns any error that it did not expect into a ModelError that begins so.
        typed = isinstance(error, lv.Error) and not str(error).startswith("The request failed")
        places = traceback.extract_tb((error.__cause__ or error).__traceback__)[-3:]
        where = " > ".join(f"{Path(place.filename).name}:{place.lineno}" for place in places)
        outcome = type(error).__name__ if typed else f"fault {error!a:.200} at {where}"
    print(outcome, flush=True)


def _first_logits(model):
    with model.sequence() as sequence:
        return model.decode_batch({sequence: model.prepare("Hi", noise(0), detail="low")})


def _make_calls(cases, seed):
    for first in cases[::_CALLS_PER_MODEL]:
        family = _FAMILIES[first // _CALLS_PER_MODEL % len(_FAMILIES)]
        files = lv.ModelFiles(*write_family(family, Path.cwd() / str(first)))
        with lv.load(files, threads=1, context_size=CONTEXT_SIZE) as model:
            expected, caller = _first_logits(model), Caller(model, Random(f"{seed} {first}"))
            for number in range(first, min(first + _CALLS_PER_MODEL, cases.stop)):
                action = caller.random.choice(caller.actions)
                _attempt(number, f"{family} {action.__name__}", action)
            for sequence in caller.sequences:
                sequence.close()
            np.testing.assert_allclose(_first_logits(model), expected, atol=2e-3)
            assert model.stats.pending == 0


def _load_files(cases, seed):
    for number in cases:
        files, description = damaged_files(Path.cwd(), Random(f"{seed} {number}"))

        def use(files=files):
            with lv.load(files, threads=1, context_size=1024) as model:
                model.generate("Hi é", noise(0, 60, 40) if files.mmproj else (), detail="low", max_tokens=2)
                model.generate("Hi", regex="[a-z]", temperature=1)

        _attempt(number, description, use)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("calls", "files", "first", "seed"):
        parser.add_argument(f"--{name}", type=int, default=0)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    cases = {kind: range(options.first, options.first + vars(options)[kind]) for kind in ("calls", "files")}
    if options.child:
        warnings.simplefilter("ignore")
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            {"calls": _make_calls, "files": _load_files}[options.child](cases[options.child], options.seed)
            os.chdir(Path.home())
        return 0
    failed = False
    for kind in cases:
        outcomes = run(kind, cases[kind], options.seed)
        print(f"{kind}: {dict(outcomes.most_common())}", flush=True)
        failed |= "fault" in outcomes
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
