"""`llamavision batch FOLDER QUESTION -o RESULTS`"""

import sys
import warnings
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import llamavision as lv
from llamavision._cli import flags, inputs, output
from llamavision._files import locked
from llamavision._requests.each import REQUEST_ERRORS, find_mistake, run_each
from llamavision._runs import temporary_database
from llamavision._runs.folder_run import Counts, FolderRun, open_run
from llamavision._runs.scan import FILE_SUFFIXES, Folder
from llamavision._runs.spreadsheet import Table
from llamavision._tasks.extract.extractor import check_locale
from llamavision._tasks.task import BatchTask, Pipeline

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
    parser.add_argument(
        "--overwrite", action="store_true", help="let --csv replace a file that is not this run's"
    )
    retry = partial(parser.add_argument, action="append_const", dest="retry", default=[])
    retry("--retry-errors", const="failed", help="ask again about pictures that failed")
    retry("--retry-cut", const="cut", help="ask again about pictures whose answer was cut short")
    parser.add_argument("--password", help="the password of the encrypted PDFs")
    flags.add_task_arguments(parser)
    parser.add_argument(
        "--jobs", type=int, default=8, metavar="N", help="pictures under way at once (default: 8)"
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    flags.add_model_arguments(parser)
    flags.add_answer_arguments(parser)


def run_batch(arguments: Namespace) -> int:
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
            counts = _run_on(folder, model, task, arguments)
    return 1 if counts.has_failures else 0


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
    inputs.check_text_target("-o", output, arguments)
    if table:
        inputs.check_text_target("--csv", table, arguments)
    if output.suffix.lower() in _SPREADSHEET_SUFFIXES:
        warnings.warn(f"{output} gets JSON Lines, whatever its name. For CSV, add --csv FILE.", stacklevel=1)


def _run_on(folder: Folder, model: lv.Model, task: BatchTask[Any], arguments: Namespace) -> Counts:
    if model.vision_device is None:
        raise lv.ImageError("This model reads only text: it has no projector. Pass --mmproj.")
    task = task.for_model(pipeline := model._pipeline)
    if mistake := find_mistake(pipeline, task, arguments.question):
        raise mistake
    settings = flags.hash_settings(
        arguments, options=arguments.options, extract=arguments.extract, locale=check_locale(arguments.locale)
    )
    shared = {"prompt": arguments.question, "model": model.files.fingerprint(), "settings": settings}
    with ExitStack() as stack:
        run = stack.enter_context(open_run(folder, arguments.output, shared, retry=arguments.retry))
        if table := arguments.csv and Table(arguments.csv.resolve(), arguments.output, run.journal):
            stack.enter_context(locked(arguments.csv.resolve()))
            _check_table(table, arguments)
        _answer(folder, run, pipeline, task, arguments)
        counts = run.counts
        if not arguments.quiet or counts.has_failures or counts.has_cut_answers or counts.unread:
            summary = _summary(counts, folder.n_skipped, arguments.max_tokens)
            print(f"{arguments.output}: {summary}", file=sys.stderr)
        if table:
            _check_table(table, arguments)  # again, as someone may have saved it during the run
            table.write()
    return counts


def _check_table(table: Table, arguments: Namespace) -> None:
    if not (arguments.overwrite or table.is_replaceable()):
        raise lv.PromptError(
            f"{arguments.csv} exists, and is not a table that batch made of {arguments.output}, or has been "
            "edited. Choose another name, or pass --overwrite to replace it."
        )


def _answer(
    folder: Folder, run: FolderRun, pipeline: Pipeline, task: BatchTask[Any], arguments: Namespace
) -> None:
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


def _summary(counts: Counts, n_skipped: int, max_tokens: int | None) -> str:
    now, before = counts.now, counts.before
    text = f"{now['answered']:,} answered"
    if now["cut"]:
        text += f", {now['cut']:,} cut short"
    text += f", {now['failed']:,} failed, {before['answered'] + before['cut']:,} done before"
    if before["cut"]:
        text += f" ({before['cut']:,} of them cut short)"
    if before["failed"]:
        text += f", {before['failed']:,} failed before"
    if n_skipped:
        text += f", {n_skipped:,} skipped for their file type"
    if now["failed"] or before["failed"]:
        text += "; --retry-errors asks again about those that failed"
    if counts.has_cut_answers and max_tokens:
        text += "; for whole answers, leave out --max-tokens and name a new output"
    elif counts.has_cut_answers:
        text += "; --retry-cut asks again about those that were cut"
    if counts.unread:
        fields = "1 field is" if counts.unread == 1 else f"{counts.unread:,} fields are"
        text += f"; {fields} unread and left empty, with the cause under 'unread'"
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
