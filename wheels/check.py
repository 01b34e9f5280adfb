"""Check a Linux x86-64 release wheel, and optionally its relatives. README.md says what this needs."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
QUESTION = ["HuggingFaceTB/SmolVLM-256M-Instruct", ROOT / "examples/photos/cat.png"]
# JetPack 6 has glibc 2.35, so a wheel must not need a newer one.
NEWEST_GLIBC = 35
VARIANTS = {"Nehalem": "sse42", "Haswell": "haswell"}
# qemu emulates this processor in place of Orin's Cortex-A78AE, which has the same instruction sets.
ARM_PROCESSOR = "cortex-a76"

PROBE = "from wheels import probe; probe.main()"
PEER_IMPORTS = {
    "as it loads itself": "import llama_cpp.mtmd_cpp",
    "made global": "import ctypes as c, llama_cpp.mtmd_cpp as m; c.CDLL(m._libmtmd._name, c.RTLD_GLOBAL)",
}


def run(*command: object, **options: Any) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if result.returncode:
        sys.exit(f"FAILED with status {result.returncode}: {result.args}\n{result.stdout}{result.stderr}")
    return result.stdout


def check(passed: object, claim: str) -> None:
    if not passed:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def qemu(machine: str) -> str:
    return shutil.which(f"qemu-{machine}-static") or shutil.which(f"qemu-{machine}") or sys.exit("No qemu.")


def audit(wheel: Path, work: Path) -> None:
    tag = re.search(r'platform\s+tag:\s+"manylinux_2_(\d+)_', run("auditwheel", "show", wheel))
    check(tag and int(tag[1]) <= NEWEST_GLIBC, f"auditwheel: needs glibc 2.{tag and tag[1]} at most")
    with zipfile.ZipFile(wheel) as archive:
        libraries = [archive.extract(name, work / "unpacked") for name in archive.namelist() if ".so" in name]
    run("abi3audit", "--strict", wheel)
    check("-cp310-abi3-" in wheel.name, "abi3audit: keeps to Python 3.10's stable ABI")
    paths = re.findall(r"Library r(?:un)?path: \[(.*)\]", run("readelf", "-d", *libraries))
    check(set(paths) == {"$ORIGIN", "$ORIGIN/lib"}, f"its libraries search only {sorted(set(paths))}")


def install(python: str, work: Path, *packages: object) -> Path:
    folder = Path(tempfile.mkdtemp(dir=work))
    run("uv", "venv", "-p", python, folder)
    run("uv", "pip", "install", "-p", folder, "--only-binary", ":all:", *packages)
    return folder / "bin/python"


def probe(work: Path, *command: object, code: str = PROBE, ask: bool = False, **variables: str) -> Any:
    """Run wheels/probe.py away from the checkout, with no compiler or any other program on PATH."""
    environment = os.environ | {"PATH": str(work / "empty"), "PYTHONPATH": ""} | variables
    # Under qemu, this variable would make numpy use the host's instruction set.
    environment.pop("OPENBLAS_CORETYPE", None)
    report = json.loads(run(*command, "-c", code, *(QUESTION if ask else []), cwd=work, env=environment))
    if not Path(report["package"]).is_relative_to(work):
        sys.exit(f"FAILED: {report['package']} is not the wheel under test")
    return report


def check_answer(report: Any, setting: str) -> None:
    check("cat" in report["answer"].lower(), f"{setting}, variant {report['variant']}: {report['answer']!r}")


def check_tokens(report: Any, reference: Any, setting: str) -> None:
    tokens = report["tokens"]
    agrees = tokens["F32"] == reference["tokens"]["F32"] and len(tokens["F16"]) == len(tokens["F32"]) == 8
    check(agrees, f"{setting}, variant {report['variant']}: generates, and in F32 the host's own tokens")


def check_beside_peer(python: Path, work: Path) -> None:
    """Check, in the dynamic loader's trace, that llama-cpp-python's libraries serve none of our symbols."""
    for index, (manner, code) in enumerate(PEER_IMPORTS.items()):
        trace = {"LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": str(work / f"trace{index}")}
        report = probe(work, python, code=f"{code}; {PROBE}", ask=True, **trace)
        check_answer(report, f"after llama-cpp-python, {manner}")
        log = "".join(path.read_text(errors="replace") for path in work.glob(f"trace{index}.*"))
        bindings = re.findall(r"binding file (\S+) .* to (\S+) .* symbol `(\w+)'", log)
        ours = [(target, symbol) for source, target, symbol in bindings if "/llamavision/" in source]
        # GCC makes one copy of the C++ library's own constants serve the whole process.
        crossed = [s for target, s in ours if "/llama_cpp/" in target and not re.match(r"_Z(GV)?Z?N?K?St", s)]
        check(
            ours and not crossed,
            f"  of our {len(ours)} bindings, its code serves {len(crossed)} {crossed[:5]}",
        )


def check_arm(wheel: Path, python: Path, sysroot: Path, work: Path, reference: Any) -> None:
    target = ["--python-platform", "aarch64-manylinux_2_39", "--python-version", "3.10"]
    run("uv", "pip", "install", "-p", sys.executable, "--target", work / "arm", *target, wheel)
    command = [qemu("aarch64"), "-cpu", ARM_PROCESSOR, "-L", sysroot, python]
    check_tokens(probe(work, *command, PYTHONPATH=str(work / "arm")), reference, f"aarch64 {ARM_PROCESSOR}")


def check_companion(python: str, wheel: Path, links: Path, work: Path) -> None:
    installed = install(python, work, "pip", wheel)
    run(installed, "-m", "pip", "install", "--find-links", links, "llamavision[cuda13]", cwd=work)
    report = probe(work, installed, ask=True)
    check_answer(report, "with llamavision[cuda13]")
    if report["cuda"] == "cuda:0":
        check(not report["warnings"], "  it runs on the GPU")
    else:
        check("(cuda13) cannot be used" in report["cuda"], f"  'cuda' raises: {report['cuda']}")
        check(any("Running on the CPU" in warning for warning in report["warnings"]), "  'auto' warns")


def parse_arguments() -> argparse.Namespace:
    def path(name: str) -> Path:
        return Path(name).absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=path)
    parser.add_argument("--python", nargs="+", default=[sys.executable], help="interpreters to try it under")
    parser.add_argument("--peer", type=path, help="a wheel of llama-cpp-python, to import first")
    parser.add_argument(
        "--arm",
        nargs=3,
        type=path,
        metavar=("WHEEL", "PYTHON", "SYSROOT"),
        help="with an aarch64 Python 3.10",
    )
    parser.add_argument("--companions", type=path, metavar="FOLDER", help="holds the cuda13 companion")
    return parser.parse_args()


def main(arguments: argparse.Namespace, work: Path) -> None:
    audit(arguments.wheel, work)
    for part in ("tests/tiny", "wheels"):
        shutil.copytree(ROOT / part, work / part)

    for interpreter in arguments.python:
        python = install(interpreter, work, arguments.wheel)
        reference = probe(work, python, ask=True)
        check_answer(reference, f"Python {reference['python']} with no compiler")
    for processor, variant in VARIANTS.items():
        report = probe(work, qemu("x86_64"), "-cpu", processor, python)
        check(report["variant"] == variant, f"{processor} is given {report['variant']}")
        check_tokens(report, reference, processor)

    if arguments.peer:
        check_beside_peer(install(arguments.python[0], work, arguments.wheel, arguments.peer), work)
    if arguments.arm:
        check_arm(*arguments.arm, work, reference)
    if arguments.companions:
        check_companion(arguments.python[0], arguments.wheel, arguments.companions, work)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(parse_arguments(), Path(folder).resolve())
