"""Rewards with a shape or a tree. Agents, lanes, steps and rows all number 3, so a mix-up fits."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stitcher
from helpers import assert_same_bits, counting, draw, filled, run_python, with_masks
from stitcher import GoalSet, Hindsight, cli

replace = dataclasses.replace
AGENTS = np.array([1, 10, 100], np.float32)


def shaped(time, lane):
    return (time + 8 * lane).astype(np.float32)[..., None] * AGENTS[(None,) * np.ndim(time)]


def tree(time, lane):
    return {"team": time.astype(np.int8), "own": [shaped(time, lane), (lane > 0)[..., None]]}


def segment(rewards, start=0, stop=5):
    """Episodes of five steps in three lanes."""
    time, lane = np.mgrid[start:stop, :3]
    return replace(counting(start, stop, lanes=3, width=1), reward=rewards(time, lane))


def summed(rewards, index, n_step):
    """The return at a gamma of 0.5, step by step."""
    time, lane, step = np.moveaxis(np.asarray(index), -1, 0)

    def add(*steps):
        weights = [(step + i < 5) * np.float32(0.5**i) for i in range(n_step)]
        return sum((x.T * weight.T).T for x, weight in zip(steps, weights, strict=True))

    return jax.tree.map(add, *(rewards(time + i, lane) for i in range(n_step)))


def check(batch, rewards, n_step):
    time, lane, _ = np.moveaxis(np.asarray(batch.index), -1, 0)
    expected = summed(rewards, batch.index, n_step) if n_step > 1 else rewards(time, lane)
    assert_same_bits(batch.reward, expected)
    assert batch.discount.shape == batch.terminated.shape == time.shape


def test_each_agent_has_its_own_return():
    batch = draw(filled(segment(shaped)), 256, n_step=3, gamma=0.5)
    found = {
        tuple(i[:2]): r for i, r in zip(batch.index.tolist(), batch.reward.tolist(), strict=True)
    }
    assert found[0, 0] == [1, 10, 100]  # 0 + 1 / 2 + 2 / 4
    assert found[3, 1] == [17, 170, 1700]  # 11 + 12 / 2, and the episode ends.
    assert found[4, 2] == [20, 200, 2000]


@pytest.mark.parametrize("rewards", [shaped, tree])
@pytest.mark.parametrize("n_step", [1, 3])
def test_every_way_to_draw_gives_the_stored_tree(rewards, n_step, tmp_path):
    options = {"gamma": 0.5, "n_step": n_step}
    filled(segment(rewards), path=tmp_path).close()
    with filled(segment(rewards, 5, 10), path=tmp_path, resume=True) as buffer:
        check(buffer.sample(3, **options), rewards, n_step)
        check(next(buffer.batches(3, **options)), rewards, n_step)
        check(next(buffer.passes(3, newest=30, **options)), rewards, n_step)
        check(buffer.pool(30, n_step=n_step).sample(jax.random.key(0), 3, 0.5), rewards, n_step)
        check(jax.jit(lambda: buffer.in_jit.sample(3, **options)[0])(), rewards, n_step)
    check(stitcher.Sampler(tmp_path).sample(3, **options), rewards, n_step)


def test_batches_with_two_axes_stacks_and_windows():
    buffer = filled(segment(tree))
    check(buffer.sample((3, 3), gamma=0.5, n_step=3, stack=3), tree, 3)
    windows = draw(buffer, 3, window=3)
    time, lane = windows.index[:, :1] + np.arange(3), windows.index[:, [1, 1, 1]]
    expected = jax.tree.map(lambda x: (x.T * (time < 5).T).T, tree(time, lane))
    assert_same_bits((windows.reward, windows.own_reward), (expected, expected))


def test_runs_under_vmap():
    runs = stitcher.Runs([filled(), filled()])

    def train(run, data):
        runs.in_jit(run).add(data)
        return runs.in_jit(run).sample(3, gamma=0.5, n_step=3)[0]

    data = jax.tree.map(lambda x: np.stack([x, x]), segment(tree))
    check(jax.jit(jax.vmap(train))(jnp.arange(2), data), tree, 3)


@pytest.mark.slow
def test_shardings_and_pmap():
    code = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 3)
from helpers import filled
from read.test_rewards import check, segment, tree
split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
buffer = filled()
by_device = jax.tree.map(lambda x: x.swapaxes(0, 1)[:, :, None], segment(tree))
buffer.add(jax.pmap(lambda x: x)(by_device), device_axis=True)
buffer.wait()
pooled = buffer.pool(30, n_step=3, sharding=split).sample(jax.random.key(0), 9, 0.5)
for batch in buffer.sample(9, gamma=0.5, n_step=3, sharding=split), pooled:
    check(batch, tree, 3)
    assert len(batch.reward["own"][0].addressable_shards[0].data) == 3
"""
    run_python(code)


class Scores(NamedTuple):
    team: jax.Array
    each: jax.Array


def scores(time, lane):
    return Scores(time.astype(np.float32), shaped(time, lane))


def distance(achieved, goal, extras):
    gap = (goal - achieved).astype(np.float32)
    return Scores(gap[:, 0], gap * AGENTS[None])


def with_goals(rewards):
    rows = segment(rewards)
    return replace(rows, goal=0 * rows.obs)


