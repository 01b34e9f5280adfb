"""Rebuilds a converted model without torch, and without storing its weights.

A checkpoint's weights are seeded by their names. A recipe holds a converted file's metadata, and for each of
its tensors, the seeded weights that it came from and what the converter did to them.
"""

import math
import re
import zlib
from functools import cache

import numpy as np

import llamavision as lv
from llamavision._gguf.header import read_header
from tests.tiny.files import Gguf

HEAD = 32
# The converter takes only byte-pair vocabularies that it knows. So those models extend this one's.
BYTE_PAIR_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# A pattern for a vector's name, and its mean and spread. The first match counts.
_VECTORS = [("_min$", -3, 0), ("_max$", 3, 0), ("A_log", -4, 0.1), ("bias", 0, 0.1)]
# Gemma 4 does not scale its attention scores. With keys of full size they would amplify every rounding.
_VECTORS += [("k_norm", 0.4, 0.04), ("norm|ln|scal|lambda", 1, 0.1), ("", 0, 1)]

_TRANSFORMS = {
    "same": lambda weights: weights,
    "plus one": lambda weights: weights + 1,
    "minus exp": lambda weights: -np.exp(weights),
    "transposed": lambda weights: weights.T,
    "rotary pairs": lambda weights: weights.reshape(-1, 2, HEAD // 2, weights.shape[1]).swapaxes(1, 2),
    "channels first": lambda weights: weights.reshape(len(weights), -1, 3).swapaxes(1, 2),
    **{f"third {i}": lambda weights, i=i: np.split(weights, 3)[i] for i in range(3)},
    **{f"frame {i}": lambda weights, i=i: weights[:, :, i] for i in range(2)},
    **{
        f"flat frame {i}": lambda weights, i=i: weights.reshape(len(weights), 3, 2, -1)[:, :, i]
        for i in range(2)
    },
}
# libmtmd requires this large table, and computes it again.
_UNUSED = "resampler.pos_embed_k"
_SHARED_KEYS = ("tokenizer.ggml.tokens", "tokenizer.ggml.merges")


def seeded(name, shape):
    """Weights that keep the size of what passes through them, but for queries, which make attention sharp."""
    if len(shape) < 2:
        mean, spread = next(rule[1:] for rule in _VECTORS if re.search(rule[0], name))
    elif re.search("position|pos_embed|cls_token", name):
        mean, spread = 0, 0.5
    else:
        mean, spread = 0, (2 if "q_proj" in name else 1) / math.sqrt(math.prod(shape[1:]))
    values = mean + spread * np.random.default_rng(zlib.crc32(name.encode())).standard_normal(
        shape, np.float32
    )
    # As in real checkpoints, 16 bits hold them. The converter always stores a few tensors in F16.
    return np.asarray(values).astype(np.float16).astype(np.float32)


def rebuild(recipe, weights=seeded):
    file = Gguf(0)
    for key, (kind, value) in recipe["metadata"].items():
        if key in _SHARED_KEYS and recipe["extends_vocabulary"]:
            value = _byte_pair_metadata()[key] + value
        file.metadata[key] = np.dtype(kind).type(value) if re.fullmatch(r"u?int\d+", kind) else value
    for name, (kind, shape, pieces) in recipe["tensors"].items():
        values = np.concatenate([_piece(weights, *piece) for piece in pieces])
        file.tensors[name] = np.resize(values, shape).astype(np.float16 if kind == "F16" else np.float32)
    return file


def find_recipe(path, shapes):
    """`shapes` has the checkpoint's tensors, by name."""
    header = read_header(path)
    extends = header.metadata.get("tokenizer.ggml.model") == "gpt2"
    metadata = {}
    for key, value in header.metadata.items():
        if key in _SHARED_KEYS and extends:
            shared = _byte_pair_metadata()[key]
            assert value[: len(shared)] == shared
            value = value[len(shared) :]
        if key not in ("general.file_type", "general.name", "tokenizer.chat_template"):
            metadata[key] = header.types[key], value

    candidates = list(_candidates(shapes))
    tensors = {}
    for name, tensor in header.tensors.items():
        values = np.frombuffer(header.read_tensor(name), {"F32": np.float32, "F16": np.float16}[tensor.type])
        pieces = [["constant", [0]]] if name == _UNUSED else list(_find_pieces(name, values, candidates))
        tensors[name] = tensor.type, tensor.shape[::-1], pieces
    return {"metadata": metadata, "extends_vocabulary": extends, "tensors": tensors}


def _piece(weights, transform, source, shape=None):
    if transform == "constant":
        return np.ravel(source)
    # A number stands for that row of a table.
    whole = weights(source, shape)
    return whole[transform] if isinstance(transform, int) else np.ravel(_TRANSFORMS[transform](whole))


def _candidates(shapes):
    for name, shape in shapes.items():
        weights = seeded(name, shape)
        for transform, function in _TRANSFORMS.items():
            try:
                yield (transform, name, shape), np.ravel(function(weights))
            except (IndexError, TypeError, ValueError):
                continue  # it does not apply to this shape
    # Some projectors hold copies of a few tokens' embeddings.
    for name, shape in shapes.items():
        if "embed_tokens" in name:
            yield from (((index, name, shape), row) for index, row in enumerate(seeded(name, shape)))


def _find_pieces(name, values, candidates):
    """The converter joins some tensors end to end, and makes a few small ones itself."""
    while len(values):
        for piece, found in candidates:
            if len(found) <= len(values) and all(
                np.allclose(values[:end], found[:end], rtol=1e-6, atol=0) for end in (1, len(found))
            ):
                yield piece
                values = values[len(found) :]
                break
        else:
            assert len(values) <= HEAD, f"No transform of the checkpoint's weights gives {name}."
            yield "constant", values.tolist()
            return


@cache
def _byte_pair_metadata():
    return read_header(lv.download(BYTE_PAIR_MODEL, progress=False).model).metadata
