"""Episodes that are not held whole: those whose head is evicted, and those that are running."""

from dataclasses import replace

import numpy as np
import pytest

import stitcher
from helpers import FUTURE, counting, filled, lane
from stitcher import plots


def staggered(parts=(), **options):
    """20 lanes of episodes of 20 steps, each with a reward of 1 in each part."""
    time = np.arange(400)[:, None] + np.arange(20)
    one = np.ones((*time.shape, *parts), np.float32)
    return filled(stitcher.Segment(one, one, one, time % 20 == 19), capacity=4000, **options)


@pytest.mark.parametrize("parts", [(), (2,)])
def test_a_return_is_whole_or_nan(parts):
    episodes, whole = staggered(parts).episodes, 20 * np.prod(parts)
    for table in (episodes.table(), episodes[::2].table(), episodes.table({"n": len})):
        cut = table["evicted"] > 0
        assert 0 < cut.sum() < 20
        np.testing.assert_array_equal(table["return"], np.where(cut, np.nan, whole))
        if parts:
            np.testing.assert_array_equal(table["return[1]"], np.where(cut, np.nan, 20))
    assert episodes[0].evicted
    assert episodes[0]._repr_html_().count(">nan<") == 1 + sum(parts)
    assert ">evicted<" in episodes[:3]._repr_html_()


def test_eviction_makes_no_trend_out_of_the_short_episodes_that_it_leaves_whole():
    time, one = np.arange(1050)[:, None], np.ones((1050, 40), np.float32)
    length = np.where(np.arange(40) % 2, 100, 50)
    segment = stitcher.Segment(one, one, one, time % length == length - 1)
    episodes = filled(segment, capacity=40 * 500).episodes
    returns, lengths = plots.returns(episodes).axes
    assert episodes.table()["evicted"].any()
    assert set(returns.collections[0].get_offsets()[:, 1]) == {50, 100}
    last_cut = max(40 * (e.start + e.length) for e in episodes if e.evicted)
    assert returns.lines[0].get_xdata().min() > last_cut >= lengths.lines[0].get_xdata().min()


def test_a_copy_knows_what_an_episode_had_lost(tmp_path):
    source = staggered().episodes[:30]
    with filled(path=tmp_path) as buffer:
        for episode in source:
            buffer.add_episode(episode)
        token = buffer.checkpoint()
    with filled(path=tmp_path, resume=token) as resumed:
        for copy in (buffer.episodes, stitcher.open(tmp_path), resumed.episodes):
            table = copy.table({"own": lambda e: e.evicted})
            assert table["own"].tolist() == [e.evicted for e in copy] == [e.evicted for e in source]
            for name in ("length", "evicted", "return"):
                np.testing.assert_array_equal(table[name], source.table()[name])


def test_running_episodes_are_listed_as_truncate_would_leave_them(path):
    with filled(counting(0, 8), relabel=FUTURE, path=path) as buffer:
        buffer.flush()
        episodes = stitcher.open(path) if path else buffer.episodes
        running = episodes.running
        assert repr(episodes).endswith(", and 2 running>")
        assert [(e.running, e.remaps, e.final_obs) for e in running] == [(True, None, None)] * 2
        table = running.table()
        assert np.isnan(table.pop("return")).all()
        drawn = stitcher.Sampler([*episodes, *running], seed=0).sample(256)
        assert set(np.asarray(drawn.action)) == set(range(7))
        buffer.truncate()
        ended = buffer.episodes[2:]
        assert table.pop("running").all()
        np.testing.assert_equal(table, {x: ended.table()[x] for x in table})
        assert [e.action[:].tolist() for e in running] == [[5, 6, 7]] * 2
        assert not buffer.episodes.running


def test_a_running_episode_is_not_the_one_that_ends_with_its_id():
    buffer = filled(counting(0, 3))
    before = buffer.episodes.running
    buffer.add(counting(3, 5))
    buffer.wait()
    assert [e.id for e in before] == [e.id for e in buffer.episodes]
    assert not any(e in buffer.episodes for e in before)


def test_an_ending_that_waits_for_its_final_observation_is_kept():
    segment = replace(lane([1, 2], terminated=[1]), final_obs=None)
    (episode,) = filled(segment, autoreset="next_step").episodes.running
    assert (episode.length, episode.terminated, episode.truncated) == (2, True, False)
