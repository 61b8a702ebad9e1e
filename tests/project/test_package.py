"""The wheel, and the boundary between the two packages."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from helpers import ROOT, run_python


@pytest.mark.parametrize("compiler", ["its own", pytest.param("none", marks=pytest.mark.slow)])
def test_the_wheel_works_beside_a_user_s_own_storage_module(tmp_path, compiler):
    bare = {"PATH": "", "CC": "cc"} if compiler == "none" else {}
    if not (shutil.which("cc") and compiler == "its own"):
        pytest.importorskip("ziglang")  # An install fetches it by itself. This builds with no pip.
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        env=os.environ | bare,
        check=True,
    )
    site, project = tmp_path / "site", tmp_path / "project"
    with zipfile.ZipFile(next(tmp_path.glob("*-py3-none-*_*.whl"))) as wheel:
        wheel.extractall(site)
    assert {p.name for p in site.iterdir() if not p.suffix} == {"stitcher", "stitcher_storage"}
    project.mkdir()
    (project / "storage.py").write_text("MINE = True")
    code = """
import sys
sys.path.insert(1, sys.argv[1])
import storage, stitcher, stitcher_storage
from helpers import *
assert storage.MINE and "craftax" not in sys.modules
assert all(module.__file__.startswith(sys.argv[1]) for module in (stitcher, stitcher_storage))
filled(counting(0, 10), path="store").close()
print(check_counting(stitcher.open("store")))
"""
    assert run_python(code, site, cwd=project) == "20\n"


def test_the_store_imports_no_jax():
    code = "import sys, stitcher_storage; print({'jax', 'stitcher'} & set(sys.modules))"
    assert run_python(code) == "set()\n"
