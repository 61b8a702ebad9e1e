"""The examples that learn, and the NumPy buffer that one of them is compared with."""

import dataclasses
import re
import shutil
import sys

import jax
import numpy as np
import pytest

from examples import bit_flipping, demonstrations, gciql, jit_dqn
from helpers import assert_same_bits

pytestmark = [pytest.mark.usefixtures("lenient_jax"), pytest.mark.timeout(1200)]

POOLED = "--pool=8192", "--pool=16384 --once"


def successes(example, capsys, monkeypatch, flags):
    monkeypatch.setattr(sys, "argv", ["example", *flags.split()])
    example.main()
    return [float(x) for x in re.findall(r"success +([\d.]+)%", capsys.readouterr().out)]


@pytest.mark.parametrize("flags", ["", *(pytest.param(x, marks=pytest.mark.slow) for x in POOLED)])
def test_bit_flipping_learns(capsys, monkeypatch, flags):
    assert successes(bit_flipping, capsys, monkeypatch, f"--bits=6 --cycles=15 {flags}")[-1] > 80


@pytest.mark.long
def test_demonstrations_open_a_lock_that_chance_does_not(capsys, monkeypatch):
    assert successes(demonstrations, capsys, monkeypatch, "--iterations=40")[-1] > 45
    assert max(successes(demonstrations, capsys, monkeypatch, "--iterations=40 --share=0")) == 0


@pytest.mark.long
@pytest.mark.optimized
def test_dqn_in_one_program_learns_to_balance(capsys, monkeypatch):
    monkeypatch.setattr(jit_dqn, "ANNEALING", 40_000)
    monkeypatch.setattr(sys, "argv", ["example", "--steps=100000"])
    jit_dqn.main()
    returns = [int(x) for x in re.findall(r"mean return +(\d+)", capsys.readouterr().out)]
    assert returns[0] < 30 < 100 < max(returns)


@pytest.mark.long
@pytest.mark.optimized
def test_iql_with_two_goals_stitches_random_walks(capsys, monkeypatch):
    random, *_, learned = successes(gciql, capsys, monkeypatch, "--rounds=6")
    assert random < 20 < 45 < learned


@pytest.mark.slow
def test_action_chunks_are_cloned_in_pytorch(capsys, monkeypatch):
    pytest.importorskip("torch")
    from examples import action_chunks

    random, *_, learned = successes(action_chunks, capsys, monkeypatch, "--updates=200")
    assert random < 20 < 90 < learned


@pytest.mark.slow
def test_twenty_bits_need_hindsight(capsys, monkeypatch):
    flags = "--bits=20 --cycles=200"
    assert successes(bit_flipping, capsys, monkeypatch, flags)[-1] > 80
    assert successes(bit_flipping, capsys, monkeypatch, flags + " --no-relabel")[-1] < 2


@pytest.mark.slow
def test_craftax_dqn_beats_a_random_policy(capsys, monkeypatch):
    from examples import craftax_dqn

    flags = "--steps=60000 --tests=1 --test-episodes=8 --test-steps=16"
    random, learned = successes(craftax_dqn, capsys, monkeypatch, flags)
    assert learned > 1.5 * random > 0


SMALL = {"lanes": 16, "hidden": 16, "batch": 32, "test_episodes": 1, "test_steps": 8}


@pytest.mark.slow
def test_a_craftax_run_that_is_stopped_goes_on_to_the_same_weights(tmp_path):
    import orbax.checkpoint as ocp

    from examples.craftax_dqn import Config, train

    config = Config(steps=128 * 80, tests=2, pool=2048, folder=str(tmp_path / "whole"), **SMALL)
    again = dataclasses.replace(config, folder=str(tmp_path / "stopped"))
    results = []
    for result in train(config):
        results.append(result)
        if result.steps == 128 * 40:  # What a kill would leave.
            shutil.copytree(config.folder, again.folder)
    resumed = list(train(again))
    assert resumed[:2] == results[:2]
    assert resumed[2].seconds > resumed[1].seconds

    def saved(folder):
        with ocp.CheckpointManager(f"{folder}/agent") as manager:
            items = ocp.args.Composite(state=ocp.args.StandardRestore())
            return manager.restore(128 * 80, args=items).state["learner"]

    assert_same_bits(saved(again.folder), saved(config.folder))
    assert not jax.tree.all(jax.tree.map(np.array_equal, *saved(again.folder)[:2]))
    assert [path.name for path in tmp_path.glob("stopped/buffer-*")] == [f"buffer-{128 * 80}"]
    with pytest.raises(SystemExit, match=r"holds a run with {'seed': 0}"):
        next(train(dataclasses.replace(again, seed=1)))


@pytest.mark.slow
@pytest.mark.parametrize("whole_episodes", [True, False])
def test_only_whole_episodes_give_goals_from_beyond_a_row_s_segment(whole_episodes):
    from examples.craftax_dqn import Agent, Config, make_buffer

    config = Config(whole_episodes=whole_episodes, **SMALL)
    with make_buffer(config) as buffer:
        agent = Agent(config, buffer)
        for _ in range(40):
            agent.iterate(0, exploration=1.0)
    batch = jax.device_get(buffer.sample(4096))
    row, goal = batch.index[batch.relabeled, 0], batch.goal_index[batch.relabeled, 0]
    assert (goal > row).sum() > 100
    assert (goal > row // 8 * 8 + 8).any() == whole_episodes


@pytest.mark.slow
def test_the_benchmark_makes_each_pool_s_run_once(tmp_path, monkeypatch, capsys):
    from benchmarks.learning import bits, report, runs

    monkeypatch.setattr(runs, "FOLDER", tmp_path)
    monkeypatch.setattr(bits, "POOLS", (1024, 2048))
    monkeypatch.setattr(bits, "REUSES", (4, 16))
    monkeypatch.setattr(report, "REUSE_COLORS", {16: "red"})
    cases = bits.by_pool(seeds=1, cycles=3)
    assert list(cases) == [(0, 1), (1024, 16), (2048, 16)]
    report.pools(cases, tmp_path)
    assert "| 2048 | 16 | never |" in capsys.readouterr().out
    (tmp_path / "bits-50-True-2048-16-3-0.json").write_text("[[3, 0.5]]")
    assert bits.by_pool(seeds=1, cycles=3) == cases | {(2048, 16): [[[3, 0.5]]]}
