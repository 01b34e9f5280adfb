"""The finished pages of a run that is not complete, from which the same command goes on."""

import json
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

from llamavision._cli.parse.records import VERSION, Record


class Journal:
    """A hidden file beside the output. Each line names its task, so another command destroys nothing."""

    def __init__(self, output: Path, task: str) -> None:
        self._path = output.with_name(f".{output.name}.pages")
        self._task = task

    def read(self) -> dict[int, Record]:
        """This task's pages, by number."""
        return {number: record for task, number, record in self._entries() if task == self._task}

    def add(self, record: Record) -> None:
        with self._path.open("a", encoding="ascii") as file:
            # The line break comes first, to end any line that was cut short.
            file.write("\n" + json.dumps([self._task, record]))

    def delete_if_within(self, numbers: Container[int]) -> None:
        """A run of a few pages must not cost a longer one its work."""
        if all(number in numbers for _, number, _ in self._entries()):
            self._path.unlink(missing_ok=True)

    def _entries(self) -> Iterator[tuple[str, int, Record]]:
        """A line that a kill cut short is passed over."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                with suppress(ValueError, LookupError, TypeError):
                    task, record = json.loads(line)
                    if record["version"] == VERSION:
                        yield task, record["number"], record
