"""The files that make up one model."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from llamavision._store.gguf.header import read_header
from llamavision._store.paths import shard_paths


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
