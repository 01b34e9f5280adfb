"""The public layouts of Llama 3.2 Vision, and what `convert` and `quantize` make of it."""

import json
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import llamavision as lv
from llamavision._gguf.header import read_header
from tests.devices import logit_tolerance
from tests.pictures import noise
from tests.reference.mllama import converted, parts, result_of
from tests.tiny import build_family
from tests.tiny.files import write_pair
from tests.tiny.mllama import checkpoint_weights, single_file, write_checkpoint

PROMPT = parts("small tiles", "apart")


def run(source, **options):
    with lv.load(source, threads=1, progress=False, **options) as model:
        return result_of(model, PROMPT)


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    return run(converted(tmp_path_factory.mktemp("mllama"), checkpoint_weights()))


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path / "tiny", checkpoint_weights())


def assert_agrees(result, exact, cosine=0.99999, logits=1e-3):
    assert result.tokens.tolist() == exact.tokens.tolist()
    assert result.worst_cosine(exact) > cosine
    assert result.logit_error(exact) < max(logits, logit_tolerance(0))


def test_the_public_pair_is_found_by_its_names(tmp_path, exact):
    model, projector = build_family("mllama")
    model.write(tmp_path / "Llama-3.2-11B-Vision-Instruct.Q4_K_M.gguf")
    projector.write(tmp_path / "Llama-3.2-11B-Vision-Instruct-mmproj.f16.gguf")
    assert_agrees(run(f"{tmp_path}:Q4_K_M"), exact)


def test_ollamas_single_file_is_its_own_projector(tmp_path, exact):
    model, other = build_family("mllama")[0], build_family("qwen2-vl")[1]
    blob = single_file(model).write(tmp_path / f"sha256-{'0' * 64}")
    other.write(tmp_path / "mmproj.gguf")
    assert lv.download(blob) == lv.ModelFiles(blob, blob)
    assert_agrees(run(blob), exact)
    with lv.load(blob, mmproj=False) as text_only, pytest.raises(lv.ImageError, match="reads only text"):
        text_only.generate(PROMPT)


@pytest.mark.parametrize("dtype", ["F16", "BF16", "Q8_0"])
def test_a_single_file_may_have_any_type_of_matrices_and_tables(tmp_path, exact, dtype):
    model = single_file(build_family("mllama")[0])
    model.tensors |= {
        name: values.astype(np.float16) for name, values in model.tensors.items() if "n_embd.w" in name
    }
    assert_agrees(run(model.write(tmp_path / "model.gguf", dtype)), exact, 0.995, 0.5)


@pytest.mark.parametrize("quant", [None, "F16", "BF16", "Q5_0"])
def test_converting_needs_no_torch(checkpoint, tmp_path, exact, monkeypatch, quant):
    monkeypatch.setitem(sys.modules, "torch", None)
    files = lv.convert(checkpoint, tmp_path / "out", quant=quant, progress=False)
    assert read_header(files.model).tensors["blk.1.cross_attn_k_proj.weight"].type == (quant or "Q8_0")
    assert_agrees(run(tmp_path / "out"), exact, 0.999, 3 if quant == "Q5_0" else 0.5)


