"""`import stitcher` loads nothing until a name is used, and then every name is there."""

import ast
import pkgutil

import pytest

import stitcher
from helpers import ROOT, run_python


def test_the_package_alone_imports_no_library():
    code = "import sys, stitcher; print({'jax', 'numpy', 'stitcher_storage'} & set(sys.modules))"
    assert run_python(code) == "set()\n"


def test_type_checkers_and_python_see_the_same_names():
    tree = ast.parse((ROOT / "stitcher/__init__.py").read_text())
    (typed,) = (node.body for node in tree.body if isinstance(node, ast.If))
    names = {}
    exec(ast.unparse(typed), names)
    assert {name: getattr(stitcher, name) for name in stitcher.__all__}.items() <= names.items()
    assert set(stitcher.__all__) <= set(dir(stitcher))


def test_submodules_are_attributes():
    code = "import stitcher; print(stitcher.errors.__name__, stitcher.craftax.__name__)"
    assert run_python(code) == "stitcher.errors stitcher.craftax\n"
    modules = {module.name for module in pkgutil.iter_modules(stitcher.__path__)}
    assert not modules & {name for names in stitcher._NAMES.values() for name in names}


@pytest.mark.parametrize("name", ["Buffer", "__main__", "a.b"])
def test_other_names_are_missing(name):
    with pytest.raises(AttributeError, match="has no attribute"):
        stitcher.__getattr__(name)
