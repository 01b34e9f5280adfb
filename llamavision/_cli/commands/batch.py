"""`llamavision batch FOLDER QUESTION -o RESULTS`"""

import sys
import warnings
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import Any

import llamavision as lv
from llamavision._cli import flags, output
from llamavision._requests.each import REQUEST_ERRORS, find_mistake, run_each
from llamavision._runs import temporary_database
from llamavision._runs.folder_run import Counts, open_run
from llamavision._runs.scan import FILE_SUFFIXES, Folder
from llamavision._runs.spreadsheet import write_csv
from llamavision._tasks.task import BatchTask

_SPREADSHEET_SUFFIXES = (".csv", ".tsv", ".xls", ".xlsx", ".ods")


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
    parser.add_argument("--password", help="the password of the encrypted PDFs")
    flags.add_task_arguments(parser)
    parser.add_argument(
        "--jobs", type=int, default=8, metavar="N", help="pictures under way at once (default: 8)"
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    flags.add_model_arguments(parser)
    flags.add_answer_arguments(parser)


def run_batch(arguments: Namespace) -> None:
    task = flags.read_task(arguments, arguments.question)
    _check(arguments)
    with temporary_database() as database:
        own_names = [path.name for path in (arguments.output, arguments.csv) if path]
        folder = Folder(arguments.folder, database, own_names, arguments.password)
        if not len(folder):
            suffixes = ", ".join(FILE_SUFFIXES)
            raise lv.ImageError(f"There are no pictures in {arguments.folder}: no name ends in {suffixes}.")
        # No picture comes twice, so a cache of encoded ones would only fill up.
        with flags.load_model(arguments, cache_bytes=0, progress=not arguments.quiet) as model:
            _run_on(folder, model, task, arguments)


def _check(arguments: Namespace) -> None:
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


def _run_on(folder: Folder, model: lv.Model, task: BatchTask[Any], arguments: Namespace) -> None:
    if model.vision_device is None:
        raise lv.ImageError("This model reads only text: it has no projector. Pass --mmproj.")
    task = task.for_model(pipeline := model._pipeline)
    if mistake := find_mistake(pipeline, task, arguments.question):
        raise mistake
    settings = flags.hash_settings(arguments, options=arguments.options, extract=arguments.extract)
    shared = {"prompt": arguments.question, "model": model.files.fingerprint(), "settings": settings}
    with open_run(folder, arguments.output, shared, retry_errors=arguments.retry_errors) as run:
        counts, quiet = run.counts, arguments.quiet
        with output.progress_bar(
            "pictures", quiet, iterable=folder, desc="Checking", delay=2, leave=False
        ) as names:
            for name in names:
                run.check(name)
        requests = ((arguments.question, image) if task.takes_prompt else image for image in run.images())
        begin = partial(run_each, pipeline, task, requests, concurrency=arguments.jobs, keep_errors=True)
        with (
            lv.Results(begin) as outcomes,
            output.progress_bar("pictures", quiet, total=counts.total, initial=counts.finished) as bar,
        ):
            for index, outcome in outcomes:
                run.record(index, _fields(task, run.path(index), outcome))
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


def _fields(task: BatchTask[Any], path: str, outcome: object) -> dict[str, Any]:
    if isinstance(outcome, REQUEST_ERRORS):
        return {"error": str(outcome)}
    if isinstance(outcome, lv.Error):
        raise lv.Error(f"Stopped at {path}: {outcome}") from outcome
    fields, problem = task.to_json(outcome), task.problem(outcome)
    fields.pop("timings", None)  # they include waiting for the other pictures
    return fields | ({"error": str(problem)} if problem else {})
