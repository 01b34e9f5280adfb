"""A tiny SigLIP checkpoint with random weights, in transformers' layout.

Its sizes are awkward on purpose: the patches do not fill the picture, and the two towers differ in width.
"""

import io
import json

import numpy as np
import sentencepiece
from safetensors.numpy import save_file

SIDE, PATCH, WIDTH, TEXT_WIDTH, HIDDEN, N_TOKENS, LENGTH = 60, 7, 96, 64, 136, 320, 16
_SHARED = {"intermediate_size": HIDDEN, "num_hidden_layers": 2, "num_attention_heads": 4}
CONFIG = {
    "model_type": "siglip",
    "vision_config": _SHARED | {"hidden_size": WIDTH, "image_size": SIDE, "patch_size": PATCH},
    "text_config": _SHARED
    | {
        "hidden_size": TEXT_WIDTH,
        "projection_size": WIDTH,
        "vocab_size": N_TOKENS,
        "max_position_embeddings": LENGTH,
    },
}
PROCESSOR = {
    "image_processor_type": "SiglipImageProcessor",
    "size": {"height": SIDE, "width": SIDE},
    "resample": 3,
    "image_mean": [0.5, 0.4, 0.3],
    "image_std": [0.2, 0.3, 0.4],
}


def write_siglip(folder, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    (folder / "tokenizer.model").write_bytes(_tokenizer())
    save_file(_weights(np.random.default_rng(seed)), folder / "model.safetensors", {"format": "pt"})
    return folder


def _tokenizer():
    """A token for each letter, and for each byte."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the quick brown fox jumps over a lazy dog"]),
        model_writer=(model := io.BytesIO()),
        model_type="char",
        byte_fallback=True,
        vocab_size=N_TOKENS,
        hard_vocab_limit=False,
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        minloglevel=2,
    )
    return model.getvalue()


def _weights(random):
    weights = {"logit_scale": np.float32([3]), "logit_bias": np.float32([-9])}

    def noise(name, *shape, scale=1.0, mean=0.0):
        weights[name] = random.standard_normal(shape, np.float32) * np.float32(scale) + np.float32(mean)

    def linear(name, outputs, *inputs, gain=1.0, joint="."):
        noise(f"{name}{joint}weight", outputs, *inputs, scale=gain / np.sqrt(np.prod(inputs)))
        noise(f"{name}{joint}bias", outputs, scale=0.02)

    def norm(name, width):
        noise(f"{name}.weight", width, scale=0.1, mean=1)
        noise(f"{name}.bias", width, scale=0.02)

    def feed_forward(name, width):
        linear(f"{name}.mlp.fc1", HIDDEN, width)
        linear(f"{name}.mlp.fc2", width, HIDDEN)

    for tower, width, n_positions in [
        ("vision_model", WIDTH, (SIDE // PATCH) ** 2),
        ("text_model", TEXT_WIDTH, LENGTH),
    ]:
        noise(f"{tower}.embeddings.position_embedding.weight", n_positions, width, scale=0.3)
        for layer in (f"{tower}.encoder.layers.{index}" for index in range(2)):
            for part in "q", "k", "v", "out":
                linear(f"{layer}.self_attn.{part}_proj", width, width, gain=1.5)
            norm(f"{layer}.layer_norm1", width)
            norm(f"{layer}.layer_norm2", width)
            feed_forward(layer, width)
    linear("vision_model.embeddings.patch_embedding", WIDTH, 3, PATCH, PATCH)
    norm("vision_model.post_layernorm", WIDTH)
    noise("vision_model.head.probe", 1, 1, WIDTH)
    linear("vision_model.head.attention.in_proj", 3 * WIDTH, WIDTH, gain=1.5, joint="_")
    linear("vision_model.head.attention.out_proj", WIDTH, WIDTH)
    norm("vision_model.head.layernorm", WIDTH)
    feed_forward("vision_model.head", WIDTH)
    noise("text_model.embeddings.token_embedding.weight", N_TOKENS, TEXT_WIDTH)
    norm("text_model.final_layer_norm", TEXT_WIDTH)
    linear("text_model.head", WIDTH, TEXT_WIDTH)
    return weights
