"""`llamavision search FOLDER QUERY`"""

import math
import os
import sys
import warnings
import zlib
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import llamavision as lv
from llamavision._checks import check_number
from llamavision._cli import flags, inputs, output, sheet
from llamavision._files import has_contents, locked
from llamavision._runs.scan import FILE_SUFFIXES
from llamavision._search.embedder import DEFAULT_EMBEDDER
from llamavision._search.index import indexes_folder
from llamavision._search.shots import is_sheet

_LOAD_FLAGS = ("revision", "device", "threads", "accelerate", "precision")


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
    settings = {name: getattr(arguments, name) for name in _LOAD_FLAGS}
    with lv.load_embedder(arguments.model, progress=not arguments.quiet, **settings) as embedder:
        # All folders share one index, so a subfolder or a renamed folder is not embedded again.
        path = arguments.index or indexes_folder() / f"{embedder.fingerprint}.sqlite"
        with lv.Index(path.absolute(), embedder) as index:
            if arguments.update:
                _update(index, folder, arguments)
            hits = index.search(query, limit=arguments.limit, min_score=arguments.min_score, within=folder)
            if not hits and not index._has_anything_within(folder):
                remedy = "" if arguments.update else " Leave out --no-update."
                raise lv.ImageError(
                    f"The index has no pictures, videos or PDFs from {arguments.folder}.{remedy}"
                )
    _print_hits(hits, arguments.folder, arguments.json)
    if arguments.sheet:
        sheet.draw_sheet(hits, arguments.sheet)


def _check(arguments: Namespace) -> None:
    if not arguments.folder.exists():
        raise lv.ImageError(
            f"There is no folder {arguments.folder}. The folder comes first, and then the query."
        )
    check_number("--limit", arguments.limit, int, 1)
    check_number("--min-score", arguments.min_score or 0, float, -math.inf)
    if (target := arguments.sheet) is None:
        return
    check_number("With --sheet, --limit", arguments.limit, int, 1, sheet.MAX_HITS)
    if target.suffix.lower() not in sheet.SUFFIXES or not target.parent.is_dir():
        raise lv.PromptError(f"--sheet takes a .png or .jpg file in a folder that exists, not {target}.")
    inputs.check_target("--sheet", target, arguments, " ".join(arguments.query))
    if target.exists() and (not target.is_file() or (has_contents(target) and not is_sheet(target))):
        raise lv.PromptError(f"{target} exists, and is not an earlier sheet. Choose another name.")


def _read_query(words: str) -> lv.ImageSource:
    """A word such as "dog" is text, even if a file has that name."""
    if words == "-":
        return sys.stdin.buffer.read()
    if not words.strip():
        raise lv.PromptError('There is no query. Try: llamavision search photos "a dog on grass"')
    has_suffix = words.lower().endswith(FILE_SUFFIXES)
    if has_suffix or (("/" in words or "." in words) and inputs.names_picture(words)):
        return lv.Document(inputs.literal(words))[0]
    return words


def _update(index: lv.Index, folder: Path, arguments: Namespace) -> None:
    """Two runs on one folder would do the same work twice, so the second only searches."""
    with ExitStack() as stack:
        key = zlib.crc32(os.fsencode(folder.resolve()))
        try:
            stack.enter_context(locked(index._path.with_name(f"{index._path.name}-{key:08x}")))
        except lv.BusyError:
            warnings.warn("Another search is indexing this folder, so hits may be missing.", stacklevel=1)
            return
        update = index.add(folder, retry_errors=arguments.retry_errors, progress=not arguments.quiet)
    errors = list(update.errors.values())
    if len(errors) > 1 and not arguments.verbose:
        errors = [f"{errors[0]} In all, {len(errors):,} files have errors, which -v lists."]
    for error in errors:
        warnings.warn(error, stacklevel=1)


def _print_hits(hits: list[lv.Hit], folder: Path, as_json: bool) -> None:
    """Each path starts with the folder as the user typed it, and not with its absolute form."""
    root = folder.resolve() if folder.is_dir() else None
    paths = [str(folder / hit.path.relative_to(root) if root else folder) for hit in hits]
    if as_json:
        output.print_json([asdict(hit) | {"path": path} for hit, path in zip(hits, paths, strict=True)])
    else:
        for hit, path in zip(hits, paths, strict=True):
            cells = f"{hit.score:.3f}", _printable(path), sheet.describe_place(hit)
            print(*filter(None, cells), sep="\t", flush=True)
    if not hits:
        print("llamavision: nothing fits the query. --min-score 0 shows what comes nearest.", file=sys.stderr)


def _printable(name: str) -> str:
    """A name with a line break or a control character is quoted, so that each hit stays one line."""
    return repr(name) if any(ord(one) < 32 or 127 <= ord(one) < 160 for one in name) else name
