"""Decides which pictures and pages a run must ask about."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Literal

import llamavision as lv
from llamavision._cli.batch.fingerprint import Reading, stat_of
from llamavision._cli.batch.lines import Place, Result
from llamavision._cli.batch.output import BatchOutput
from llamavision._cli.batch.pictures import Pictures
from llamavision._cli.batch.results import Results

# Reading this many pictures again in each run costs less than writing the output anew for their sake.
_MAX_STALE_STATS = 100


class Resumption:
    """Discards from `pictures` those whose result stands, and counts them."""

    def __init__(self, pictures: Pictures, results: Results, output: BatchOutput) -> None:
        self._pictures = pictures
        self._results = results
        self._output = output
        self._stale_stats = self._doubtful = 0
        self._last_doubtful = ""
        self._read = lru_cache(1)(Reading)  # once for all the pages of a document

    def run(self, names: Iterable[bytes], *, retry_errors: bool) -> Counter[Literal["done", "failed"]]:
        counts: Counter[Literal["done", "failed"]] = Counter()
        for name in names:
            standing = [one for one in self._results_of(name) if self._stands(one)]
            kept = [one for one in standing if not (one.failed and retry_errors)]
            counts.update("failed" if one.failed else "done" for one in kept)
            if kept and len(kept) >= kept[0].place.pages:
                self._pictures.discard(name)
            else:
                self._pictures.discard_pages(name, (one.place.page for one in kept))
        self._output.compact()
        if self._doubtful:
            warnings.warn(
                f"{self._doubtful:,} of the pictures, such as {self._last_doubtful}, are newer than their "
                "lines, which have no hash to compare. If one was replaced, delete its line and run again.",
                stacklevel=1,
            )
        return counts

    def _results_of(self, name: bytes) -> list[Result]:
        results = self._results.of(name)
        if len(results) != 1 or results[0].place.page or results[0].failed:
            return results
        # Format 1 gave a TIFF of several pages one line, which is about its first page.
        with suppress(lv.ImageError):
            if document := self._pictures.document(name):
                results = [results[0].with_place(Place(1, len(document)))]
                self._output.append(results[0])
        return results

    def _stands(self, result: Result) -> bool:
        path, stored = self._pictures.path(result.name), result.fingerprint
        if stored is None:
            # Newer is not enough to ask again, as copying a folder makes all its pictures newer.
            if os.path.exists(path) and os.path.getmtime(path) > self._output.modified:  # noqa: PTH110, PTH204
                self._doubtful += 1
                self._last_doubtful = path
            return True
        if stored.stat and stored.stat == stat_of(path):
            return True
        current = self._read(path).fingerprint
        if current.sha256 is None:
            return True  # an answer must not give way to an error because a disk is away
        if current.sha256 == stored.sha256 and current.stat:
            self._stale_stats += 1
            if self._stale_stats > _MAX_STALE_STATS:
                self._output.append(result.with_fingerprint(current))
        return current.sha256 == stored.sha256
