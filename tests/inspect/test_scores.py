"""Craftax's success rates and scores."""

import dataclasses
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import stitcher
from helpers import filled, with_masks
from stitcher.craftax import scores


def game(*finals, goals=22, length=3):
    """One lane of episodes, each of which gains its achievements with its last action."""
    segment = with_masks(*([set()] * length + [x] for x in finals), goals=goals)
    obs, final = ({"achievements": x["mask"]} for x in (segment.obs, segment.final_obs))
    return dataclasses.replace(segment, obs=obs, final_obs=final)


def test_the_score_is_the_geometric_mean_of_the_rates():
    table = scores(filled(game({0, 1}, {0}, {0}, set())))
    assert [table[f"rate.{x}"][0] for x in ("collect_wood", "place_table", "eat_cow")] == [
        75,
        25,
        0,
    ]
    assert table["score"][0] == pytest.approx((76 * 26) ** (1 / 22) - 1)
    assert (table["steps"][0], table["episodes"][0], table["return"][0]) == (12, 4, 21)


@pytest.mark.slow
@pytest.mark.usefixtures("lenient_jax")
@pytest.mark.parametrize("goals", [22, 67])
def test_the_numbers_are_those_that_craftax_logs(goals):
    if goals == 22:
        from craftax.craftax_classic.envs.common import compute_score as log
    else:
        from craftax.craftax.constants import ACHIEVEMENT_REWARD_MAP
        from craftax.craftax.envs.common import log_achievements_to_info as log
    masks = np.random.default_rng(0).random((30, goals)) < np.linspace(0, 1, goals)
    table = scores(filled(game(*(set(np.flatnonzero(x)) for x in masks), goals=goals)))
    infos = [log(SimpleNamespace(achievements=mask), True) for mask in masks]
    for name in infos[0]:
        ours = "episode_score" if name == "score" else name.replace("Achievements/", "rate.")
        assert table[ours][0] == pytest.approx(np.mean([x[name] for x in infos]), rel=1e-5)
    if goals == 67:
        assert "score" not in table
        assert table["return_percent"][0] == pytest.approx(2100 / int(ACHIEVEMENT_REWARD_MAP.sum()))


def test_running_and_cut_off_episodes_do_not_count():
    head = jax.tree.map(lambda x: x[:2], game(set()))
    buffer = filled(game({0}), head)
    buffer.truncate()
    buffer.add(head)
    buffer.wait()
    episodes = buffer.episodes
    assert (len(episodes), len(episodes.running)) == (2, 1)
    table = scores(episodes[:] + episodes.running)
    assert (table["episodes"][0], table["rate.collect_wood"][0]) == (1, 100)


def test_a_partly_evicted_episode_has_its_achievements_and_no_return():
    episodes = filled(game({0}, set(), length=301), capacity=400).episodes
    assert episodes[0].evicted
    table = scores(episodes, 2)
    np.testing.assert_equal(table["return"], [np.nan, 7 * 301])
    assert table["rate.collect_wood"].tolist() == [100, 0]


def test_a_lane_that_stalls_counts_where_its_episodes_ended(tmp_path):
    filled(game({1}), path=tmp_path / "a").close()
    with filled(path=tmp_path / "b") as buffer:
        buffer.add(game({0}, {0}), lanes=[5])
        buffer.add(game(*[set()] * 6), lanes=[1])
    table = scores(stitcher.open(tmp_path), 4)
    assert table["store"].tolist() == ["a"] * 4 + ["b"] * 4
    np.testing.assert_equal(table["rate.collect_wood"], [0, *[np.nan] * 3, 100, 0, 0, 0])


def test_another_game_s_mask_and_mistakes():
    buffer = filled(with_masks([set(), {1}], goals=2))
    assert scores(buffer, achieved="mask", names=["a", "b"])["rate.b"].tolist() == [100]
    for options, message in (
        ({}, r"no mask of achievements at 'achievements'.*obs\.mask"),
        ({"achieved": "mask", "names": ["a"]}, "2 distinct entries"),
        ({"bins": 0}, "bins"),
    ):
        with pytest.raises(ValueError, match=message):
            scores(buffer, **options)
    with pytest.raises(ValueError, match="no episodes to score"):
        scores(filled())
