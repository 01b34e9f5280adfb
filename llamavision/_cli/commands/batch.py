"""`llamavision batch FOLDER QUESTION -o RESULTS`"""

import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Generator, Iterable
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import llamavision as lv
from llamavision._cli import flags, output
from llamavision._runs import temporary_database
from llamavision._runs.folder_run import Counts, open_run
from llamavision._runs.scan import FILE_SUFFIXES, Folder
from llamavision._runs.spreadsheet import write_csv

_Outcome: TypeAlias = lv.Reply | dict[str, float] | lv.Extraction | lv.Error

_SPREADSHEET_SUFFIXES = (".csv", ".tsv", ".xls", ".xlsx", ".ods")
# One of these takes the fewest tokens. A family that scales pictures up makes fewer tiles of a thin one.
_SMALLEST_SHAPES = ((1, 1, 3), (1, 100, 3), (100, 1, 3))


def add_batch_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, help="its pictures and PDFs are read, and those of its subfolders"
    )
    parser.add_argument("question", nargs="?", help="asked about each picture, and each page")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="a JSON Lines file; if it exists, the run goes on"
    )
    parser.add_argument("--csv", type=Path, metavar="FILE", help="at the end, also write all results as CSV")
    parser.add_argument("--retry-errors", action="store_true", help="ask again about pictures that failed")
    parser.add_argument("--password", help="of the encrypted PDFs")
    flags.add_task_arguments(parser)
    parser.add_argument(
        "--jobs", type=int, default=8, metavar="N", help="pictures under way at once (default: 8)"
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    flags.add_model_arguments(parser)
    flags.add_answer_arguments(parser)


def run_batch(arguments: Namespace) -> None:
    _check(arguments)
    with temporary_database() as database:
        own_names = [path.name for path in (arguments.output, arguments.csv) if path]
        folder = Folder(arguments.folder, database, own_names, arguments.password)
        if not len(folder):
            suffixes = ", ".join(FILE_SUFFIXES)
            raise lv.ImageError(f"There are no pictures in {arguments.folder}: no name ends in {suffixes}.")
        # No picture comes twice, so a cache of encoded ones would only fill up.
        with flags.load_model(arguments, cache_bytes=0, progress=not arguments.quiet) as model:
            _run_on(folder, model, arguments)


def _check(arguments: Namespace) -> None:
    flags.check_task(arguments, arguments.question)
    if not arguments.folder.is_dir():
        raise lv.ImageError(f"There is no folder {arguments.folder}. For one picture, use llamavision ask.")
    if not 1 <= arguments.jobs <= 256:
        raise lv.PromptError("--jobs is a number from 1 to 256.")
    output, table = arguments.output, arguments.csv
    if table and table.exists() and not table.is_file():
        raise lv.PromptError(f"--csv takes an ordinary file, which {table} is not.")
    # Some file systems ignore case.
    if table and str(table.resolve()).lower() == str(output.resolve()).lower():
        raise lv.PromptError("--csv needs a file of its own, as -o is JSON Lines. Try -o results.jsonl.")
    if output.suffix.lower() in _SPREADSHEET_SUFFIXES:
        warnings.warn(f"{output} gets JSON Lines, whatever its name. For CSV, add --csv FILE.", stacklevel=1)


def _run_on(folder: Folder, model: lv.Model, arguments: Namespace) -> None:
    if model.vision_device is None:
        raise lv.ImageError("This model reads only text: it has no projector. Pass --mmproj.")
    settings = flags.hash_settings(arguments, options=arguments.options, extract=arguments.extract)
    task = {"prompt": arguments.question, "model": model.files.fingerprint(), "settings": settings}
    with open_run(folder, arguments.output, task, retry_errors=arguments.retry_errors) as run:
        counts, quiet = run.counts, arguments.quiet
        with output.progress_bar(
            "pictures", quiet, iterable=folder, desc="Checking", delay=2, leave=False
        ) as names:
            for name in names:
                run.check(name)
        answers = _Answers(model, arguments)
        with (
            closing(answers.ask(run.images(), arguments.jobs)) as outcomes,
            output.progress_bar("pictures", quiet, total=counts.total, initial=counts.finished) as bar,
        ):
            for index, outcome in outcomes:
                run.record(index, answers.fields(run.path(index), outcome))
                bar.total = counts.total
                bar.update()
        if counts.failed or counts.failed_before or counts.changed or not quiet:
            print(f"{arguments.output}: {_summary(counts, folder.n_skipped)}", file=sys.stderr)
        if arguments.csv:
            write_csv(arguments.csv, run.journal)


def _summary(counts: Counts, n_skipped: int) -> str:
    text = f"{counts.answered:,} answered, {counts.failed:,} failed, {counts.done_before:,} done before"
    if counts.failed_before:
        text += f", {counts.failed_before:,} failed before"
    if n_skipped:
        text += f", {n_skipped:,} skipped for their file type"
    if counts.failed or counts.failed_before:
        text += "; --retry-errors asks again about those that failed"
    if counts.changed:
        text += f"; {counts.changed:,} changed while being read, so run again"
    return text


class _Answers:
    """Asks about the pictures, and tells a picture's failure from a mistake in the command."""

    def __init__(self, model: lv.Model, arguments: Namespace) -> None:
        self._model = model
        self._arguments = arguments

    def ask(
        self, images: Iterable[lv.ImageLike], concurrency: int, **changes: Any
    ) -> Generator[tuple[int, _Outcome], None, None]:
        settings: dict[str, Any] = {**flags.answer_options(self._arguments), **changes}
        settings |= {"concurrency": concurrency, "return_exceptions": True}
        if self._arguments.extract is not None:
            return self._model.generate_each(images, extract=self._arguments.extract, **settings)
        requests = ((self._arguments.question, image) for image in images)
        return self._model.generate_each(requests, options=self._arguments.options, **settings)

    @cached_property
    def _command_is_sound(self) -> bool:
        """Whether the smallest picture gets an answer, so that a refusal must be the picture's doing."""
        blanks = (np.zeros(shape, np.uint8) for shape in _SMALLEST_SHAPES)
        brief = {} if self._arguments.options else {"max_tokens": 1}
        with closing(self.ask(blanks, 1, timeout=None, **brief)) as outcomes:
            return any(
                not isinstance(one, lv.Error) or isinstance(one, lv.IncompleteError) for _, one in outcomes
            )

    def fields(self, path: str, outcome: _Outcome) -> dict[str, Any]:
        if isinstance(outcome, lv.ImageError | lv.DeadlineError | lv.IncompleteError) or (
            isinstance(outcome, lv.PromptError) and self._command_is_sound
        ):
            return {"error": str(outcome)}
        if isinstance(outcome, lv.PromptError):
            raise outcome
        if isinstance(outcome, lv.Error):
            raise lv.Error(f"Stopped at {path}: {outcome}") from outcome
        if isinstance(outcome, lv.Extraction):
            return output.extraction_json(outcome)
        if not isinstance(outcome, lv.Reply):
            return {"scores": outcome}
        fields = output.reply_json(outcome)
        del fields["timings"]  # they include waiting for the other pictures
        try:
            _ = outcome.parsed
        except lv.IncompleteError as error:
            fields["error"] = str(error)
        return fields
