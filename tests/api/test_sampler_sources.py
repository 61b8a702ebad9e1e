"""A `Sampler` over chosen episodes or over a live buffer, also inside `jit`."""

import dataclasses
import pickle
from collections import Counter

import jax
import numpy as np
import pytest
from scipy import stats

import stitcher
from helpers import (
    FUTURE,
    assert_same_bits,
    check_counting_batch,
    counting,
    draw,
    filled,
    lane,
    lanes_from,
    pairs,
    same_first_column,
    with_masks,
)

FINAL = stitcher.Hindsight(same_first_column, strategy="final")


def rows_of(episodes):
    return {(x.start + i, x.lane) for x in episodes for i in range(x.length)}


def rows_in(batch):
    return pairs(*np.asarray(batch.index)[:, :2].T)


def from_pool(source, size=512):
    return jax.device_get(source.pool(1024).sample(jax.random.key(0), size))


def in_jit(source, size=8):
    def many():
        return jax.lax.scan(lambda *_: (None, source.in_jit.sample(size)), None, length=64)[1]

    batches, ready = jax.device_get(jax.jit(many)())
    assert ready.all()
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batches)


@pytest.mark.parametrize("way", [draw, from_pool, in_jit])
def test_only_chosen_episodes_are_drawn_and_all_their_rows(way, path):
    with filled(counting(0, 33), path=path, relabel=FUTURE) as buffer:
        chosen = buffer.episodes[[9, 2, 3]]
    sampler = stitcher.Sampler(chosen, unfinished=True)
    check_counting_batch(batch := way(sampler))
    assert rows_in(batch) == rows_of(chosen)
    assert batch.goal is None
    assert repr(sampler) == "<Sampler of 3 chosen episodes: 15 transitions in 1 stores>"


def test_rows_are_uniform_whatever_the_lengths_and_repeats():
    ends = [0, 3, 10, 12]
    episodes = filled(lane(range(13), terminated=ends, final={})).episodes
    counts = Counter(draw(stitcher.Sampler(episodes[[0, 2, 0, 0, 3]]), 4096).obs.tolist())
    assert sorted(counts) == [0, *range(4, 13)]
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


def test_a_pass_counts_chosen_rows_alone():
    chosen = filled(counting(0, 53)).episodes[[0, 7, 12]]
    sampler = stitcher.Sampler(chosen)
    for newest, expected in ((15, chosen), (10, chosen[1:])):
        rows = [row for x in sampler.passes(4, newest=newest) for row in x.index[:, :2].tolist()]
        assert sorted(map(tuple, rows)) == sorted(rows_of(expected))


def test_goals_come_from_chosen_episodes_alone():
    chosen = filled(counting(0, 33), relabel=FUTURE).episodes[[1, 6]]
    anywhere = stitcher.Hindsight(same_first_column, strategy="random")
    states = {int(s[0]) for x in chosen for s in (*x.obs, x.final_obs)}
    assert set(draw(stitcher.Sampler(chosen, relabel=anywhere)).goal[:, 0].tolist()) == states


def test_rarity_is_counted_among_the_chosen():
    both, common = [set(), {0, 1}], [set(), {0}]
    episodes = filled(with_masks(both, *[common] * 15)).episodes
    goals = stitcher.GoalSet("mask", rarity=1, fraction=1)

    def share_of_the_rare(chosen):
        batch = draw(stitcher.Sampler(chosen, relabel=goals), 4096)
        return batch.goal[batch.index[:, 0] == 0].mean()

    assert share_of_the_rare(episodes) == pytest.approx(16 / 17, abs=0.05)
    assert share_of_the_rare(episodes[:2]) == pytest.approx(2 / 3, abs=0.05)


def test_chosen_episodes_take_priorities_and_pickle(tmp_path):
    filled(counting(0, 30), path=tmp_path).close()
    chosen = stitcher.open(tmp_path)[[3, 8]]
    sampler = stitcher.Sampler(chosen, prioritize=1)
    batch = draw(sampler)
    assert rows_in(batch) == rows_of(chosen)
    sampler.update_priorities(batch.index, batch.index[:, 0] == 7)
    copy = pickle.loads(pickle.dumps(sampler))
    assert_same_bits(batch := draw(sampler), draw(copy))
    assert rows_in(batch) == {(7, 1)}


