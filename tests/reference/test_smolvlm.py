"""The real 256M model against transformers. make.py records the expected values."""

import json

import numpy as np
import pytest

from tests.reference.make import EMBEDDINGS, PHOTOS, PROMPTS, ROW_STEP

CASES = json.loads(PROMPTS.read_text())["cases"]


def blank(width, height):
    return np.zeros((height, width, 3), np.uint8)


def name(case):
    sizes = [part for _, parts in case["turns"] for part in parts if not isinstance(part, str)]
    return "-".join([case["detail"], *(f"{width}x{height}" for width, height in sizes)])


@pytest.mark.parametrize("case", CASES, ids=name)
def test_prompts_match_token_for_token(smolvlm, case):
    messages = [
        {"role": role, "content": [part if isinstance(part, str) else blank(*part) for part in parts]}
        for role, parts in case["turns"]
    ]
    expected = [each for token in case["tokens"] for each in ([-1] * -token if token < 0 else [token])]
    prompt = smolvlm.prepare(messages, detail=case["detail"])
    assert prompt.tokens.tolist() == expected
    assert prompt.n_tokens == len(expected)


@pytest.mark.parametrize("detail", ["low", "auto", pytest.param("high", marks=pytest.mark.long)])
def test_embeddings_match(smolvlm, detail):
    with np.load(EMBEDDINGS) as file:
        expected = file[detail].astype(np.float32)
    rows = smolvlm.encode_image(PHOTOS[detail], detail=detail).embeddings[::ROW_STEP]
    lengths, expected_lengths = np.linalg.norm(rows, axis=1), np.linalg.norm(expected, axis=1)
    assert ((rows * expected).sum(axis=1) / lengths / expected_lengths).min() >= 0.995
    np.testing.assert_allclose(lengths, expected_lengths, rtol=0.05)
