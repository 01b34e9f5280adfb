"""Models with random weights at the real ones' widths, and a quarter of their layers and vocabulary.

They are written to the run's folder once, and used again. A quick run gets the tiny models in their place.
"""

from pathlib import Path

import numpy as np

import llamavision as lv
from benchmarks.support.harness import Run
from tests.tiny import build_family, mllama, templates, vocabulary, write_family
from tests.tiny.files import Gguf

# The tiny family to widen; its encoder's width, feed-forward width and layers; other metadata.
ENCODERS = {
    "Qwen3-VL-2B": ("qwen3-vl", 1024, 4096, 6, {"is_deepstack_layers": [True] + [False] * 5}),
    "Qwen2.5-VL": ("qwen2.5-vl", 1280, 3420, 8, {"n_wa_pattern": 8}),
    "Gemma 3": ("gemma3", 1152, 4304, 7, {}),
    "Gemma 4": ("gemma4", 1152, 4304, 7, {}),
}
# The tiny family to widen; its feed-forward width, layers and key heads.
_LANGUAGE_MODELS = {"Qwen3-VL-2B": ("qwen3-vl", 6144, 7, 8), "Qwen2.5-VL": ("qwen2.5-vl", 11008, 9, 2)}
# In the types that their aliases have.
PAIRS = {"Qwen3-VL-2B, Q8_0": ("Qwen3-VL-2B", "Q8_0"), "Qwen2.5-VL-3B, Q4_K_M": ("Qwen2.5-VL", "Q4_K_M")}
_HEADS, _TEXT_WIDTH, _VOCAB_SIZE = 16, 2048, 151936 // 4


