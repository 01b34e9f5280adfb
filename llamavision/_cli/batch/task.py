"""What all lines of one output have in common: the folder, the prompt, the model and the settings."""

import hashlib
import json
import os
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import llamavision as lv
from llamavision._cli import flags
from llamavision._cli.batch.names import name_text


class Task:
    def __init__(self, arguments: Namespace, model: str) -> None:
        folder = arguments.folder.resolve()
        if folder.drive == (home := arguments.output.resolve().parent).drive:
            folder = Path(os.path.relpath(folder, home))  # so that the two can be moved together
        self._locale_folder = folder.as_posix()
        self.fields = {
            "folder": name_text(os.fsencode(self._locale_folder)),
            "prompt": arguments.question,
            "model": model,
            "settings": _hash_settings(arguments),
        }

    def differences(self, stored: Mapping[str, Any]) -> list[str]:
        """How a line's task differs, in words."""
        if stored.get("folder") == self._locale_folder:  # as llamavision 0.1.0 wrote it
            stored = {**stored, "folder": self.fields["folder"]}
        if stored == self.fields:
            return []
        words = {
            "folder": f"another folder ({stored.get('folder')}, seen from that file)",
            "prompt": f"another prompt ({stored.get('prompt')!r:.200})",
            "model": "another model",
        }
        return [text for key, text in words.items() if stored.get(key) != self.fields[key]] or [
            "other settings"
        ]


def _hash_settings(arguments: Namespace) -> str:
    """What decides the answers. Only the flags that were given count, so a new one changes no hash."""
    settings = flags.answer_options(arguments)
    settings.pop("timeout", None)
    settings.pop("system", None)  # an empty one does not count
    named = {"system": arguments.system, "options": arguments.options, "template": arguments.chat_template}
    named["lora"] = [
        (lv.ModelFiles(Path(name).expanduser()).fingerprint(), float(scale))
        for name, scale in arguments.lora or ()
    ]
    given = dict(settings) | {name: value for name, value in named.items() if value}
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:16]
