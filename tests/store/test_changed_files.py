"""A model whose file is written to raises ModelError. One whose file is renamed or deleted goes on."""

import os
import shutil
import signal
from pathlib import Path

import pytest

import llamavision as lv
from tests.engine.tools import ENDLESS, paused, run_python
from tests.pictures import noise
from tests.store.samples import write_shards
from tests.systems import needs_unlink_while_open
from tests.tiny import write_family

pytestmark = needs_unlink_while_open
CHANGED = "has been changed since it was loaded"


@pytest.fixture
def own(tiny_files, tmp_path):
    files = tiny_files()
    copies = lv.ModelFiles(*(Path(shutil.copy(one, tmp_path)) for one in (files.model, files.mmproj)))
    with lv.load(copies, threads=1, reuse_prefix=False, cache_bytes=0) as model:
        yield model


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Other weights of the same size."""
    return lv.ModelFiles(*write_family("smolvlm-fast", tmp_path_factory.mktemp("other"), seed=1))


def answer(model):
    return model.generate("?", noise(0), max_tokens=8).tokens


@pytest.mark.parametrize("change", ["copy", "copy with the same date", "cut", "one byte"])
def test_every_later_request_raises(own, other, change):
    answer(own)
    path, before, sequence = own.files.model, own.files.model.stat(), own.sequence()
    if change == "cut":
        os.truncate(path, 100)
    elif change == "one byte":
        with path.open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            file.write(b"\x7f")
    else:
        shutil.copyfile(other.model, path)
    if change == "copy with the same date":
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for request in (
        answer,
        lambda _: own.choose("?", options=["a"]),
        lambda _: own.decode_batch({sequence: [1]}),
    ):
        with pytest.raises(lv.ModelError, match=f"{path.name} {CHANGED}"):
            request(own)


def test_a_request_that_is_running_raises_and_gets_no_token_from_other_weights(own, other):
    stream = own.stream("?", max_tokens=ENDLESS, logprobs=True)
    next(stream)
    with paused(own):
        n_tokens = len(stream.logprobs)
        shutil.copyfile(other.model, own.files.model)
    with pytest.raises(lv.ModelError, match=CHANGED):
        _ = stream.reply
    assert len(stream.logprobs) == n_tokens


def test_any_shard_counts(tmp_path):
    shards = write_shards(tmp_path)
    with lv.load(shards[0], threads=1) as model:
        os.truncate(shards[2], 0)
        with pytest.raises(lv.ModelError, match=f"{shards[2].name} {CHANGED}"):
            model.generate("?")


def test_renaming_deleting_and_a_new_projector_do_no_harm(own, other, tmp_path):
    expected, path = answer(own), own.files.model
    for change in (
        lambda: path.chmod(0o400),
        lambda: (tmp_path / "link").hardlink_to(path),
        lambda: Path(shutil.copy(other.model, tmp_path / "new")).replace(path),
        (tmp_path / "link").unlink,
        lambda: own.files.mmproj.write_bytes(b""),
    ):
        change()
        assert answer(own) == expected


CUT_WHILE_RUNNING = """
    import mmap, os, sys, llamavision as lv
    model = lv.load(sys.argv[1], mmproj=False, threads=2)
    stream = model.stream("?", max_tokens=7000)
    next(stream)
    os.truncate(sys.argv[1], 0)
    try:
        stream.reply
    except lv.ModelError as error:
        print(error, flush=True)
    if sys.argv[2:]:
        with open(sys.argv[2], "w+b") as file:
            file.truncate(10)
            mapped = mmap.mmap(file.fileno(), 10)
            file.truncate(0)
            mapped[0]
"""


def test_a_file_that_is_cut_short_in_the_middle_of_a_pass_does_not_end_the_process(tiny_files, tmp_path):
    result = run_python(CUT_WHILE_RUNNING, shutil.copy(tiny_files().model, tmp_path))
    assert (result.returncode, CHANGED in result.stdout) == (0, True), result.stderr


def test_a_fault_in_another_mapped_file_is_not_hidden(tiny_files, tmp_path):
    result = run_python(CUT_WHILE_RUNNING, shutil.copy(tiny_files().model, tmp_path), tmp_path / "other")
    assert (result.returncode, CHANGED in result.stdout) == (-signal.SIGBUS, True)