def test_a_checkpoint_loads_as_it_is_under_the_names_of_transformers_5(tmp_path, exact, monkeypatch):
    def renamed(name):
        name = name.replace("language_model.model.", "language_model.")
        return name.removeprefix("language_model.") if "lm_head" in name else f"model.{name}"

    monkeypatch.setenv("LLAMAVISION_CACHE", str(tmp_path / "cache"))
    folder = write_checkpoint(tmp_path / "tiny", weights := checkpoint_weights())
    save_file({renamed(name): values for name, values in weights.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"]
    text["rope_parameters"] = text.pop("rope_scaling") | {"rope_theta": text.pop("rope_theta")}
    (folder / "config.json").write_text(json.dumps(config))
    assert_agrees(run(f"{folder}:F32"), exact)


@pytest.mark.parametrize("layout", ["converted", "single file"])
def test_quantizing_leaves_the_encoder_as_it_is(checkpoint, tmp_path, exact, layout):
    source = lv.convert(checkpoint, tmp_path, quant="F32", progress=False).model
    if layout == "single file":
        source = single_file(build_family("mllama")[0]).write(tmp_path / "single-F32.gguf")
    files = lv.quantize(source, tmp_path / "out", quant="Q8_0", progress=False)
    assert read_header(files.model).tensors["blk.3.cross_attn_v_proj.weight"].type == "Q8_0"
    assert lv.download(tmp_path / "out") == files
    assert_agrees(run(files), exact, logits=0.5)


def test_an_encoding_outlives_quantizing_a_single_file(tmp_path):
    source = single_file(build_family("mllama")[0]).write(tmp_path / "single-F32.gguf")
    with lv.load(source) as model, lv.load(lv.quantize(source, tmp_path / "out", quant="Q8_0")) as smaller:
        image = model.encode_image(noise(0))
        assert smaller.generate("Hi", image, max_tokens=1).usage.image_tokens == image.n_tokens


def test_ollamas_two_blobs_are_quantized_into_a_folder_that_loads(tmp_path, exact):
    model, mmproj = (one.write(tmp_path / f"sha256-{n}") for n, one in enumerate(build_family("mllama")))
    lv.quantize(model, tmp_path / "out", mmproj=mmproj, quant="Q8_0")
    assert_agrees(run(tmp_path / "out"), exact, logits=0.5)


@pytest.mark.parametrize("layer", ["global_transformer.layers.1.", "model.layers.4."])
def test_a_checkpoint_that_lacks_its_last_layer_is_refused(tmp_path, layer):
    weights = {name: values for name, values in checkpoint_weights().items() if layer not in name}
    with pytest.raises(lv.ModelError, match="layers where num_"):
        lv.convert(write_checkpoint(tmp_path / "tiny", weights), tmp_path / "out")


def test_a_peft_adapter_changes_both_kinds_of_layer(checkpoint, tmp_path):
    weights, random, matrices = checkpoint_weights(), np.random.default_rng(0), {}
    for module in (
        "1.cross_attn.q_proj",
        "1.cross_attn.k_proj",
        "3.cross_attn.v_proj",
        "3.cross_attn.o_proj",
        "2.self_attn.k_proj",
    ):
        weight = weights[f"language_model.model.layers.{module}.weight"]
        a, b = (
            random.normal(0, 0.2, shape).astype(np.float32)
            for shape in [(2, weight.shape[1]), (len(weight), 2)]
        )
        weight += b @ a
        name = f"base_model.model.model.language_model.layers.{module}"
        matrices |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    (peft := tmp_path / "peft").mkdir()
    save_file(matrices, peft / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "lora_alpha": 2, "base_model_name_or_path": str(checkpoint)}
    (peft / "adapter_config.json").write_text(json.dumps(settings))
    base, adapter = (
        lv.convert(one, tmp_path / "out", quant="F32", progress=False) for one in (checkpoint, peft)
    )
    assert_agrees(run(base, lora=adapter.model), run(converted(tmp_path / "merged", weights)))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("v.blk.2.ln1.bias", None, "lacks the tensor v.blk.2.attn_norm.bias"),
        ("v.global.blk.1.ffn_gate", None, "lacks the tensor v.global.blk.1.ffn_gate"),
        ("v.blk.0.attn_q.bias", lambda _: np.ones(32, np.float32), "v.blk.0.attn_q.bias, which is no part"),
        ("v.blk.1.ffn_down.weight", lambda values: values[1:], "v.blk.1.ffn_down.weight has the shape"),
        (
            "v.tile_position_embd.weight",
            lambda values: values[1:],
            "v.tile_position_embd.weight has the shape",
        ),
        ("mm.0.weight", lambda values: values[:, 32:], "mm.0.weight has the shape"),
        ("v.global.blk.0.attn_gate", lambda gate: gate + 1, "attn_gate is stored without its tanh"),
        ("mllama.vision.max_num_tiles", None, "max_num_tiles"),
        ("mllama.vision.image_size", lambda side: side + 1, "not whole patches"),
        ("mllama.vision.attention.head_count", lambda count: 3, "heads do not divide"),
        ("mllama.vision.intermediate_layers_indices", lambda layers: [1, 4], "not among its layers"),
        ("blk.1.cross_attn_mlp_gate", None, "blk.1.cross_attn_mlp_gate"),
        ("blk.1.cross_attn_attn_gate", np.float16, "cross_attn_attn_gate cannot be of type F16"),
        ("blk.3.cross_attn_k_proj.weight", lambda values: values[1:], "blk.3.cross_attn_k_proj.weight"),
        ("token_embd.weight", lambda values: values[:-8], "token_embd.weight"),
        ("output.weight", lambda values: values[:-1], "output.weight"),
        ("mllama.block_count", lambda count: 4, "self-attention layer after it"),
        ("mllama.attention.head_count_kv", lambda count: [1, 1, 2, 1, 1], "different numbers of heads"),
        ("tokenizer.ggml.tokens", lambda tokens: [*tokens[:-1], "<|other|>"], "lacks <|image|>"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(tmp_path, name, change, message):
    model, projector = build_family("mllama")
    file = projector if name.startswith(("v.", "mm.", "mllama.vision")) else model
    table = file.metadata if name in file.metadata else file.tensors
    old = table.pop(name, None)
    table |= {name: change(old)} if change else {}
    with pytest.raises(lv.ModelError) as refusal:
        lv.load(write_pair(tmp_path, model, projector))
    assert message in str(refusal.value)


@pytest.mark.parametrize(("model", "projector"), [("mllama", "llava-1.5"), ("llava-1.5", "mllama")])
def test_another_familys_projector_is_refused(tiny_files, model, projector):
    with pytest.raises(lv.ModelError, match=r"another model's projector.*Llama 3\.2 Vision"):
        lv.load(tiny_files(model).model, mmproj=tiny_files(projector).mmproj)


def test_the_projector_is_not_taken_for_the_model(tiny_files):
    with pytest.raises(lv.ModelError, match="swapped"):
        lv.load(tiny_files("mllama").mmproj, mmproj=tiny_files("mllama").model)
