"""Runs a command many times, and kills it at random points.

    python -m tests.cli.killing COMMAND FOLDER SEED KILLS

Each run is a fork of this process, so that it imports nothing. It starts from a fresh copy of the folder.
"""

import importlib
import json
import mmap
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

from PIL import Image

from llamavision._cli import main
from tests.documents.samples import noisy_tiff
from tests.pictures import noise
from tests.scripted import END, write_scripted
from tests.store.samples import write_smolvlm_checkpoint
from tests.tiny import write_family

# The built-in functions that change a file or a folder. Most kills come just before or after one of them.
CHANGES = {"write", "writelines", "writerow", "tofile", "sendfile", "truncate", "flush", "fsync", "chmod"}
CHANGES |= {"open", "__exit__", "replace", "rename", "unlink", "mkdir", "rmdir"}
RESUMED = 5  # after one kill in this many, the command is run again


def changes_files(function):
    owner = getattr(function, "__self__", None)
    is_io = getattr(owner, "__name__", type(owner).__module__) in ("posix", "io", "_io", "_csv", "numpy")
    return function.__name__ in CHANGES and is_io and owner is not sys.stderr


def run(words, *, kill_at_step=None, kill_after=None):
    """Returns the exit status, and the number of steps that the command took."""
    steps = memoryview(mmap.mmap(-1, 8)).cast("q")

    def count(frame, event, function):
        if event in ("c_call", "c_return") and changes_files(function):
            steps[0] += 1
            if steps[0] == kill_at_step:
                os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        try:
            sys.setprofile(count)
            os._exit(main(words.split()))
        finally:
            os._exit(99)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), steps[0]


def complete(words):
    status, n_steps = run(words)
    assert status == 0, words
    return n_steps


def scripted(name):
    return f"-m {write_scripted(Path('..', name), [name, ' page', END]).model} --threads 1 -q --detail 4"


def prepare_parse():
    Path("a.tif").write_bytes(noisy_tiff(4))
    complete(f"parse a.tif -o out/a.md {scripted('Old')}")
    return f"parse a.tif -o out/a.md {scripted('New')}"


def prepare_batch():
    """The second run adds lines, and also replaces one, which makes it rewrite the whole output."""

    def draw(**seeds):
        for name, seed in seeds.items():
            Image.fromarray(noise(seed)).save(f"photos/{name}.png")

    Path("photos").mkdir()
    draw(a=0, b=1, changed=2)
    complete(words := f"batch photos What? -o out/a.jsonl --csv out/a.csv --jobs 1 {scripted('Text')}")
    draw(changed=3, d=4, e=5)
    return words


def prepare_convert():
    write_smolvlm_checkpoint(Path("tiny"), seed=0)
    complete("convert tiny out")
    write_smolvlm_checkpoint(Path("tiny"), seed=1)
    return "convert tiny out --overwrite"


def prepare_quantize():
    for seed, flag in enumerate(["", "--overwrite"]):
        model, _ = write_family("smolvlm-fast", Path("source"), dtype="F16", seed=seed)
        words = f"quantize {model} out -q Q8_0 {flag}"
        if not flag:
            complete(words)
    return words


def outputs():
    """What the files of `out` hold. A batch's output is given as its answers, by picture and hash."""
    found = {path.name: path.read_bytes() for path in Path("out").glob("[!.]*") if "partial" not in path.name}
    if "a.jsonl" in found:
        lines = map(json.loads, found["a.jsonl"].splitlines())
        found["a.jsonl"] = {(line["image"], line["file"]["sha256"], line["text"]) for line in lines}
    return found


def assert_whole(old, new):
    for name, now in outputs().items():
        if name == "a.jsonl":
            assert old[name] <= now <= old[name] | new[name] or now == new[name]
        else:
            assert now in (old[name], new[name]), name
    assert outputs().keys() == old.keys()


def kill_often(command, folder, seed, n_kills):
    for module in (f"_cli.commands.{name}" for name in ("parse", "batch", "models")):
        importlib.import_module(f"llamavision.{module}")
    for module in ("llamavision._store.convert.smol", "filelock", "PIL.TiffImagePlugin"):
        importlib.import_module(module)
    (work := folder / "work").mkdir()
    os.chdir(work)
    words, old = globals()[f"prepare_{command}"](), outputs()
    shutil.copytree(work, folder / "start")
    started = time.monotonic()
    n_steps, seconds, new = complete(words), time.monotonic() - started, outputs()
    assert all(old[name] != new[name] for name in old)

    choices, states = random.Random(seed), []
    while len(states) < n_kills:
        os.chdir(folder)
        shutil.rmtree(work)
        os.chdir(shutil.copytree(folder / "start", work))
        by_step = {"kill_at_step": choices.randint(1, n_steps)}
        point = by_step if choices.random() < 0.8 else {"kill_after": choices.random() * seconds}
        if run(words, **point)[0] == -signal.SIGKILL:
            assert_whole(old, new)
            states.append("old" if outputs() == old else "new" if outputs() == new else "between")
            if len(states) % RESUMED == 0:
                complete(words)
                assert outputs() == new
                assert {path.name for path in Path("out").iterdir()} - {".a.jsonl.tables"} == new.keys()
    return states


if __name__ == "__main__":
    command, folder, seed, n_kills = sys.argv[1:]
    print(json.dumps(kill_often(command, Path(folder), int(seed), int(n_kills))))
