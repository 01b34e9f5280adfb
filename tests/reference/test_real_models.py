"""SmolVLM-256M and granite-docling against transformers. make.py records the expected values."""

import json

import numpy as np
import pytest

import llamavision as lv
from tests.reference.make import HERE, PICTURES, REPOS, ROW_STEP

pytestmark = pytest.mark.real

CASES = [
    case | {"model": model}
    for model in REPOS
    for case in json.loads((HERE / f"{model}.json").read_text())["cases"]
]


def blank(width, height):
    return np.zeros((height, width, 3), np.uint8)


def name(case):
    sizes = [part for _, parts in case["turns"] for part in parts if not isinstance(part, str)]
    return "-".join([case["model"], case["detail"], *(f"{width}x{height}" for width, height in sizes)])


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.smoke] * (case["model"] == "smolvlm")) for case in CASES],
    ids=name,
)
def test_prompts_match_token_for_token(request, case):
    messages = [
        {"role": role, "content": [part if isinstance(part, str) else blank(*part) for part in parts]}
        for role, parts in case["turns"]
    ]
    expected = [each for token in case["tokens"] for each in ([-1] * -token if token < 0 else [token])]
    prompt = request.getfixturevalue(case["model"]).prepare(messages, detail=case["detail"])
    assert prompt.tokens.tolist() == expected
    assert prompt.n_tokens == len(expected)


@pytest.mark.parametrize(
    ("model", "detail", "worst_cosine"),
    [
        pytest.param("smolvlm", "low", 0.995, marks=pytest.mark.smoke),
        ("smolvlm", 320, 0.995),
        ("smolvlm", "high", 0.995),
        ("docling", "auto", 0.9995),
    ],
)
def test_embeddings_match(model, detail, worst_cosine):
    with np.load(HERE / f"{model}.npz") as file:
        expected = file[str(detail)].astype(np.float32)
    # granite-docling's default of int8 is judged by the pages that it reads, as some embeddings are far off.
    with lv.load(
        REPOS[model], precision="16-bit" if model == "docling" else "auto", progress=False
    ) as loaded:
        rows = loaded.encode_image(PICTURES[model][detail], detail=detail).embeddings[::ROW_STEP]
    lengths, expected_lengths = np.linalg.norm(rows, axis=1), np.linalg.norm(expected, axis=1)
    assert ((rows * expected).sum(axis=1) / lengths / expected_lengths).min() >= worst_cosine
    np.testing.assert_allclose(lengths, expected_lengths, rtol=0.05)
