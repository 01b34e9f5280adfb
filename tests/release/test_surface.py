"""What is public changes only on purpose, and its signatures name only types that users can import."""

import ast
import importlib
import inspect
import re
from functools import cache
from typing import TypeVar

from tests.release.surface import MODULES, SNAPSHOT, describe, methods, own_classes


def test_nothing_public_changes_by_accident():
    expected = SNAPSHOT.read_text().splitlines()
    assert list(describe()) == expected, "If this is meant, run: python -m tests.release.surface"


@cache
def statements(module):
    """The source is read because at run time an alias has lost its name, and overloads are gone."""
    return ast.parse(inspect.getsource(module)).body


def named(body, names):
    return [node for node in body if getattr(node, "name", None) in names]


def annotations(node):
    if isinstance(node, ast.AnnAssign):
        return [] if node.target.id.startswith("_") else [node.annotation]
    given = [one for one in ast.walk(node.args) if isinstance(one, ast.arg) and not one.arg.startswith("_")]
    return filter(None, [node.returns, *(one.annotation for one in given)])


def names_in(node):
    if isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield from re.findall(r"\w+", node.value)
    elif not isinstance(node, ast.Call):  # a call is the metadata of Annotated
        for child in ast.iter_child_nodes(node):
            yield from names_in(child)


def declarations(value):
    """The module and syntax of a function, or of each public field and method of a class."""
    if inspect.isfunction(value):
        module = inspect.getmodule(value)
        yield from ((module, node) for node in named(statements(module), [value.__name__]))
    elif inspect.isclass(value):
        for base in own_classes(value):
            module = inspect.getmodule(base)
            (definition,) = named(statements(module), [base.__name__])
            fields = [node for node in definition.body if isinstance(node, ast.AnnAssign)]
            yield from ((module, node) for node in fields + named(definition.body, methods(value)))


def is_our_type(module, name):
    foreign = {
        alias.asname or alias.name
        for node in statements(module)
        if isinstance(node, ast.ImportFrom) and not node.module.startswith("llamavision")
        for alias in node.names
    }
    value = vars(module).get(name)
    return not (value is None or name in foreign or inspect.ismodule(value) or isinstance(value, TypeVar))


def test_every_type_in_a_public_signature_is_exported():
    modules = list(map(importlib.import_module, MODULES))
    exported = {name: getattr(module, name) for module in modules for name in module.__all__}
    used = {
        (module, name)
        for value in exported.values()
        for module, node in declarations(value)
        for annotation in annotations(node)
        for name in names_in(annotation)
        if is_our_type(module, name)
    }
    assert {"Reply", "Images", "Results", "FinishReason", "AsyncModel"} <= {name for _, name in used}
    hidden = {name for module, name in used if exported.get(name) is not getattr(module, name)}
    # It only spells the keywords of `generate_each`, so no caller holds a value of this type.
    assert hidden - {"_EachOptions"} == set()
