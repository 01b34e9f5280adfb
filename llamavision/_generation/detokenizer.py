"""Turns a reply's bytes into text as they come."""

import codecs
from collections.abc import Sequence


class TextDecoder:
    """Holds back half a character, and whatever may yet turn out to be a stop string."""

    def __init__(self, stop: Sequence[str]) -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stop = stop
        self._held = ""
        self.stopped = False

    def push(self, data: bytes, *, final: bool = False) -> str:
        """The text that is now certain."""
        if self.stopped:
            return ""
        text = self._held + self._utf8.decode(data, final)
        if found := [index for word in self._stop if (index := text.find(word)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        certain = (
            len(text)
            if final
            else next(filter(lambda at: self._may_stop(text[at:]), range(len(text))), len(text))
        )
        self._held = text[certain:]
        return text[:certain]

    def _may_stop(self, tail: str) -> bool:
        return any(word.startswith(tail) for word in self._stop)
