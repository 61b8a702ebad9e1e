"""Goals that are drawn when sampling, by a buffer and by `stitcher.relabel`."""

import jax
import numpy as np
import pytest
from scipy import stats

import stitcher
from helpers import draw, equal, filled, lane, reward_if_equal
from stitcher import Hindsight, geometric

ROWS = 16_384


def episodes_of_5(lanes):
    """States 0 to 5, the same in every lane."""
    one = lane(range(5), terminated=[4], final={4: 5})
    return jax.tree.map(lambda x: np.repeat(x, lanes, axis=1), one)


def by_buffer(hindsight):
    return draw(filled(episodes_of_5(ROWS), relabel=hindsight), ROWS)


def by_function(hindsight):
    data = jax.tree.map(lambda x: x.T, episodes_of_5(ROWS // 5))
    batch = jax.jit(stitcher.relabel, static_argnames=["hindsight", "autoreset"])(
        jax.random.key(0), data, hindsight=hindsight, autoreset="same_step"
    )
    return jax.tree.map(lambda x: np.reshape(x, (-1, *x.shape[2:])), jax.device_get(batch))


def previous(t, first, last, uniform):
    return t - (t > first).astype(t.dtype)


@pytest.mark.parametrize("way", [by_buffer, by_function])
@pytest.mark.parametrize(
    ("strategy", "chances"),
    [
        ("future", [0, 0, 1, 1, 1, 1]),
        ("episode", [0, 1, 1, 1, 1, 1]),
        ("final", [0, 0, 0, 0, 0, 1]),
        ("current", [0, 1, 0, 0, 0, 0]),
        ("next", [0, 0, 1, 0, 0, 0]),
        (geometric(0.5), [0, 0, 8, 4, 2, 1]),
        (geometric(0.5, clip=True), [0, 0, 4, 2, 1, 1]),
        ({"current": 0.25, geometric(0.5): 0.75}, [0, 5, 8, 4, 2, 1]),
        (previous, [1, 0, 0, 0, 0, 0]),
    ],
)
def test_the_goals_of_step_1(way, strategy, chances):
    batch = way(Hindsight(reward_if_equal, strategy=strategy, remaps=False))
    counts, chances = np.bincount(batch.goal[batch.obs == 1], minlength=6), np.array(chances)
    assert np.array_equal(counts > 0, chances > 0)
    expected = (chances / chances.sum() * counts.sum())[chances > 0]
    assert len(expected) == 1 or stats.chisquare(counts[chances > 0], expected).pvalue > 0.001
    assert np.array_equal(batch.goal, batch.goal_index[:, 2])
    assert np.array_equal(batch.reward, batch.next_obs == batch.goal)


@pytest.mark.parametrize("way", [by_buffer, by_function])
def test_a_mixture_with_random_goals(way):
    batch = way(Hindsight(reward_if_equal, strategy={"current": 0.2, "future": 0.5, "random": 0.3}))
    elsewhere = batch.goal_index[:, 1] != batch.index[:, 1]
    assert elsewhere.mean() == pytest.approx(0.3, abs=0.015)
    assert (~elsewhere & (batch.goal == batch.obs)).mean() == pytest.approx(0.2, abs=0.015)
    assert np.array_equal(batch.goal, batch.goal_index[:, 2])


@pytest.mark.parametrize("strategy", ["future", "episode"])
def test_stored_remaps_and_goals_drawn_when_sampling_have_the_same_distribution(strategy):
    tables, sizes = [], []
    for remaps in (True, False):
        relabel = Hindsight(reward_if_equal, strategy=strategy, remaps=remaps)
        buffer = filled(episodes_of_5(ROWS), relabel=relabel, seed=int(remaps))
        batch = draw(buffer, ROWS)
        tables.append(np.bincount(batch.obs * 6 + batch.goal, minlength=30))
        sizes.append(buffer.episodes[0].remaps is not None)
    assert sizes == [True, False]
    assert stats.chi2_contingency(np.array(tables)[:, sum(tables) > 0]).pvalue > 0.001


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (
            lambda t, first, last, uniform: last + 1,
            "step 6 for an episode that has the states 0 to 5",
        ),
        (lambda t, first, last, uniform: t + uniform, "expected integer steps"),
        (lambda t, first, last, uniform: 3, "expected integer steps"),
    ],
)
def test_a_strategy_that_leaves_its_episode_is_refused(strategy, message):
    with pytest.raises(ValueError, match=message):
        filled(episodes_of_5(1), relabel=Hindsight(equal, strategy=strategy)).sample(8)


def test_bad_mixtures_and_a_changed_kind_of_remap_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"add up to 1, not 0\.75"):
        Hindsight(equal, strategy={"future": 0.5, "random": 0.25})
    with pytest.raises(ValueError, match="not 'past'"):
        Hindsight(equal, strategy={"past": 1})
    filled(episodes_of_5(1), relabel=Hindsight(equal, remaps=False), path=tmp_path).close()
    with pytest.raises(ValueError, match="strategy 'future, without remaps'"):
        filled(relabel=Hindsight(equal), path=tmp_path, resume=True)
