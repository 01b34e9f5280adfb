"""Our tokens and logits against libmtmd's own, given the prompt written out by hand."""

from dataclasses import astuple

import numpy as np
import pytest
from PIL import Image

from tests.families.reference import IMAGE, TOLERANCE, evaluate, last_logits
from tests.pictures import noise

_VICUNA = (
    "<s>A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, "
    "detailed, and polite answers to the user's questions. USER: {} ASSISTANT:"
)
_CHATML = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
_QWEN = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n" + _CHATML
_SMOLVLM = "<|im_start|>User:{}<end_of_utterance>\nAssistant:"
_LLAMA3 = (
    "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n"
)

# A family: the format of a question, how an image is written in it, and the size of the image to try.
FORMATS = {
    "llava-1.5": (_VICUNA, IMAGE + "\n", (451, 300)),
    "llava-1.6": (_VICUNA, IMAGE + "\n", (451, 300)),
    "llava-1.6-mistral": ("<s>[INST] {} [/INST]", IMAGE + "\n", (200, 300)),
    "mobilevlm": (_VICUNA, IMAGE + "\n", (451, 300)),
    "mobilevlm-v2": (_VICUNA, IMAGE + "\n", (451, 300)),
    "minicpm-v-2.5": (_LLAMA3, IMAGE + "\n", (700, 900)),
    "minicpm-v-2.6": (_CHATML, IMAGE + "\n", (700, 900)),
    "smolvlm": (_SMOLVLM, IMAGE, (900, 200)),
    "smolvlm2": (_SMOLVLM, IMAGE, (900, 200)),
    "smolvlm-fast": (_SMOLVLM, IMAGE, (451, 300)),
    "qwen2-vl": (_QWEN, IMAGE, (451, 300)),
    "qwen2.5-vl": (_QWEN, IMAGE, (300, 451)),
    "qwen3-vl": (_QWEN, IMAGE, (451, 300)),
    "hybrid": (_QWEN, IMAGE, (451, 300)),
    "gemma3": (
        "<bos><start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n",
        f"\n\n{IMAGE}\n\n",
        (896, 896),
    ),
    # More rows than a usual batch, which must all attend to each other.
    "gemma4": ("<bos><|turn>user\n{}<turn|>\n<|turn>model\n", IMAGE, (1200, 1008)),
    "lfm2-vl": ("<|startoftext|>" + _CHATML, IMAGE, (451, 300)),
    "internvl": (_CHATML, IMAGE, (800, 400)),
}


@pytest.mark.parametrize("family", FORMATS)
def test_a_question_about_an_image(load_tiny, tiny_files, family):
    question, mark, size = FORMATS[family]
    model, image = load_tiny(family, dtype="F32"), noise(1, *size)
    tokens, logits = evaluate(astuple(tiny_files(family)), question.format(mark + "What is it?"), [image])
    prompt = model.prepare("What is it?", image, detail="high")
    assert prompt.tokens.tolist() == tokens
    np.testing.assert_allclose(last_logits(model, prompt), logits, atol=TOLERANCE)


@pytest.mark.parametrize("family", ["qwen2-vl", "qwen3-vl", "hybrid", "gemma4", "mobilevlm", "smolvlm-fast"])
def test_adjacent_images_of_one_size_stay_two(load_tiny, tiny_files, family):
    question, mark, _ = FORMATS[family]
    model, images = load_tiny(family), [noise(seed, 190, 120) for seed in (1, 2, 2)]
    text = question.format(f"{mark}{mark}And{mark}differ?")
    tokens, logits = evaluate(astuple(tiny_files(family)), text, images)
    prompt = model.prepare([images[0], images[1], "And", images[2], "differ?"], detail="high")
    assert prompt.image_tokens == 3 * model.prepare("Hi", images[0], detail="high").image_tokens
    assert prompt.tokens.tolist() == tokens
    np.testing.assert_allclose(last_logits(model, prompt), logits, atol=TOLERANCE)


def test_gemma_3_sees_a_picture_stretched_not_padded(load_tiny):
    model, image = load_tiny("gemma3", dtype="F16"), noise(1, 451, 300)
    stretched = Image.fromarray(image).resize((896, 896), Image.Resampling.BILINEAR)
    assert np.array_equal(model.encode_image(image).embeddings, model.encode_image(stretched).embeddings)


def test_minicpm_v_sees_a_small_picture_once_and_in_its_own_shape(load_tiny):
    model, image = load_tiny("minicpm-v-2.6"), noise(1, 451, 300)
    # Its own processor fills a tile's area with whole patches. llama.cpp's overview of that is the picture.
    filled = np.asarray(Image.fromarray(image).resize((546, 364), Image.Resampling.BICUBIC))
    encoder = model._pipeline.builder.encoder._mtmd
    overview = encoder.encode(encoder.tokenize(filled[None])[1])
    assert np.array_equal(model.encode_image(image).embeddings, overview)
    tokens = model.prepare([image], raw=True).tokens.tolist()
    assert tokens == [
        *model.tokenize("<image>", special=True),
        *[-1] * 64,
        *model.tokenize("</image>", special=True),
    ]
