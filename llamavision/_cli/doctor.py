"""`llamavision doctor`"""

import platform
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

import llamavision as lv
from llamavision import _core
from llamavision._cli import shared
from llamavision._store.files import cache_folder


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: Namespace) -> None:
    devices = lv.devices()
    report = {
        "llamavision": lv.__version__,
        "core": f"llama.cpp {_core.core_commit()}",
        "python": platform.python_version(),
        "system": platform.platform(),
        "cpu_features": " ".join(_core.cpu_features()),
        "threads": _core.default_threads(),
        "converted_models": str(cache_folder()),
    }
    if arguments.json:
        return shared.print_json(report | {"devices": [asdict(device) for device in devices]})
    for name, value in report.items():
        print(f"{name.replace('_', ' '):<18}{value}")
    for device in devices:
        print(f"{'device':<18}{device.name}: {device.description}, {device.total_memory / 2**30:.1f} GiB")
