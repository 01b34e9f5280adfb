"""A command that is killed leaves every earlier output whole, and can be run again."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.systems import needs_fork

SEED, KILLS = 7, 50


@pytest.mark.fuzz
@needs_fork
@pytest.mark.parametrize("command", ["parse", "batch", "convert", "quantize"])
def test_a_kill_at_any_point_leaves_earlier_outputs_whole(command, tmp_path):
    words = [sys.executable, "-m", "tests.cli.killing", command, tmp_path, str(SEED), str(KILLS)]
    result = subprocess.run(words, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    states = json.loads(result.stdout.splitlines()[-1])
    assert len(states) == KILLS
    assert len(set(states)) > 1  # some kills came before the outputs changed, and some after
