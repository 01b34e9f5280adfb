"""Input that would make llama.cpp abort, throw past its callers or compute garbage.

Each must work, or raise a typed error and leave the model usable.
"""

import math
import shutil
from dataclasses import astuple

import numpy as np
import pytest

import llamavision as lv
from tests.pictures import noise
from tests.store.samples import write_shards
from tests.tiny import build_family
from tests.tiny.files import write_pair


def answer(model):
    return model.generate("Hi", noise(0), detail="low", max_tokens=4).tokens


@pytest.fixture
def model(tiny):
    """Gives the same answer after the test as before it."""
    before = answer(tiny)
    yield tiny
    assert answer(tiny) == before


def refuse(files, message):
    with pytest.raises(lv.ModelError, match=message):
        lv.load(files, threads=1)


# Batches


def test_a_non_causal_image_larger_than_a_usual_batch(load_tiny):
    model = load_tiny("gemma4", dtype="F16", context_size=1200)
    assert model.generate("Hi", noise(0, 1920, 1344), detail="high", max_tokens=1).usage.image_tokens == 1120


@pytest.mark.parametrize("size", [64, 258, 300])
def test_a_non_causal_image_in_a_small_context(load_tiny, size):
    model = load_tiny("gemma4", dtype="F16", context_size=size)
    image = model.encode_image(noise(0, 768, 768))
    with model.sequence() as sequence:
        if size < image.n_tokens:
            with pytest.raises(lv.ContextOverflowError):
                model.decode_batch({sequence: [image]})
        else:
            assert np.isfinite(model.decode_batch({sequence: [image]})).all()


def test_more_rows_and_outputs_than_a_batch_holds(model):
    with model.sequence() as first, model.sequence() as second:
        logits = model.decode_batch({first: [5] * 1300, second: [5] * 700}, all_logits=True)
    assert [len(rows) for rows in logits] == [1300, 700]
    np.testing.assert_allclose(logits[0][:700], logits[1], atol=2e-3)


def test_a_prompt_that_ends_in_an_image_has_logits(load_tiny):
    model = load_tiny("mobilevlm")
    prompt = model.prepare(["Hi", noise(0)], raw=True)
    assert prompt.tokens[-1] == -1
    assert len(model.generate(prompt, max_tokens=2).tokens) == 2


# Tokens and sequences


@pytest.mark.parametrize("token", [-1, "vocab_size", 2**31, 2**32 + 5, 1.0, None])
def test_bad_token_ids(model, token):
    token = model.vocab_size if token == "vocab_size" else token
    with model.sequence() as sequence:
        for call in (
            lambda: model.decode_batch({sequence: [5, token]}),
            lambda: model.detokenize([token]),
            lambda: model.generate("Hi", logit_bias={token: 1}),
        ):
            with pytest.raises(lv.PromptError, match="token id"):
                call()
        assert sequence.n_tokens == 0


def test_closed_and_foreign_sequences(model, load_tiny):
    with model.sequence() as closed:
        pass
    for sequence in (closed, load_tiny().sequence(), 10**6):
        with pytest.raises(lv.PromptError, match="sequence"):
            model.decode_batch({sequence: [5]})


