"""Reads file names by the conventions of published GGUFs, and picks a model from a list of them."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from llamavision._gguf.model_files import SHARD_SUFFIX, shard_names
from llamavision.errors import ModelError

FLOAT_TYPES = ("F16", "BF16", "F32")

_QUANT = re.compile(
    r"(?<![a-z0-9])(?:ud-)?(?:[it]?q\d(?:_(?:\d|k|nl|x*[sml]))*|b?fp?(?:16|32)|(?:mx|nv)fp4(?:_moe)?)(?![a-z0-9])",
    re.IGNORECASE,
)
_PROJECTOR = re.compile("mmproj|projector", re.IGNORECASE)
# Small models for speculative decoding, which are published beside the real one.
_DRAFT = re.compile(r"(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
# What follows a model's name in the name of one of its parts.
_ROLE = re.compile(r"(vision|audio|tts)( encoder)?")
_FORMAT_WORDS = {"", "ggml", "gguf", "model", "i1", "imat", "imatrix"}
_ROLE_WORDS = {"text", "vision", "encoder"}


class NoMatchError(ModelError):
    """No single file matches. If the list of files was cached, a fresh one might."""


def quant_of(name: str) -> str | None:
    """The quantisation type in a file's name, or else in its folder's."""
    found = _QUANT.findall(name)
    return re.sub("^FP", "F", found[-1].upper()) if found else None


def is_quant(text: str) -> bool:
    return _QUANT.fullmatch(text) is not None


def base_name(name: str) -> str:
    """A file's name without its type and role. A model and its projector have the same base name."""
    joined = "".join(word for word in _words(name) if word not in _ROLE_WORDS)
    return re.sub(r"v(?=\d)", "", joined)  # One publisher writes both "v1.6" and "1.6".


def role_of(name: str, model: str) -> str | None:
    """Which part of `model` a file is, if any: m-vision-F16.gguf is the "vision" part of m.gguf."""
    words, prefix = _words(name), _words(model)
    match = _ROLE.fullmatch(" ".join(words[len(prefix) :]))
    # Parts are published unquantised, so m-vision-Q4_0.gguf is a language model.
    return match[1] if match and words[: len(prefix)] == prefix and quant_of(name) in FLOAT_TYPES else None


def projector_name(name: str) -> str:
    """A name under which a projector is found beside its model. Ollama's files have only hashes for names."""
    stem = name.removesuffix(".gguf")
    return f"{stem}.gguf" if _PROJECTOR.search(stem) else f"mmproj-{stem}.gguf"


def with_quant(name: str, quant: str) -> str:
    """The name for a copy of this GGUF in another type."""
    stem = _stem(name)
    found = list(_QUANT.finditer(stem))
    if not found:
        return f"{stem}-{quant}.gguf"
    return f"{stem[: found[-1].start()]}{quant}{stem[found[-1].end() :]}.gguf"


def projectors_in(names: Iterable[str]) -> list[str]:
    return [name for name in _ggufs(names) if _PROJECTOR.search(_stem(name))]


def models_in(names: Iterable[str]) -> list[str]:
    """A sharded model appears once, as its first shard."""
    return [
        name
        for name in _ggufs(names)
        if not _PROJECTOR.search(_stem(name))
        and not _DRAFT.match(_stem(name))
        and (quant_of(name) or "imatrix" not in name.lower())
    ]


def language_models_in(names: Iterable[str]) -> list[str]:
    """`models_in`, without the files that are a part of another, such as its vision encoder."""
    return _without_parts(models_in(names))


def tagged(names: Sequence[str], tag: str) -> list[str]:
    """The files that `tag` selects. A tag is either a file's name or a type."""
    by_name = [name for name in names if tag in (name, PurePosixPath(name).name)]
    by_type = [name for name in names if quant_of(name) == tag.upper()]
    return by_name or by_type or [name for name in names if quant_of(name) == f"UD-{tag.upper()}"]


def pick_model(where: str, names: Sequence[str], tag: str | None) -> str:
    models = models_in(names)
    matches = _without_parts(tagged(models, tag) if tag else models)
    if len(matches) == 1:
        return matches[0]
    problem = "holds several models" if matches else f"has no {tag} model"
    models = _without_parts(models)
    choices = (_shortest_tag(name, models) for name in matches or models)
    raise NoMatchError(f"{where} {problem}. Add one of these to its name: {', '.join(choices)}")


def _ggufs(names: Iterable[str]) -> list[str]:
    visible = (name for name in names if not PurePosixPath(name).name.startswith("."))
    return sorted({shard_names(name)[0] for name in visible if name.lower().endswith(".gguf")})


def _stem(name: str) -> str:
    return PurePosixPath(SHARD_SUFFIX.sub(".gguf", name)).stem


def _words(name: str) -> list[str]:
    """The words of a file's name, leaving out its type, its format and "mmproj"."""
    words = re.split(r"[\W_]+", _QUANT.sub("", _PROJECTOR.sub("", _stem(name))).lower())
    return [word for word in words if word not in _FORMAT_WORDS]


def _without_parts(models: Sequence[str]) -> list[str]:
    # One type of each model is enough to compare with, and a repository holds dozens.
    wholes = {tuple(_words(name)): name for name in models}.values()
    return [name for name in models if not any(role_of(name, whole) for whole in wholes)]


def _shortest_tag(name: str, models: Sequence[str]) -> str:
    quant = quant_of(name)
    return f":{quant}" if quant and tagged(models, quant) == [name] else f":{name}"
