"""An index finds what a plain search finds, while it grows and evicts, and does little new work."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stitcher._src.index import lane_order
from stitcher._src.index.boundaries import LaneProgress, advance
from stitcher._src.index.episode_index import EpisodeIndex, EpisodeRanges

CHANCES = np.array([1, 0.5, 0.1, 0.003, 0])  # That each lane's episode ends at a step.


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(lane_order, "_SMALL", 4)


def growing(adds, held=10**9):
    """The index and the time after each add of 8 steps."""
    rng, lanes, index = np.random.default_rng(0), LaneProgress.fresh(len(CHANCES)), EpisodeIndex()
    for _ in range(adds):
        endings = (rng.random((8, len(CHANCES))) < CHANCES).astype(np.int8)
        lanes, ended = advance(lanes, endings, next_step=False)
        index = index.append(EpisodeRanges(*ended[:3], *np.ones((4, len(ended.lane)), np.int64)))
        if (oldest := (lanes.time - held) // 64 * 64) > index.oldest_step:
            index = index.evict(oldest)
        yield index, lanes.time


def check(index, now):
    time, lane = np.meshgrid(np.linspace(0, now + 2, 40).astype(int), np.arange(len(CHANCES)))
    episodes = index.episodes
    fits = (episodes.lane == lane[..., None]) & (episodes.stop > time[..., None])
    assert np.array_equal(index.following(time, lane), np.where(fits.any(-1), fits.argmax(-1), -1))
    lengths = (episodes.stop - episodes.start)[episodes.start >= index.oldest_step]
    assert index.longest == lengths.max()


@pytest.mark.parametrize("held", [300, 10**9])
def test_new_and_old_indexes_agree_with_a_plain_search(held):
    seen = []
    for index, now in growing(100, held):
        seen.append((index, now))
        check(index, now)
        check(*seen[len(seen) * 9 // 10])


def test_threads_read_while_it_grows():
    with ThreadPoolExecutor(4) as pool:
        for job in [pool.submit(check, *state) for state in growing(100, 300)]:
            job.result()


@pytest.mark.parametrize("held", [3000, 10**9])
def test_an_episode_is_sorted_a_few_times_and_evicted_ones_are_dropped(held, monkeypatch):
    sizes, sort = [], lane_order.by_lane
    monkeypatch.setattr(lane_order, "by_lane", lambda *x: sizes.append(len(x[0])) or sort(*x))
    for index, _ in growing(1000, held):
        index.following(np.array([0]), np.array([0]))
        parts = index.memo[lane_order.LaneOrder].parts
        assert len(parts) <= 12
        assert sum(len(part.keys) for part in parts) <= 2 * index.count + 12
    assert sum(sizes) < 12 * (index.first_id + index.count)


def test_only_a_reader_that_asks_pays_and_a_pickle_does_not():
    *_, (index, now) = growing(100, 300)
    size = len(pickle.dumps(index))
    assert not index.memo
    check(index, now)
    assert len(pickle.dumps(index)) == size
    check(pickle.loads(pickle.dumps(index)), now)
