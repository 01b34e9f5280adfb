"""Models' real chat templates. The build unpacks them with llama.cpp, and they are not committed."""

from pathlib import Path

FOLDER = Path(__file__).parents[1] / "vendor/llama.cpp/upstream/models/templates"


def real_template(name):
    assert FOLDER.is_dir(), f"{FOLDER} is missing. Build in this checkout, with: pip install ."
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
