"""Lists everything public: names, signatures and command-line flags. To accept a change, run:

python -m tests.release.surface
"""

import argparse
import dataclasses
import importlib
import inspect
from functools import cached_property
from pathlib import Path

from llamavision._cli import COMMANDS, add_arguments

SNAPSHOT = Path(__file__).with_name("surface.txt")
MODULES = ["llamavision", "llamavision.server", "llamavision.ray"]


def signature(function):
    """Without annotations, which each version of Python prints in its own way."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return inspect.Signature(parameters)


def own_classes(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith("llamavision")]


def methods(kind):
    """The names of the public methods and properties, inherited ones included."""
    bases, names = own_classes(kind), []
    sources = set(map(inspect.getsourcefile, bases))
    members = {member: value for base in reversed(bases) for member, value in vars(base).items()}
    for member, value in sorted(members.items()):
        if isinstance(value, cached_property):
            value = property(value.func)
        function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        # What dataclasses and typing generate differs between versions of Python.
        if not inspect.isfunction(function) or inspect.unwrap(function).__code__.co_filename not in sources:
            continue
        private = member.startswith("_") and not member.endswith("__")
        made_by_others = (function.__doc__ or "").startswith("Use `")
        if not private and not made_by_others:
            names.append(member)
    return names


def describe_class(name, kind):
    bases = [base.__name__ for base in kind.__bases__ if base is not object]
    yield f"{name}: class" + (f" ({', '.join(bases)})" if issubclass(kind, Exception) else "")
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    fields = list(kind.__annotations__) if issubclass(kind, dict) else fields
    yield from (f"{name}.{field}" for field in fields if not field.startswith("_"))

    for member in methods(kind):
        value = getattr(kind, member)
        yield f"{name}.{member}" + (str(signature(value)) if callable(value) else "")


def describe_command(name):
    parser = argparse.ArgumentParser(add_help=False)
    add_arguments(name, parser)
    for action in parser._actions:
        spelling = " ".join(action.option_strings) or f"<{action.dest}>"
        default = "" if action.default is None or action.nargs == 0 else f" = {action.default!r}"
        yield f"$ llamavision {name} {spelling}{default}"


def describe():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(value):
                yield f"{name}{signature(value)}"
            elif inspect.isclass(value):
                yield from describe_class(name, value)
            else:
                yield name
    for name in sorted(COMMANDS):
        yield from sorted(describe_command(name))


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in describe()))
