"""Tells a run that goes on from an earlier one whether it would give the same answers."""

import hashlib
import json
from argparse import Namespace
from pathlib import Path

import llamavision as lv
from llamavision._cli import flags


def hash_settings(arguments: Namespace, **others: object) -> str:
    """What decides the answers. Only the flags that were given count, so a new one changes no hash."""
    settings = flags.answer_options(arguments)
    settings.pop("timeout", None)
    settings.pop("prediction", None)
    settings.pop("system", None)  # an empty one does not count
    named = {"system": arguments.system, "template": arguments.chat_template, **others}
    named["lora"] = [
        (lv.ModelFiles(Path(name).expanduser()).fingerprint(), float(scale))
        for name, scale in arguments.lora or ()
    ]
    given = dict(settings) | {name: value for name, value in named.items() if value}
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:16]