def check_relabeled(batch):
    batch = jax.device_get(batch)
    new, (time, lane, _) = batch.relabeled, batch.index.T
    assert 0 < new.sum() < len(new)
    rescored = distance(batch.next_obs, batch.goal, None)
    for found, ours, stored in zip(batch.reward, rescored, scores(time, lane), strict=True):
        assert np.array_equal(found[new], ours[new])
        assert np.array_equal(found[~new], stored[~new])


@pytest.mark.parametrize("jit", [True, False])
def test_relabeled_rows_get_what_reward_fn_gives(jit, tmp_path):
    relabel = Hindsight(distance, fraction=0.5, jit=jit)
    with filled(with_goals(scores), relabel=relabel, path=tmp_path) as buffer:
        assert isinstance(buffer.sample(64).reward, Scores)
        check_relabeled(buffer.sample(64))
    check_relabeled(stitcher.Sampler(tmp_path, relabel=relabel).sample(64))  # It lacks the class.


def test_the_pure_relabel():
    data = jax.tree.map(lambda x: x.swapaxes(0, 1), with_goals(scores))
    relabel = Hindsight(distance, fraction=0.5)
    batch = jax.jit(
        lambda data: stitcher.relabel(jax.random.key(0), data, relabel, autoreset="same_step")
    )(data)
    assert batch.reward.each.shape == (3, 5, 3)
    check_relabeled(jax.tree.map(lambda x: x.reshape(15, *x.shape[2:]), batch))


@pytest.mark.parametrize(
    ("rewards", "reward_fn", "message"),
    [
        (shaped, lambda a, g, e: a[:, 0], r"shapes \(4,\) .* expected \(4, 3\)"),
        (shaped, lambda a, g, e: a, r"shapes \(4, 1\) .* expected \(4, 3\)"),
        (shaped, lambda a, g, e: a.T.repeat(3, axis=0), r"shape \(3, 4\) for a batch of 4"),
        (scores, lambda a, g, e: {"team": a[:, 0]}, r"'team'.* expected Scores\(team="),
        (scores, lambda a, g, e: Scores(a, a.repeat(3, axis=1)), r"Scores\(team='\(4, 1\)'"),
        (scores, lambda a, g, e: None, "the shapes None"),
    ],
)
def test_a_reward_fn_of_another_form_is_refused(rewards, reward_fn, message):
    buffer = filled(relabel=Hindsight(reward_fn))
    with pytest.raises(ValueError, match=f"reward_fn returned.*{message}"):
        buffer.add(segment(rewards))
    assert not buffer.stats().added_steps
    on_host = filled(segment(rewards), relabel=Hindsight(reward_fn, jit=False))
    with pytest.raises(ValueError, match=f"reward_fn returned.*{message}"):
        on_host.sample(4)


def test_a_resumed_store_refuses_it_too(tmp_path):
    filled(segment(scores), relabel=Hindsight(distance), path=tmp_path).close()
    with filled(relabel=Hindsight(lambda a, g, e: a[:, 0]), path=tmp_path, resume=True) as buffer:
        with pytest.raises(ValueError, match="reward_fn returned the shapes"):
            buffer.add(segment(scores, 5, 10))
        assert buffer.stats().added_steps == 15


def test_a_goal_set_needs_a_reward_fn_of_the_stored_form():
    class WithCost(GoalSet):
        def reward_fn(self, achieved, goal, extras=None):
            return {"goal": super().reward_fn(achieved, goal), "cost": extras}

    rows = with_masks([set(), {1}])
    rows = replace(rows, reward={"goal": rows.reward, "cost": -rows.reward}, extras=-rows.reward)
    with pytest.raises(ValueError, match=r"GoalSet gives a row one reward.*'cost'.*subclass"):
        filled(rows, relabel=GoalSet("mask"))
    batch = draw(filled(rows, relabel=WithCost("mask", fraction=1)), 2)
    assert jax.tree.map(np.ndarray.tolist, batch.reward) == {"goal": [1, 1], "cost": [-7, -7]}


X = np.zeros((5, 3), np.float32)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reward": None}, "reward holds no array"),
        ({"reward": {"a": X, "b": 0.0}}, r"reward\['b'\] is a float"),
        ({"reward": {"a": X[0]}}, r"reward\['a'\] has shape \(3,\).*add a time axis"),
        ({"reward": {"a": X.T}}, r"reward\['a'\] has shape \(3, 5\).*looks like \[B, T\]"),
        ({"reward": [X.astype(np.complex64)]}, r"reward\[0\] has dtype complex64"),
        ({"reward": np.zeros((5, 3, 0))}, r"reward has shape \(5, 3, 0\)"),
        ({"terminated": {"a": X, "__all__": X}}, "terminated is a dict.*all its agents at once"),
        ({"terminated": np.zeros((5, 3, 3))}, "all its agents at once.*device_axis=True"),
    ],
)
def test_rewards_and_flags_that_cannot_be_stored(fields, message):
    with pytest.raises(ValueError, match=message):
        filled(replace(segment(shaped), **fields))


def test_the_tools_that_read_a_store(tmp_path, capsys):
    with filled(segment(tree, 0, 400), path=tmp_path) as buffer:
        assert buffer.stats().transitions == 1200
    for command in ("info", "verify", "advise"):
        assert not cli.main([command, str(tmp_path)])
    assert "reward['own'][0]" in capsys.readouterr().out
    assert "reward['own'][0]" in str(stitcher.advise(segment(tree, 0, 400)))
