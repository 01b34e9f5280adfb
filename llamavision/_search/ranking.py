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

# Some pictures are a little like every text. So a text's score is how much better it fits a picture than
# these do on average. Their subjects do not matter, as long as they are varied.
ORDINARY_TEXTS = (  # noqa: SIM905
    "a tree, an office, bread, a bus stop, children playing, a deer, scissors, a harbour, rain, "
    "a birthday party, an old man, a guitar, soup, a church, a butterfly, jewellery, a factory, golf, "
    "a handwritten note, autumn leaves, a helicopter, a teddy bear, a crab, a market stall, a painting, "
    "a chair by a window, two friends laughing, a river, tools, a jacket, a goat on a hill, a diagram"
).split(", ")

# The lowest scores that count as a match, as `python -m benchmarks search cutoff` measures them. A text's is
# in logits, for each generation of SigLIP, since every model has a scale of its own.
_TEXT_CUTOFF_LOGITS = {1: 11.1, 2: 8.5}
PICTURE_CUTOFF = 0.7

# In cut-offs, the scores of the worst and the best page that has all of a query's words. A good photo's is
# about the same.
_WORST_FULL_PAGE, _BEST_FULL_PAGE = 1.4, 1.6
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
        relevance, shares = np.array(list(matches.values())).T
        if_full = np.interp(relevance, [0, relevance.max()], [_WORST_FULL_PAGE, _BEST_FULL_PAGE])
        scores[places] = np.maximum(scores[places], cutoff * shares * if_full)
    return ids, scores


def list_hits(file: IndexFile, scored: Scored, min_score: float, within: bytes | None) -> Iterator[Hit]:
    """Yields the hits, best first."""
    ids, scores = scored
    passing = np.flatnonzero(scores >= min_score)
    outdone_seconds = defaultdict[bytes, set[int]](set)
    for index in passing[np.argsort(-scores[passing], kind="stable")]:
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
