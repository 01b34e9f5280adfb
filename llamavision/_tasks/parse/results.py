"""What `Model.parse` gives back."""

from dataclasses import dataclass

from llamavision._generation.reply import Reply
from llamavision._tasks.boxes import Box


@dataclass(frozen=True)
class Block(Box):
    """A part of a page, such as a paragraph or a table. `label` says which kind."""

    text: str


@dataclass(frozen=True)
class ParsedPage:
    """One page. It prints as its Markdown."""

    number: int
    markdown: str
    blocks: tuple[Block, ...]
    # The width and height that the boxes refer to; (0, 0) if the page could not be measured.
    size: tuple[int, int]
    # None if the page was never answered.
    reply: Reply | None
    # Why the page is incomplete. The other fields hold what was read of it.
    error: str | None = None

    def __str__(self) -> str:
        return self.markdown