def test_windows_and_states_of_chosen_episodes(tmp_path):
    segments = [
        dataclasses.replace(counting(t, t + 3), state=np.full(2, t, np.int32)) for t in (0, 3, 6, 9)
    ]
    filled(*segments, path=tmp_path).close()
    sampler = stitcher.Sampler(stitcher.open(tmp_path)[[3]])
    batch = draw(sampler, 32, window=stitcher.Window(3, start="segment", across=False))
    assert pairs(batch.state, batch.valid.sum(axis=1)) == {(6, 3), (9, 1)}
    across = stitcher.Window(3, across=True)
    for call in (sampler.sample, sampler.batches, sampler.pool, sampler.in_jit.sample):
        with pytest.raises(ValueError, match="chosen episodes have gaps"):
            call(4, window=across)


def test_episodes_of_several_stores_and_moments(tmp_path):
    for name, first in (("a", 0), ("b", 2)):
        filled(lanes_from(first, counting(0, 10)), path=tmp_path / name).close()
    chosen = stitcher.open(tmp_path)[[1, 4, 7]]
    batch = draw(sampler := stitcher.Sampler(chosen))
    assert set(batch.obs[:, 0].tolist()) == {int(row[0]) for x in chosen for row in x.obs}
    assert {sampler.episode_of(index)[0] for index in batch.index[:64]} == set(chosen)

    buffer = filled(counting(0, 10), capacity=40)
    early = buffer.episodes[0]
    buffer.add(counting(10, 200))
    buffer.wait()
    chosen = [early, buffer.episodes[-1]]
    check_counting_batch(batch := draw(stitcher.Sampler(chosen)))
    assert rows_in(batch) == rows_of(chosen)


def test_chosen_episodes_that_leave_the_disk_say_so(tmp_path):
    with filled(counting(0, 100), capacity=256, path=tmp_path) as buffer:
        buffer.flush()
        sampler = stitcher.Sampler(stitcher.open(tmp_path)[:2])
        buffer.add(counting(100, 1000))
    with pytest.raises(stitcher.Evicted, match="chosen episodes"):
        sampler.sample(4)


def test_a_wrong_choice_is_refused():
    episodes = filled(counting(0, 10)).episodes
    for choice, error, message in [
        (episodes[:0], ValueError, "No episode was chosen"),
        (episodes[0], TypeError, r"\[episode\]"),
        (["run-a", "run-b"], TypeError, "this has a str"),
        ([episodes[0][:]], TypeError, "this has a Segment.*add_episode"),
        ([*episodes, *filled(counting(0, 5, width=3)).episodes], ValueError, "differ.*Mixture"),
    ]:
        with pytest.raises(error, match=message):
            stitcher.Sampler(choice)
    for source in (episodes, filled(counting(0, 10))):
        with pytest.raises(ValueError, match="achieved='x' is not a key"):
            stitcher.Sampler(source, relabel=stitcher.Hindsight(same_first_column, achieved="x"))
    with pytest.raises(stitcher.SampleTimeout, match="nothing to draw"):
        next(stitcher.Sampler(filled(lane([1], truncated=[0])).episodes).batches(1))


@pytest.mark.parametrize("own", [None, FUTURE])
@pytest.mark.parametrize("other", [None, FINAL])
def test_a_live_buffer_is_followed_as_a_store_on_disk_is(own, other, tmp_path):
    """Episodes end with and without final states, so the relabeler decides which rows count."""
    buffer = filled(capacity=64, path=tmp_path, relabel=own, autoreset="next_step")
    live, time = stitcher.Sampler(buffer, relabel=other), 0
    assert not live.can_sample()
    for steps in (7, 3, 5, 30, 1, 200, 4):
        buffer.add(dataclasses.replace(counting(time, time := time + steps), final_obs=None))
        if time % 5 == 0:
            buffer.truncate()
        buffer.flush()
        ours, theirs = (
            draw(live, 1024),
            draw(stored := stitcher.Sampler(tmp_path, relabel=other), 1024),
        )
        assert len(live) == len(stored)
        rows = (np.hstack([x.index, x.goal_index, x.obs, x.next_obs]) for x in (ours, theirs))
        assert np.array_equal(*(np.unique(x, axis=0) for x in rows))
    buffer.close()