def encoder_files(run: Run, name: str) -> lv.ModelFiles:
    """The language model is a thin one of the right width."""
    family, width, feed_forward, n_layers, settings = ENCODERS[name]
    if run.quick:
        return lv.ModelFiles(*write_family(family, run.folder, dtype="F16"))
    files = lv.ModelFiles(run.folder / f"{family}.gguf", run.folder / f"mmproj-{family}.gguf")
    if not files.mmproj.exists():
        model, projector = build_family(family)
        model = _widen(model, "blk", 2, lambda name, size: _TEXT_WIDTH if size == 64 else size)
        heads = {"attention.head_count": _TEXT_WIDTH // 32, "embedding_length": _TEXT_WIDTH}
        model.set(model.metadata["general.architecture"], heads)
        model.write(files.model, "F16")

        def wider(name: str, size: int) -> int:
            is_feed_forward = ".ffn_" in name
            sizes = {
                32: width,
                96: 3 * width,
                128: 4 * width,
                64: feed_forward if is_feed_forward else _TEXT_WIDTH,
            }
            return (
                width // _HEADS
                if name.endswith(("q_norm.weight", "k_norm.weight"))
                else sizes.get(size, size)
            )

        projector = _widen(projector, "v.blk", n_layers, wider)
        sizes = {"embedding_length": width, "feed_forward_length": feed_forward, "block_count": n_layers}
        heads = {"attention.head_count": _HEADS, "projection_dim": _TEXT_WIDTH}
        projector.set("clip.vision", sizes | heads | settings)
        if family.startswith("qwen"):
            _restore_merger(projector, 4 * width)
        projector.write(files.mmproj, "F16")
    return files


def language_files(run: Run, quant: str, name: str = "Qwen3-VL-2B") -> lv.ModelFiles:
    family, feed_forward, n_layers, kv_heads = _LANGUAGE_MODELS[name]
    if run.quick:
        return lv.ModelFiles(write_family(family, run.folder / "language", dtype="Q8_0")[0], None)
    source = run.folder / f"language-{family}-F16.gguf"
    if not source.exists():
        model, _ = build_family(family)
        tokens = model.metadata["tokenizer.ggml.tokens"]
        vocabulary.add_tokens(model, 1, [f"t{number}" for number in range(_VOCAB_SIZE - len(tokens))])

        def wider(name: str, size: int) -> int:
            head = 128 if "_norm" in name else 128 * kv_heads
            return {32: head, 64: _TEXT_WIDTH, 128: feed_forward}.get(size, _VOCAB_SIZE)

        del model.tensors["output.weight"]
        model = _widen(model, "blk", n_layers, wider)
        sizes = {
            "embedding_length": _TEXT_WIDTH,
            "feed_forward_length": feed_forward,
            "block_count": n_layers,
        }
        heads = {"attention.head_count": _HEADS, "attention.head_count_kv": kv_heads}
        rope = {"rope.dimension_count": 128, "rope.dimension_sections": [24, 20, 20, 0]}
        model.set(model.metadata["general.architecture"], sizes | heads | rope)
        model.write(source, "F16")
    return _quantised(source, run.folder / f"{family}-{quant}", quant)


def hybrid_files(run: Run, quant: str, *, experts: bool) -> lv.ModelFiles:
    """Qwen3.5-2B, with a third of its layers and vocabulary. With `experts`, a token takes 8 of 64."""
    family = "experts" if experts else "hybrid"
    if run.quick:
        return lv.ModelFiles(write_family(family, run.folder / "language", dtype="Q8_0")[0], None)
    if not (source := run.folder / f"language-{family}-F16.gguf").exists():
        _build_hybrid(family).write(source, "F16")
    return _quantised(source, run.folder / f"{family}-{quant}", quant)


def _build_hybrid(family: str) -> Gguf:
    model, _ = build_family(family)
    width, n_layers, n_tokens, n_experts, expert = _TEXT_WIDTH, 8, 248320 // 3, 64, 512
    n_added = n_tokens - len(model.metadata["tokenizer.ggml.tokens"])
    vocabulary.add_tokens(model, 1, [f"t{number}" for number in range(n_added)])
    settings = {"embedding_length": width, "block_count": n_layers, "feed_forward_length": 6144}
    settings |= {"attention.head_count": 8, "attention.head_count_kv": 2, "full_attention_interval": 4}
    settings |= {"attention.key_length": 256, "attention.value_length": 256}
    settings |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    settings |= {"ssm.inner_size": width, "ssm.state_size": 128}
    settings |= {"ssm.time_step_rank": 16, "ssm.group_count": 16}
    shapes = {"attn_q": (2 * width, width), "attn_k": (512, width), "attn_v": (512, width)}
    shapes |= {"attn_q_norm": (256,), "attn_k_norm": (256,), "attn_qkv": (3 * width, width)}
    shapes |= {"ssm_conv1d": (3 * width, 4), "ssm_alpha": (16, width), "ssm_beta": (16, width)}
    shapes |= {"ssm_dt": (16,), "ssm_a": (16,), "ssm_norm": (128,), "ffn_gate_inp": (n_experts, width)}
    for suffix, hidden, stack in [("", 6144, ()), ("_shexp", expert, ()), ("_exps", expert, (n_experts,))]:
        shapes |= {f"ffn_{part}{suffix}": (*stack, hidden, width) for part in ("gate", "up")}
        shapes[f"ffn_down{suffix}"] = (*stack, width, hidden)
    if family == "experts":
        settings |= {"expert_count": n_experts, "expert_used_count": 8}
        settings |= {"expert_feed_forward_length": expert, "expert_shared_feed_forward_length": expert}
    model.set(model.metadata["general.architecture"], settings)

    tiny, model.tensors = model.tensors, {}
    model.linear("token_embd", n_tokens, width)
    model.norm("output_norm", width)
    # The tiny model's first layer is a delta net, and its second is attention. Layers of a kind are alike.
    for name, values in tiny.items():
        if name.startswith("blk."):
            _, index, rest = name.split(".", 2)
            shape = shapes.get(rest.partition(".")[0], (width,) * values.ndim)
            scale = values.std() * np.sqrt(values.shape[-1] / shape[-1] if values.ndim > 1 else 1)
            model.noise("wide", *shape, scale=scale, mean=values.mean() if values.ndim == 1 else 0)
            wide = model.tensors.pop("wide")
            layers = [layer for layer in range(n_layers) if (layer % 4 == 3) == (index == "1")]
            model.tensors |= {f"blk.{layer}.{rest}": wide for layer in layers}
    return model


def llama_vision_files(run: Run) -> lv.ModelFiles:
    """The 11B in Q4_K_M, with five of its 40 language layers, and ten of its encoder's 40."""
    if run.quick:
        return lv.ModelFiles(*write_family("mllama", run.folder, dtype="F16"))
    source, mmproj = run.folder / "language-mllama-F16.gguf", run.folder / "mmproj-mllama.gguf"
    if not mmproj.exists():
        model, projector = Gguf(0), Gguf(1)
        vocabulary.mllama(model)
        n_added = 128256 // 4 - len(model.metadata["tokenizer.ggml.tokens"])
        vocabulary.add_tokens(model, 1, [f"t{number}" for number in range(n_added)])
        model.metadata["tokenizer.chat_template"] = templates.MLLAMA
        text = {"hidden_size": 4096, "intermediate_size": 14336, "cross_attention_layers": [3]}
        mllama.add_language(model, mllama.TEXT | text | {"num_attention_heads": 32, "num_key_value_heads": 8})
        model.write(source, "F16")
        vision = {"hidden_size": 1280, "intermediate_size": 5120, "attention_heads": 16, "image_size": 560}
        vision |= {"num_hidden_layers": 8, "intermediate_layers_indices": [1, 2, 3, 5, 7]}
        mllama.add_vision(projector, 4096, mllama.VISION | vision)
        projector.write(mmproj, "F16")
    return lv.ModelFiles(_quantised(source, run.folder / "mllama-Q4_K_M", "Q4_K_M").model, mmproj)


def _quantised(source: Path, folder: Path, quant: str) -> lv.ModelFiles:
    if quant == "F16":
        return lv.ModelFiles(source, None)
    if not folder.exists():
        lv.quantize(source, folder, quant=quant, mmproj=False, progress=False)
    return lv.ModelFiles(next(folder.glob("*.gguf")), None)


def pair_files(run: Run, name: str) -> lv.ModelFiles:
    """Both halves at full width."""
    family, quant = PAIRS[name]
    return lv.ModelFiles(language_files(run, quant, family).model, encoder_files(run, family).mmproj)


def _widen(tiny: Gguf, prefix: str, n_layers: int, wider) -> Gguf:
    """Repeats the first layer. `wider(name, size)` gives each dimension of each tensor."""
    wide = Gguf(0)
    wide.metadata = tiny.metadata
    for name, values in tiny.tensors.items():
        shape = [wider(name, size) for size in values.shape]
        names = [name]
        if name.startswith(f"{prefix}."):
            _, index, rest = name.removeprefix(prefix).split(".", 2)
            names = [f"{prefix}.{layer}.{rest}" for layer in range(n_layers) if index == "0"]
        scale = values.std() * np.sqrt(np.prod(values.shape[1:]) / np.prod(shape[1:]))
        for one in names:
            wide.noise(one, *shape, scale=scale, mean=values.mean() if values.ndim == 1 else 0)
    return wide


def _restore_merger(projector: Gguf, hidden: int) -> None:
    """The tiny mergers narrow in their first layer, and the real ones in their second."""
    for first, second in [("mm.0", "mm.2"), ("v.deepstack.0.fc1", "v.deepstack.0.fc2")]:
        if f"{first}.weight" in projector.tensors:
            projector.linear(first, hidden, hidden, bias=True)
            projector.linear(second, _TEXT_WIDTH, hidden, bias=True)
