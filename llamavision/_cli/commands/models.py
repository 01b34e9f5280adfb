"""The commands for model files: `pull`, `list`, `rm`, `convert` and `quantize`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

import llamavision as lv
from llamavision._cli import flags, output


def add_pull_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="MODEL", help="the same as -m")
    parser.add_argument("--json", action="store_true", help="print the files' paths as JSON")
    flags.add_source_arguments(parser)


def run_pull(arguments: Namespace) -> None:
    if arguments.source and arguments.model:
        raise lv.ModelError("Name the model once: with -m, or without.")
    files = lv.download(
        arguments.source or arguments.model, mmproj=arguments.mmproj, revision=arguments.revision
    )
    _print_files(files, arguments.json)


def add_list_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--others", action="store_true", help="also other programs' models in the hub's cache"
    )
    parser.add_argument("--json", action="store_true", help="print a list, with bytes and folders")


def run_list(arguments: Namespace) -> None:
    models = lv.cached_models(others=arguments.others)
    if arguments.json:
        output.print_json([asdict(one) | {"folders": list(map(str, one.folders))} for one in models])
    elif not models:
        print("No models are cached. `llamavision pull` downloads one.")
    else:
        rows = [["Model", "Types", "Downloaded", "Converted", "Total"]]
        rows += [[one.source, " ".join(one.types), *_sizes([one])] for one in models]
        _print_table([*rows, ["In all", "", *_sizes(models)]], alignments="<<>>>")


def _sizes(models: list[lv.CachedModel]) -> list[str]:
    downloaded = sum(model.downloaded_bytes for model in models)
    converted = sum(model.converted_bytes for model in models)
    return [
        output.format_bytes(count) if count else "-"
        for count in (downloaded, converted, downloaded + converted)
    ]


def _print_table(rows: list[list[str]], alignments: str) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(
            *(f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths, strict=True)),
            sep="  ",
        )


def add_rm_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", metavar="MODEL", help="a name from `list`, or an alias; :TYPE keeps other types"
    )
    parser.add_argument(
        "--keep-converted",
        action="store_true",
        help="delete only the checkpoint's weights; the model still loads",
    )


def run_rm(arguments: Namespace) -> None:
    for source in dict.fromkeys(arguments.sources):
        freed = lv.remove(source, keep_converted=arguments.keep_converted)
        print(f"{source}: freed {output.format_bytes(freed)}", flush=True)


def add_convert_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="CHECKPOINT", help="a folder or a hub repo, of a model or a PEFT adapter"
    )
    parser.add_argument("out_dir", metavar="FOLDER", help="where the model and its projector go")
    parser.add_argument("-q", "--quant", help="F16, Q4_K_M and the like (default: Q8_0; F16 for an adapter)")
    parser.add_argument("--overwrite", action="store_true", help="replace files that the folder already has")
    parser.add_argument(
        "--trust-remote-code",
        action="store_true",
        help="run the checkpoint's Python, and read pickled weights",
    )
    parser.add_argument("--json", action="store_true", help="print the files' paths as JSON")


def run_convert(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("quant", "overwrite", "trust_remote_code")}
    _print_files(lv.convert(arguments.source, arguments.out_dir, **options), arguments.json)


def add_quantize_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL", help="a .gguf file, a folder, an alias or a hub repo")
    parser.add_argument("out_dir", metavar="FOLDER", help="where the model and a copy of its projector go")
    parser.add_argument("-q", "--quant", default="Q4_K_M", help="Q8_0, Q6_K and the like (default: Q4_K_M)")
    parser.add_argument("--mmproj", help="the vision projector, if it is not found beside the model")
    parser.add_argument("--overwrite", action="store_true", help="replace files that the folder already has")
    parser.add_argument("--json", action="store_true", help="print the files' paths as JSON")


def run_quantize(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("quant", "mmproj", "overwrite")}
    _print_files(lv.quantize(arguments.source, arguments.out_dir, **options), arguments.json)


def _print_files(files: lv.ModelFiles, as_json: bool) -> None:
    if as_json:
        output.print_json({"model": str(files.model), "mmproj": files.mmproj and str(files.mmproj)})
    else:
        print(*dict.fromkeys(filter(None, [files.model, files.mmproj])), sep="\n")
