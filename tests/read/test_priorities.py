"""Prioritized replay: chances, weights, and updates that come late."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import stitcher
from helpers import assert_same_bits, check_counting_batch, counting, draw, filled
from stitcher._src.read.selectors.sum_tree import SumTree


def index_of(time, lane):
    time, lane = np.broadcast_arrays(time, lane)
    return np.stack([time, lane, 0 * time], axis=-1)


def cells(batch):
    return batch.index[:, 0] * 2 + batch.index[:, 1]


def test_chances_and_weights_follow_the_paper(path):
    priorities = np.arange(1.0, 21).reshape(10, 2)
    with filled(counting(0, 10), prioritize=0.6, path=path) as buffer:
        buffer.update_priorities(index_of(*np.mgrid[:10, :2]), priorities)
        batch = draw(buffer, 20_000, beta=0.4)
    chances = priorities.ravel() ** 0.6 / (priorities**0.6).sum()
    assert stats.chisquare(np.bincount(cells(batch)), 20_000 * chances).pvalue > 0.001
    weights = (20 * chances) ** -0.4
    assert batch.weight == pytest.approx((weights / weights.max())[cells(batch)], rel=1e-5)
    check_counting_batch(batch)


def test_new_rows_get_the_highest_priority_so_far():
    buffer = filled(counting(0, 5), prioritize=1)
    buffer.update_priorities(index_of(*np.mgrid[:5, :2]), np.full((5, 2), 9.0))
    buffer.update_priorities(index_of(*np.mgrid[:5, :2]), np.full((5, 2), 3.0))
    buffer.add(counting(5, 10))
    buffer.wait()
    assert (draw(buffer, 8192).index[:, 0] >= 5).mean() == pytest.approx(0.75, abs=0.02)


def test_an_update_for_a_row_that_cannot_be_drawn_changes_no_other():
    buffer = filled(counting(0, 20), capacity=40, prioritize=1)
    old = buffer.sample(64).index
    for start in range(20, 202, 7):  # Many laps, with the tree catching up along the way.
        buffer.add(counting(start, start + 7))
        buffer.wait()
        buffer.sample(64)
    for index in (old, index_of([201, 5000, 190, 190], [0, 0, 2, -1])):
        buffer.update_priorities(index, np.full(len(index), 1e6))
    batch = draw(buffer, 4096)
    assert (batch.weight == 1).all()
    assert len(set(cells(batch).tolist())) == len(buffer)
    buffer.add(counting(202, 210))  # Nor do they raise the priority that new rows get.
    buffer.wait()
    assert len(set(cells(draw(buffer, 4096)).tolist())) == len(buffer)


def test_a_priority_of_zero_does_not_lose_a_row():
    buffer = filled(counting(0, 5), prioritize=1)
    buffer.update_priorities(index_of(*np.mgrid[:5, :2]), np.zeros((5, 2)))
    assert len(set(cells(draw(buffer)).tolist())) == 10


def test_a_window_has_the_priority_of_its_first_row():
    segments = [dataclasses.replace(counting(t, t + 4), state=np.zeros(2)) for t in range(0, 20, 4)]
    buffer = filled(*segments, prioritize=1)
    buffer.update_priorities(index_of([4, 5], 0), [11.0, 1000.0])
    window = stitcher.Window(3, start="segment", across=False)
    assert (cells(draw(buffer, 4096, window=window)) == 8).mean() == pytest.approx(0.55, abs=0.03)
    buffer.update_priorities(index_of([8], 1), [1e9])
    assert (cells(draw(buffer, 4096, window=window)) == 17).all()


def test_prefetched_batches_are_weighted_each_by_itself_and_follow_updates():
    with filled(counting(0, 20), prioritize=1) as buffer, buffer.batches(4, prefetch=8) as batches:
        buffer.update_priorities(index_of(*np.mgrid[:20, :2]), np.arange(1.0, 41).reshape(20, 2))
        assert all(next(batches).weight.max() == 1 for _ in range(40))
        buffer.update_priorities(index_of([7], 1), [1e12])
        assert (cells([next(batches) for _ in range(9)][-1]) == 15).all()


@pytest.mark.parametrize("start", ["any", "episode"])
def test_a_stack_leaves_out_the_oldest_rows_of_its_own_batch_alone(start):
    buffer, twin = (filled(counting(0, 100), capacity=64, prioritize=1) for _ in range(2))
    time, lane = np.mgrid[68:100, :2]
    for each in (buffer, twin):  # Subtracting the oldest rows' weights would lose all the others.
        each.update_priorities(index_of(time, lane), np.where(time < 83, 1e30, time - 82))
    window = stitcher.Window(1, start=start)
    with pytest.raises(stitcher.NotReady):
        buffer.sample(4, stack=64, window=window)
    with pytest.raises(stitcher.NotReady):
        buffer.passes(4, newest=8, stack=64)
    assert_same_bits(draw(buffer), draw(twin))

    times, counts = np.unique(
        draw(buffer, 4096, stack=16, window=window).index[:, 0], return_counts=True
    )
    assert times.tolist() == (list(range(83, 100)) if start == "any" else [85, 90, 95])
    assert stats.chisquare(counts, 4096 * (times - 82) / (times - 82).sum()).pvalue > 0.001
    twin.sample(4096)
    assert_same_bits(batch := draw(buffer), draw(twin))
    assert set(batch.index[:, 0].tolist()) == set(range(68, 83))


@pytest.mark.parametrize(
    "priorities", [[1.0, np.nan], [1.0, -0.5], [np.inf, 1.0], [1.0], [[1.0, 1.0]]]
)
def test_bad_priorities_are_refused_and_change_nothing(priorities):
    buffer = filled(counting(0, 5), prioritize=1)
    with pytest.raises(ValueError, match="priorit"):
        buffer.update_priorities(index_of([0, 1], 0), 50 * np.array(priorities))
    assert (draw(buffer).weight == 1).all()


def test_priorities_must_be_asked_for():
    buffer = filled(counting(0, 5))
    assert buffer.sample(4).weight is None
    with pytest.raises(ValueError, match="Pass prioritize="):
        buffer.update_priorities(index_of([0], 0), [1.0])


@given(st.sampled_from([1, 32, 33, 1024, 1025, 40_000]), st.integers(0, 100))
def test_the_sum_tree_agrees_with_a_running_sum(size, seed):
    rng = np.random.default_rng(seed)
    weights = rng.integers(0, 3, size) * (rng.random(size) < rng.random())
    tree, at = SumTree(size, weights), rng.choice(size, size // 3 + 1, replace=False)
    weights[at] = rng.integers(1, 9, len(at))
    tree.set(at, weights[at])
    assert tree.total == weights.sum()
    positions = np.append(rng.integers(0, weights.sum(), 50), [0, weights.sum() - 1])
    expected = np.searchsorted(np.cumsum(weights), positions, side="right")
    assert np.array_equal(tree.find(positions.astype(float)), expected)
    assert tree.find(np.array([tree.total * 1.0001])) == expected[-1]

    for first in (rng.integers(size), size - 1, size // 32 * 32, size + 40):
        total = weights[first:].sum()
        assert tree.total_from(first) == total
        if total:
            positions = np.append(rng.integers(0, total, 50), [0, total - 1])
            expected = first + np.searchsorted(np.cumsum(weights[first:]), positions, side="right")
            assert np.array_equal(tree.find(positions.astype(float), first), expected)
