"""Updates the lines that earlier releases wrote as they are read, so no other code needs their formats."""

import json
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from llamavision._runs.scan import Folder, name_bytes, name_text, stat_of
from llamavision.errors import ImageError

VERSION = 2


class Upgrader:
    def __init__(self, folder: Folder, folder_name: str, output: Path) -> None:
        """`folder_name` is the folder as seen from the output, and as this locale decodes it."""
        self._folder = folder
        self._folder_name = folder_name
        self._written_at = output.stat().st_mtime if output.exists() else 0
        self._n_newer, self._last_newer = 0, ""

    def upgrade(self, record: dict[str, Any], line: bytes) -> tuple[dict[str, Any], bytes]:
        """Returns the record in the current format, and its line, which is rewritten only if it misleads."""
        has_hash = isinstance(record.get("file"), dict) and "sha256" in record["file"]
        if not has_hash:
            self._decode_names(record)
        name = name_bytes(record["image"])
        # Format 1 gave a TIFF of several pages one line, which is about its first page.
        if record["version"] == 1 and not record.get("error"):
            with suppress(ImageError):
                if document := self._folder.document(name):
                    start = {"version": VERSION, "image": record["image"], "page": 1, "pages": len(document)}
                    record = start | record | start
                    line = json.dumps(record).encode()
        if not has_hash:
            # With no hash to compare, the picture counts as unchanged. A newer date only earns a warning,
            # because every picture of a copied folder has one.
            path = self._folder.path(name)
            record["file"] = {"sha256": None, "stat": stat_of(path)}
            if record["file"]["stat"] and Path(path).stat().st_mtime > self._written_at:
                self._n_newer, self._last_newer = self._n_newer + 1, path
        return record, line

    def warn_of_newer_pictures(self) -> None:
        if self._n_newer:
            warnings.warn(
                f"{self._n_newer:,} of the pictures, such as {self._last_newer}, are newer than their "
                "lines, which have no hash to compare. If one was replaced, delete its line and run again.",
                stacklevel=1,
            )

    def _decode_names(self, record: dict[str, Any]) -> None:
        """The release that wrote no hashes also wrote names as the locale decoded them."""
        with suppress(ValueError):
            if os.path.lexists(self._folder.path(name := os.fsencode(record["image"]))):
                record["image"] = name_text(name)
        if record["task"].get("folder") == self._folder_name:
            record["task"]["folder"] = name_text(os.fsencode(self._folder_name))
