"""`import stitcher` loads nothing until a name is used, and then every name is there."""

import pkgutil
import re

import pytest

import stitcher
from helpers import ROOT, run_python


def test_the_package_alone_imports_no_library():
    code = "import sys, stitcher; print({'jax', 'numpy', 'stitcher_storage'} & set(sys.modules))"
    assert run_python(code) == "set()\n"


def test_type_checkers_and_python_see_the_same_names():
    names = {"__package__": "stitcher"}
    lines = (ROOT / "stitcher/__init__.pyi").read_text().splitlines()
    exec("\n".join(line for line in lines if "sb3" not in line), names)  # It may not be installed.
    assert {name: getattr(stitcher, name) for name in stitcher.__all__}.items() <= names.items()
    assert set(stitcher.__all__) <= set(dir(stitcher))


def test_submodules_are_attributes():
    code = "import stitcher; print(stitcher.advice.__name__, stitcher.craftax.__name__)"
    assert run_python(code) == "stitcher.advice stitcher.craftax\n"
    modules = {module.name for module in pkgutil.iter_modules(stitcher.__path__)}
    stub = (ROOT / "stitcher/__init__.pyi").read_text()
    assert {name for name in modules if name[0] != "_"} == set(re.findall(r"\. import (\w+)", stub))
    assert not modules & set(re.findall(r"\w import (\w+)", stub))


@pytest.mark.parametrize("name", ["Buffer", "__main__", "a.b"])
def test_other_names_are_missing(name):
    with pytest.raises(AttributeError, match=f"attribute {name}"):
        stitcher.__getattr__(name)
