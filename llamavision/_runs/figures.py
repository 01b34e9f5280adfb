"""Writes the pictures of parsed pages to a folder, and links them from the Markdown."""

import os
import re
import zlib
from pathlib import Path
from urllib.parse import quote

from llamavision._files import atomically
from llamavision._media.documents.document import Page
from llamavision._runs.pages import Record, from_record
from llamavision._tasks.parse.markdown import PICTURE

# A listing is matched too, so that the same characters in it are passed over.
_PICTURE_OR_LISTING = re.compile(rf"^(`{{3,}})\n.*?\n\1$|^{PICTURE}$", re.MULTILINE | re.DOTALL)


def with_figures(record: Record, page: Page, folder: Path, stem: str, links_from: Path) -> Record:
    """Saves the page's figures, and gives its record with links to them, relative to `links_from`."""
    paths = []
    for index, figure in enumerate(from_record(record, page).figures, 1):
        # The checksum keeps another document of the same name from replacing this one's figures.
        target = folder / f"{stem}-{page.number:04}-{index}-{zlib.crc32(figure.tobytes()):08x}.png"
        with atomically(target.resolve()) as path:
            figure.save(path, "PNG")
        paths.append(Path(os.path.relpath(target.resolve(), links_from.resolve())).as_posix())
    links = (f"![]({quote(os.fsencode(path))})" for path in paths)
    markdown = _PICTURE_OR_LISTING.sub(
        lambda one: one[0] if one[1] else next(links, one[0]), record["markdown"]
    )
    return record | {"markdown": markdown, "figures": paths}
