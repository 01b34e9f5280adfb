"""A Clip in a prompt."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest

import llamavision as lv
from tests.engine.tools import TOLERANCE
from tests.media.videos import distinct, write_video
from tests.pictures import CAT, COFFEE, noise

REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "smolvlm2_video.json").read_text())


@pytest.fixture(scope="module")
def smolvlm2():
    with lv.load(REFERENCE["model"], progress=False) as model:
        yield model


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: str(case["n_frames"]))
@pytest.mark.parametrize("detail", ["auto", "high"])
def test_smolvlm2_gets_the_tokens_that_transformers_gives_it(smolvlm2, case, detail):
    clip = lv.Clip([noise(0, 600, 20)] * case["n_frames"], max_frames=200, fps=case["fps"])
    prompt = smolvlm2.prepare([part or clip for part in case["parts"]], detail=detail)
    expected = [row for token in case["tokens"] for row in ([token] if token >= 0 else [-1] * -token)]
    assert prompt.tokens.tolist() == expected


def test_smolvlm2_sees_both_scenes_of_a_video(smolvlm2, tmp_path):
    cat, coffee = (lv.read_image(photo)[:300, :450] for photo in (CAT, COFFEE))
    clip = lv.Clip(write_video(tmp_path / "a.mp4", [cat] * 5 + [coffee] * 5, fps=2), max_frames=2)
    animal = smolvlm2.generate("What animal is in the video?", clip, max_tokens=12)
    drink = smolvlm2.generate("What drink is in the video?", clip, max_tokens=12)
    assert "cat" in animal.text.lower()
    assert "coffee" in drink.text.lower()
    assert animal.usage.image_tokens == 2 * 64


def shown(model, prompt):
    """The prompt's text, with # for each image."""
    tokens = prompt.tokens
    pieces = np.split(tokens, np.flatnonzero(np.diff(tokens < 0)) + 1)
    return "".join("#" if piece[0] < 0 else model.detokenize(piece.tolist()) for piece in pieces)


_PAIR = "<|vision_start|>#<|vision_end|>"


@pytest.mark.parametrize(
    ("family", "text", "passes"),
    [
        ("qwen2-vl", f"user\n{_PAIR}{_PAIR}Why?", 2),
        ("qwen2.5-vl", f"user\n{_PAIR}{_PAIR}Why?", 2),
        ("qwen3-vl", f"user\n<20.0 seconds>{_PAIR}<80.0 seconds>{_PAIR}Why?", 2),
        ("gemma4", "00:00 <|image>#<image|> 00:40 <|image>#<image|> 01:20 <|image>#<image|>Why?", 3),
        ("mobilevlm", "01:20 #", 3),
    ],
)
def test_each_family_has_its_format(load_tiny, family, text, passes):
    model, clip = load_tiny(family), lv.Clip([noise(seed, 320, 240) for seed in range(3)], fps=1 / 40)
    prompt = model.prepare("Why?", clip)
    assert text.replace(" ", "") in shown(model, prompt).replace(" ", "")
    usage = model.generate("Why?", clip, max_tokens=1).usage
    assert usage.prompt_tokens == prompt.n_tokens
    assert usage.image_tokens == passes * model.prepare("?", clip.frames[0], detail="low").image_tokens
    assert model.stats.tiles_encoded == passes


def logits(model, prompt):
    with model.sequence() as sequence:
        return model.decode_batch({sequence: model.prepare(prompt)})[0]


@pytest.mark.parametrize("family", ["smolvlm-fast", "qwen2-vl", "qwen3-vl"])
def test_every_frame_and_their_order_reach_the_model(load_tiny, family):
    model, (a, b, c) = load_tiny(family), [noise(seed, 128, 96) for seed in range(3)]
    first, *others = (logits(model, [lv.Clip(frames), "?"]) for frames in ([a, b], [b, a], [a, c], [c, b]))
    assert all(np.abs(first - other).max() > 1e-2 for other in others)


def test_a_pair_of_one_frame_is_that_image(load_tiny):
    """Qwen's encoder takes a still image as two equal frames."""
    model, frame = load_tiny("qwen2-vl"), noise(0, 112, 84)
    assert logits(model, [lv.Clip([frame]), "?"]) == pytest.approx(logits(model, [frame, "?"]), abs=TOLERANCE)


def test_a_pair_may_differ_in_size(load_tiny):
    clip = lv.Clip([noise(0, 128, 96), noise(1, 5, 300)])
    assert load_tiny("qwen3-vl").generate("?", clip, max_tokens=1).usage.image_tokens == 12


def test_a_clip_goes_wherever_an_image_does(tiny):
    clip, brief = lv.Clip(distinct(3)), {"max_tokens": 5}
    expected = tiny.generate("Why?", [clip], **brief)
    assert expected.usage.image_tokens == 3 * 4

    async def streamed():
        return await tiny.stream("Why?", clip, **brief)

    chat = tiny.chat()
    message = {
        "role": "user",
        "content": [{"type": "image", "image": clip}, {"type": "text", "text": "Why?"}],
    }
    for reply in [
        tiny.generate([clip, "Why?"], **brief),
        tiny.generate([message], **brief),
        *tiny.generate_batch([("Why?", clip)], **brief),
        asyncio.run(streamed()),
        chat.ask("Why?", clip, **brief),
    ]:
        assert reply.tokens == expected.tokens
    assert chat.ask("And this?", noise(9), **brief).usage.image_tokens == 4 * 4
    assert tiny.prepare(chat.messages).image_tokens == 4 * 4
    assert sum(tiny.choose("Why?", clip, options=["a", "b"]).values()) == pytest.approx(1)
    assert tiny.stats.tiles_encoded == 4


def test_a_clip_is_not_one_encoded_image(tiny):
    with pytest.raises(lv.ImageError, match="each of its frames"):
        tiny.encode_image(lv.Clip(distinct(2)))