def test_a_vocabulary_that_cannot_spell_the_text(tmp_path):
    model, projector = build_family("mobilevlm")
    tokens, kinds = (model.metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    lost = tokens.index("<0xC3>")
    tokens[lost], kinds[lost] = "lost", kinds[-1]
    with lv.load(write_pair(tmp_path, model, projector), threads=1) as loaded:
        with pytest.raises(lv.PromptError, match="tokenizer"):
            loaded.generate("café")
        assert answer(loaded)


@pytest.mark.parametrize(
    "family", ["smolvlm-fast", "qwen2-vl", "minicpm-v-2.5", "gemma4", "mobilevlm", "mllama"]
)
@pytest.mark.parametrize("unit", [" ", "a", "7", "\n", "é", "\0"])
def test_long_runs_do_not_overflow_the_tokenizers_stack(load_tiny, family, unit):
    model = load_tiny(family, mmproj=False)
    assert model.detokenize(model.tokenize(unit * 30_000)).endswith(unit * 30_000)


def test_text_that_is_not_unicode(model):
    with pytest.raises(lv.PromptError, match="surrogate"):
        model.generate("a\ud800")


# Images and embeddings


def test_markers_in_the_text_are_not_images(model):
    plain = model.prepare("Hi", noise(0))
    assert model.prepare("<__media__> <image> <__media__>", noise(0)).image_tokens == plain.image_tokens
    assert model.generate("<__media__><image>", max_tokens=1).usage.image_tokens == 0


def test_an_empty_image(model):
    with pytest.raises(lv.ImageError, match="empty"):
        model.generate("Hi", np.zeros((0, 9, 3), np.uint8))


@pytest.mark.parametrize(("family", "most"), [("smolvlm", 1088), ("qwen3-vl", 4096), ("gemma4", 1120)])
def test_extreme_shapes_keep_within_the_models_cap(load_tiny, family, most):
    model = load_tiny(family)
    for shape in [(1, 1), (1, 1_000_000), (1_000_000, 1), (70_000, 30)]:
        assert 0 < model.prepare("Hi", np.zeros(shape, np.uint8), detail="high").image_tokens <= most


def test_embeddings_of_the_wrong_size(model, load_tiny):
    image = model.encode_image(noise(0))
    for rows in (image.embeddings[1:], image.embeddings[:, 1:]):
        with pytest.raises(lv.ImageError, match="shape"):
            image.with_embeddings(rows)
    with pytest.raises(lv.ImageError, match="another projector"):
        model.generate("Hi", load_tiny("qwen3-vl").encode_image(noise(0)))


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_embeddings_that_are_not_finite(model, value):
    image = model.encode_image(noise(0))
    with pytest.raises(lv.ImageError, match="finite"):
        image.with_embeddings(np.full(image.embeddings.shape, value))


def test_a_nan_that_arises_in_the_model_harms_no_other_request(tmp_path, request):
    # With no epsilon in the norms, a row of zeros becomes NaN in the context.
    weights, projector = build_family("qwen2-vl")
    weights.metadata["qwen2vl.attention.layer_norm_rms_epsilon"] = 0.0
    model = lv.load(write_pair(tmp_path, weights, projector), threads=2)
    request.addfinalizer(model.close)
    image = model.encode_image(noise(0))
    zeros = image.with_embeddings(np.zeros_like(image.embeddings))
    expected, slow = answer(model), model.generate("Go on", max_tokens=40).tokens
    with model.sequence() as sequence:
        logits = model.decode_batch({sequence: [5, 6]})
        sequence.truncate(1)
        running = model.stream("Go on", max_tokens=40)
        # In the long prompt, the NaN goes unnoticed until a later batch has logits.
        for text in ("Hi", "x" * 1200):
            with pytest.raises(lv.ModelError, match="not finite"):
                model.generate(text, zeros)
        assert running.reply.tokens == slow
        np.testing.assert_allclose(model.decode_batch({sequence: [6]}), logits, atol=2e-3)
    assert answer(model) == expected


# Sampling and grammars


@pytest.mark.parametrize(
    "name", ["temperature", "top_k", "top_p", "min_p", "repeat_penalty", "frequency_penalty", "timeout"]
)
def test_options_that_are_not_numbers(model, name):
    with pytest.raises(lv.PromptError, match=name):
        model.generate("Hi", **{name: math.nan})


@pytest.mark.parametrize("options", [{"top_p": 0}, {"min_p": 1}, {"top_k": 1}, {"temperature": 1e-40}])
def test_filters_that_would_leave_nothing_leave_the_best(model, options):
    greedy = model.generate("Hi", max_tokens=4).tokens
    assert model.generate("Hi", max_tokens=4, **{"temperature": 1} | options).tokens == greedy


@pytest.mark.parametrize("temperature", [0, 1])
def test_no_token_left(model, temperature):
    everything = dict.fromkeys(range(model.vocab_size), -math.inf)
    only_choice = dict.fromkeys(model.tokenize("x"), -math.inf)
    for options in ({"logit_bias": everything}, {"logit_bias": only_choice, "grammar": 'root ::= "x"'}):
        with pytest.raises(lv.PromptError, match="no token"):
            model.generate("Hi", temperature=temperature, **options)


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= root "a" | "a"',
        'root ::= a\na ::= b "x"\nb ::= a | ""',
        "root ::= (",
        "root ::= absent",
        'other ::= "a"',
        "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000,
        'root ::= ((("a"{900}){900}){900}){900}',
    ],
    ids=lambda grammar: grammar[:20],
)
def test_bad_grammars(model, grammar):
    with pytest.raises(lv.PromptError, match="grammar"):
        model.generate("Hi", grammar=grammar)


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_end_token_that_the_grammar_forbids(model, temperature):
    eager = dict.fromkeys(model.end_tokens, 1e6)
    reply = model.generate("Hi", grammar='root ::= "abc"', logit_bias=eager, temperature=temperature)
    assert (reply.text, reply.finish_reason) == ("abc", "stop")


