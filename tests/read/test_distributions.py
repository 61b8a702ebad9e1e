"""Rows and goals are drawn with the probabilities that the documentation gives."""

import dataclasses
from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

from helpers import FUTURE, counting, draw, filled, lane, reward_if_equal
from stitcher import Hindsight


def assert_distribution(samples, weights):
    counts = Counter(samples)
    assert counts.keys() == weights.keys()
    expected = np.array(list(weights.values()), float)
    observed = [counts[outcome] for outcome in weights]
    assert (
        len(weights) == 1 or chisquare(observed, expected / expected.sum() * len(samples))[1] > 1e-4
    )


def steps_and_goal_steps(batch):
    return list(zip(batch.index[:, 2].tolist(), batch.goal_index[:, 2].tolist(), strict=True))


def expected_pairs(strategy, rows, first, last):
    weights = {}
    for row in rows:
        low = {"future": row + 1, "final": last, "episode": first}[strategy]
        weights |= {(row, goal): 1 / (last + 1 - low) for goal in range(low, last + 1)}
    return weights


strategies = pytest.mark.parametrize("strategy", ["future", "final", "episode"])
# Far more stored goals than draws, so that draws are as good as independent.
MANY = {"lanes": 4000, "width": 1}


def test_rows_are_uniform_whatever_the_length_of_their_episode():
    buffer = filled(lane(range(30), terminated=[0, 2, 22], final={}), unfinished=True)
    assert_distribution(draw(buffer, 20_000).obs.tolist(), dict.fromkeys(range(29), 1))


@strategies
@pytest.mark.parametrize("final_obs", [True, False])
@pytest.mark.filterwarnings("ignore:Segments have no final_obs")
def test_stored_goals(strategy, final_obs):
    segment = counting(0, 6, length=6, **MANY)
    segment = segment if final_obs else dataclasses.replace(segment, final_obs=None)
    buffer = filled(segment, relabel=Hindsight(FUTURE.reward_fn, strategy=strategy, k=32))
    last = 6 if final_obs else 5
    expected = expected_pairs(strategy, range(last), 1, last)
    assert_distribution(steps_and_goal_steps(draw(buffer, 20_000)), expected)


@strategies
def test_goals_of_running_episodes(strategy):
    relabel = Hindsight(FUTURE.reward_fn, strategy=strategy)
    buffer = filled(counting(0, 6, length=99), relabel=relabel, unfinished=True)
    expected = expected_pairs(strategy, range(5), 1, 5)
    assert_distribution(steps_and_goal_steps(draw(buffer, 20_000)), expected)


def test_evicted_goals_are_redrawn_evenly():
    relabel = Hindsight(FUTURE.reward_fn, strategy="episode", k=32)
    segments = counting(0, 8, length=8, **MANY), counting(8, 12, length=8, **MANY)
    buffer = filled(*segments, capacity=8 * 4000, relabel=relabel)
    expected = expected_pairs("episode", range(4, 8), 4, 8)
    assert_distribution(steps_and_goal_steps(draw(buffer, 20_000)), expected)


def test_random_goals_are_any_state_but_the_reset_after_the_episode():
    segment = lane([0, 1, 10, 11, 20], terminated=[1, 3], final={1: 2, 3: 12})
    batch = draw(filled(segment, relabel=Hindsight(reward_if_equal, strategy="random")), 20_000)
    for episode, reset in ((0, 10), (1, 20)):
        expected = dict.fromkeys({0, 1, 2, 10, 11, 12, 20} - {reset}, 1)
        assert_distribution(batch.goal[batch.obs // 10 == episode].tolist(), expected)


@pytest.mark.parametrize(
    ("options", "share"), [({}, 0.8), ({"k": 1}, 0.5), ({"fraction": 0.3}, 0.3)]
)
def test_share_of_relabeled_rows(options, share):
    segment = lane(range(9), terminated=[8], final={8: 9}, goal=np.full(9, 77, np.int32))
    batch = draw(filled(segment, relabel=Hindsight(reward_if_equal, **options)), 20_000)
    assert_distribution(batch.relabeled.tolist(), {True: share, False: 1 - share})


def test_a_row_is_drawn_with_each_of_its_stored_goals_and_no_other():
    segment = lane(range(300), terminated=[299], final={299: 300})
    buffer = filled(segment, relabel=Hindsight(reward_if_equal, strategy="episode"))
    remaps = np.asarray(buffer.episodes[0].remaps)
    batch = draw(buffer, 40_000)
    stored = Counter((row, goal) for row, goals in enumerate(remaps.tolist()) for goal in goals)
    assert_distribution(list(zip(batch.obs.tolist(), batch.goal.tolist(), strict=True)), stored)
