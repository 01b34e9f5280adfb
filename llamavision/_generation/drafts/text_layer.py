"""Turns a page's text layer into what a model would write for it."""

import re
import unicodedata

# Models write ligatures as letters, and most write plain quotes.
_PLAIN = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_PLAIN |= {0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"', 0xAD: ""}
_BROKEN_WORD = re.compile(r"(?<=\w)[-\u00ad]\n(?=\w)")


def as_written(text_layer: str) -> str:
    return " ".join(_BROKEN_WORD.sub("", text_layer).translate(_PLAIN).split())
