"""Prints a JSON catalogue of a folder's pictures. For a large folder, `llamavision batch` can stop and go on.

python folder_to_json.py photos > catalogue.json
"""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import llamavision as lv


@dataclass
class Entry:
    subject: str
    colour: Literal["black", "white", "grey", "brown", "red", "orange", "yellow", "green", "blue"]


PROMPT = "What is the main subject of this picture, and its colour? Answer in JSON."

paths = sorted(
    path for path in Path(sys.argv[1]).iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png")
)
with lv.load() as model:
    requests = [(PROMPT, path) for path in paths]
    replies = model.generate_batch(requests, schema=Entry, detail="low", return_exceptions=True)

catalogue = {}
for path, reply in zip(paths, replies, strict=True):
    try:
        catalogue[path.name] = {"error": str(reply)} if isinstance(reply, lv.Error) else asdict(reply.parsed)
    except lv.IncompleteError as error:
        catalogue[path.name] = {"error": str(error)}
print(json.dumps(catalogue, indent=2))
