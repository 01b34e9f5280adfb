"""LoRA adapters: converted from PEFT folders, loaded, and refused."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

import llamavision as lv
from llamavision._cli import main
from llamavision._store.adapters import write_adapter
from tests.families.reference import TOLERANCE, last_logits
from tests.pictures import noise
from tests.reference.families.expected import recipes
from tests.reference.families.recipes import HEAD, rebuild, seeded
from tests.tiny import build_family
from tests.tiny.files import Gguf
from tests.tiny.language import WIDTH

RANK, ALPHA = 4, 6
TOKENS = list(range(260, 290))
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_RECURRENT = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": HEAD}
# The part of each base model's config.json that an adapter's conversion reads.
TEXT_CONFIGS = {
    "llava-1.5": {"model_type": "llama", **_HEADS},
    "qwen2.5-vl": {"model_type": "qwen2_5_vl_text"},
    "qwen3-vl": {"model_type": "qwen3_vl_text"},
    "qwen3.5": {"model_type": "qwen3_5_text", **_RECURRENT},
    "gemma-3": {"model_type": "gemma3_text"},
    "gemma-4": {"model_type": "gemma4_text"},
    "lfm2-vl": {"model_type": "lfm2"},
}


def matrices(name, shape):
    return seeded(f"{name}.A", (RANK, shape[1])), 0.1 * seeded(f"{name}.B", (shape[0], RANK))


def layer_weights(family):
    """The names and shapes of the checkpoint's linear layers."""
    pieces = [piece for *_, pieces in recipes(family)[0]["tensors"].values() for piece in pieces]
    shapes = {piece[1]: piece[2] for piece in pieces if piece[0] != "constant"}
    return {name: shape for name, shape in shapes.items() if ".layers." in name and len(shape) == 2}


def write_peft(folder, family, weights, more=(), **settings):
    (folder / "base").mkdir(parents=True)
    (folder / "base/config.json").write_text(json.dumps({"text_config": TEXT_CONFIGS[family]}))
    (folder / "peft").mkdir()
    usual = {"peft_type": "LORA", "lora_alpha": ALPHA, "base_model_name_or_path": str(folder / "base")}
    (folder / "peft/adapter_config.json").write_text(json.dumps(usual | settings))
    tensors = {
        f"base_model.model.{name.removesuffix('.weight')}.lora_{part}.weight": matrix
        for name, shape in weights.items()
        for part, matrix in zip("AB", matrices(name, shape), strict=True)
    }
    save_file(tensors | dict(more), folder / "peft/adapter_model.safetensors")
    return folder / "peft"


def logits(path, **options):
    with lv.load(path, mmproj=False, threads=1, context_size=256, **options) as model:
        return last_logits(model, TOKENS)


def assert_as_if_merged(folder, family, weights, scale_of, **settings):
    """The change is merged into the checkpoint's weights, before llama.cpp's converter reorders them."""

    def merged(name, shape):
        if name not in weights:
            return seeded(name, shape)
        a, b = matrices(name, shape)
        return seeded(name, shape) + np.float32(scale_of(name)) * b @ a

    adapter = lv.convert(write_peft(folder, family, weights, **settings), folder / "out", quant="F32").model
    recipe = recipes(family)[0]
    base, expected = (
        rebuild(recipe).write(folder / "a.gguf"),
        logits(rebuild(recipe, merged).write(folder / "b.gguf")),
    )
    np.testing.assert_allclose(logits(base, lora=adapter), expected, atol=TOLERANCE)
    assert np.abs(logits(base) - expected).max() > 0.05


@pytest.mark.parametrize("family", TEXT_CONFIGS)
def test_an_adapter_gives_the_logits_of_the_same_weights_merged(tmp_path, family):
    assert_as_if_merged(tmp_path, family, layer_weights(family), lambda name: ALPHA / RANK)


@pytest.mark.parametrize("module", ["in_proj_qkv", "in_proj_z"])
def test_an_adapter_for_half_of_a_stacked_weight(tmp_path, module):
    weights = {name: shape for name, shape in layer_weights("qwen3.5").items() if module in name}
    assert_as_if_merged(tmp_path, "qwen3.5", weights, lambda name: ALPHA / RANK)


def test_rslora_and_an_alpha_for_some_modules(tmp_path):
    def scale_of(name):
        return (1 if "v_proj" in name else ALPHA) / RANK**0.5

    settings = {"use_rslora": True, "alpha_pattern": {"v_proj": 1}}
    assert_as_if_merged(tmp_path, "llava-1.5", layer_weights("llava-1.5"), scale_of, **settings)


def _vision_module(b):
    name = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj"
    return {f"{name}.lora_A.weight": np.ones((RANK, 32), np.float32), f"{name}.lora_B.weight": b}


