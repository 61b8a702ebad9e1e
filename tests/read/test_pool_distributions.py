"""A pool's rows and goals are as likely as those of `sample`, at the edges of a store too."""

import dataclasses
from collections import Counter

import jax
import numpy as np
import pytest
from scipy.stats import chi2_contingency, chisquare

import stitcher
from helpers import FUTURE, counting, draw, filled
from stitcher import GoalSet, Hindsight, Window

pytestmark = pytest.mark.filterwarnings("ignore:Segments have no final_obs", "ignore:Episodes out")

KEY, DRAWS = jax.random.key(0), 20_000


def ragged(steps, lanes=3, *, final_obs=True):
    """Lane 0 ends on most steps, lane 1 seldom, and lane 2 in between."""
    segment = counting(0, steps, lanes=lanes, width=1)
    done = np.random.default_rng(0).random((steps, lanes)) < np.array([[0.7, 0.02, 0.2][:lanes]])
    finals = segment.final_obs if final_obs else None
    return dataclasses.replace(segment, terminated=done, final_obs=finals, state=segment.obs[0])


def with_goals(segment):
    """Three goals, which hold now and then."""
    obs, final = ({"mask": x // 1000 % np.int32([[[3, 4, 7]]]) == 0} for x in 2 * [segment.obs])
    return dataclasses.replace(segment, obs=obs, final_obs=final, goal=segment.action * 0)


def hindsight(strategy):
    return {"relabel": Hindsight(FUTURE.reward_fn, strategy=strategy)}


RUNNING, EVICTED = {"unfinished": True}, {"capacity": 60}
GOAL_SET = {"relabel": GoalSet("mask", unreached=0.3)}
MIXED = {"next": 0.2, "current": 0.1, "final": 0.2, stitcher.geometric(0.5): 0.5}
CASES = {
    "short and long episodes": (ragged(70), {}, {}),
    "the raw tail": (ragged(37), RUNNING, {}),
    "eviction": (ragged(100), EVICTED, {"n_step": 3}),
    "eviction under stacks": (ragged(100), EVICTED | RUNNING, {"stack": 3}),
    "no final observation": (ragged(40, final_obs=False), {}, {}),
    "next-step resets": (ragged(40, final_obs=False), {"autoreset": "next_step"} | RUNNING, {}),
    "a tiny buffer": (ragged(2, 1), RUNNING, {}),
    "across episodes": (ragged(100), EVICTED, {"window": Window(4, across=True), "stack": 2}),
    "whole episodes": (ragged(40), {}, {"window": Window(4, start="episode")}),
    "stored goals": (ragged(12), hindsight("future"), {}),
    "evicted goals": (ragged(100), hindsight("episode") | EVICTED | RUNNING, {}),
    "random goals": (ragged(5), hindsight("random") | RUNNING, {}),
    "mixed goals": (ragged(12, final_obs=False), hindsight(MIXED) | RUNNING, {}),
    "goal sets": (
        with_goals(ragged(20)),
        {"relabel": GoalSet("mask", unreached=0.3)} | RUNNING,
        {},
    ),
}
QUICK = ["short and long episodes", "eviction under stacks", "across episodes", "evicted goals"]


def outcomes(batch):
    ids = [batch.goal] if np.ndim(batch.goal) == 1 else []
    table = np.column_stack([batch.index, batch.goal_index, batch.relabeled, *ids])
    return Counter(map(tuple, table.tolist()))


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c not in QUICK)) for c in CASES]
)
def test_rows_and_goals_are_as_likely_as_from_sample(case):
    segment, options, form = CASES[case]
    buffer = filled(segment, **options)
    ours = outcomes(jax.device_get(buffer.pool(DRAWS, **form).take(KEY, DRAWS, gamma=1)[1]))
    theirs = outcomes(draw(buffer, DRAWS, gamma=1, **form))
    assert {key[:3] for key in ours} == {key[:3] for key in theirs}
    table = np.array([[ours[key], theirs[key]] for key in ours | theirs])
    rare = table.sum(axis=1) < 10
    table = np.vstack([table[~rare], table[rare].sum(axis=0) + 1])
    assert chi2_contingency(table).pvalue > 1e-4


def test_each_row_of_a_pool_is_drawn_as_often_even_after_the_ring_wraps():
    buffer = filled(counting(0, 20_000, width=1))
    pool = buffer.refill(buffer.pool(50), 37).take(KEY, 10)[0]
    held = np.asarray(pool.take(KEY, 40)[1].obs).ravel()
    drawn, counts = np.unique(pool.sample(KEY, DRAWS).obs, return_counts=True)
    assert drawn.tolist() == sorted(held)
    assert chisquare(counts).pvalue > 1e-3
