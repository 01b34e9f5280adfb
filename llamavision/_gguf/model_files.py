"""The files that make up one model."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from llamavision._gguf.header import read_header

SHARD_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")


def shard_names(name: str) -> list[str]:
    """Every shard of the GGUF that `name` is one shard of, in order; or just `name`."""
    match = SHARD_SUFFIX.search(name)
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        return [name]
    stem, count = name[: match.start()], match[2]
    return [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)]


def shard_paths(path: Path) -> list[Path]:
    return [path.with_name(name) for name in shard_names(path.name)]


@dataclass(frozen=True)
class ModelFiles:
    """A language model's GGUF (its first shard, if it has several) and its vision projector's, if any."""

    model: Path
    mmproj: Path | None = None

    @property
    def shards(self) -> list[Path]:
        """Every file of the language model."""
        return shard_paths(Path(self.model))

    def fingerprint(self) -> str:
        """A short hash of the first shard and the projector: their headers, and a sample of each tensor."""
        # Batch output stores this, so it must never change.
        parts = [read_header(path).fingerprint() for path in (self.model, self.mmproj) if path]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
