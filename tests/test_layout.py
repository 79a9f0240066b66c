"""What a reader of the source may count on."""

import ast
import re
from collections import Counter
from importlib import import_module

from tests.conftest import ROOT

PACKAGE = ROOT / "circuitmatch"
TREES = {x: ast.parse(x.read_text()) for x in PACKAGE.rglob("*.py")}


def test_no_two_classes_share_a_name():
    nodes = (x for tree in TREES.values() for x in ast.walk(tree))
    names = Counter(x.name for x in nodes if isinstance(x, ast.ClassDef))
    assert len(names) > 100 and [x for x, n in names.items() if n > 1] == []


def test_each_criterion_has_its_reason_and_is_used():
    path = PACKAGE / "experiment/criteria.py"
    body = TREES[path].body
    elsewhere = " ".join(x.read_text() for x in TREES if x != path)
    assigned = [k for k, x in enumerate(body) if isinstance(x, ast.Assign)]
    assert len(assigned) > 30
    for k in assigned:
        names = [x.id for x in ast.walk(body[k].targets[0]) if isinstance(x, ast.Name)]
        assert isinstance(body[k + 1], ast.Expr), names
        assert all(re.search(rf"\b{x}\b", elsewhere) for x in names), names


def test_only_the_criteria_set_a_mark():
    def sets_a_mark(node):
        is_mark = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Mark"
        return is_mark and any(isinstance(x, ast.Constant) for x in node.args)

    setting = [path.name for path, tree in TREES.items() if any(map(sets_a_mark, ast.walk(tree)))]
    assert setting == ["criteria.py"]


def test_each_exported_name_is_in_the_docs():
    text = " ".join(x.read_text() for x in (ROOT / "docs").glob("*.md"))
    for path in (x for x in TREES if "__all__" in x.read_text()):
        package = import_module(".".join(path.relative_to(ROOT).parts[:-1]))
        assert [x for x in package.__all__ if not re.search(rf"\b{x}\b", text)] == [], path
