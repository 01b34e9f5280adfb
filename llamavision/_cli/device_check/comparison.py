"""Compares each device's results with those of llama.cpp's own CPU kernels."""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import llamavision as lv
from llamavision._cli.device_check.tiny_model import TILE_SIDE, write_tiny_model

# Rounding gives up to a third of this, and another picture ten times as much.
MAX_ERROR = 0.05
_QUANTS = ("F16", "Q8_0")
_TIMEOUT_SECONDS = 300  # a driver may first have to compile its kernels

_Results = dict[str, NDArray[np.float32]]


@dataclass(frozen=True)
class DeviceCheck:
    device: str
    passed: bool
    seconds: float
    # For each step, the size of its difference from the reference, against the size of the reference.
    errors: dict[str, float] = field(default_factory=dict)
    problem: str | None = None


def check_devices() -> Iterator[DeviceCheck]:
    with tempfile.TemporaryDirectory() as folder:
        models = {quant: write_tiny_model(Path(folder), quant) for quant in _QUANTS}
        reference = run_steps(models, "cpu", accelerate=False)
        for device in lv.devices():
            started = time.perf_counter()
            results = _run_in_child(models, device.name)
            seconds = round(time.perf_counter() - started, 1)
            if isinstance(results, str):
                yield DeviceCheck(device.name, False, seconds, problem=results)
            else:
                errors = {step: relative_error(results[step], reference[step]) for step in reference}
                yield DeviceCheck(device.name, max(errors.values()) < MAX_ERROR, seconds, errors)


def run_steps(
    models: dict[str, lv.ModelFiles], device: str, *, accelerate: bool = True, seed: int = 0
) -> _Results:
    """A GPU has other kernels for many tokens than for one, and for each type of weights."""
    picture = np.random.default_rng(seed).integers(0, 256, (2 * TILE_SIDE, 2 * TILE_SIDE, 3), np.uint8)
    results = {}
    for quant, files in models.items():
        model = lv.load(files, device=device, accelerate=accelerate, chat_template="chatml", threads=2)
        with model, model.sequence() as sequence:
            image = model.encode_image(picture, detail="high")
            results["encoder"] = image.embeddings
            results[f"{quant} prompt"] = model.decode_batch({sequence: [image, 100]}, all_logits=True)[0]
            steps = [model.decode_batch({sequence: [token]}) for token in range(101, 109)]
            results[f"{quant} answer"] = np.concatenate(steps)
    return results


def relative_error(found: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    return float(f"{np.nan_to_num(error, nan=1e9, posinf=1e9):.2g}")


def _run_in_child(models: dict[str, lv.ModelFiles], device: str) -> _Results | str:
    """The results, or what went wrong. A driver that crashes or hangs must not take the report with it."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_results, args=(models, device, sender), daemon=True)
    with receiver:
        with sender:
            child.start()
        try:
            return (
                receiver.recv() if receiver.poll(_TIMEOUT_SECONDS) else f"It hung for {_TIMEOUT_SECONDS} s."
            )
        except EOFError:
            child.join()
            return f"It crashed, with status {child.exitcode}."
        finally:
            child.kill()
            child.join()


def _send_results(models: dict[str, lv.ModelFiles], device: str, sender: Connection) -> None:
    try:
        sender.send(run_steps(models, device))
    except lv.Error as error:
        sender.send(str(error))
