"""Writes a SmolVLM of random weights. It is under a megabyte, and its logits depend on every pixel."""

from pathlib import Path

import gguf
import numpy as np

import llamavision as lv

TILE_SIDE = 64
_WIDTH, _HEADS, _PATCH, _MERGE, _LAYERS = 128, 2, 8, 2, 2
_CONTROL_TOKENS = ["<s>", "</s>", "<fake_token_around_image>", "<global-img>", "<image>"]
_CONTROL_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]


def write_tiny_model(folder: Path, quant: str) -> lv.ModelFiles:
    """The language model's matrices are of type `quant`. The projector's are F16, as a real one's are."""
    files = folder / f"model-{quant}.gguf", folder / "mmproj.gguf"
    _write_language_model(_RandomFile(files[0], "llama", quant))
    _write_projector(_RandomFile(files[1], "clip", "F16"))
    return lv.ModelFiles(*files)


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
