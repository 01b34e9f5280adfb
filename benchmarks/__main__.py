"""Runs one of the benchmarks in this folder. README.md says what each needs."""

import ast
import platform
import re
import sys
import tempfile
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from benchmarks.support.against_stock import limit_to_avx2
from benchmarks.support.harness import Run
from llamavision import _core
from tests.tiny import write_family

HERE = Path(__file__).parent
BENCHMARKS = {path.stem: path for path in sorted(HERE.glob("[a-z]*.py"))}


def list_benchmarks():
    """Reads the docstrings without importing, as some benchmarks need packages that others do not."""
    lines = ["usage: python -m benchmarks NAME [PART...] [--help]\n"]
    for name, path in BENCHMARKS.items():
        summary = ast.get_docstring(ast.parse(path.read_text("utf-8"))).partition("\n")[0]
        lines.append(f"{name:10} {summary}")
    return "\n".join(lines)


def parse_run(name, benchmark, words):
    parts = {part.__name__: part for part in benchmark.PARTS}
    parser = ArgumentParser(
        f"python -m benchmarks {name}",
        description=benchmark.__doc__,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)} (default: all)")
    parser.add_argument("--rounds", type=int, help="how often each contestant is measured")
    parser.add_argument("--quick", action="store_true", help="only check that it runs, with tiny models")
    parser.add_argument("--avx2", action="store_true", help="limit our kernels and the stock ones to AVX2")
    parser.add_argument(
        "--folder", type=Path, default=HERE.parent / "build/benchmarks", help="keeps models of random weights"
    )
    if hasattr(benchmark, "MODEL"):
        parser.add_argument("-m", "--model", default=benchmark.MODEL, help="default: %(default)s")
    if hasattr(benchmark, "add_arguments"):
        benchmark.add_arguments(parser)
    run = parser.parse_args(words, Run())
    if unknown := set(run.parts) - set(parts):
        parser.error(f"There is no part named {unknown.pop()}. The parts are: {', '.join(parts)}.")
    run.parts = [parts[name] for name in run.parts or parts]
    return run


def describe_machine():
    processor = platform.processor()
    with suppress(OSError, TypeError):
        fields = r"cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.+)"
        found = re.search(fields, Path("/proc/cpuinfo").read_text())
        processor = f"{found[3]} (family {found[1]}, model {found[2]})"
    return f"{processor}, {_core.default_threads()} threads, the {_core.kernel_name()} kernels"


def main():
    name, *words = sys.argv[1:] or ["--help"]
    if name not in BENCHMARKS:
        print(list_benchmarks())
        return 0 if name in ("-h", "--help") else 2
    run = parse_run(name, import_module(f"benchmarks.{name}"), words)
    if run.avx2:
        limit_to_avx2()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch:
        run.scratch = Path(scratch)
        if run.quick:
            run.folder = run.scratch
            run.model = str(write_family("smolvlm-fast", run.scratch / "tiny")[0].parent)
        run.folder.mkdir(parents=True, exist_ok=True)
        for part in run.parts:
            part(run)
    return int(run.has_missed)


if __name__ == "__main__":
    sys.exit(main())