def test_an_untrained_part_in_the_vision_encoder_is_left_out(tmp_path):
    more = _vision_module(np.zeros((32, RANK), np.float32))
    assert_as_if_merged(
        tmp_path, "llava-1.5", layer_weights("llava-1.5"), lambda name: ALPHA / RANK, more=more
    )


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"more": _vision_module(np.ones((32, RANK), np.float32))}, "vision_tower.*merge_and_unload"),
        (
            {"more": {"base_model.model.lm_head.weight": np.ones((2, 2), np.float32)}},
            "lm_head.*merge_and_unload",
        ),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"alora_invocation_tokens": [1]}, "alora"),
        ({"base_model_name_or_path": "/gone"}, "base_model_name_or_path"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
        ({"lora_alpha": "many"}, "lora_alpha is 'many'"),
        ({"lora_alpha": float("nan")}, "lora_alpha is nan"),
        ({"more": _vision_module(np.full((32, RANK), np.nan, np.float32))}, "NaN or infinite weights"),
    ],
)
def test_what_cannot_be_applied_is_refused_and_leaves_nothing(tmp_path, change, why):
    folder = write_peft(tmp_path, "llava-1.5", layer_weights("llava-1.5"), **change)
    with pytest.raises(lv.ModelError, match=why):
        lv.convert(folder, tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


NAME = "blk.0.ffn_up.weight"


@pytest.fixture
def adapter(tmp_path):
    """For the tiny Llama models."""
    return write_adapter(tmp_path / "lora.gguf", "llama", {NAME: matrices(NAME, (2 * WIDTH, WIDTH))}, "F16")


def test_scales_add_up_and_a_files_alpha_counts(tmp_path, tiny_files, adapter):
    model, _ = build_family("smolvlm-fast")
    a, b = matrices(NAME, (2 * WIDTH, WIDTH))
    model.tensors[NAME] += np.float32(0.5 - 2 * ALPHA / RANK) * b @ a
    other = Gguf(0)
    other.metadata = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    other.metadata["adapter.lora.alpha"] = float(ALPHA)
    other.tensors = {f"{NAME}.lora_a": a, f"{NAME}.lora_b": b}
    found = logits(tiny_files().model, lora=[(adapter, 0.5), (other.write(tmp_path / "other.gguf"), -2)])
    np.testing.assert_allclose(found, logits(model.write(tmp_path / "merged.gguf")), atol=TOLERANCE)


@pytest.mark.parametrize("dtype", ["F16", "Q8_0"])
def test_our_kernels_apply_it_too(load_tiny, adapter, dtype):
    plain, adapted, stock = (
        last_logits(model, model.prepare("Hi", noise(0)))
        for options in ({}, {"lora": (adapter, 8)}, {"lora": [(adapter, 8)], "accelerate": False})
        for model in [load_tiny(dtype=dtype, **options)]
    )
    assert np.abs(adapted - stock).max() < np.abs(adapted - plain).max() / 5


def test_it_outlasts_a_reset_of_the_context(load_tiny, adapter):
    model = load_tiny(lora=adapter)
    before = last_logits(model, TOKENS)
    model._engine._scheduler.post(model._engine._scheduler._context.reset)
    np.testing.assert_allclose(last_logits(model, TOKENS), before, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("architecture", "name", "shape", "why"),
    [
        ("qwen2", NAME, (2 * WIDTH, WIDTH), "it is for 'qwen2', not 'llama'"),
        ("llama", NAME, (2 * WIDTH, 2 * WIDTH), "has another shape"),
        ("llama", "blk.7.ffn_up.weight", (2 * WIDTH, WIDTH), "has no blk.7"),
    ],
)
def test_an_adapter_for_another_model(load_tiny, tmp_path, architecture, name, shape, why):
    path = write_adapter(tmp_path / "lora.gguf", architecture, {name: matrices(name, shape)}, "F32")
    with pytest.raises(lv.ModelError, match=f"for another model: .*{re.escape(why)}"):
        load_tiny(lora=path)


def test_what_is_no_adapter(load_tiny, tiny_files, tmp_path, adapter):
    (tmp_path / "cut.gguf").write_bytes(adapter.read_bytes()[:-100])
    for lora, why in [
        (tiny_files().model, "not a LoRA adapter"),
        (tmp_path / "gone.gguf", "no model file"),
        (tmp_path / "cut.gguf", "cut short"),
        (write_peft(tmp_path, "llava-1.5", {}), "llamavision convert"),
        ([(adapter, float("nan"))], "scale"),
        ([(adapter, "1")], "scale"),
        ([(adapter, 10**400)], "scale"),
        (3, "must be a name or a path"),
    ]:
        with pytest.raises(lv.ModelError, match=why):
            load_tiny(lora=lora)
    with pytest.raises(lv.ModelError, match="Pass it as lora="):
        lv.load(adapter, mmproj=False)
    with pytest.raises(lv.ModelError, match="is a PEFT adapter"):
        lv.load(tmp_path / "peft")


def test_the_command_line_converts_and_applies_it(tmp_path, tiny_files, adapter, fill, capsys):
    folder = write_peft(tmp_path, "llava-1.5", layer_weights("llava-1.5"))
    assert main(["convert", str(folder), str(tmp_path / "out")]) == 0
    assert capsys.readouterr().out.strip() == str(tmp_path / "out/peft-lora-F16.gguf")

    common = ["-m", str(tiny_files().model), "--max-tokens", "8", "--threads", "1"]
    answers = []
    for flags in ([], ["--lora", f"{adapter}:0"], ["--lora", f"{adapter}:20"]):
        assert main(["ask", "Hi", *common, *flags]) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1] != answers[2]

    batch = ["batch", str(fill("a.png")), "Hi", "-o", str(tmp_path / "out.jsonl"), *common]
    assert [main(batch + flags) for flags in (["--lora", str(adapter)], ["--lora", f"{adapter}:1"])] == [0, 0]
    assert main(batch) != 0  # its answers would be another model's
