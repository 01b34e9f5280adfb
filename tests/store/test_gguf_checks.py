"""Headers, and the files that must not reach llama.cpp."""

import random

import gguf
import numpy as np
import pytest

from llamavision import ModelFiles
from llamavision._core import TENSOR_TYPES
from llamavision._families import check_files
from llamavision._gguf.header import read_header
from llamavision.errors import ModelError
from tests.store.samples import write_shards, write_typed
from tests.tiny import FAMILIES, build_family, write_family


@pytest.fixture
def pair(tmp_path):
    return ModelFiles(*write_family("smolvlm-fast", tmp_path))


def refused(files, message):
    with pytest.raises(ModelError, match=message):
        check_files(files)


def write(tmp_path, model, mmproj):
    return ModelFiles(model.write(tmp_path / "m.gguf"), mmproj and mmproj.write(tmp_path / "p.gguf"))


def test_headers_agree_with_the_reference_reader(tmp_path):
    for path in write_family("smolvlm-fast", tmp_path, dtype="Q8_0"):
        header, reference = read_header(path), gguf.GGUFReader(path)
        fields = {key: field.contents() for key, field in reference.fields.items() if "GGUF." not in key}
        assert header.metadata == fields
        assert {name: tuple(vars(tensor).values()) for name, tensor in header.tensors.items()} == {
            t.name: (tuple(t.shape), t.tensor_type.name, t.data_offset, t.n_bytes) for t in reference.tensors
        }


def test_tensor_sizes_agree_with_the_reference():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        if kind.name not in ("Q8_1", "Q8_K"):  # These exist only in memory.
            assert TENSOR_TYPES[kind] == (kind.name, *sizes)


def test_tensor_types_that_are_newer_than_the_gguf_package():
    assert (TENSOR_TYPES[42], TENSOR_TYPES[43]) == (("Q2_0", 64, 18), ("F8_E4M3", 1, 1))
    assert not {4, 5, 9, 15} & TENSOR_TYPES.keys()  # removed, or only ever in memory


def test_a_fingerprint_follows_the_weights_and_not_the_path(tmp_path):
    paths = [
        write_family("smolvlm-fast", tmp_path / str(n), seed=seed)[1] for n, seed in enumerate((0, 0, 1))
    ]
    first, copy, other = (read_header(path).fingerprint() for path in paths)
    assert first == copy != other


@pytest.mark.parametrize("family", FAMILIES)
def test_sound_files_pass(tmp_path, family):
    files = ModelFiles(*write_family(family, tmp_path, dtype="Q8_0"))
    model, mmproj = check_files(files)
    assert (model.path, mmproj and mmproj.path) == (files.model, files.mmproj)


@pytest.mark.parametrize("half", ["model", "mmproj"])
def test_every_cut_is_noticed(pair, half):
    path = getattr(pair, half)
    data, start = path.read_bytes(), read_header(path).data_start
    for size in [0, *range(4, start, 97), start, len(data) // 2, len(data) - 1]:
        path.write_bytes(data[:size])
        refused(pair, "damaged")


@pytest.mark.parametrize("half", ["model", "mmproj"])
def test_a_scrambled_header_raises_nothing_but_model_errors(pair, half):
    path, generator = getattr(pair, half), random.Random(0)
    data, start, n_refused = path.read_bytes(), read_header(path).data_start, 0
    for _ in range(400):
        scrambled = bytearray(data)
        scrambled[generator.randrange(start)] = generator.choice([0, 1, 2, 9, 127, 255])
        path.write_bytes(scrambled)
        try:
            check_files(pair)
        except ModelError:
            n_refused += 1
    assert n_refused > 100


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"<!doctype html>", "not a GGUF"),
        (b"GGUF\0\0\0\3" + bytes(16), "little-endian"),
        (b"GGUF\3\0\0\0" + bytes(16), "not a language model"),
    ],
)
def test_files_that_are_no_model(pair, content, message):
    pair.model.write_bytes(content)
    refused(pair, message)


def test_files_in_the_wrong_place(pair):
    refused(ModelFiles(pair.mmproj, pair.model), "swapped")
    refused(ModelFiles(pair.mmproj), "is a projector")
    refused(ModelFiles(pair.model, pair.model), "not a projector")
    refused(ModelFiles(pair.model.parent), "no model file")


