"""Our batching and positions against libmtmd's own helper, at sizes where it lays a picture out rightly."""

from dataclasses import astuple

import numpy as np
import pytest

from tests.cases import long
from tests.families.reference import IMAGE, TOLERANCE, evaluate, last_logits
from tests.pictures import noise

_CHATML = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
_QWEN = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n" + _CHATML
_SMOLVLM = "<|im_start|>User:{}<end_of_utterance>\nAssistant:"

# A family: the format of a question, how an image is written in it, and the size of the image to try.
FORMATS = {
    "smolvlm": (_SMOLVLM, IMAGE, (900, 200)),
    "smolvlm2": (_SMOLVLM, IMAGE, (900, 200)),
    "smolvlm-fast": (_SMOLVLM, IMAGE, (451, 300)),
    "qwen2-vl": (_QWEN, IMAGE, (448, 308)),
    "qwen2.5-vl": (_QWEN, IMAGE, (308, 448)),
    "qwen3-vl": (_QWEN, IMAGE, (448, 288)),
    "hybrid": (_QWEN, IMAGE, (448, 288)),
    "gemma3": (
        "<bos><start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n",
        f"\n\n{IMAGE}\n\n",
        (896, 896),
    ),
    # More rows than a usual batch, which must all attend to each other.
    "gemma4": ("<bos><|turn>user\n{}<turn|>\n<|turn>model\n", IMAGE, (1920, 1344)),
    "lfm2-vl": ("<|startoftext|>" + _CHATML, IMAGE, (451, 300)),
}


@pytest.mark.parametrize("family", [long(one) if one == "gemma4" else one for one in FORMATS])
def test_a_question_about_an_image(load_tiny, tiny_files, family):
    question, mark, size = FORMATS[family]
    model, image = load_tiny(family, dtype="F32"), noise(1, *size)
    tokens, logits = evaluate(astuple(tiny_files(family)), question.format(mark + "What is it?"), [image])
    prompt = model.prepare("What is it?", image, detail="high")
    assert prompt.tokens.tolist() == tokens
    np.testing.assert_allclose(last_logits(model, prompt), logits, atol=TOLERANCE)

    # The tolerance, a GPU's too, tells the right picture and positions from wrong ones.
    right, other = (model.encode_image(one, detail="high") for one in (image, noise(2, *size)))
    for wrong in (other, right.with_embeddings(right.embeddings[::-1].copy())):
        assert np.abs(last_logits(model, model.prepare("What is it?", wrong)) - logits).max() > 1


@pytest.mark.parametrize("family", ["qwen2-vl", "qwen3-vl", "hybrid", long("gemma4"), "smolvlm-fast"])
def test_adjacent_images_of_one_size_stay_two(load_tiny, tiny_files, family):
    question, mark, size = FORMATS[family]
    model, images = load_tiny(family), [noise(seed, *size) for seed in (1, 2, 2)]
    text = question.format(f"{mark}{mark}And{mark}differ?")
    tokens, logits = evaluate(astuple(tiny_files(family)), text, images)
    prompt = model.prepare([images[0], images[1], "And", images[2], "differ?"], detail="high")
    assert prompt.image_tokens == 3 * model.prepare("Hi", images[0], detail="high").image_tokens
    assert prompt.tokens.tolist() == tokens
    np.testing.assert_allclose(last_logits(model, prompt), logits, atol=TOLERANCE)
