"""The code in the documentation runs, and the reference names all that is public."""

import re

import pytest

import stitcher
from helpers import ROOT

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
