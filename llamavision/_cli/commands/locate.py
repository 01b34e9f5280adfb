"""`llamavision locate PICTURE WHAT`"""

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

import llamavision as lv
from llamavision._cli import flags, inputs, output

_DRAWING_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def add_locate_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("picture", help="a picture or one page, as a file or URL (- is stdin)")
    parser.add_argument("what", help='what to find, such as "red car"')
    parser.add_argument("--draw", type=Path, metavar="FILE", help="also write the picture with its boxes")
    parser.add_argument("--json", action="store_true", help="print the picture's size and the boxes as JSON")
    parser.add_argument("--max-tokens", type=int, help="the longest answer")
    flags.add_document_arguments(parser)
    flags.add_model_arguments(parser)
    flags.add_answer_arguments(parser, only={"detail", "timeout"})


def run_locate(arguments: Namespace) -> None:
    # The arguments are checked before the model loads, so that a mistake fails before any download.
    flags.answer_options(arguments)
    document = inputs.open_document(arguments.picture, arguments)
    if len(document) > 1:
        raise lv.ImageError(f"This has {len(document):,} pages. Choose one with --pages.")
    if arguments.draw:
        if arguments.draw.suffix.lower() not in _DRAWING_SUFFIXES:
            raise lv.PromptError(f"--draw takes a file that ends in {', '.join(_DRAWING_SUFFIXES)}.")
        inputs.check_target("--draw", arguments.draw, arguments, arguments.picture)
    with flags.load_model(arguments) as model:
        settings = {name: getattr(arguments, name) for name in ("detail", "max_tokens", "timeout")}
        boxes = model.locate(arguments.what, document, **settings)
    if arguments.json:
        output.print_json({"size": document[0].size, "boxes": list(map(asdict, boxes))})
    elif boxes:
        print(*(f"{b.left:g} {b.top:g} {b.right:g} {b.bottom:g}  {b.label}" for b in boxes), sep="\n")
    else:
        print("Nothing was found.", file=sys.stderr)
    if arguments.draw:
        arguments.draw.parent.mkdir(parents=True, exist_ok=True)
        output.draw_boxes(document[0], list(map(asdict, boxes)), arguments.draw)
