"""Every name and argument that the docs of the last release, f6f5991, show is still there.

`released_names.txt` has a line for each, with the arguments of what users call. An argument that
ends in `=` is keyword-only.
"""

import inspect
import pkgutil
from itertools import groupby

import pytest

from helpers import ROOT

LINES = (ROOT / "tests/fixtures/released_names.txt").read_text().splitlines()
MODULES = {module: list(lines) for module, lines in groupby(LINES, lambda x: x.split(":")[0])}


@pytest.mark.parametrize(
    "module", [pytest.param(m, marks=[pytest.mark.slow] * m.endswith("sb3")) for m in MODULES]
)
def test_a_released_module_keeps_its_names_and_their_arguments(module):
    for line in MODULES[module]:
        name, _, arguments = line.removesuffix(")").partition(" (")
        owner, _, member = name.partition(":")[2].partition(".")
        value = pkgutil.resolve_name(f"{module}:{owner}")
        if member and member not in getattr(value, "__dataclass_fields__", ()):
            value = getattr(value, member)
        if arguments := arguments.split():
            now = [x for x in inspect.signature(value).parameters if x != "self" and x[0] != "_"]
            positional = [x for x in arguments if not x.endswith("=")]
            assert now[: len(positional)] == positional, name
            assert {x.removesuffix("=") for x in arguments} <= set(now), name
