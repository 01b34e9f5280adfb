"""`llamavision doctor`"""

import platform
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

import llamavision as lv
from llamavision import _core
from llamavision._cli import output
from llamavision._core.backends.devices import installed_backends, unused_gpu_advice
from llamavision._store.paths import cache_folder


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: Namespace) -> None:
    devices, backends = lv.devices(), installed_backends()
    report = {
        "llamavision": lv.__version__,
        "core": f"llama.cpp {_core.llama_cpp_commit()}",
        "python": platform.python_version(),
        "system": platform.platform(),
        "jetpack": _core.jetpack(),
        "cpu_variant": backends[-1].variant,
        "cpu_features": " ".join(_core.cpu_features()),
        "kernels": _core.kernel_name() or "none for this processor; the stock ones are used",
        "threads": _core.default_threads(),
        "converted_models": str(cache_folder()),
        "advice": unused_gpu_advice(),
    }
    if arguments.json:
        loaded = [
            {"name": one.name, "variant": one.variant, "library": str(one.library), "problem": one.problem}
            for one in backends
        ]
        output.print_json(report | {"backends": loaded, "devices": list(map(asdict, devices))})
        return
    for name, value in report.items():
        if value is not None:
            _show(name.replace("_", " "), value)
    for backend in backends:
        state = "loaded" if backend.devices else "not usable"
        _show("backend", f"{backend.title}: {state}, {backend.library}")
        if backend.problem:
            _show("", backend.problem)
    for device in devices:
        _show("device", f"{device.name}: {device.description}, {device.total_memory / 2**30:.1f} GiB")


def _show(label: str, value: object) -> None:
    print(f"{label:<18}{value}")
