"""`doctor --check`: runs a tiny generated model on every device, and compares each with the CPU."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from llamavision import _isolation
from llamavision._core import devices
from llamavision._gguf.model_files import ModelFiles
from llamavision._loading.load import load
from llamavision._threads import start_thread
from llamavision.errors import Error

# Rounding errors reach up to a third of this limit. The wrong picture gives over three times the limit.
MAX_ERROR = 0.05
_QUANTS = ("F16", "Q8_0")
_TIMEOUT_SECONDS = 300  # a driver may first have to compile its kernels

TILE_SIDE = 64
_WIDTH, _HEADS, _PATCH, _MERGE, _LAYERS = 128, 2, 8, 2, 2
_CONTROL_TOKENS = ["<s>", "</s>", "<fake_token_around_image>", "<global-img>", "<image>"]
_CONTROL_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]

_Results = dict[str, NDArray[np.float32]]


@dataclass(frozen=True)
class DeviceCheck:
    device: str
    passed: bool
    seconds: float
    # For each step, the norm of its difference from the reference, divided by the norm of the reference.
    errors: dict[str, float] = field(default_factory=dict)
    problem: str | None = None


def check_devices() -> Iterator[DeviceCheck]:
    """Compares each device's results with those of llama.cpp's own CPU kernels."""
    with tempfile.TemporaryDirectory() as folder:
        models = {quant: write_tiny_model(Path(folder), quant) for quant in _QUANTS}
        reference = run_steps(models, "cpu", accelerate=False)
        for device in devices():
            started = time.perf_counter()
            results = _run_in_helper(models, device.name)
            seconds = round(time.perf_counter() - started, 1)
            if isinstance(results, str):
                yield DeviceCheck(device.name, False, seconds, problem=results)
            else:
                errors = {step: relative_error(results[step], reference[step]) for step in reference}
                yield DeviceCheck(device.name, max(errors.values()) < MAX_ERROR, seconds, errors)


def run_steps(
    models: dict[str, ModelFiles], device: str, *, accelerate: bool = True, seed: int = 0
) -> _Results:
    """Runs a prompt and then single tokens with each type of weights, as a GPU has kernels for each case."""
    picture = np.random.default_rng(seed).integers(0, 256, (2 * TILE_SIDE, 2 * TILE_SIDE, 3), np.uint8)
    results = {}
    for quant, files in models.items():
        model = load(files, device=device, accelerate=accelerate, chat_template="chatml", threads=2)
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


def _run_in_helper(models: dict[str, ModelFiles], device: str) -> _Results | str:
    """The results, or what went wrong. A driver that crashes or hangs must not take the report with it."""
    try:
        with closing(helper := _isolation.TimedHelper(__name__, "run_helper")):
            results: _Results = helper.call_within(_TIMEOUT_SECONDS, models, device)
    except _isolation.NoHelperError:
        return run_steps(models, device)
    except (_isolation.HelperCrashError, _isolation.HelperLostError):
        return f"It crashed, with status {helper.process.returncode}."
    except TimeoutError:
        return f"It hung for {_TIMEOUT_SECONDS} s."
    except Error as error:
        return str(error)
    return results


def run_helper(channel: _isolation.Channel) -> None:
    def leave_with_the_parent() -> None:
        """Exits when the parent closes the channel, even if the main thread is stuck in a driver."""
        while not channel.poll(1):
            pass
        os._exit(1)

    def answer(models: dict[str, ModelFiles], device: str) -> _Results | Error:
        start_thread("llamavision-parent", leave_with_the_parent)
        try:
            return run_steps(models, device)
        except Error as error:
            return error

    _isolation.serve(channel, answer, channel.recv)


def write_tiny_model(folder: Path, quant: str) -> ModelFiles:
    """A small SmolVLM of random weights, whose logits depend on every pixel. Its projector is always F16."""
    files = folder / f"model-{quant}.gguf", folder / "mmproj.gguf"
    _write_language_model(_RandomFile(files[0], "llama", quant))
    _write_projector(_RandomFile(files[1], "clip", "F16"))
    return ModelFiles(*files)


class _RandomFile(gguf.GGUFWriter):
    def __init__(self, path: Path, architecture: str, quant: str) -> None:
        super().__init__(path, architecture)
        self._quant = gguf.GGMLQuantizationType[quant]
        self._random = np.random.default_rng(0)

    def add_noise(self, name: str, *shape: int, scale: float, mean: float = 0) -> None:
        self.add_tensor(name, self._random.normal(mean, scale, shape).astype(np.float32))

    def add_matrix(self, name: str, outputs: int, inputs: int, gain: float = 1) -> None:
        values = self._random.normal(0, gain / inputs**0.5, (outputs, inputs)).astype(np.float32)
        self.add_tensor(f"{name}.weight", gguf.quantize(values, self._quant), raw_dtype=self._quant)

    def add_norm(self, name: str) -> None:
        self.add_noise(f"{name}.weight", _WIDTH, scale=0.1, mean=1)

    def finish(self) -> None:
        self.write_header_to_file()
        self.write_kv_data_to_file()
        self.write_tensors_to_file()
        self.close()


def _write_language_model(file: _RandomFile) -> None:
    kinds = dict.fromkeys(_CONTROL_TOKENS, gguf.TokenType.CONTROL)
    kinds |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    file.add_tokenizer_model("llama")
    file.add_token_list(list(kinds))
    file.add_token_types(list(map(int, kinds.values())))
    file.add_bos_token_id(0)
    file.add_eos_token_id(1)
    file.add_context_length(512)
    file.add_block_count(_LAYERS)
    file.add_embedding_length(_WIDTH)
    file.add_feed_forward_length(2 * _WIDTH)
    file.add_head_count(_HEADS)
    file.add_layer_norm_rms_eps(1e-5)

    file.add_matrix("token_embd", len(kinds), _WIDTH, gain=_WIDTH**0.5)
    for layer in range(_LAYERS):
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            file.add_matrix(f"blk.{layer}.{name}", _WIDTH, _WIDTH, gain=1.3)
        for name in ("ffn_gate", "ffn_up"):
            file.add_matrix(f"blk.{layer}.{name}", 2 * _WIDTH, _WIDTH)
        file.add_matrix(f"blk.{layer}.ffn_down", _WIDTH, 2 * _WIDTH)
        file.add_norm(f"blk.{layer}.attn_norm")
        file.add_norm(f"blk.{layer}.ffn_norm")
    file.add_norm("output_norm")
    file.add_matrix("output", len(kinds), _WIDTH)
    file.finish()


def _write_projector(file: _RandomFile) -> None:
    file.add_clip_has_vision_encoder(True)
    file.add_clip_projector_type("idefics3")
    file.add_vision_use_gelu(True)
    file.add_vision_image_size(TILE_SIDE)
    file.add_vision_preproc_image_size(2 * TILE_SIDE)
    file.add_vision_patch_size(_PATCH)
    file.add_vision_projector_scale_factor(_MERGE)
    file.add_vision_block_count(_LAYERS)
    file.add_vision_embedding_length(_WIDTH)
    file.add_vision_feed_forward_length(2 * _WIDTH)
    file.add_vision_projection_dim(_WIDTH)
    file.add_vision_head_count(_HEADS)
    file.add_vision_attention_layernorm_eps(1e-6)
    file.add_vision_image_mean([0.5] * 3)
    file.add_vision_image_std([0.5] * 3)

    file.add_noise("v.patch_embd.weight", _WIDTH, 3, _PATCH, _PATCH, scale=1 / _PATCH)
    file.add_noise("v.position_embd.weight", (TILE_SIDE // _PATCH) ** 2, _WIDTH, scale=0.5)
    for layer in range(_LAYERS):
        for name in ("attn_q", "attn_k", "attn_v", "attn_out"):
            file.add_matrix(f"v.blk.{layer}.{name}", _WIDTH, _WIDTH)
        file.add_matrix(f"v.blk.{layer}.ffn_up", 2 * _WIDTH, _WIDTH)
        file.add_matrix(f"v.blk.{layer}.ffn_down", _WIDTH, 2 * _WIDTH)
        file.add_norm(f"v.blk.{layer}.ln1")
        file.add_norm(f"v.blk.{layer}.ln2")
    file.add_norm("v.post_ln")
    file.add_matrix("mm.model.fc", _WIDTH, _WIDTH * _MERGE**2)
    file.finish()
