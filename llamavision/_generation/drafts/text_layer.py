"""Turns pages' text layers into what a model would write for them."""

import re
import time
import unicodedata
from collections.abc import Iterable
from contextlib import suppress

from llamavision._media.documents.document import Page
from llamavision.errors import ImageError

# More than a model can read from one picture.
_MAX_PAGE_CHARACTERS = 32_768
# For all of a prompt's pages. Most take milliseconds, but a page of very many pieces can take minutes.
_MAX_SECONDS = 3

# Models write ligatures as letters, and most write plain quotes.
_PLAIN = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_PLAIN |= {0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"', 0xAD: ""}
_BROKEN_WORD = re.compile(r"(?<=\w)[-\u00ad]\n(?=\w)")


def read_text_layers(pages: Iterable[Page]) -> str:
    """As many as can be read in time. An answer needs none, and a page may have outlasted its file."""
    layers, deadline = [], time.monotonic() + _MAX_SECONDS
    for page in pages:
        if (seconds := deadline - time.monotonic()) > 0:
            with suppress(ImageError):
                # `page.text` would keep it, and a long document's would add up.
                layers.append(page._pages.text(page.number - 1, seconds)[:_MAX_PAGE_CHARACTERS])
    return as_written("\n".join(layers))


def as_written(text_layer: str) -> str:
    return " ".join(_BROKEN_WORD.sub("", text_layer).translate(_PLAIN).split())
