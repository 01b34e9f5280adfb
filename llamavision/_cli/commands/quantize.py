"""`llamavision quantize MODEL FOLDER`"""

from argparse import ArgumentParser, Namespace

import llamavision as lv
from llamavision._cli import output


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL", help="a .gguf file, a folder, an alias or a hub repo")
    parser.add_argument("out_dir", metavar="FOLDER", help="where the model and a copy of its projector go")
    parser.add_argument("-q", "--quant", default="Q4_K_M", help="Q8_0, Q6_K and the like (default: Q4_K_M)")
    parser.add_argument("--mmproj", help="the vision projector, if it is not found beside the model")
    parser.add_argument("--json", action="store_true", help="print the files' paths as JSON")


def run(arguments: Namespace) -> None:
    files = lv.quantize(arguments.source, arguments.out_dir, quant=arguments.quant, mmproj=arguments.mmproj)
    output.print_files(files, arguments.json)
