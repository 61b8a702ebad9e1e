"""The code in the manual runs, and every public argument is documented."""

import importlib
import inspect
import re
import shlex

import numpy as np
import pytest

import manual
import stitcher
from helpers import ROOT, load_textures

pytestmark = pytest.mark.usefixtures("lenient_jax")

# A block marked `py` needs a server, several processes or a slow library. These tests run them.
RUN_BY = {
    "README.md": ["project/test_docs.py"],
    "docs/derive.md": ["project/test_docs.py"],
    "docs/migrating.md": ["project/test_migrating.py"],
    "docs/pytorch.md": ["project/test_docs.py"],
    "docs/rollouts.md": ["tools/test_rollouts_brax.py", "tools/test_rollouts_craftax.py"],
    "docs/sb3.md": ["tools/test_sb3.py", "tools/test_sb3_replay.py"],
    "docs/scaling.md": ["device/test_hosts.py", "storage/test_buckets.py"],
    "docs/tutorial.md": ["project/test_docs.py"],
    "docs/workers.md": ["api/test_workers.py"],
}
GUIDES = [page for page in manual.PAGES if manual.blocks(page, "python")]
GUIDES.remove("docs/index.md")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", GUIDES)
@pytest.mark.long
def test_a_guide_s_code_runs(page):
    names = manual.run(manual.OVERVIEW, *manual.blocks(page, "python"))
    assert isinstance(names["batch"], stitcher.Batch)


def test_each_page_with_slow_code_has_a_test():
    assert [page for page in manual.PAGES if manual.blocks(page, "py")] == list(RUN_BY)
    for page, tests in RUN_BY.items():
        assert all(f'blocks("{page}"' in (ROOT / "tests" / test).read_text() for test in tests)


@pytest.mark.slow
def test_the_readme_s_example_relabels_craftax():
    batch = manual.run(*manual.blocks("README.md", "py"))["batch"]
    assert batch.obs["symbolic"].shape == (256, 1345)
    assert batch.relabeled.all()
    assert np.array_equal(batch.reward, (batch.next_obs["position"] == batch.goal).all(-1))


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_tutorial_s_agent_learns_and_resumes(capsys):
    names = manual.run(*manual.blocks("docs/tutorial.md", "py"))
    random, learned = np.mean(
        np.array(re.findall(r"random +(\d+)% +learned +(\d+)%", capsys.readouterr().out), int), 0
    )
    assert learned > 2 * random > 0
    assert names["buffer"].stats().added_steps == 310 * 8 * 64
    assert commands("docs/tutorial.md") == [0]
    assert len(capsys.readouterr().out.splitlines()) > 5


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_guide_s_scenes_give_pixels():
    load_textures("Craftax-Classic-Pixels-v1")
    names = manual.run(manual.OVERVIEW, *manual.blocks("docs/derive.md", "py"))
    stats, pixels = names["buffer"].stats(), names["buffer"].sample(8).obs["pixels"]
    assert stats.derived_bytes == stats.steps * pixels[0].nbytes
    assert (pixels.std(axis=(1, 2, 3)) > 0.05).all()


@pytest.mark.slow
def test_the_pytorch_page_gives_tensors():
    torch = pytest.importorskip("torch")
    batch = manual.run(*manual.blocks("docs/pytorch.md", "py"))["batch"]
    assert torch.equal(batch.next_obs, batch.obs + batch.action)


def commands(page):
    """Runs each `stitcher` command of a page, and gives their exit codes."""
    lines = re.sub(r" > \S+", "", "".join(manual.blocks(page, "sh"))).splitlines()  # No shell here.
    return [stitcher.cli.main(shlex.split(line, comments=True)[1:]) for line in lines]


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("page", ["docs/cli.md", "docs/memory.md"])
def test_a_guide_s_commands_run(page):
    code = manual.OVERVIEW.replace("reward=jnp.zeros(64)", "reward=1.0 * done")
    manual.run(code)["buffer"].save("runs/demo")
    frames = np.random.default_rng(0).integers(2, size=(200, 64)).astype(np.float32)
    np.save("frames.npy", frames)
    np.savez("expert.npz", obs=frames, actions=frames, rewards=frames[:, 0], timeouts=frames[:, 1])
    assert set(commands(page)) == {0}


def public_callables():
    """The functions and classes that users call, and the methods of those classes."""
    modules = ("", ".craftax", ".datasets", ".export", ".memory", ".packing", ".plots", ".rollouts")
    values = [stitcher.buffer.InJit, stitcher.episodes.Collection]
    for module in (importlib.import_module(f"stitcher{name}") for name in modules):
        values += filter(callable, (getattr(module, name) for name in module.__all__))
    values.remove(stitcher.rollouts.Environment)  # Users write those, and we call them.
    # Only the library calls these.
    internal = {*dir(stitcher.Hindsight.__base__), *dir(stitcher.packing.Packing)}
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
