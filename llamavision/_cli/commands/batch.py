"""`llamavision batch FOLDER QUESTION -o RESULTS`"""

import hashlib
import json
import os
import sqlite3
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

import llamavision as lv
from llamavision._cli import flags, output
from llamavision._cli.batch_output import BatchOutput, Task


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="its pictures are read, and those of its subfolders")
    parser.add_argument("question", help="asked about each picture")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="a JSON Lines file; if it exists, the run goes on"
    )
    flags.add_option_argument(parser)
    parser.add_argument(
        "--jobs", type=int, default=8, metavar="N", help="pictures under way at once (default: 8)"
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    flags.add_model_arguments(parser)
    flags.add_answer_arguments(parser)


def run(arguments: Namespace) -> None:
    folder = arguments.folder
    if not folder.is_dir():
        raise lv.ImageError(f"There is no folder {folder}. For one picture, use llamavision ask.")
    if not 1 <= arguments.jobs <= 256:
        raise lv.PromptError("--jobs is a number from 1 to 256.")

    with closing(_Pending(_pictures(folder))) as pending:
        if not (total := len(pending)):
            suffixes = ", ".join(flags.PICTURE_SUFFIXES)
            raise lv.ImageError(f"There are no pictures in {folder}: no name ends in {suffixes}.")
        # No picture comes twice, so a cache of encoded ones would only fill up.
        with flags.load_model(arguments, cache_bytes=0, progress=not arguments.quiet) as model:
            if model.vision_device is None:
                raise lv.ImageError("This model reads only text: it has no projector. Pass --mmproj.")
            names: dict[int, str] = {}  # of the running requests
            answers = model.generate_each(
                _requests(pending, names, arguments),
                concurrency=arguments.jobs,
                return_exceptions=True,
                options=arguments.options,
                **flags.answer_options(arguments),
            )
            with BatchOutput(arguments.output, _task(arguments, model.files.fingerprint())) as results:
                pending.discard(results.resume())
                earlier, failed = total - len(pending), 0
                with closing(answers), _bar(total, earlier, arguments.quiet) as bar:
                    for index, outcome in answers:
                        fields = _fields(outcome)
                        results.append(names.pop(index), fields)
                        failed += "error" in fields
                        bar.update()
    if failed or not arguments.quiet:
        counts = f"{total - earlier - failed:,} answered, {failed:,} failed, {earlier:,} done before"
        print(f"{arguments.output}: {counts}", file=sys.stderr)


def _requests(
    pending: Iterable[str], names: dict[int, str], arguments: Namespace
) -> Iterator[lv.BatchRequest]:
    for index, name in enumerate(pending):
        names[index] = name
        yield arguments.question, arguments.folder / name


class _Pending:
    """The names still to do, in order. They are in a temporary file, so a huge folder costs no memory."""

    def __init__(self, names: Iterable[str]) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE pending (name BLOB PRIMARY KEY) WITHOUT ROWID")
        self._db.executemany("INSERT OR IGNORE INTO pending VALUES (?)", map(self._row, names))

    def discard(self, names: Iterable[str]) -> None:
        self._db.executemany("DELETE FROM pending WHERE name = ?", map(self._row, names))

    def close(self) -> None:
        self._db.close()

    def __len__(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM pending").fetchone()[0])

    def __iter__(self) -> Iterator[str]:
        for (name,) in self._db.execute("SELECT name FROM pending ORDER BY name"):
            yield name.decode(errors="surrogatepass")

    @staticmethod
    def _row(name: str) -> tuple[bytes]:
        return (name.encode(errors="surrogatepass"),)  # a file's name need not be valid text


def _pictures(folder: Path, prefix: str = "") -> Iterator[str]:
    """Leaves out hidden files and folders, and links to folders, which may lead in circles."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                try:
                    yield from _pictures(Path(entry), f"{prefix}{entry.name}/")
                except OSError as error:
                    warnings.warn(f"Leaving out {entry.path}: {error.strerror}.", stacklevel=1)
            elif entry.name.lower().endswith(flags.PICTURE_SUFFIXES) and _is_file_or_broken(entry):
                yield prefix + entry.name


def _is_file_or_broken(entry: os.DirEntry[str]) -> bool:
    """A broken link gets an error line. A pipe is skipped, as it would hang the run."""
    return entry.is_file(follow_symlinks=False) or os.path.isfile(entry) or not os.path.exists(entry)  # noqa: PTH110, PTH113


def _task(arguments: Namespace, model: str) -> Task:
    """What decides the answers. Only the flags that were given count, so a new one changes no hash."""
    settings = flags.answer_options(arguments)
    settings.pop("timeout", None)
    settings.pop("system", None)  # an empty one does not count
    named = {"system": arguments.system, "options": arguments.options, "template": arguments.chat_template}
    adapters = [
        (lv.ModelFiles(Path(name).expanduser()), float(scale)) for name, scale in arguments.lora or ()
    ]
    named["lora"] = [(adapter.fingerprint(), scale) for adapter, scale in adapters]
    given = dict(settings) | {name: value for name, value in named.items() if value}
    folder = arguments.folder.resolve()
    if folder.drive == (home := arguments.output.resolve().parent).drive:
        folder = Path(os.path.relpath(folder, home))  # so that the two can be moved together
    digest = hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:16]
    return Task(folder=folder.as_posix(), prompt=arguments.question, model=model, settings=digest)


def _fields(outcome: lv.Reply | dict[str, float] | lv.Error) -> dict[str, Any]:
    if isinstance(outcome, lv.ImageError | lv.DeadlineError):
        return {"error": str(outcome)}
    if isinstance(outcome, lv.Error):
        raise outcome  # the command's fault, not the picture's
    if not isinstance(outcome, lv.Reply):
        return {"scores": outcome}
    fields = output.reply_json(outcome)
    del fields["timings"]  # they include waiting for the other pictures
    try:
        _ = outcome.parsed
    except lv.IncompleteError as error:
        fields["error"] = str(error)
    return fields


def _bar(total: int, done: int, quiet: bool) -> "tqdm[Any]":
    # Update rarely when stderr is a file, where every update would stay.
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(total=total, initial=done, unit=" pictures", mininterval=interval, disable=quiet)
