"""The finished pages of a run that is not complete, from which the same command goes on."""

import json
from contextlib import suppress
from pathlib import Path

from llamavision._cli.parse.records import VERSION, Record


class Journal:
    """A hidden file beside the output. Each line names its task, so another command destroys nothing."""

    def __init__(self, output: Path, task: str) -> None:
        self._path = output.with_name(f".{output.name}.pages")
        self._task = task

    def read(self) -> dict[int, Record]:
        """By page number. A line that a kill cut short is passed over."""
        records = {}
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                with suppress(ValueError, LookupError, TypeError):
                    task, record = json.loads(line)
                    if task == self._task and record["version"] == VERSION:
                        records[record["number"]] = record
        return records

    def add(self, record: Record) -> None:
        with self._path.open("a", encoding="ascii") as file:
            # The line break comes first, to end any line that was cut short.
            file.write("\n" + json.dumps([self._task, record]))

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)