@pytest.mark.parametrize("way", [draw, from_pool, in_jit])
def test_other_goals_leave_the_buffer_as_it_was(way):
    limit = stitcher.RateLimit(1, tolerance=300)
    buffer, twin = (filled(counting(0, 20), relabel=FUTURE, rate_limit=limit) for _ in range(2))
    batch = way(stitcher.Sampler(buffer, relabel=FINAL))
    check_counting_batch(batch)
    assert (batch.goal_index[:, 2] == 5).all()
    assert_same_bits(own := draw(buffer, 256), draw(twin, 256))
    assert (own.index == batch.index[:256]).all(axis=1).mean() < 0.2


def test_one_program_adds_and_draws_other_goals_of_a_new_leaf():
    buffer = stitcher.EpisodeBuffer(1000, autoreset="same_step")
    goals = stitcher.Hindsight(same_first_column, achieved="twice", strategy="final")
    sampler = stitcher.Sampler(buffer, relabel=goals, derive={"twice": lambda obs: 2 * obs["x"]})
    segments = [counting(t, t + 3, width=1) for t in (0, 3, 6)]
    segments = [
        dataclasses.replace(x, obs={"x": x.obs}, final_obs={"x": x.final_obs}) for x in segments
    ]

    def step(pool, segment):
        buffer.in_jit.add(segment)
        pool = sampler.in_jit.refill(pool, 64)
        return pool, (*sampler.in_jit.sample(4), pool.sample(jax.random.key(0), 4), pool.ready)

    pool, stacked = sampler.pool(64, segments[0]), jax.tree.map(lambda *x: np.stack(x), *segments)
    batch, ready, pooled, pool_ready = jax.device_get(jax.lax.scan(step, pool, stacked)[1])
    assert ready.tolist() == pool_ready.tolist() == [False, True, True]
    for x in (batch, pooled):
        assert np.array_equal(x.goal[1:, :, 0], 2 * (-4001 - x.index[1:, :, 1]))
    assert list(draw(buffer).obs) == ["x"]


def test_a_sampler_outlasts_its_buffer_and_does_not_pickle():
    with filled(counting(0, 10)) as buffer:
        sampler = stitcher.Sampler(buffer)
    del buffer
    with sampler.batches(8) as batches:
        check_counting_batch(next(batches))
    with pytest.raises(TypeError, match="over a buffer cannot be pickled"):
        pickle.dumps(sampler)


def test_inside_jit_a_store_on_disk_is_followed_and_takes_priorities(tmp_path):
    with filled(counting(0, 5), path=tmp_path) as buffer:
        buffer.flush()
        sampler = stitcher.Sampler(tmp_path, refresh_seconds=0, prioritize=1)

        @jax.jit
        def update():
            batch, ready = sampler.in_jit.sample(10)
            sampler.in_jit.update_priorities(batch.index, batch.index[:, 0] == 7, ready=ready)
            return batch

        assert update().index[:, 0].max() < 5
        buffer.add(counting(5, 10))
    batches = [jax.device_get(update()) for _ in range(30)]
    assert set(batches[-1].index[:, 0].tolist()) == {7}


@pytest.mark.parametrize("kind", ["buffer", "live", "chosen", "store"])
def test_a_row_leads_to_its_episode_and_a_goal_to_its_state(kind, tmp_path):
    with filled(
        counting(0, 53), counting(53, 63), capacity=64, path=tmp_path, relabel=FUTURE
    ) as buffer:
        pass
    given = {"live": buffer, "chosen": buffer.episodes[::3], "store": tmp_path}
    source = stitcher.Sampler(given[kind], relabel=FUTURE) if kind in given else buffer
    assert buffer.episodes[0].evicted
    batch = draw(source, 128)
    for i in range(128):
        episode, row = source.episode_of(batch.index[i])
        assert episode == buffer.episodes.by_id(episode.id)
        assert np.array_equal(episode.obs[row], batch.obs[i])
        same, at = source.episode_of(batch.goal_index[i])
        assert same == episode
        goal = episode.final_obs if at == episode.length else episode.obs[at]
        assert np.array_equal(goal, batch.goal[i])


def test_a_row_without_an_episode_says_why():
    buffer = filled(counting(0, 63), capacity=64)
    for index, error, message in [
        ([2, 0, 2], stitcher.Evicted, "evicted since"),
        ([61, 1, 1], LookupError, "still running"),
        ([41, 2, 1], LookupError, "in no episode here"),
        ([41, 1, 0], LookupError, "in no episode here"),
        ([[41, 1, 1]], ValueError, r"batch.index\[0\]"),
    ]:
        with pytest.raises(error, match=message):
            buffer.episode_of(index)
