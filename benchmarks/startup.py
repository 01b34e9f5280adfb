"""Whole processes: `import llamavision`, and `llamavision ask` with the model's files in memory."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.support.harness import row, seconds, table
from llamavision import _core
from llamavision._store.hub.sources import DEFAULT_MODEL
from tests.pictures import CAT

MODEL = DEFAULT_MODEL


def add_arguments(parser):
    parser.add_argument("--against", type=Path, help="a folder that holds another install of llamavision")


def processes(run):
    """It runs the installed package, whose modules are compiled already, and not the checkout."""
    installs = {"This install": _core.LIBRARY_DIR.parents[1]} | (
        {"The other": run.against} if run.against else {}
    )
    ask = ["-m", "llamavision", "ask", CAT, "What animal is this?", "--max-tokens", "8", "-m", run.model]

    def start(arguments, folder):
        environment = os.environ | {"PYTHONPATH": str(folder.resolve())}
        command = [sys.executable, *arguments]
        return seconds(
            partial(
                subprocess.run, command, cwd=run.scratch, env=environment, check=True, capture_output=True
            )
        )

    table("Process", "Contestant", "Seconds", "Against this install")
    for work, arguments in {"import": ["-c", "import llamavision"], "ask": ask}.items():
        samples = run.interleave(
            {name: partial(start, arguments, one) for name, one in installs.items()}, rounds=15
        )
        for name, sample in samples.items():
            row(work, name, f"{sample:.3f}", f"{sample.median / samples['This install'].median:.2f}")


PARTS = [processes]