def test_weights_that_give_no_numbers(tmp_path):
    model, projector = build_family("smolvlm-fast")
    model.tensors["output_norm.weight"][:] = math.nan
    with lv.load(write_pair(tmp_path, model, projector), threads=1) as loaded:
        for options in ({}, {"temperature": 1, "grammar": 'root ::= "a"'}):
            with pytest.raises(lv.ModelError, match="not finite"):
                loaded.generate("Hi", **options)


def test_arguments_of_the_wrong_kind(model, load_tiny):
    pair = np.array(["a", "b"])
    assert model.tokenize("<|im_end|>", special="yes") == model.tokenize("<|im_end|>", special=True)
    with pytest.raises(lv.PromptError, match="overflow"):
        model.chat(overflow=pair)
    with pytest.raises(lv.PromptError, match="list of requests"):
        model.generate_batch(np.zeros(()))
    with pytest.raises(lv.PromptError, match="options"):
        model.choose("Hi", options=np.zeros(()))
    with pytest.raises(lv.ModelError, match="rope type"):
        load_tiny(rope={"type": pair})
    with pytest.raises(lv.ImageError, match="path"):
        model.encode_image(noise(0)).save(None)


# Files


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-4], "damaged"),
        (lambda data: data[:300], "damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
    ],
    ids=["cut in the last tensor", "cut in the header", "Git LFS pointer"],
)
def test_files_that_are_not_whole(tiny_files, tmp_path, half, spoil, message):
    paths = [tmp_path / path.name for path in astuple(tiny_files())]
    for source, path in zip(astuple(tiny_files()), paths, strict=True):
        shutil.copy(source, path)
    paths[half].write_bytes(spoil(paths[half].read_bytes()))
    refuse(lv.ModelFiles(*paths), message)


def test_a_missing_shard(tmp_path):
    first, second, _ = write_shards(tmp_path)
    with lv.load(first, threads=1) as whole:
        assert whole.generate("Hi", max_tokens=1).tokens
    second.unlink()
    refuse(first, second.name)


def test_swapped_files(tiny_files):
    model, projector = astuple(tiny_files())
    refuse(lv.ModelFiles(projector, model), "swapped")
    refuse(lv.ModelFiles(projector), "is a projector")
    refuse(lv.ModelFiles(model, model), "not a projector")


