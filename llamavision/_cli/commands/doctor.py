"""`llamavision doctor`"""

import platform
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

import llamavision as lv
from llamavision import _core
from llamavision._cli import output
from llamavision._cli.device_check import MAX_ERROR, check_devices
from llamavision._core.backends.devices import installed_backends, unused_gpu_advice
from llamavision._store.hub.sources import MEMORY_GIB, RECOMMENDED
from llamavision._store.paths import cache_folder

_GIB = 2**30


def add_doctor_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--check", action="store_true", help="run a tiny model on every device, and compare it with the CPU"
    )


def run_doctor(arguments: Namespace) -> int:
    devices, backends = lv.devices(), installed_backends()
    report = {
        "llamavision": lv.__version__,
        "core": f"llama.cpp {_core.llama_cpp_commit()}",
        "python": platform.python_version(),
        "system": platform.platform(),
        "jetpack": _core.jetpack(),
        "jetson_linux": _core.jetson_linux(),
        "cpu_variant": backends[-1].variant,
        "cpu_features": " ".join(_core.cpu_features()),
        "kernels": _core.kernel_name() or "none for this processor; the stock ones are used",
        "threads": _core.default_threads(),
        "converted_models": str(cache_folder()),
        "advice": unused_gpu_advice(),
    }
    fitting = {device.name: _aliases_that_fit(device.name) for device in devices}
    if arguments.json:
        loaded = [
            {"name": one.name, "variant": one.variant, "library": str(one.library), "problem": one.problem}
            for one in backends
        ]
        listed = {"backends": loaded, "devices": list(map(asdict, devices)), "aliases_that_fit": fitting}
        listed["best_alias"] = {device: _best(aliases or []) for device, aliases in fitting.items()}
        checks = list(check_devices()) if arguments.check else []
        output.print_json(report | listed | ({"checks": list(map(asdict, checks))} if checks else {}))
        return int(not all(check.passed for check in checks))
    for name, value in report.items():
        if value is not None:
            _show(name.replace("_", " "), value)
    for backend in backends:
        state = "loaded" if backend.devices else "not usable"
        _show("backend", f"{backend.title}: {state}, {backend.library}")
        if backend.problem:
            _show("", backend.problem)
    for device in devices:
        _show_device(device, fitting[device.name])
    return _show_checks() if arguments.check else 0


def _aliases_that_fit(device: str) -> list[str] | None:
    available = _core.available_memory(device)
    return (
        None if available is None else [name for name, gib in MEMORY_GIB.items() if gib * _GIB <= available]
    )


def _best(fitting: list[str]) -> str | None:
    return next((name for name in RECOMMENDED if name in fitting), None)


def _show_device(device: lv.Device, fitting: list[str] | None) -> None:
    _show("device", f"{device.name}: {device.description}, {device.total_memory / _GIB:.1f} GiB")
    if fitting is None:
        return
    if best := _best(fitting):
        _show("  best that fits", best)
    too_large = [f"{name} ({gib} GiB)" for name, gib in MEMORY_GIB.items() if name not in fitting]
    _show("  models that fit", (", ".join(fitting) or "none") if too_large else "every alias")
    if too_large:
        _show("  too large now", ", ".join(too_large))


def _show_checks() -> int:
    """Returns the command's status."""
    status = 0
    for check in check_devices():
        _show("check", f"{check.device}: {'passed' if check.passed else 'FAILED'} in {check.seconds} s")
        errors = ", ".join(f"{step} {error:.2%}" for step, error in check.errors.items())
        _show("", check.problem or f"off by: {errors} (the limit is {MAX_ERROR:.0%})")
        status |= not check.passed
    return status


def _show(label: str, value: object) -> None:
    print(f"{label:<18}{value}", flush=True)
