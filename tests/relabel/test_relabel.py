"""`stitcher.relabel`, which needs no buffer."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stitcher
from helpers import assert_same_bits, counting
from model import Model
from stitcher import Hindsight


def id_reward(achieved, goal, extras):
    return (3 * achieved[:, 1] - goal[:, 1]).astype(np.float32)


@settings(max_examples=12)
@given(
    st.sampled_from(["final_obs", "no_final_obs", "next_step"]),
    st.sampled_from(["future", "final", "episode", "random"]),
    st.booleans(),
    st.integers(0, 100),
)
def test_the_pure_function_agrees_with_the_model(reset, strategy, own_goals, seed):
    lanes, steps, next_step = 24, 9, reset == "next_step"
    terminated, truncated = np.random.default_rng(seed).random((2, lanes, steps)) < 0.15
    ids = np.stack([*np.mgrid[:lanes, :steps], np.ones((lanes, steps))], -1).astype(np.int32)
    final_obs = ids + np.int32([0, 1, 1]) if reset == "final_obs" else None
    reward, goal = np.full((lanes, steps), -1, np.float32), -ids if own_goals else None
    data = stitcher.Segment(ids, ids, reward, terminated, truncated, final_obs, goal)
    hindsight = Hindsight(id_reward, strategy=strategy)
    autoreset = "next_step" if next_step else "same_step"
    batch = jax.device_get(
        jax.jit(lambda key: stitcher.relabel(key, data, hindsight, autoreset=autoreset, gamma=0.5))(
            jax.random.key(seed)
        )
    )

    model = Model(lanes, next_step=next_step, final_obs=final_obs is not None)
    for endings in np.where(terminated, "terminated", np.where(truncated, "truncated", "")).T:
        model.step([ending or None for ending in endings.tolist()])
    model.truncate()
    expected = model.transitions([0] * lanes, unfinished=False, needs_next=not own_goals)
    assert set(map(tuple, ids[batch.weight == 1].tolist())) == expected.keys()
    for state, transition in expected.items():
        row = jax.tree.map(lambda x, state=state: x[state[:2]].tolist(), batch)
        assert tuple(row.next_obs) == (transition.next or (0, 0, 0))
        assert row.terminated == (transition.ending == "terminated")
        assert row.truncated == (transition.ending == "truncated")
        assert row.discount == (0 if row.terminated else 0.5)
        assert row.index == [state[1], state[0], transition.step]
        if row.relabeled:
            assert tuple(row.goal) in model.goals(transition, strategy, [0] * lanes)
            assert row.reward == 3 * transition.next[1] - row.goal[1]
        else:
            assert (row.goal, row.reward) == ([-x for x in state], -1)


def test_the_pure_function_takes_any_batch_axes_and_works_under_vmap():
    hindsight = Hindsight(lambda a, g, e: (a == g).all(-1), strategy="final")
    data = jax.tree.map(lambda x: x.swapaxes(0, 1), counting(0, 10, lanes=6, width=2))

    def relabel(data):
        batch = stitcher.relabel(jax.random.key(0), data, hindsight, autoreset="same_step")
        return dataclasses.replace(batch, index=None, goal_index=None)

    def split(tree):
        return jax.tree.map(lambda x: x.reshape(2, 3, *x.shape[1:]), tree)

    expected = jax.jit(relabel)(data)
    assert np.array_equal(expected.goal[1, :, 0], [-4002] * 5 + [-9002] * 5)
    assert_same_bits(jax.jit(jax.vmap(relabel))(data), expected)
    assert_same_bits(jax.jit(relabel)(split(data)), split(expected))
    alone = jax.tree.map(lambda x: x[4], (data, expected))
    assert_same_bits(relabel(alone[0]), alone[1])
    with pytest.raises(ValueError, match=r"action has shape \(10, 6\).* then time"):
        relabel(dataclasses.replace(data, action=data.action.T))