@pytest.mark.parametrize(
    ("family", "other"),
    [
        ("smolvlm", "minicpm-v-2.6"),
        ("qwen2-vl", "qwen3-vl"),
        ("text", "smolvlm"),
        ("qwen2-vl", "gemma3"),
        ("text", "lfm2-vl"),
    ],
)
def test_another_models_projector(tiny_files, family, other):
    refuse(lv.ModelFiles(tiny_files(family).model, tiny_files(other).mmproj), "projector")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("clip.vision.patch_size", 14.0, "stored as"),
        ("clip.vision.attention.head_count", 5, "wrong shape"),
        ("clip.vision.image_max_pixels", 1, "min_pixels"),
        ("qwen2vl.rope.scaling.type", "dynamic", "rope="),
    ],
)
def test_bad_settings_in_a_file(tmp_path, key, value, message):
    model, projector = build_family("qwen2-vl")
    (projector if key.startswith("clip.") else model).metadata[key] = value
    refuse(write_pair(tmp_path, model, projector), message)


@pytest.mark.parametrize(
    ("family", "key", "value", "setting"),
    [
        ("smolvlm-fast", "llama.block_count", 0, "n_layer_all > 0"),
        ("smolvlm-fast", "llama.block_count", 513, "n_layer_all <= LLAMA_MAX_LAYERS"),
        ("smolvlm-fast", "llama.expert_count", 4, "n_expert_used_max > 0"),
        ("smolvlm-fast", "llama.expert_count", 2000, "n_expert <= LLAMA_MAX_EXPERTS"),
        ("smolvlm-fast", "llama.expert_used_count", 2, "n_expert_used_max <= hparams.n_expert"),
        ("smolvlm-fast", "llama.nextn_predict_layers", 99, "n_layer_nextn <="),
        ("gemma4", "gemma4.block_count", 1, "n_layer_kv_from_start >= 2"),
        ("internvl", "clip.vision.preproc_min_tiles", 99, "preproc_min_tiles <="),
    ],
)
def test_llama_cpps_own_assertions_name_the_file_and_the_setting(tmp_path, family, key, value, setting):
    model, projector = build_family(family)
    in_projector = key.startswith("clip.")
    (projector if in_projector else model).metadata[key] = value
    refuse(
        write_pair(tmp_path, model, projector), f"{'mmproj' if in_projector else 'model'}.gguf: .*{setting}"
    )


@pytest.mark.parametrize(
    ("family", "name", "change"),
    [
        ("internvl", "v.blk.0.attn_k.weight", lambda values: values[:, 1:].copy()),
        ("internvl", "v.position_embd.weight", lambda values: values[1:]),
        ("lfm2-vl", "v.blk.0.ln1.weight", lambda values: values[1:]),
        ("lfm2-vl", "v.position_embd.weight", lambda values: values[1:]),
        ("gemma3", "blk.0.post_ffw_norm.weight", np.float16),
        ("minicpm-v-2.6", "resampler.query", np.float16),
        ("hybrid", "blk.0.ssm_conv1d.weight", np.float16),
        ("hybrid", "qwen35.rope.dimension_count", lambda size: 2 * size),
        ("hybrid", "qwen35.ssm.inner_size", lambda size: 1),
        ("llava-1.5", "clip.vision.image_size", lambda size: 3),
        ("llava-1.6", "clip.vision.image_size", lambda size: 224),
        ("hybrid", "qwen35.full_attention_interval", lambda count: 0),
        ("qwen2-vl", "qwen2vl.rope.dimension_sections", lambda sizes: [0] * 4),
        ("qwen3-vl", "qwen3vl.rope.dimension_sections", lambda sizes: [33] * 4),
        ("qwen3-vl", "qwen3vl.n_deepstack_layers", lambda count: 2**32 - 1),
        ("gemma3", "gemma3.attention.sliding_window_pattern", lambda layers: [False, False]),
        ("qwen2.5-vl", "clip.vision.projection_dim", lambda width: 2 * width),
        ("qwen2.5-vl", "clip.vision.n_wa_pattern", lambda count: 1),
        ("qwen2-vl", "tokenizer.chat_template", lambda text: [text]),
    ],
)
def test_files_that_disagree_with_themselves(tmp_path, family, name, change):
    halves = build_family(family)
    [table] = [table for half in halves for table in (half.metadata, half.tensors) if name in table]
    table[name] = change(table[name])
    refuse(write_pair(tmp_path, *halves), "damaged")
