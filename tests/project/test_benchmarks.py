"""The benchmarks run, at a small size. Their times mean nothing here."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.figures import Figure, Measured
from helpers import ROOT


def test_a_ratio_is_taken_round_by_round():
    figure = Figure("", 2 * Measured([1, 10, 30]) / Measured([1, 5, 10]), "x")
    assert (figure.value, figure.spread) == (4, (2, 6))


def test_a_best_round_keeps_the_spread_of_all():
    figure = Figure("", Measured([16, 3, 12], min), "ms")
    assert (figure.value, figure.spread) == (3, (3, 16))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["TorchRL", "TorchRL compressed", "TorchRL HER"])
def test_torchrl_gives_real_pairs(name):
    pytest.importorskip("torchrl")
    from benchmarks.peers.libraries import LIBRARIES

    counts = np.arange(9 * 4, dtype=np.int32).reshape(9, 4, 1)
    rows = {"obs": counts[:-1], "next_obs": counts[1:], "action": counts[:-1, :, 0]}
    rows |= {"position": counts[:-1], "next_position": counts[1:]}
    rows |= {"reward": np.zeros((8, 4), np.float32), "done": np.zeros((8, 4), bool)}
    library = LIBRARIES[name].make(rows, 8)
    for _ in range(2):  # The benchmark also adds to a full buffer that has been sampled.
        library.add(rows)
        batch = library.sample()
    if name == "TorchRL HER":
        obs, after = batch["obs"].numpy(), batch["next", "obs"].numpy()
        assert (batch["desired_goal"].numpy() >= after).sum() == int(0.8 * 256)
    elif name == "TorchRL":
        obs, after = np.split(batch["obs"].numpy(), 2)
    else:
        obs, after = np.split(batch.numpy()[:, :1], 2)
    assert np.array_equal(after - obs, np.full((256, 1), 4))


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_benchmarks_run(tmp_path, monkeypatch):
    from benchmarks.__main__ import BENCHMARKS

    def run(*arguments):
        command = [sys.executable, "-m", *arguments, "--quick"]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    run("benchmarks", "--out=out", "--only", *BENCHMARKS)
    rows = json.loads((tmp_path / "out/figures.json").read_text())["figures"]
    assert {row["benchmark"] for row in rows} == BENCHMARKS.keys()
    figures = {row["name"]: row["value"] for row in rows}
    assert all(map(math.isfinite, figures.values()))
    # The quick recording alone is so short that its last, raw rows outweigh the packed ones.
    kinds = "packed, replayed to 100,000 steps", "no packing"
    packed, unpacked = (figures[f"raw / stored bytes, {kind}"] for kind in kinds)
    assert packed > 5 * unpacked > 200
    assert figures["Craftax-Symbolic-v1: flashbax: resident"] == pytest.approx(33_072, rel=0.2)
    assert "resuming, and the first batch" in figures
    assert (tmp_path / "out/Craftax-Symbolic-v1.png").exists()

    assert "rows that equal the recording" in run("benchmarks.scale", "--steps=100000")
    assert not list(tmp_path.glob(".cache/tmp*"))
