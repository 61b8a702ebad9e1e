"""The code in the documentation runs, and the reference names all that is public."""

import importlib
import inspect
import re

import pytest

import stitcher
from helpers import ROOT
from stitcher._src.relabel.relabeler import Relabeler

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.usefixtures("lenient_jax")
@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_code_in_the_documentation_runs(page, tmp_path, monkeypatch):
    """A page's code follows on from the README's."""
    monkeypatch.chdir(tmp_path)
    code = "\n".join(map(code_of, dict.fromkeys([PAGES[0], page])))
    names = {}
    exec(compile(code, page.name, "exec"), names)
    assert isinstance(names["batch"], stitcher.Batch)


def test_every_public_name_is_documented():
    reference = (ROOT / "docs/reference.md").read_text()
    methods = [name for name in dir(stitcher.EpisodeBuffer) if not name.startswith("_")]
    names = [*stitcher.__all__, *stitcher.packing.__all__, *methods]
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", reference)] == []


def public_callables():
    """The functions and classes that users call, and the methods of those classes."""
    modules = ("", ".craftax", ".datasets", ".export", ".memory", ".packing", ".plots", ".rollouts")
    values = [stitcher.buffer.InJit, stitcher.episodes.Collection]
    for module in (importlib.import_module(f"stitcher{name}") for name in modules):
        values += filter(callable, (getattr(module, name) for name in module.__all__))
    values.remove(stitcher.rollouts.Environment)  # Users write those, and we call them.
    internal = {*dir(Relabeler), *dir(stitcher.packing.Packing)}  # Only the library calls these.
    for value in values:
        if value not in values[:2]:  # The library makes those.
            yield value
        methods = inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else []
        yield from (method for name, method in methods if name[0] != "_" and name not in internal)


def test_every_argument_of_a_public_function_is_documented():
    missing, checked = [], 0
    for value in public_callables():
        function = value.__init__ if inspect.isclass(value) else value
        if inspect.isfunction(function) and value.__module__.startswith("stitcher"):
            entries = re.findall(r"^ +([\w*, ]+):", inspect.getdoc(value) or "", re.M)
            documented = {"self", *re.findall(r"\w+", " ".join(entries))}
            names = {name for name in inspect.signature(function).parameters if name[0] != "_"}
            missing += [f"{value.__qualname__}({name})" for name in sorted(names - documented)]
            checked += 1
    assert not missing, " ".join(missing)
    assert checked > 60
