"""`llamavision parse DOCUMENT -o OUTPUT`"""

import os
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from pathlib import Path

import llamavision as lv
from llamavision._cli import flags, inputs
from llamavision._cli.output import draw_boxes, progress_bar
from llamavision._files import locked
from llamavision._runs import pages
from llamavision._runs.figures import with_figures
from llamavision._runs.folder_run import holds_batch_results
from llamavision._tasks.parse.parsed_page import warn_about

_DEFAULT_MODEL = "granite-docling"
_FORMATS = {".json": pages.JSON, ".jsonl": pages.JSON_LINES}
_OPTIONS = {"detail", "system", "thinking", "template_variables", "timeout"}
_OPTIONS |= {name for name, spec in lv.OPTIONS.items() if spec.sampling}


def add_parse_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("document", help="a PDF, a TIFF or a picture, as a file or URL (- is stdin)")
    parser.add_argument(
        "-o", "--output", type=Path, help="Markdown, or JSON if it ends in .json or .jsonl (default: stdout)"
    )
    parser.add_argument("--json", action="store_true", help="write JSON, with each block's box")
    parser.add_argument("--draw", type=Path, metavar="FOLDER", help="also write each page with its boxes")
    parser.add_argument(
        "--figures",
        type=Path,
        metavar="FOLDER",
        help="also write the pictures, and link them from the Markdown",
    )
    parser.add_argument("--max-tokens", type=int, help="the longest answer for a page")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    flags.add_document_arguments(parser)
    flags.add_model_arguments(parser)
    flags.add_answer_arguments(parser, detail="high", only=_OPTIONS)
    parser.set_defaults(model=os.environ.get("LLAMAVISION_MODEL") or _DEFAULT_MODEL)
    parser.epilog = f"The default model is {_DEFAULT_MODEL}. If a run is stopped, the same command goes on."


def run_parse(arguments: Namespace) -> None:
    # The arguments are checked before the model loads, so that a mistake fails before any download.
    flags.answer_options(arguments)
    document = inputs.open_document(arguments.document, arguments)
    output = _find_output(arguments)
    folders = list(filter(None, [arguments.draw, arguments.figures]))
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # raises if nothing can be written there
    with ExitStack() as stack:
        if output and pages.is_ordinary(output):
            stack.enter_context(locked(output))
        model = stack.enter_context(flags.load_model(arguments, progress=not arguments.quiet))
        if folders and model.page_format == "markdown":
            raise lv.PromptError(f"This model gives no boxes to draw or cut out. Use -m {_DEFAULT_MODEL}.")
        saved = None
        if output and pages.is_ordinary(output):
            hashes = {"document": document._stored.sha256(), "model": model.files.fingerprint()}
            task = flags.hash_settings(arguments, **hashes, dpi=arguments.dpi)
            saved = stack.enter_context(pages.saved_pages(output, task, {page.number for page in document}))
            tell = partial(print, "llamavision:", file=sys.stderr)
            is_excerpt = len(document) < document._pages.count
            output = stack.enter_context(pages.replacing(output, task, tell, is_excerpt=is_excerpt))
        if failed := _parse(model, document, saved, output, arguments):
            numbers = ",".join(map(str, sorted(failed)))
            raise lv.Error(f"{len(failed):,} of {len(document):,} pages are incomplete: {numbers}.")


def _parse(
    model: lv.Model,
    document: lv.Document,
    saved: pages.SavedPages | None,
    output: Path | None,
    arguments: Namespace,
) -> list[int]:
    """Returns the numbers of the pages that are incomplete."""
    wanted = {page.number: page for page in document}
    done = dict(saved.records) if saved else {}
    for record in done.values():
        warn_about(pages.from_record(record))
    rest = [number for number in wanted if number not in done]
    options = flags.answer_options(arguments)
    parsed = model.parse(document, pages=rest, ordered=False, **options) if rest else ()
    suffix = arguments.output.suffix.lower() if arguments.output else ""
    form = _FORMATS.get(suffix, pages.JSON if arguments.json else pages.MARKDOWN)
    # When the pages are printed to the terminal, a progress bar would break them up.
    quiet = arguments.quiet or (not output and sys.stdout.isatty())
    stem = Path(arguments.document).stem if os.path.isfile(arguments.document) else "page"  # noqa: PTH113 (never raises)
    links_from = output.parent if output and pages.is_ordinary(output) else Path()
    failed = []
    with (
        closing(pages.Writer(output, form, wanted)) as writer,
        progress_bar("pages", quiet, total=len(wanted), initial=len(done)) as bar,
    ):
        for record in chain(done.values(), map(pages.to_record, parsed)):
            number = record["number"]
            if record["error"]:
                failed.append(number)
            elif saved and number not in done:
                saved.add(record)
            if arguments.figures:
                record = with_figures(record, wanted[number], arguments.figures, stem, links_from)
            writer.add(record)
            if arguments.draw and (record["usage"] or not record["error"]):
                draw_boxes(wanted[number], record["blocks"], arguments.draw / f"{stem}-boxes-{number:04}.png")
            bar.update(number not in done)
    return failed


def _find_output(arguments: Namespace) -> Path | None:
    """The file to write, which is never a link to one. None means stdout."""
    output: Path | None = arguments.output
    if output is None or output == Path("-"):
        return None
    if output.is_dir():
        raise lv.PromptError(f"-o takes a file, and {output} is a folder.")
    inputs.check_text_target("-o", output, arguments, arguments.document)
    if output.is_file() and pages.is_ordinary(output) and holds_batch_results(output):
        raise lv.PromptError(f"{output} holds the results of llamavision batch. Choose another name for -o.")
    return output.resolve() if output.is_symlink() and pages.is_ordinary(output) else output
