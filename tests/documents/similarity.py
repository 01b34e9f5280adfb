"""How near a reading of a page is to its true text."""

import re
import unicodedata
from difflib import SequenceMatcher


def word_similarity(read, truth):
    """From 0 to 1, over the words in order. Case, punctuation and ligatures do not count."""
    return SequenceMatcher(None, _words(read), _words(truth), autojunk=False).ratio()


def _words(text):
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).lower())
