"""Reports a watch's events: as lines of JSON, as snapshots in a folder, and to receivers."""

import logging
import re
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from PIL import Image

import llamavision as lv
from llamavision._cli import output
from llamavision._files import atomically, has_contents
from llamavision._requests.watch_events import OFFLINE

logger = logging.getLogger("llamavision")

_VERSION = 1
_JPEG_QUALITY = 90
_MAX_NAME_CHARACTERS = 24
_SECONDS_TO_FINISH = 10.0


class EventLog:
    """Any number of sources may report at once. A bad folder or URL raises when the log is made."""

    def __init__(self, folder: Path | None, urls: Iterable[str]) -> None:
        self._folder, self._receivers = folder, []
        for url in urls:
            from llamavision._cli.notify import Receiver  # it needs an extra

            self._receivers.append(Receiver(url))
        if folder:
            _check_writable(folder)
        self._snapshots: dict[tuple[str, str], Path] = {}  # of each source's open events
        self._reporting = threading.Lock()

    def report(self, source: str, event: lv.WatchEvent) -> None:
        snapshot = self._save(source, event)
        fields = {
            "version": _VERSION,
            "source": source,
            "name": event.name,
            "start": event.start,
            "end": event.end,
            "confidence": round(event.confidence, 4),
            "timestamp": round(event.timestamp, 3),
            "snapshot": snapshot and str(snapshot),
        }
        with self._reporting:
            for receiver in self._receivers:
                receiver.send(fields, _sentence(source, event), snapshot)
            output.print_json(fields)

    def close(self) -> None:
        """Gives the receivers a few seconds to take what is waiting."""
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        for receiver in self._receivers:
            receiver.hurry()
        for receiver in self._receivers:
            receiver.finish(deadline)

    def _save(self, source: str, event: lv.WatchEvent) -> Path | None:
        """An event has one file, which holds its first frame and then its best. A failure loses no event."""
        path = self._snapshots.pop((source, event.name), None)
        if not self._folder or event.whole_frame is None:
            return None
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            path = path or _new_file(self._folder, source, event)
            if event.end is None:
                self._snapshots[source, event.name] = path
            with atomically(path) as unfinished:
                Image.fromarray(event.whole_frame).save(unfinished, "JPEG", quality=_JPEG_QUALITY)
        except OSError as error:
            logger.warning("Cannot save a snapshot in %s: %s.", self._folder, error.strerror or error)
            if path and not has_contents(path):
                with suppress(OSError):
                    path.unlink()
            return None
        return path


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise lv.Error(f"Cannot save snapshots in {folder}: {error.strerror}.") from error


def _new_file(folder: Path, source: str, event: lv.WatchEvent) -> Path:
    """Makes an empty file, under a name that no other file has."""
    words = (re.sub(r"\W+", "-", text)[-_MAX_NAME_CHARACTERS:].strip("-") for text in (source, event.name))
    stem = "-".join([f"{datetime.fromtimestamp(event.timestamp):%Y%m%d-%H%M%S}", *words])
    path, number = folder / f"{stem}.jpg", 1
    while True:
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            return path
        path = folder / f"{stem}-{(number := number + 1)}.jpg"


def _sentence(source: str, event: lv.WatchEvent) -> str:
    clock = f"{datetime.fromtimestamp(event.timestamp):%H:%M:%S}"
    if event.end is not None:
        return f"{source}: {event.name} ended at {clock}, after {event.end - event.start:.0f} s"
    return f"{source}: {event.name} since {clock}" + (f" ({event.confidence:.0%})" * (event.name != OFFLINE))
