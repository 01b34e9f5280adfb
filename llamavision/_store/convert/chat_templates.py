"""Checks the files that hold a checkpoint's chat template, which people edit by hand.

The converters read them as plain UTF-8. They keep a byte-order mark in a template, and their errors name
no file.
"""

from llamavision._store.convert.checkpoint import Checkpoint, read_json
from llamavision.errors import ModelError

_NAMES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


def check_templates(checkpoint: Checkpoint) -> None:
    """Fetches no weights."""
    for name in (name for name in _NAMES if name in checkpoint.source.names):
        path = checkpoint.source.fetch([name], False) / name
        try:
            text = path.read_text("utf-8")
        except OSError as error:
            raise ModelError(
                f"Could not read {path}, which the checkpoint needs: {error.strerror}."
            ) from error
        except UnicodeError as error:
            raise ModelError(f"{path} is not UTF-8 text. Save it as that.") from error
        if text.startswith("\ufeff"):
            raise ModelError(f"{path} starts with a byte-order mark. Save it as UTF-8 without one.")
        if path.suffix == ".json":
            read_json(path)
