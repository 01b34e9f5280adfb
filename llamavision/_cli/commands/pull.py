"""`llamavision pull [MODEL]`"""

from argparse import ArgumentParser, Namespace

import llamavision as lv
from llamavision._cli import flags, output


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="MODEL", help="the same as -m")
    parser.add_argument("--json", action="store_true", help="print the files' paths as JSON")
    flags.add_source_arguments(parser)


def run(arguments: Namespace) -> None:
    if arguments.source and arguments.model:
        raise lv.ModelError("Name the model once: with -m, or without.")
    files = lv.download(
        arguments.source or arguments.model, mmproj=arguments.mmproj, revision=arguments.revision
    )
    output.print_files(files, arguments.json)
