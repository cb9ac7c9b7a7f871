"""Runs the code in the README, the docs and the docstrings."""

import doctest
import importlib
import inspect
import os
import re
import shlex
from collections import Counter
from pathlib import Path

import pytest

import stopwatch_es.adapt
from stopwatch_es.report.cli import main
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ADAPTERS = ["torch", "callback", "keras", "lightning", "transformers", "single_layer"]
MODULES = [
    stopwatch_es,
    stopwatch_es.adapt,
    *(importlib.import_module(f"stopwatch_es.adapters.{name}") for name in ADAPTERS),
]
PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}


def mask_numbers(lines):
    return [re.sub(r"\d+(\.\d+)?", "N", line) for line in lines]


def find_code_blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_page_code_runs_and_prints_documented_output(page, capsys):
    """The blocks of a page share their names, except in the README. `print(...)  # text` must print that.

    What a page shows as its program's output and files must be so, but for the numbers.
    """
    names = {"__name__": "page"}
    printed = []
    for block in find_code_blocks(page, "python"):
        exec(compile(block, page.name, "exec"), {"__name__": "page"} if page.name == "README.md" else names)
        output = capsys.readouterr().out.splitlines()
        assert Counter(re.findall(r"print\(.*\)  # (.*)", block)) <= Counter(output)
        printed += output
    for language, found in [("text", printed), ("text files", map(str, Path().rglob("*")))]:
        assert set(mask_numbers("".join(find_code_blocks(page, language)).splitlines())) <= set(
            mask_numbers(found)
        )


def test_replay_page_shows_real_output(capsys):
    page = ROOT / "docs/replay.md"
    for name, log, shown in zip(
        ["log.csv", "more.csv"], find_code_blocks(page, "csv"), find_code_blocks(page, "console"), strict=True
    ):
        Path(name).write_text(log)
        command, _, output = shown.partition("\n")
        assert main(shlex.split(command)[2:]) == 0
        assert capsys.readouterr().out == output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not os.path.exists(page.parent / link)] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names_have_docstrings_with_passing_examples(name):
    public = PUBLIC[name]
    if not inspect.isclass(public) and not inspect.isfunction(public):
        return  # a constant or a type's alias
    assert public.__doc__
    if name.split(".")[-2] not in ("keras", "lightning", "transformers"):  # a framework documents its hooks
        members = inspect.getmembers(public, lambda m: inspect.isfunction(m) or isinstance(m, property))
        assert [key for key, member in members if key[0] != "_" and not inspect.getdoc(member)] == []
    for example in doctest.DocTestFinder().find(public, globs=dict(vars(inspect.getmodule(public)))):
        assert doctest.DocTestRunner().run(example).failed == 0
