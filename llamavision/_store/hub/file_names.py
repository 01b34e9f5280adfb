"""Picks a model and its projector from a list of file names, by the conventions of published GGUFs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from llamavision._store.paths import SHARD_SUFFIX, shard_names
from llamavision.errors import ModelError

FLOAT_TYPES = ("F16", "BF16", "F32")
_PROJECTOR_PREFERENCE = (*FLOAT_TYPES, "Q8_0")

_QUANT = re.compile(
    r"(?<![a-z0-9])(?:ud-)?(?:[it]?q\d(?:_(?:\d|k|nl|x*[sml]))*|b?fp?(?:16|32)|(?:mx|nv)fp4(?:_moe)?)(?![a-z0-9])",
    re.IGNORECASE,
)
_PROJECTOR = re.compile("mmproj|projector", re.IGNORECASE)
# Small models for speculative decoding, which are published beside the real one.
_DRAFT = re.compile(r"(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
_FILLER_WORDS = {"ggml", "gguf", "model", "text", "vision"}


class NoMatchError(ModelError):
    """No single file matches. If the list of files was cached, a fresh one might."""


def quant_of(name: str) -> str | None:
    """The quantisation type in a file's name, or else in its folder's."""
    found = _QUANT.findall(name)
    return re.sub("^FP", "F", found[-1].upper()) if found else None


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


def tagged(names: Sequence[str], tag: str) -> list[str]:
    """The files that `tag` means: it is a file's name or a type."""
    by_name = [name for name in names if tag in (name, PurePosixPath(name).name)]
    by_type = [name for name in names if quant_of(name) == tag.upper()]
    return by_name or by_type or [name for name in names if quant_of(name) == f"UD-{tag.upper()}"]


def pick_model(where: str, names: Sequence[str], tag: str | None) -> str:
    models = models_in(names)
    matches = tagged(models, tag) if tag else models
    if len(matches) == 1:
        return matches[0]
    problem = "holds several models" if matches else f"has no {tag} model"
    choices = (_shortest_tag(name, models) for name in matches or models)
    raise NoMatchError(f"{where} {problem}. Add one of these to its name: {', '.join(choices)}")


def pick_projector(where: str, names: Sequence[str], model: str) -> str | None:
    """The projector named after `model`; failing that, one that can belong to no other model here."""
    projectors = [name for name in projectors_in(names) if name != model]
    base_name = _base_name(model)
    others = {_base_name(name) for name in models_in(names)} - {base_name}
    matches = [name for name in projectors if _base_name(name) == base_name]
    if not matches:
        matches = [name for name in projectors if _base_name(name) not in others]
        if len({_base_name(name) for name in matches}) > 1 or (matches and others):
            raise NoMatchError(
                f"Cannot tell which projector in {where} belongs to {model}. "
                f"Pass one of these as mmproj=, or False for none: {', '.join(matches)}"
            )
    order = [quant for quant in FLOAT_TYPES if quant == quant_of(model)] + list(_PROJECTOR_PREFERENCE)

    def rank(name: str) -> tuple[bool, int]:
        quant = quant_of(name)
        is_elsewhere = PurePosixPath(name).parent != PurePosixPath(model).parent
        return is_elsewhere, order.index(quant) if quant in order else len(order)

    return min(matches, key=rank, default=None)


def pick_named_projector(where: str, names: Sequence[str], tag: str) -> str:
    projectors = projectors_in(names)
    matches = [tag] if tag in names else tagged(projectors, tag)
    if len(matches) != 1:
        offer = f"Pass one of these: {', '.join(matches or projectors)}" if projectors else "It has none."
        raise NoMatchError(f"mmproj={tag!r} is neither a file nor one projector of {where}. {offer}")
    return matches[0]


def _ggufs(names: Iterable[str]) -> list[str]:
    visible = (name for name in names if not PurePosixPath(name).name.startswith("."))
    return sorted({shard_names(name)[0] for name in visible if name.lower().endswith(".gguf")})


def _stem(name: str) -> str:
    return PurePosixPath(SHARD_SUFFIX.sub(".gguf", name)).stem


def _base_name(name: str) -> str:
    """A name without its type and role. A model and its projector have the same one."""
    words = re.split(r"[\W_]+", _QUANT.sub("", _PROJECTOR.sub("", _stem(name))).lower())
    return "".join(word for word in words if word not in _FILLER_WORDS)


def _shortest_tag(name: str, models: Sequence[str]) -> str:
    quant = quant_of(name)
    return f":{quant}" if quant and tagged(models, quant) == [name] else f":{name}"
