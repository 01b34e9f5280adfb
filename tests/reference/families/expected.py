"""The stored results: for each family, its recipes and a sample of what the reference gave."""

import json
import lzma
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import llamavision as lv
from tests.families.reference import last_logits
from tests.reference.families import cases
from tests.reference.families.recipes import rebuild

_FOLDER = Path(__file__).with_name("expected")
_SAMPLED_TOKENS, _SAMPLED_COLUMNS, _SAMPLED_LOGITS = 12, 64, 256


@dataclass(frozen=True)
class Result:
    tokens: np.ndarray  # with -1 for each image token
    embeddings: np.ndarray
    logits: np.ndarray  # the last token's

    @classmethod
    def of(cls, model, family, prompt_name):
        detail = cases.default_detail(family)
        prompt = model.prepare(cases.parts(prompt_name), detail=detail)
        images = [model.encode_image(picture, detail=detail) for picture in cases.pictures(prompt_name)]
        embeddings = np.concatenate([image.embeddings for image in images])
        return cls(prompt.tokens, embeddings, last_logits(model, prompt))

    def sample(self):
        rows, columns = (
            np.linspace(0, length - 1, count).astype(int)
            for length, count in zip(self.embeddings.shape, (_SAMPLED_TOKENS, _SAMPLED_COLUMNS), strict=True)
        )
        return Result(self.tokens, self.embeddings[np.ix_(rows, columns)], self.logits[:_SAMPLED_LOGITS])

    def worst_cosine(self, other):
        ours, theirs = (one.embeddings.astype(np.float64) for one in (self, other))
        return ((ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)).min()

    def logit_error(self, other):
        return np.abs(self.logits - other.logits).max()


def save(family, recipes, results):
    arrays = {"recipes": np.frombuffer(lzma.compress(json.dumps(recipes).encode()), np.uint8)}
    for name, result in results.items():
        sample = result.sample()
        arrays[f"{name} tokens"] = sample.tokens.astype(np.int32)
        arrays[f"{name} embeddings"] = sample.embeddings.astype(np.float16)
        arrays[f"{name} logits"] = sample.logits
    _FOLDER.mkdir(exist_ok=True)
    np.savez_compressed(_FOLDER / f"{family}.npz", **arrays)


def expected_result(family, prompt_name):
    with np.load(_FOLDER / f"{family}.npz") as arrays:
        return Result(*(arrays[f"{prompt_name} {part}"] for part in ("tokens", "embeddings", "logits")))


def recipes(family):
    with np.load(_FOLDER / f"{family}.npz") as arrays:
        return json.loads(lzma.decompress(arrays["recipes"]))


def converted_pair(family):
    """The model and its projector, as `Gguf`s."""
    return [rebuild(recipe) for recipe in recipes(family)]


def load(family, files):
    return lv.load(files, chat_template=cases.TEMPLATES[family], context_size=8192, threads=2)
