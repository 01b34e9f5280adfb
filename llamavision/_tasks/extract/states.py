"""Lists the states that a schema's fields can show, for a watch's events."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from llamavision._tasks.extract import fields
from llamavision._tasks.extract.findings import Extraction
from llamavision._tasks.task import States

_Path = tuple[str, ...]


def list_states(root: fields.Field) -> list[States[Extraction]]:
    """A boolean field is a state by its name, and each value of a choice or a list of labels is one too."""
    merged: dict[_Path, dict[str, Any]] = {}  # the members of a union may share a field
    for path, values in _walk(root, ()):
        merged.setdefault(path, {}).update(values)
    return [States(list(values), partial(_chance, path, values)) for path, values in merged.items()]


def _walk(field: fields.Field, path: _Path) -> Iterator[tuple[_Path, Mapping[str, Any]]]:
    """Yields the path of each finding that shows states, and the value that it has in each of them."""
    name = ".".join(path)
    match field:
        case fields.Boolean():
            yield path, {name: True}
        case fields.Choice(options=options):
            yield path, {f"{name}={value}": value for value in options.values()}
        case fields.Labels(labels=labels):
            for label in labels.values():
                yield (*path, str(label)), {f"{name}={label}": True}
        case fields.Nullable(present=present):
            yield from _walk(present, path)
        case fields.Object(fields=parts):
            for key, part in parts.items():
                yield from _walk(part, (*path, key))
        case fields.TaggedUnion(key=key, tag=tag, members=members):
            yield from _walk(tag, (*path, key))
            for member in members.values():
                yield from _walk(member, path)


def _chance(path: _Path, values: Mapping[str, Any], result: Extraction, name: str) -> float:
    """An Extraction has only the found value's chance. Any other value gets the most that it could have."""
    found: Any = result.data
    confidence = 1.0
    for depth, key in enumerate(path, 1):
        if isinstance(found, list):
            found = key in map(str, found)
        elif isinstance(found, dict) and key in found:
            found = found[key]
        else:
            found = None  # its owner is absent, or is another member of a union
            break
        confidence = result.confidence.get(".".join(path[:depth]), confidence)
    return confidence if found == values[name] else min(confidence, 1 - confidence)
