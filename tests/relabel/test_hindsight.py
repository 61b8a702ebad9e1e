"""Goals, rewards and endings under `Hindsight`, each with the right answer written out."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import (
    counting,
    draw,
    equal,
    filled,
    lane,
    pairs,
    reward_if_equal,
)
from stitcher import Hindsight

both_sides = pytest.mark.parametrize("jit", [True, False])


def goals(*values):
    return np.array(values, np.int32)


def test_final_goal_is_the_last_state_not_the_last_row():
    relabel = Hindsight(reward_if_equal, strategy="final")
    batch = draw(filled(lane([0, 1, 2], terminated=[2], final={2: 3}), relabel=relabel))
    assert set(batch.goal) == {3}
    assert pairs(batch.obs, batch.reward) == {(0, 0), (1, 0), (2, 1)}


def test_episode_of_one_step_succeeds_at_its_future_goal():
    batch = draw(filled(lane([7], truncated=[0], final={0: 8}), relabel=Hindsight(reward_if_equal)))
    assert pairs(batch.goal, batch.reward) == {(8, 1)}


@both_sides
def test_reaching_the_new_goal_terminates(jit):
    relabel = Hindsight(reward_if_equal, done_fn=equal, k=64, jit=jit)
    batch = draw(filled(lane([0, 1, 2], truncated=[2], final={2: 3}), relabel=relabel), gamma=0.5)
    reached = batch.goal == batch.next_obs
    assert pairs(reached, batch.discount) == {(True, 0), (False, 0.5)}
    assert np.array_equal(batch.terminated, reached)
    assert not batch.truncated.any()  # The last row can only be given the goal that it reaches.


@both_sides
def test_done_fn_also_ends_a_row_at_its_own_goal(jit):
    segment = lane([0, 1, 2], truncated=[2], final={2: 3}, goal=goals(1, 9, 9))
    relabel = Hindsight(reward_if_equal, done_fn=equal, fraction=0, jit=jit)
    batch = draw(filled(segment, relabel=relabel))
    assert pairs(batch.obs, batch.terminated) == {(0, True), (1, False), (2, False)}
    assert set(batch.reward) == {-1}


@both_sides
@pytest.mark.parametrize(
    ("own_goal", "goal_ends_episode", "stands"),
    [(3, True, False), (9, True, True), (3, False, True)],
)
def test_only_a_termination_by_success_is_undone(own_goal, goal_ends_episode, stands, jit):
    segment = lane([0, 1, 2], terminated=[2], final={2: 3}, goal=goals(*[own_goal] * 3))
    relabel = Hindsight(
        reward_if_equal,
        strategy="episode",
        k=64,
        fraction=0.7,
        done_fn=equal,
        goal_ends_episode=goal_ends_episode,
        jit=jit,
    )
    batch = draw(filled(segment, relabel=relabel), gamma=0.5)
    last = batch.obs == 2
    missed = last & batch.relabeled & (batch.goal != 3)
    assert pairs(batch.terminated[missed], batch.truncated[missed]) == {(stands, not stands)}
    assert set(batch.discount[missed]) == {0 if stands else 0.5}
    assert pairs(batch.terminated[last & ~missed], batch.truncated[last & ~missed]) == {
        (True, False)
    }


@both_sides
def test_reward_fn_gets_achieved_then_goal_then_that_rows_extras(jit):
    def reward_fn(achieved, goal, extras):
        assert isinstance(achieved, np.ndarray) != jit
        return (achieved >= goal).astype(np.float32) - extras["cost"]

    extras = {"cost": np.array([0.25, 0.5], np.float32)}
    segment = lane([0, 3], terminated=[1], final={1: 1}, extras=extras)
    batch = draw(filled(segment, relabel=Hindsight(reward_fn, strategy="final", jit=jit)))
    assert pairs(batch.next_obs, batch.reward) == {(3, 0.75), (1, 0.5)}


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_goals_stay_in_their_episode_after_wraparound(strategy, path):
    first = lane(range(10), truncated=[9], final={9: 10})
    second = lane(range(100, 110), truncated=[9], final={9: 110})
    relabel = Hindsight(reward_if_equal, strategy=strategy)
    with filled(first, second, capacity=15, relabel=relabel, path=path) as buffer:
        batch = draw(buffer)
    assert set(batch.obs) == {*range(5, 10), *range(100, 110)}
    assert np.array_equal(batch.goal // 100, batch.obs // 100)
    assert (batch.goal >= 5).all()
    assert strategy == "episode" or (batch.goal > batch.obs).all()


@both_sides
def test_desired_key_gets_the_drawn_goal_in_both_observations(jit):
    def observe(at, wanted):
        return {"at": goals(*at)[:, None], "wanted": goals(*wanted)[:, None]}

    segment = dataclasses.replace(
        lane([0, 1, 2], truncated=[2]),
        obs=observe([0, 1, 2], [70, 80, 80]),  # The goal changes in mid-episode.
        final_obs=observe([0, 0, 3], [0, 0, 90]),
    )
    relabel = Hindsight(reward_if_equal, achieved="at", desired="wanted", jit=jit)
    batch = draw(filled(segment, relabel=relabel))
    assert np.array_equal(batch.obs["wanted"], batch.goal)
    assert np.array_equal(batch.next_obs["wanted"], batch.goal)
    own = ~batch.relabeled
    assert pairs(batch.obs["at"][own], batch.goal[own]) == {(0, 70), (1, 80), (2, 80)}
    assert set(batch.goal[~own]) <= {1, 2, 3}


@both_sides
def test_achieved_function_and_batch_shapes(jit):
    def achieved(obs):
        assert obs.shape == (32, 40)
        return obs[:, 0] // 1000

    relabel = Hindsight(reward_if_equal, achieved=achieved, jit=jit)
    batch = filled(counting(0, 20), relabel=relabel).sample((4, 8))
    assert all(isinstance(x, jax.Array) and x.shape[:2] == (4, 8) for x in jax.tree.leaves(batch))
    batch = jax.device_get(batch)
    assert np.array_equal(batch.reward, batch.goal == batch.next_obs[..., 0] // 1000)


def test_integer_rewards_do_not_round_the_new_ones():
    segment = lane([0], terminated=[0], final={0: 1}, goal=goals(5))
    segment = dataclasses.replace(segment, reward=np.array([[2]], np.int32))
    relabel = Hindsight(lambda a, g, e: jnp.full(a.shape, 0.25, jnp.float32))
    assert set(draw(filled(segment, relabel=relabel)).reward) == {2, 0.25}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward_fn": lambda a, g, e: a == g}, r"reward_fn returned shape \(8, 40\).*\(8,\)"),
        ({"reward_fn": lambda a, g, e: (a == g).all()}, r"reward_fn returned shape \(\)"),
        ({"reward_fn": lambda a, g, e: None}, "reward_fn returned a NoneType"),
        ({"reward_fn": lambda a, g, e: a - g, "jit": False}, "reward_fn returned shape"),
        ({"reward_fn": lambda a, g, e: np.linalg.norm(a - g, axis=1)}, "traced.*jit=False"),
        ({"reward_fn": lambda a, g, e: 1 if a.sum() else 0}, "traced.*jit=False"),
        ({"done_fn": lambda a, g, e: a == g}, "done_fn returned shape"),
        ({"achieved": lambda obs: obs[0]}, r"achieved returned shape \(40,\)"),
        ({"achieved": lambda obs: obs[:, :3]}, r"own goal has the shape \(40,\).*\(3,\)"),
    ],
)
def test_goal_functions_that_cannot_work(options, message):
    segment = counting(0, 5)
    relabel = Hindsight(**{"reward_fn": lambda a, g, e: a[:, 0]} | options)
    with pytest.raises(ValueError, match=message):
        filled(dataclasses.replace(segment, goal=segment.obs), relabel=relabel).sample(8)
