"""Turns a query into hits: how views are scored, and which scores mean that something fits."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from llamavision._core import Floats
from llamavision._gguf.embedder import Settings
from llamavision._search.index_file import IndexFile
from llamavision._search.vectors import Scored, Vectors

# Some pictures are a little like every text, and every page is like any text that could be a title. So a
# text's score is how much better it fits than these do on average. Half name things, and half are titles.
ORDINARY_TEXTS = (  # noqa: SIM905
    "a tree, an office, bread, a bus stop, children playing, a deer, scissors, a harbour, rain, "
    "a birthday party, an old man, a guitar, soup, a church, a butterfly, jewellery, a factory, golf, "
    "a handwritten note, autumn leaves, a helicopter, a teddy bear, a crab, a market stall, "
    "annual budget, safety instructions, history of the town, meeting minutes, software licence, "
    "results of the study, insurance policy, installation guide, course syllabus, payment terms, "
    "frequently asked questions, medical report, privacy notice, product specifications, "
    "introduction to economics, project schedule, employment contract, user manual, conference programme, "
    "weather statistics, court ruling, shipping confirmation, sales forecast, grammar exercises"
).split(", ")

# The lowest scores that count as a match, as `python -m benchmarks search cutoff` measures them. A text's is
# in logits, for each generation of SigLIP, since every model has a scale of its own.
_TEXT_CUTOFF_LOGITS = {1: 12.6, 2: 8.5}
PICTURE_CUTOFF = 0.7

# A page that has all of a query's words just passes the cut-off, so that a mere mention ranks below a photo.
# If the words are also near each other, it gains up to this much.
_MAX_PAGE_BONUS = 0.3
# A search within a folder looks up this many of the best views one by one. Only if it needs more does it
# list the folder's views, which is slow for a large folder.
_N_UNFILTERED_VIEWS = 500
# A moment is no hit if the same video has a better one this near.
_SAME_EVENT_SECONDS = 3


@dataclass(frozen=True)
class Hit:
    """A file that fits a query. A video's hit has its `time` in seconds, and a document's has its `page`."""

    path: Path
    score: float
    time: float | None = None
    page: int | None = None


def text_cutoff(settings: Settings) -> float:
    return _TEXT_CUTOFF_LOGITS[settings.generation] / settings.logit_scale


def score_text(file: IndexFile, vectors: Vectors, text: str, vector: Floats, cutoff: float) -> Scored:
    """A page gets the score of its picture or of its words, whichever is higher."""
    ids, scores = vectors.score(file, vector - file.ordinary_text())
    if matches := file.match_pages(text):
        places = np.searchsorted(ids, list(matches))
        relevance, shares, closeness = np.array(list(matches.values())).T
        bonus = _MAX_PAGE_BONUS * relevance / relevance.max() * (0.1 + 0.9 * closeness)
        scores[places] = np.maximum(scores[places], cutoff * shares * (1 + bonus))
    return ids, scores


def list_hits(file: IndexFile, scored: Scored, min_score: float, within: bytes | None) -> Iterator[Hit]:
    """Yields the hits, best first."""
    ids, scores = scored
    passing = np.flatnonzero(scores >= min_score)
    outdone_seconds = defaultdict[bytes, set[int]](set)

    def best_first() -> Iterator[int]:
        order = passing[np.argsort(-scores[passing], kind="stable")]
        yield from order[:_N_UNFILTERED_VIEWS]
        if len(rest := order[_N_UNFILTERED_VIEWS:]):
            yield from rest[np.isin(ids[rest], file.views_within(within))] if within else rest

    for index in best_first():
        for path, time, page in file.places(int(ids[index]), within):
            if time is not None:
                second = round(time)
                is_outdone = second in outdone_seconds[path]
                outdone_seconds[path].update(
                    range(second - _SAME_EVENT_SECONDS, second + _SAME_EVENT_SECONDS + 1)
                )
                if is_outdone:
                    continue
            yield Hit(Path(os.fsdecode(path)), float(scores[index]), time, page)
