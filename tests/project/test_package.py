"""The wheel, the lowest versions that it allows, and the boundary between the two packages."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tomllib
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


ON_THE_FLOORS = [
    *(f"api/test_{x}.py" for x in ("buffer", "in_jit", "runs")),
    *(f"inspect/test_{x}.py" for x in ("columns", "html")),
    *(f"storage/test_{x}.py" for x in ("format", "old_formats")),
    *(f"tools/test_{x}.py" for x in ("craftax", "datasets", "export", "plots")),
    "packing/test_derive.py",
    "tools/test_rollouts_gymnasium.py",
]
SLOW_ON_THE_FLOORS = [
    "project/test_preemptible.py::test_sigterm_finishes_the_iteration_and_checkpoints[pool]",
    "tools/test_rollouts.py::test_gymnax_episodes_equal_a_plain_loop",
    "tools/test_sb3.py::test_saving_and_loading_gives_what_sb3_s_own_buffer_gives",
]


def floors():
    """The lowest version of all that the library, its build and its examples import."""
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = config["project"]["optional-dependencies"]
    needed = [*config["build-system"]["requires"], *config["project"]["dependencies"]]
    needed += [x for x in extras["dev"] if re.match("flashbax|gymnasium|gymnax", x)]
    for name in extras.keys() - {"all", "bench", "dev", "notebooks"}:
        needed += [x for x in extras[name] if not x.startswith("episode-stitcher")]
    assert [x for x in needed if ">=" not in x] == []
    return [x.replace(">=", "==", 1) for x in needed]


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="Old releases have no wheels for it")
def test_the_lowest_allowed_versions_work(tmp_path):
    def run(*arguments):
        subprocess.run([tmp_path / "env/bin/python", *arguments], cwd=ROOT, check=True)

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    torch = "torch==" + importlib.metadata.version("torch").partition("+")[0]  # SB3's to choose.
    tools = ["etils[epath]", "hypothesis", "pytest", "pytest-timeout", "pytest-xdist", "xarray"]
    run("-m", "pip", "install", "-q", "--no-compile", *floors(), torch, *tools)
    run("-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", ".")
    run("-c", "import craftax, gymnax, minari, stable_baselines3")  # Or their tests would skip.
    # `compiling` needs a newer JAX. Old releases also warn of each other's deprecations.
    tests = ["-m", "pytest", "-q", "-p", "no:compiling", "-W", "ignore::DeprecationWarning"]
    run(*tests, "-m", "not slow and not long", *(f"tests/{x}" for x in ON_THE_FLOORS))
    run(*tests, *(f"tests/{x}" for x in SLOW_ON_THE_FLOORS))


def test_the_store_imports_no_jax():
    code = "import sys, stitcher_storage; print({'jax', 'stitcher'} & set(sys.modules))"
    assert run_python(code) == "set()\n"
