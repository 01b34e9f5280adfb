"""Names of files on the command line."""

import os


def literal(name: str) -> str:
    """A name such as "~/a.png" that exists here is this file. The library would look in the home folder."""
    return f"./{name}" if name.startswith("~") and os.path.lexists(name) else name
