"""Picks a model's vision projector from the files beside it, and warns if the model is left without one."""

import platform
import re
import warnings
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from llamavision._gguf import mllama
from llamavision._gguf.header import read_header
from llamavision._store.hub.file_names import (
    FLOAT_TYPES,
    NoMatchError,
    base_name,
    is_quant,
    models_in,
    projectors_in,
    quant_of,
    role_of,
    tagged,
)
from llamavision._store.hub.sources import Folder, Repo, Source
from llamavision.errors import ModelError

# A projector's types, best first. The model's own type comes before these if it is a float type.
_PREFERENCE = (*FLOAT_TYPES, "Q8_0")
_SPEECH = re.compile(r"audio[a-z]*|speech[a-z]*|asr|tts|vocoder|whisper")


def find_projector(source: Source, model: str) -> Path | None:
    names = source.names
    while matches := _matching_projectors(source.label, names, model, is_repo=isinstance(source, Repo)):
        name = _for_this_cpu(source, matches)
        path = source.fetch([name]) / name
        if not _lacks_vision(path):
            return path
        # The same projector's other types lack vision too, and may be a long download.
        rejected = [match for match in matches if Path(match).parent == Path(name).parent]
        names = [other for other in names if other not in rejected]
    return None


def warn_of_unused_projectors(source: Source, model: str) -> None:
    unused = [name for name in projectors_in(source.names) if name != model]
    if isinstance(source, Folder) and is_quant(source.path.name):
        # This is a repository's folder for one type, so its projector is a level up.
        above = Folder.scan(source.path.parent, ["*"])
        unused += [str(above.path / name) for name in projectors_in(above.names)]
    if unused:
        warnings.warn(
            f"{model} will read only text: no projector in {source.label} is known to be its vision "
            f"projector ({', '.join(unused)}). Pass mmproj= (--mmproj) to use one, or mmproj=False "
            "(--no-mmproj) to silence this.",
            RuntimeWarning,
            stacklevel=1,
        )


def _for_this_cpu(source: Source, matches: Sequence[str]) -> str:
    """Avoids BF16 on Arm, where ggml multiplies it slowly, unless avoiding it would need a download."""
    best = matches[0]
    if quant_of(best) != "BF16" or not platform.machine().lower().startswith(("arm", "aarch64")):
        return best
    beside = (name for name in matches if Path(name).parent == Path(best).parent)
    faster = next((name for name in beside if quant_of(name) in ("F16", "F32", "Q8_0")), best)
    return best if source.has(best) and not source.has(faster) else faster


def _lacks_vision(path: Path) -> bool:
    """Only the header shows that a projector such as Ultravox's is for audio alone."""
    try:
        header = read_header(path)
    except ModelError:
        return False  # Loading it will say what is wrong.
    return not (header.metadata.get("clip.has_vision_encoder") or mllama.has_encoder(header))


def _matching_projectors(where: str, names: Sequence[str], model: str, *, is_repo: bool) -> list[str]:
    """The files of the projector that belongs to `model`, best first. The first rule that matches wins:

    1. The projector that is named after the model.
    2. A repository's only projector, unless it belongs to a model whose name has no word in common.
    3. The projector that belongs to no other model, by its name or its subfolder. An unclear match raises.

    Rule 2 is not for local folders, which may hold unrelated models. A repository usually holds copies of one
    model, however their names are spelled.
    """
    projectors = _vision_projectors(names, model)
    others = [name for name in models_in(names) if base_name(name) != base_name(model)]
    matches = [name for name in projectors if base_name(name) == base_name(model)]
    if not matches and is_repo and _is_one_projector(projectors):
        strangers = [name for name in others if _are_unrelated(name, model)]
        matches = [name for name in projectors if not _belongs_to(strangers, name, model)]
    if not matches:
        matches = [name for name in projectors if not _belongs_to(others, name, model)]
        is_shared = not is_repo and any(_could_be_anothers(others, name, model) for name in matches)
        if is_shared or len({base_name(name) for name in matches}) > 1:
            raise NoMatchError(
                f"Cannot tell which projector in {where} belongs to {model}. "
                f"Pass one of these as mmproj=, or False for none: {', '.join(matches)}"
            )
    order = [quant for quant in FLOAT_TYPES if quant == quant_of(model)] + list(_PREFERENCE)

    def rank(name: str) -> tuple[bool, int]:
        quant = quant_of(name)
        return _folder(name) != _folder(model), order.index(quant) if quant in order else len(order)

    return sorted(matches, key=rank)


def pick_named_projector(where: str, names: Sequence[str], model: str, tag: str) -> str:
    projectors = projectors_in(names)
    by_tag = tagged(_vision_projectors(names, model), tag) or tagged(projectors, tag)
    matches = [tag] if tag in names else by_tag
    if len(matches) != 1:
        offer = f"Pass one of these: {', '.join(matches or projectors)}" if projectors else "It has none."
        raise NoMatchError(f"mmproj={tag!r} is neither a file nor one projector of {where}. {offer}")
    return matches[0]


def _vision_projectors(names: Sequence[str], model: str) -> list[str]:
    """MiniCPM-o calls its speech projector "projector", and its vision projector "vision"."""
    named = [name for name in projectors_in(names) if name != model and not _is_for_speech(name, model)]
    return named or [name for name in models_in(names) if role_of(name, model) == "vision"]


def _is_for_speech(projector: str, model: str) -> bool:
    """Whether the projector's name says that it is for speech. Words in the model's name do not count."""
    words = _words(projector) - _words(model)
    return "vision" not in words and any(map(_SPEECH.fullmatch, words))


def _is_one_projector(names: Sequence[str]) -> bool:
    return len({(_folder(name), base_name(name)) for name in names}) == 1


def _belongs_to(others: Sequence[str], projector: str, model: str) -> bool:
    """Whether `projector` is named after one of `others`, or is beside one of them and not `model`."""
    if base_name(projector) in map(base_name, others):
        return True
    return not _is_beside(projector, model) and any(_is_beside(projector, other) for other in others)


def _could_be_anothers(others: Sequence[str], projector: str, model: str) -> bool:
    """Whether the projector's folder leaves open that it belongs to one of `others`."""
    return any(_is_beside(projector, other) or not _is_beside(projector, model) for other in others)


def _are_unrelated(model: str, other: str) -> bool:
    """Whether the names share no word, as in the few repositories that collect different models."""
    words, other_words = _words(model), _words(other)
    return bool(words and other_words) and words.isdisjoint(other_words)


def _is_beside(projector: str, model: str) -> bool:
    """Whether the projector is in the model's folder or above it, as each type often has a subfolder."""
    return _folder(projector) in PurePosixPath(model).parents


def _folder(name: str) -> PurePosixPath:
    return PurePosixPath(name).parent


def _words(name: str) -> set[str]:
    """The words of a path, but not its sizes, versions and types."""
    return set(re.findall(r"[a-z]{3,}", name.lower())) - {"ggml", "gguf", "model"}
