"""The only code that touches cffi."""

from llamavision._core.accelerator import kernel_name, kernel_names
from llamavision._core.backends.devices import (
    Device,
    choose_device,
    core_commit,
    cpu_features,
    devices,
    installed_backends,
    unused_hardware,
)
from llamavision._core.backends.jetson import jetpack
from llamavision._core.context import Context, Floats, Integers, InvalidBatch, Run
from llamavision._core.logs import logger
from llamavision._core.mtmd import Chunk, Encoder, Geometry
from llamavision._core.native import LIBRARY_DIR, return_freed_memory
from llamavision._core.placement import Placement, Stopped, Workers
from llamavision._core.rope import read_rope
from llamavision._core.samplers import Chain, Grammar
from llamavision._core.threads import MAX_THREADS, default_threads
from llamavision._core.vocab import Vocab, encode_text
from llamavision._core.weights import Weights, quant_names, quantize

__all__ = [
    "LIBRARY_DIR",
    "MAX_THREADS",
    "Chain",
    "Chunk",
    "Context",
    "Device",
    "Encoder",
    "Floats",
    "Geometry",
    "Grammar",
    "Integers",
    "InvalidBatch",
    "Placement",
    "Run",
    "Stopped",
    "Vocab",
    "Weights",
    "Workers",
    "choose_device",
    "core_commit",
    "cpu_features",
    "default_threads",
    "devices",
    "encode_text",
    "installed_backends",
    "jetpack",
    "kernel_name",
    "kernel_names",
    "logger",
    "quant_names",
    "quantize",
    "read_rope",
    "return_freed_memory",
    "unused_hardware",
]  # fmt: skip
