import io
from dataclasses import dataclass

import pytest

from llamavision._cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def command(tiny_files, capfd, monkeypatch):
    """Runs `llamavision` in this process, with a tiny model as the default."""
    monkeypatch.setenv("LLAMAVISION_MODEL", str(tiny_files().model))
    monkeypatch.setattr("warnings.formatwarning", None)

    def run(*arguments, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin)), "utf-8"))
        # A tiny model gains nothing from more, and on a busy machine they wait long for each other.
        arguments += ("--threads", 1) if arguments[:1] in [("ask",), ("chat",), ("parse",)] else ()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as end:
            status = end.code
        return Outcome(status, *capfd.readouterr())

    return run
