"""Conversions that need the `convert` extra, peft, timm and torchvision. Name this file to run them:

pytest tests/store/convert_with_torch.py
"""

import json
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers

import llamavision as lv
from llamavision._store.convert.checkpoint import Checkpoint
from tests.families.reference import last_logits
from tests.reference.families import make, with_transformers
from tests.store import torch_checkpoints as checkpoints
from tests.store.samples import contents, write_safetensors

WIDE = np.random.default_rng(0).integers(0, 256, (672, 672, 3), np.uint8)
SMALL = WIDE[:336, :336]

# How to write a checkpoint, a picture, and the number of tokens that the family publishes for it.
FAMILIES = {
    "llava-1.5": (checkpoints.llava, WIDE, 576),
    "llava-1.5-hf": (partial(checkpoints.llava_hf, name="Llava"), WIDE, 576),
    "llava-1.6": (partial(checkpoints.llava, model_type="llava_mistral", anyres=True), WIDE, 2928),
    "llava-1.6-hf": (partial(checkpoints.llava_hf, name="LlavaNext"), WIDE, 2928),
    "mobilevlm": (partial(checkpoints.llava, model_type="mobilevlm", projector="ldpnet"), WIDE, 144),
    "mobilevlm-v2": (partial(checkpoints.llava, model_type="mobilevlm", projector="ldpnetv2"), WIDE, 144),
    "minicpm-v-2.5": (partial(checkpoints.minicpm, version=2.5, model_type="llama", queries=96), SMALL, 96),
    "minicpm-v-2.6": (partial(checkpoints.minicpm, version=2.6, model_type="qwen2", queries=64), SMALL, 64),
    "qwen2-vl": (checkpoints.qwen2_vl, SMALL, 144),
}


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    (tmp_path / "tiny").mkdir()
    return tmp_path / "tiny"


@pytest.mark.parametrize("family", FAMILIES)
def test_converts_and_loads(family, folder, tmp_path):
    write, image, image_tokens = FAMILIES[family]
    original = write(folder)
    before = contents(folder)
    files = lv.convert(folder, tmp_path / "out", quant="F32", trust_remote_code=any(folder.glob("*.bin")))
    assert contents(folder) == before
    assert sorted(files.model.parent.iterdir()) == [files.mmproj, files.model]

    tokens = list(range(300, 320))
    with torch.no_grad():
        expected = original(input_ids=torch.tensor([tokens])).logits[0, -1].numpy()
    with lv.load(tmp_path / "out", context_size=4096) as model, model.sequence() as sequence:
        logits = model.decode_batch({sequence: tokens})[0]
        np.testing.assert_allclose(logits, expected, atol=1e-3)
        encoded = model.encode_image(image, detail="high")
        assert encoded.embeddings.shape == (image_tokens, checkpoints.WIDTH)
        assert model.generate("What is it?", encoded, max_tokens=2).usage.image_tokens == image_tokens


@pytest.mark.parametrize(
    "write",
    [
        *map(with_transformers.CHECKPOINTS.get, ["llava-1.5", "qwen2-vl", "gemma-3", "lfm2-vl", "internvl"]),
        # With more value heads than key heads, llama.cpp reorders them.
        partial(with_transformers.qwen, name="Qwen3_5", value_heads=4),
    ],
)
def test_an_adapter_gives_the_logits_that_peft_gives(write, folder, tmp_path):
    write(folder)
    make.seed_weights(folder)
    base = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    linear = [name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = [name for name in linear if "language_model.layers" in name]
    settings = {"r": 4, "lora_alpha": 1, "use_rslora": True, "init_lora_weights": False}
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=targets, **settings))
    adapted.save_pretrained(tmp_path / "peft")
    tokens = list(range(300, 320))
    with torch.no_grad():
        expected = adapted(input_ids=torch.tensor([tokens])).logits[0, -1].numpy()

    files = lv.convert(folder, tmp_path / "out", quant="F32")
    adapter = lv.convert(tmp_path / "peft", tmp_path / "out", quant="F32").model
    with lv.load(files, lora=adapter) as model, lv.load(files) as plain:
        np.testing.assert_allclose(last_logits(model, tokens), expected, atol=0.01)
        assert np.abs(last_logits(plain, tokens) - expected).max() > 0.1


def test_quantises_on_the_way(folder, tmp_path):
    checkpoints.llava_hf(folder, "Llava")
    files = lv.convert(folder, tmp_path / "out", quant="q4_k_m")
    assert sorted(path.name for path in files.model.parent.iterdir()) == [
        "mmproj-tiny-F16.gguf",
        "tiny-Q4_K_M.gguf",
    ]
    with lv.load(files) as model:
        assert model.generate("What is it?", SMALL, max_tokens=2).usage.image_tokens == 576


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mm_vision_tower": "/gone/clip"}, "mm_vision_tower"),
        ({"mm_projector_type": "qformer"}, "projector 'qformer'"),
        ({"model_type": "novel", "architectures": ["Novel"]}, "Novel is not supported"),
    ],
)
def test_a_failure_gives_its_reason_and_leaves_nothing(folder, tmp_path, change, message):
    checkpoints.llava(folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(lv.ModelError, match=message):
        lv.convert(folder, tmp_path / "out", trust_remote_code=True)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("architecture", "tokenizer"),
    [("Qwen2", "HybridDNATokenizer"), ("HunYuanDenseV1", "Own"), ("Glm4", "Own")],
)
def test_a_checkpoints_python_runs_only_with_trust(folder, tmp_path, monkeypatch, architecture, tokenizer):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size", "max_position_embeddings"], 32)
    sizes |= dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1)
    config = {"architectures": [f"{architecture}ForCausalLM"], "model_type": "qwen2", **sizes}
    settings = {"tokenizer_class": tokenizer, "auto_map": {"AutoTokenizer": [f"own.{tokenizer}", None]}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "own.py").write_text(f"open({str(marker := tmp_path / 'marker')!r}, 'w')")
    write_safetensors(folder / "model.safetensors", {"model.embed_tokens.weight": np.zeros((32, 32), "f4")})
    with pytest.raises(lv.ModelError, match=r"would run its own Python.*trust_remote_code=True"):
        lv.convert(folder, tmp_path / "out")
    assert not marker.exists()
    with pytest.raises(lv.ModelError, match="Converting the model failed"):  # the file holds no tokenizer
        lv.convert(folder, tmp_path / "out", trust_remote_code=True)
    assert marker.exists()


def test_the_script_unpickles_no_file_that_it_finds_by_itself(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "check_pickles", lambda _: None)
    (folder / "config.json").write_text(
        json.dumps({"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"})
    )
    torch.save({}, folder / "pytorch_model.bin")
    with pytest.raises(lv.ModelError, match=r"would unpickle pytorch_model\.bin"):
        lv.convert(folder, tmp_path / "out")
