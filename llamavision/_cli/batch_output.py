"""The file that `batch` writes: a line of JSON for each picture, safe against a kill at any moment."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypedDict

import filelock
from typing_extensions import Self

import llamavision as lv

VERSION = 1

_LINE_START = b'{"version": %d, "image": "' % VERSION


class Task(TypedDict):
    """What all of a file's lines have in common."""

    folder: str
    prompt: str
    model: str
    settings: str


class BatchOutput:
    def __init__(self, path: Path, task: Task) -> None:
        self._path = path
        self._task = task
        if path.exists() and not path.is_file():
            raise lv.PromptError(f"{path} is not an ordinary file, which a run needs in order to resume.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            real = path.resolve()
            try:
                stack.enter_context(filelock.FileLock(real.with_name(f".{real.name}.lock"), timeout=0))
            except filelock.Timeout:
                raise lv.BusyError(f"Another run is writing {path}. Wait, or use another file.") from None
            self._file = stack.enter_context(path.open("a+b"))
            self._close = stack.pop_all().close

    def resume(self) -> Iterator[str]:
        """Yields the pictures that are done. If all lines are this task's, a cut-off last one is removed."""
        self._file.seek(0)
        end, line = 0, b"\n"
        for number, line in enumerate(self._file, 1):
            record = _parse(line)
            if record is None and _is_cut_off(line):
                self._file.truncate(end)
                return
            if line.strip():
                yield self._image_of(record, number)
            end += len(line)
        if not line.endswith(b"\n"):
            self._write(b"\n")

    def append(self, image: str, fields: Mapping[str, Any]) -> None:
        record = {"version": VERSION, "image": image, **fields, "task": self._task}
        self._write(json.dumps(record).encode() + b"\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            os.fsync(self._file.fileno())
        finally:
            self._close()

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()

    def _image_of(self, record: object, number: int) -> str:
        where, remedy = f"Line {number:,} of {self._path}", "Use another file for this run"
        match record:
            case {"version": int(version)} if version > VERSION:
                raise lv.PromptError(f"{where} is in format {version}, from a newer llamavision. {remedy}.")
            case {"version": int(), "image": str(image), "task": dict(task)}:
                if task == self._task:
                    return image
            case _:
                raise lv.PromptError(
                    f"{where} is not a result of llamavision batch. {remedy}, or delete the line."
                )
        differences = {
            "folder": f"another folder ({task.get('folder')}, seen from that file)",
            "prompt": f"another prompt ({task.get('prompt')!r:.200})",
            "model": "another model",
        }
        others = [text for key, text in differences.items() if task.get(key) != dict(self._task)[key]]
        raise lv.PromptError(f"{where} was made with {' and '.join(others) or 'other settings'}. {remedy}.")


def _parse(line: bytes) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _is_cut_off(line: bytes) -> bool:
    """Whether this is the start of one of our own lines. A power cut may leave zeros after it."""
    is_one_open_line = not line.endswith(b"\n") and line.count(_LINE_START) <= 1
    return is_one_open_line and _LINE_START.startswith(line.rstrip(b"\0")[: len(_LINE_START)])
