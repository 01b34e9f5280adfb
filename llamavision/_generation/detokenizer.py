"""Turns tokens' bytes into text as they are generated, and finds stop strings."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back an incomplete character, and any text that may be the start of a stop string."""

    def __init__(self, stop: Sequence[str]) -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stop = stop
        self._held = ""
        self.stopped = False

    def push(self, data: bytes, *, final: bool = False) -> str:
        """Returns the text that is safe to emit now."""
        if self.stopped:
            return ""
        text = self._held + self._utf8.decode(data, final)
        if found := [index for word in self._stop if (index := text.find(word)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        starts = (start for start in range(len(text)) if self._may_stop(text[start:]))
        end = len(text) if final else next(starts, len(text))
        self._held = text[end:]
        return text[:end]

    def _may_stop(self, tail: str) -> bool:
        return any(word.startswith(tail) for word in self._stop)
