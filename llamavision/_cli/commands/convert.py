"""`llamavision convert CHECKPOINT FOLDER`"""

import inspect
from argparse import ArgumentParser, Namespace

import llamavision as lv
from llamavision._cli import output


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="CHECKPOINT", help="a folder or a hub repo, of a model or a PEFT adapter"
    )
    parser.add_argument("out_dir", metavar="FOLDER", help="where the model and its projector go")
    # convert's own default gives way to a tag on the source, where an explicit Q8_0 would conflict.
    quant = inspect.signature(lv.convert).parameters["quant"].default
    parser.add_argument(
        "-q", "--quant", default=quant, help="F16, Q4_K_M and the like (default: Q8_0, or F16 for an adapter)"
    )
    parser.add_argument("--json", action="store_true", help="print the files' paths as JSON")


def run(arguments: Namespace) -> None:
    output.print_files(lv.convert(arguments.source, arguments.out_dir, quant=arguments.quant), arguments.json)
