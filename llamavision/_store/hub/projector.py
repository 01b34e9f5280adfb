"""Fetches a model's vision projector, and warns if a model goes without one that is beside it."""

import platform
import warnings
from collections.abc import Sequence
from pathlib import Path

from llamavision._store.gguf.header import read_header
from llamavision._store.hub.file_names import is_quant, projectors_in, quant_of
from llamavision._store.hub.projector_names import matching_projectors
from llamavision._store.hub.sources import Folder, Repo, Source
from llamavision.errors import ModelError


def find_projector(source: Source, model: str, progress: bool) -> Path | None:
    names = source.names
    while matches := matching_projectors(source.label, names, model, is_repo=isinstance(source, Repo)):
        name = _for_this_cpu(source, matches)
        path = source.fetch([name], progress) / name
        if not _lacks_vision(path):
            return path
        # Its other types are no better, and may be a long download.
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
    """ggml multiplies BF16 with scalar code on Arm. But a cached model must load with no download."""
    best = matches[0]
    if quant_of(best) != "BF16" or not platform.machine().lower().startswith(("arm", "aarch64")):
        return best
    beside = (name for name in matches if Path(name).parent == Path(best).parent)
    faster = next((name for name in beside if quant_of(name) in ("F16", "F32", "Q8_0")), best)
    return best if source.has(best) and not source.has(faster) else faster


def _lacks_vision(path: Path) -> bool:
    """Only its header shows that a file such as Ultravox's mmproj is for audio."""
    try:
        return not read_header(path).metadata.get("clip.has_vision_encoder")
    except ModelError:
        return False  # Loading it will say what is wrong.
