"""What a caller can count on: readiness, batches that stay as they are, seeds and arguments."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import stitcher
from helpers import (
    FUTURE,
    assert_same_bits,
    check_counting_batch,
    counting,
    draw,
    filled,
    lane,
    reward_if_equal,
)
from stitcher import Hindsight


def test_not_ready_counts_the_waiting_steps():
    buffer = filled(lane(range(100)), unfinished=False)
    assert not buffer.can_sample(1)
    with pytest.raises(stitcher.NotReady, match=r"100 steps wait in 1 unfinished.*unfinished=True"):
        buffer.sample(1)
    with pytest.raises(stitcher.NotReady, match="0 steps wait"):
        filled().sample(1)


def test_can_sample_compares_with_the_length():
    buffer = filled(counting(0, 7))
    assert len(buffer) == 12
    assert [buffer.can_sample(n) for n in (12, 13, (2, 6), (3, 5))] == [True, False, True, False]


@pytest.mark.parametrize("side", [4, 128])
def test_uint8_images_come_back_and_a_held_batch_never_changes(side, path):
    images = np.random.default_rng(0).integers(0, 256, (40, 2, side, side, 3), np.uint8)
    segment = dataclasses.replace(counting(0, 40), obs=images, final_obs=None)
    with filled(segment, path=path) as buffer:
        held = buffer.sample(64)
        for _ in range(5):
            jax.block_until_ready(buffer.sample(64))
    time, lanes, _ = np.asarray(held.index).T
    assert_same_bits(held.obs, images[time, lanes])


@pytest.mark.optimized
def test_update_compiles_once_and_can_donate_its_batch():
    traces = []

    @functools.partial(jax.jit, donate_argnums=0)
    def update(batch):
        traces.append(1)
        return batch

    buffer = filled(relabel=FUTURE, unfinished=True)
    for start in range(0, 40, 4):
        buffer.add(counting(start, start + 4))
        buffer.wait()
        update(buffer.sample(16, gamma=start / 40))
    update(next(buffer.batches(16)))
    assert len(traces) == 1


@pytest.mark.parametrize("strategy", ["future", "episode", "random"])
@pytest.mark.filterwarnings("ignore:Episodes outlive")
def test_same_seed_gives_the_same_batches_however_steps_arrive(strategy, tmp_path):
    relabel = Hindsight(FUTURE.reward_fn, strategy=strategy)

    def run(size, *, wait, seed=3, path=None):
        with filled(capacity=120, relabel=relabel, seed=seed, path=path) as buffer:
            for start in range(0, 240, size):
                buffer.add(counting(start, start + size, length=70))
                if wait:
                    buffer.wait()
            buffer.wait()
            return draw(buffer), draw(buffer)

    expected = run(240, wait=True)
    assert_same_bits(run(1, wait=True), expected)
    assert_same_bits(run(8, wait=False, path=tmp_path), expected)
    assert not np.array_equal(expected[0].index, expected[1].index)
    assert not np.array_equal(run(240, wait=True, seed=4)[0].index, expected[0].index)


def test_a_closed_buffer_can_be_read_but_not_added_to(path):
    with filled(counting(0, 5), path=path) as buffer:
        pass
    buffer.close()
    buffer.flush()
    check_counting_batch(buffer.sample(8))
    with pytest.raises(ValueError, match="closed"):
        buffer.add(counting(5, 10))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: filled(capacity=0), "capacity must be an integer of at least 1, not 0"),
        (lambda: filled(capacity=1.5), "capacity must be an integer"),
        (lambda: filled(autoreset="same"), "'same_step', 'next_step', not 'same'"),
        (lambda: filled(resume=True), "resume needs the path"),
        (lambda: filled(path=""), "path is empty"),
        (lambda: filled(seed=-1), "seed must be"),
        (lambda: filled(max_bytes=10), "max_bytes must be"),
        (lambda: filled().sample(0), "batch_size must be"),
        (lambda: filled().sample(1, gamma=99), "gamma must be a number from 0 to 1"),
        (lambda: Hindsight(reward_if_equal, strategy="last"), "strategy must be one of"),
        (lambda: Hindsight(reward_if_equal, k=0), "k must be"),
        (lambda: Hindsight(reward_if_equal, fraction=80), "fraction must be"),
        (lambda: Hindsight(reward_if_equal, goal_ends_episode=True), "needs done_fn"),
        (lambda: Hindsight(reward_if_equal, desired="goal"), "`achieved` must be another key"),
    ],
)
def test_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
