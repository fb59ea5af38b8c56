"""Only `h3core/stock.py` uses a library's private names."""

import ast

import pytest

from tests.support import ROOT

NAMED_TUPLE = {"_replace", "_asdict", "_fields"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def defined_names(tree):
    """Functions, classes, and the attributes that a class sets on its own instances."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def used_names(tree):
    """In imports, as attributes, and as text given to getattr and its like."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for path in (getattr(node, "module", None) or "", *(alias.name for alias in node.names)):
                yield from path.split(".")
        elif isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr", "delattr"):
            yield from (part.value for part in node.args[1:2] if isinstance(part, ast.Constant))


def foreign_private_names(sources):
    trees = {name: ast.parse(text) for name, text in sources.items()}
    own = NAMED_TUPLE.union(*map(defined_names, trees.values()))
    return {(file, name) for file, tree in trees.items() for name in used_names(tree) if is_private(name)} - {
        (file, name) for file in trees for name in own
    }


def test_no_other_module_uses_a_private_name():
    files = [file for folder in ("h3core", "trainers", "custom_modules") for file in (ROOT / folder).rglob("*.py")]
    sources = {
        str(file.relative_to(ROOT)): file.read_text(encoding="utf-8") for file in files if file.name != "stock.py"
    }
    assert len(sources) > 100
    assert foreign_private_names(sources) == set()


@pytest.mark.parametrize(
    "source",
    ["from torch._dynamo import a", "import torch._C", "torch._int_mm(a, b)", "layer._active = 1", "getattr(a, '_b')"],
)
def test_each_way_to_reach_a_private_name_is_noticed(source):
    assert len(foreign_private_names({"a.py": source})) == 1
