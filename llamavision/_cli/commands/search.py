"""`llamavision search FOLDER QUERY`"""

import hashlib
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import llamavision as lv
from llamavision._checks import check_number
from llamavision._cli import flags, inputs, output
from llamavision._files import has_contents, locked
from llamavision._search import sheet
from llamavision._search.embedder import DEFAULT_EMBEDDER
from llamavision._search.index import indexes_folder


def add_search_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="a folder of pictures, videos and PDFs, or one such file")
    parser.add_argument("query", nargs="+", help="words, or a picture as a file or URL (- is stdin)")
    parser.add_argument(
        "-n", "--limit", type=int, default=10, metavar="N", help="the most hits (default: 10)"
    )
    parser.add_argument("--min-score", type=float, metavar="X", help="default: where a match usually begins")
    parser.add_argument("--json", action="store_true", help="print a list, with each hit's time and page")
    parser.add_argument("--sheet", type=Path, metavar="FILE", help="also draw the hits in this PNG or JPEG")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    group = parser.add_argument_group("index")
    group.add_argument("--index", type=Path, metavar="FILE", help="default: one in llamavision's cache")
    group.add_argument(
        "--no-update", dest="update", action="store_false", help="do not look for changed files"
    )
    group.add_argument("--retry-errors", action="store_true", help="read the files that failed again")
    group = parser.add_argument_group("embedder")
    group.add_argument("-m", "--model", help=f"a SigLIP on the hub or on disk (default: {DEFAULT_EMBEDDER})")
    group.add_argument("--revision", help="a branch, tag or commit of the hub repo")
    flags.add_device_arguments(group)


def run_search(arguments: Namespace) -> None:
    _check(arguments)
    query, folder = _read_query(" ".join(arguments.query)), arguments.folder.absolute()
    settings = {
        name: getattr(arguments, name)
        for name in ("revision", "device", "threads", "accelerate", "precision")
    }
    with (
        lv.load_embedder(arguments.model, progress=not arguments.quiet, **settings) as embedder,
        # All folders share one index, so a subfolder or a renamed folder is not embedded again.
        lv.Index(arguments.index or indexes_folder() / f"{embedder.fingerprint}.sqlite", embedder) as index,
    ):
        if arguments.update:
            _update(index, folder, arguments)
        hits = index.search(query, limit=arguments.limit, min_score=arguments.min_score, within=folder)
    # The paths are printed as the folder was typed.
    paths = [
        arguments.folder / hit.path.relative_to(folder.resolve()) if folder.is_dir() else arguments.folder
        for hit in hits
    ]
    if arguments.json:
        output.print_json([asdict(hit) | {"path": str(path)} for hit, path in zip(hits, paths, strict=True)])
    else:
        for hit, path in zip(hits, paths, strict=True):
            cells = f"{hit.score:.3f}", _printable(str(path)), sheet.describe_place(hit)
            print(*filter(None, cells), sep="\t", flush=True)
    if not hits:
        print("llamavision: nothing fits the query. --min-score 0 shows what comes nearest.", file=sys.stderr)
    if arguments.sheet:
        sheet.draw_sheet(hits, arguments.sheet)


def _check(arguments: Namespace) -> None:
    if not arguments.folder.exists():
        raise lv.ImageError(
            f"There is no folder {arguments.folder}. The folder comes first, and then the query."
        )
    check_number("--limit", arguments.limit, int, 1)
    if (target := arguments.sheet) is None:
        return
    check_number("With --sheet, --limit", arguments.limit, int, 1, sheet.MAX_HITS)
    if target.suffix.lower() not in sheet.SUFFIXES or not target.parent.is_dir():
        raise lv.PromptError(f"--sheet takes a .png or .jpg file in a folder that exists, not {target}.")
    inputs.check_target("--sheet", target, arguments, " ".join(arguments.query))
    if target.exists() and (not target.is_file() or (has_contents(target) and not sheet.is_sheet(target))):
        raise lv.PromptError(f"{target} exists, and is not an earlier sheet. Choose another name.")


def _read_query(words: str) -> lv.ImageSource:
    """A word such as "dog" is text, even if a file has that name."""
    if words == "-":
        return sys.stdin.buffer.read()
    if not words.strip():
        raise lv.PromptError('There is no query. Try: llamavision search photos "a dog on grass"')
    if not (set(words) & set("./") and inputs.names_picture(words)):
        return words
    return lv.Document(inputs.literal(words))[0]


def _update(index: lv.Index, folder: Path, arguments: Namespace) -> None:
    with ExitStack() as stack:
        work = hashlib.sha256(os.fsencode(f"{index!r} {folder.resolve()}")).hexdigest()[:16]
        try:
            stack.enter_context(locked(indexes_folder() / work))
        except lv.BusyError:
            print(
                "llamavision: another search is indexing this folder, so hits may be missing.",
                file=sys.stderr,
            )
            return
        update = index.add(folder, retry_errors=arguments.retry_errors, progress=not arguments.quiet)
    errors = list(update.errors.values())
    if not (update.embedded or update.reused or errors):
        raise lv.ImageError(f"There are no pictures, videos or PDFs to search in {arguments.folder}.")
    for error in errors if arguments.verbose else errors[:1]:
        print(f"llamavision: warning: {error}", file=sys.stderr)
    if len(errors) > 1 and not arguments.verbose:
        print(
            f"llamavision: warning: {len(errors):,} files could not be read. -v lists them.", file=sys.stderr
        )


def _printable(name: str) -> str:
    """A name with a line break or a control character is quoted, so that each hit stays one line."""
    return repr(name) if any(ord(one) < 32 or 127 <= ord(one) < 160 for one in name) else name
