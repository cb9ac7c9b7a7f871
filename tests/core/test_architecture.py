"""Keeps the packages to the map in docs/architecture.md."""

import ast
import re

import pytest

from stopwatch_es import adapt
from tests.support import ROOT

CORE = ROOT / "stopwatch_es"
SOURCE = sorted([*CORE.rglob("*.py"), *(ROOT / "adapters").rglob("*.py")])


def find_nodes(path, *node_types):
    return [
        node for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(node, node_types)
    ]


def count_code_lines(path):
    """Count the lines that are neither blank, comments nor docstrings."""
    lines = dict(enumerate(path.read_text(encoding="utf-8").splitlines(), 1))
    for node in find_nodes(path, ast.Expr):
        if isinstance(node.value, ast.Constant):
            lines.update(dict.fromkeys(range(node.lineno, node.end_lineno + 1), ""))
    return sum(bool(line.partition("#")[0].strip()) for line in lines.values())


def test_top_level_modules_stay_small():
    paths = [path for path in CORE.glob("*.py") if path.name != "_migration.py"]
    assert 300 < sum(map(count_code_lines, paths)) < 700


def test_private_attributes_are_used_only_by_their_class():
    own, reached = {}, {}
    for path in SOURCE:
        for node in find_nodes(path, ast.Attribute):
            if node.attr.startswith("_") and not node.attr.endswith("__"):
                names = own if ast.unparse(node.value) in ("self", "super()") else reached
                names.setdefault(node.attr, set()).add(path)
    assert {"_state", "_saver"} <= own.keys()
    borrowed = {"_asdict", "_buffers"}  # a named tuple and a torch module have these too
    borrowed |= {
        "_view_weights",
        "_stage_weights",
        "_get_checkpoint_state",
    }  # one saver stands in front of another
    assert [name for name in reached.keys() & own.keys() - borrowed if reached[name] - own[name]] == []


def test_call_stack_is_read_only_in_private_api_modules():
    readers = [
        path for path in SOURCE if re.search("currentframe|_getframe", path.read_text(encoding="utf-8"))
    ]
    assert [path.parts[-2:] for path in readers] == [
        ("keras", "private_api.py"),
        ("lightning", "private_api.py"),
        ("transformers", "private_api.py"),
    ]


def test_adapt_exports_are_documented():
    page = (ROOT / "docs/adapters.md").read_text(encoding="utf-8")
    assert [name for name in adapt.__all__ if not re.search(rf"\b{name}\b", page)] == []


@pytest.mark.parametrize(
    ("package", "allowed"),
    [
        ("weights", set()),
        ("storage", {"weights", "_rule", "_errors", "Monitor"}),
        ("savers", {"weights", "storage", "_pickling", "_rule", "_errors", "_checks"}),
        (
            "adapt",
            {
                "weights",
                "storage",
                "_pickling",
                "savers",
                "_rule",
                "_errors",
                "_checks",
                "_monitor",
                "_descriptors",
                "_state_dict",
            },
        ),
        ("report", {"storage", "savers", "adapt", "_rule", "_errors", "_checks", "_monitor", "__version__"}),
    ],
)
def test_imports_point_one_way(package, allowed):
    for path in (CORE / package).rglob("*.py"):
        for node in find_nodes(path, ast.ImportFrom):
            if node.level == len(path.relative_to(CORE).parts):
                assert (node.module or node.names[0].name).partition(".")[0] in allowed, path