def test_shards(tmp_path):
    first, second, third = write_shards(tmp_path)
    check_files(ModelFiles(first))
    refused(ModelFiles(second), "later shard")
    third.write_bytes(third.read_bytes()[:-40])
    refused(ModelFiles(first), f"{third.name} is damaged")
    third.write_bytes(second.read_bytes())
    refused(ModelFiles(first), "not shard 3 of 3")
    second.unlink()
    refused(ModelFiles(first), f"shard is missing.*{second.name}")
    refused(ModelFiles(first.rename(tmp_path / "renamed.gguf")), "must keep names")


@pytest.mark.parametrize(
    ("model", "projector", "message"),
    [
        ("minicpm-v-2.5", "llava-1.5", "wide"),
        ("llava-1.5", "smolvlm", "lacks <fake_token_around_image>"),
        ("gemma4", "gemma3", "lacks <start_of_image>"),
    ],
)
def test_another_models_projector(tmp_path, model, projector, message):
    refused(
        write(tmp_path, build_family(model)[0], build_family(projector)[1]), f"another model's.*{message}"
    )


def test_a_projector_from_2023_is_explained(tmp_path):
    model, mmproj = build_family("llava-1.5")
    del mmproj.metadata["clip.projector_type"]
    refused(write(tmp_path, model, mmproj), r"lacks clip\.projector_type.*2023.*llamavision convert")


def test_a_text_model_is_not_its_vision_sibling(tmp_path):
    model, mmproj = build_family("qwen2-vl")
    del model.metadata["qwen2vl.rope.dimension_sections"]
    refused(write(tmp_path, model, mmproj), "M-RoPE")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("llama.rope.scaling.type", "dynamic", "'dynamic'.*rope="),
        ("llama.attention.head_count_kv", 0, "heads"),
        ("llama.attention.head_count_kv", 7, "heads"),
        ("llama.attention.value_length", 2, "head sizes"),
        ("llama.attention.layer_norm_rms_epsilon", -1.0, "epsilon"),
        ("llama.rope.freq_base", float("nan"), "not a number"),
        ("tokenizer.ggml.model", "none", "no vocabulary"),
        ("tokenizer.ggml.tokens", ["a", "b", "a"], "repeats a token"),
        ("clip.has_vision_encoder", False, "no vision encoder"),
        ("clip.vision.attention.head_count", 0, "missing or zero"),
        ("clip.vision.attention.head_count", 7, "wrong shape"),
        ("clip.vision.block_count", 9, "lacks the tensor"),
        ("clip.vision.image_size", 64, "wrong shape"),
        ("clip.vision.patch_size", 4, "wrong shape"),
        ("clip.vision.projector.scale_factor", 4, "wrong shape"),
        ("clip.vision.image_std", [0.5, 0.0, 0.5], "image_std"),
    ],
)
def test_impossible_values(tmp_path, key, value, message):
    model, mmproj = build_family("smolvlm-fast")
    (mmproj if key.startswith("clip.") else model).metadata[key] = value
    refused(write(tmp_path, model, mmproj), message)


def test_every_wrongly_typed_projector_key(pair):
    _, mmproj = build_family("smolvlm-fast")
    for key in ["general.name", *(key for key in mmproj.metadata if key.startswith("clip."))]:
        write_typed(mmproj, pair.mmproj, {key: (1, "INT64")})
        refused(pair, f"{key} is stored as int64")


@pytest.mark.parametrize(
    "family",
    [
        "smolvlm-fast",
        "llava-1.5",
        "mobilevlm",
        "mobilevlm-v2",
        "minicpm-v-2.6",
        "qwen2.5-vl",
        "qwen3-vl",
        "gemma4",
    ],
)
def test_every_misshapen_projector_tensor(tmp_path, family):
    model, mmproj = build_family(family)
    files = write(tmp_path, model, mmproj)
    for name, values in list(mmproj.tensors.items()):
        is_later_layer = name.startswith("v.blk.") and not name.startswith("v.blk.0.")
        # llama.cpp loads resampler.pos_embed_k, and ignores it.
        if not is_later_layer and name != "resampler.pos_embed_k":
            mmproj.tensors[name] = np.concatenate([values, values], axis=-1)
            mmproj.write(files.mmproj)
            refused(files, "wrong shape")
            mmproj.tensors[name] = values


@pytest.mark.parametrize("name", ["output_norm.weight", "v.post_ln.bias", "v.position_embd.weight"])
def test_tensors_that_must_be_f32(tmp_path, name):
    model, mmproj = build_family("smolvlm-fast")
    tensors = (mmproj if name.startswith("v.") else model).tensors
    tensors[name] = tensors[name].astype(np.float16)
    refused(write(tmp_path, model, mmproj), f"{name} cannot be")
