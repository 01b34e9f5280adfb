"""Finds stop strings in text as it is written."""

from collections.abc import Sequence


class StopScanner:
    """Holds back any text that may be the start of a stop string."""

    def __init__(self, stop: Sequence[str]) -> None:
        self._stop = stop
        self._held = ""
        self.stopped = False

    def push(self, text: str, *, final: bool) -> int:
        """Returns how many more characters are safe to emit."""
        if self.stopped:
            return 0
        text = self._held + text
        if found := [index for word in self._stop if (index := text.find(word)) >= 0]:
            self.stopped = True
            return min(found)
        starts = (start for start in range(len(text)) if self._may_stop(text[start:]))
        end = len(text) if final else next(starts, len(text))
        self._held = text[end:]
        return end

    def _may_stop(self, tail: str) -> bool:
        return any(word.startswith(tail) for word in self._stop)
