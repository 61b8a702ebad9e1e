"""Real Craftax frames, and the demo."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import stitcher
from benchmarks.recording import make_recorder
from helpers import ROOT, assert_same_bits, draw, filled, load_textures

slow = pytest.mark.slow
pytestmark = [pytest.mark.usefixtures("lenient_jax"), pytest.mark.timeout(1200)]


def record(env_name, lanes, steps):
    rows = jax.device_get(make_recorder(env_name, lanes, steps)(jax.random.key(0)))
    fields = (rows[name] for name in ("obs", "action", "reward", "done"))
    return stitcher.Segment(*fields, final_obs=rows["final_obs"])


def in_eights(whole):
    for start in range(0, len(whole.obs), 8):
        yield jax.tree.map(lambda x, start=start: jax.device_put(x[start : start + 8]), whole)


@slow
@pytest.mark.parametrize(
    ("env_name", "ratio"),
    [("Craftax-Classic-Symbolic-v1", 150), ("Craftax-Symbolic-v1", 700)],
)
def test_symbolic_frames_come_back_bit_for_bit(env_name, ratio, tmp_path):
    whole = record(env_name, 16, 512)
    relabel = stitcher.Hindsight(lambda achieved, goal, extras: (achieved == goal).all(-1))
    for pack in (None, stitcher.craftax.packing(env_name)):
        path = tmp_path / str(bool(pack))
        with filled(
            *in_eights(whole), pack=pack, relabel=relabel, path=path, capacity=8192
        ) as buffer:
            batch = draw(buffer)
        time, lane, _ = batch.index.T
        assert_same_bits(batch.obs, whole.obs[time, lane])
        # The recorder's `final_obs` is the state after every row, not just the last.
        assert_same_bits(batch.next_obs, whole.final_obs[time, lane])
        assert_same_bits(batch.goal, whole.final_obs[batch.goal_index[:, 0] - 1, lane])
        episodes = stitcher.open(path)
        assert len(episodes) == whole.terminated.sum() > 16
        for episode in episodes:
            stop = episode.start + episode.length
            assert_same_bits(episode.obs[:], whole.obs[episode.start : stop, episode.lane])
            assert_same_bits(episode.final_obs, whole.final_obs[stop - 1, episode.lane])
    assert buffer.stats().ratio > ratio


@slow
@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_pixels_are_exact_unpacked_and_within_the_bound_as_uint8():
    load_textures("Craftax-Classic-Pixels-v1")
    whole, packing = record("Craftax-Classic-Pixels-v1", 4, 256), stitcher.packing.Uint8()
    for pack, bound in ((None, 0), (packing, packing.error_bound * 1.001)):
        batch = draw(filled(*in_eights(whole), pack=pack, unfinished=True), 128)
        assert np.abs(batch.obs - whole.obs[batch.index[:, 0], batch.index[:, 1]]).max() <= bound


@pytest.mark.parametrize("name", ["Craftax-Symbolic", "Craftax-Symbolic-AutoReset-v1"])
def test_other_spellings_of_a_name(name):
    assert stitcher.craftax.packing(name) is stitcher.craftax.packing("Craftax-Symbolic-v1")


def run(*arguments, cwd):
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@slow
def test_demo_leaves_a_store_and_reports_it(tmp_path):
    output = run(ROOT / "examples/craftax_demo.py", "--lanes=8", "--segments=50", cwd=tmp_path)
    episodes = stitcher.open(next(tmp_path.glob("runs/demo-*")))
    assert f"episodes  {len(episodes)}\n" in output
    assert "steps     3,200," in output
    assert "in hindsight" in output
    lines = {line.split()[0]: line.split()[1:] for line in output.splitlines() if line}
    sampled, pooled = (float(lines[name][0].replace(",", "")) for name in ("sample", "pool"))
    assert float(lines["pool"][-2].rstrip("x")) == pytest.approx(pooled / sampled, 0.01, 0.06)
    assert "<Pool with room for 65,536 rows in " in output
    for episode in episodes:
        positions = np.vstack([episode.obs["position"], episode.final_obs["position"]])
        assert positions[0].tolist() == [32, 32]
        assert np.abs(np.diff(positions, axis=0)).sum(axis=1).max() == 1
