"""How near a reading of a page is to its true text."""

import re
import unicodedata
from collections import Counter
from difflib import SequenceMatcher


def word_similarity(read, truth):
    """From 0 to 1, over the words in order. Case, punctuation and ligatures do not count."""
    return SequenceMatcher(None, _words(read), _words(truth), autojunk=False).ratio()


def _words(text):
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).lower())


def lost_and_gained(blocks, truth):
    """The words that the blocks lack and those that they add, in any order, as shares of the true words."""
    lost, gained = word_differences(blocks, truth)
    n_words = max(1, len(_pieces(truth)))
    return lost.total() / n_words, gained.total() / n_words


def word_differences(blocks, truth):
    """A missing or added space is no difference, since text layers often run words together."""
    read, true = _pieces(" ".join(map(_as_printed, blocks))), _pieces(truth)
    lost, gained = Counter(true) - Counter(read), Counter(read) - Counter(true)
    _cancel_joined(read, gained, lost)
    _cancel_joined(true, lost, gained)
    return +lost, +gained


def _cancel_joined(words, spare, joined):
    """Strikes out each run of `words` that makes one of the `joined` words, and has some that are `spare`."""
    for start in range(len(words)):
        for end in range(start + 2, min(start + 16, len(words)) + 1):
            run = words[start:end]
            if joined["".join(run)] > 0 and any(spare[word] > 0 for word in run):
                joined["".join(run)] -= 1
                spare.subtract(run)


def _as_printed(block):
    """LaTeX's commands are not words of the page."""
    is_latex = block.label == "formula" or "$" in block.text
    return re.sub(r"\\[A-Za-z]+", " ", block.text) if is_latex else block.text


def _pieces(text):
    """Runs of letters, and runs of digits."""
    return re.findall(r"[^\W\d_]+|\d+", unicodedata.normalize("NFKC", text.replace("-\n", "")).lower())
