"""Returns, windows, stacks and passes, on cases that can be checked by eye."""

import dataclasses

import jax
import numpy as np
import pytest

import stitcher
from helpers import (
    FUTURE,
    check_counting_batch,
    counting,
    draw,
    equal,
    filled,
    lane,
    reward_if_equal,
)
from stitcher import Window
from stitcher.packing import Uint8


def rows(batch, *names):
    return set(zip(*(getattr(batch, name).tolist() for name in names), strict=True))


def test_a_return_stops_at_a_timeout_and_bootstraps_from_the_final_observation():
    segment = lane([1, 2, 100], truncated=[1], final={1: 3})
    batch = draw(filled(dataclasses.replace(segment, reward=-segment.reward)), n_step=3, gamma=0.9)
    first = jax.tree.map(lambda x: x[batch.obs == 1][0], batch)
    assert (first.reward, first.discount) == pytest.approx((1.9, 0.81))
    assert (first.next_obs, first.truncated, first.terminated) == (3, True, False)


def test_a_return_is_recomputed_under_the_new_goal_and_stops_where_it_is_reached():
    relabel = stitcher.Hindsight(lambda a, g, e: reward_if_equal(a, g, e) - 1, done_fn=equal, k=64)
    buffer = filled(lane([0, 1, 2, 3], truncated=[3], final={3: 4}), relabel=relabel)
    batch = draw(buffer, n_step=3, gamma=0.5)
    batch = jax.tree.map(lambda x: x[batch.obs == 0], batch)
    assert rows(batch, "goal", "reward", "discount", "next_obs") == {
        (1, 0, 0, 1),
        (2, -1, 0, 2),
        (3, -1.5, 0, 3),
        (4, -1.75, 0.125, 3),
    }


@pytest.mark.parametrize(("pad", "padding"), [("zeros", 0), ("first", 7)])
def test_a_stack_at_an_episode_s_second_step_has_its_own_frames_and_padding(pad, padding):
    buffer = filled(lane([1, 2, 3, 7, 8], terminated=[2, 4], final={2: 4, 4: 9}))
    batch = draw(buffer, stack=4, pad=pad)
    second = batch.index[:, 0] == 4
    assert batch.obs[second][0].tolist() == [padding, padding, 7, 8]
    assert batch.next_obs[second][0].tolist() == [padding, 7, 8, 9]


def test_padding_is_zeros_even_where_zero_bytes_unpack_to_something_else():
    segment = lane([1, 1], terminated=[1])
    buffer = filled(
        dataclasses.replace(segment, obs=np.ones((2, 1, 1), np.float32)),
        pack=Uint8(low=-1),
    )
    late = buffer.unpack(buffer.sample(64, stack=3, window=2, unpack=False))
    for batch in (draw(buffer, stack=3, window=2), jax.device_get(late)):
        start = batch.obs[batch.index[:, 0] == 0][0, ..., 0]
        assert start.tolist() == [[0, 0, 1], [0, 1, 1], [0, 0, 0]]


@pytest.mark.filterwarnings("ignore:Episodes outlive")
def test_windows_of_4_in_episodes_of_999_and_a_capacity_of_1000():
    segments = (counting(t, t + 333, lanes=1, length=999, width=1) for t in range(0, 3330, 333))
    batch = draw(filled(*segments, capacity=1000, unfinished=False), 4096, window=4)
    time = batch.index[:, :1] + np.arange(4)
    assert np.array_equal(batch.valid, time // 999 == time[:, :1] // 999)
    assert np.array_equal(batch.obs[:, :4, 0][batch.valid], 1000 * time[batch.valid])
    assert not batch.valid.all()


def test_across_episodes_the_final_observation_has_a_place_of_its_own():
    segment = lane([1, 2, 7, 8, 20], terminated=[1], truncated=[3], final={1: 3, 3: 9})
    batch = draw(filled(segment, unfinished=False), window=Window(6, across=True))
    first = jax.tree.map(lambda x: x[batch.index[:, 0] == 0][0].tolist(), batch)
    assert first.obs == [1, 2, 3, 7, 8, 9, 0]
    assert first.valid == [True, True, False, True, True, False]
    assert first.first == [True, False, False, True, False, False]
    assert first.last == [False, True, False, False, True, False]
    assert first.discount == [1, 0, 0, 1, 1, 0]


def test_whole_episodes_are_equally_likely_whatever_their_length():
    buffer = filled(lane(range(1, 7), terminated=[0, 5], final={0: 0, 5: 7}))
    batch = draw(buffer, (4, 512), window="episode")
    assert batch.obs.shape == (4, 512, 9)
    assert np.bincount(batch.valid.sum(-1).ravel()) / 2048 == pytest.approx(
        [0, 0.5, 0, 0, 0, 0.5], abs=0.04
    )


def test_a_window_writes_its_goal_to_the_desired_key_and_keeps_the_original():
    base = lane([1, 2, 3], terminated=[2], final={2: 4})
    own = np.array([[50], [50], [60]], np.int32)
    obs, final = ({"at": x, "to": own} for x in (base.obs, base.final_obs))
    relabel = stitcher.Hindsight(
        reward_if_equal, achieved="at", desired="to", strategy="final", fraction=1
    )
    buffer = filled(dataclasses.replace(base, obs=obs, final_obs=final), relabel=relabel)
    batch = draw(buffer, 1, window=Window(4, start="episode"))
    assert (batch.goal.tolist(), batch.obs["to"].tolist()) == ([4], [[4, 4, 4, 4, 0]])
    assert (batch.reward.tolist(), batch.own_reward.tolist()) == ([[0, 0, 1, 0]], [[-1, -1, -1, 0]])
    assert batch.own_goal.tolist() == [[50, 50, 60, 0]]


def with_state(start, stop):
    noise = np.random.default_rng(start).random((2, 512), np.float32)
    noise[:, 0] = start
    return dataclasses.replace(counting(start, stop, length=50), state=noise)


def test_a_state_is_stored_once_a_segment_and_is_evicted_with_it(path):
    segments = [with_state(t, t + 16) for t in range(0, 4096, 16)]
    with filled(*segments, capacity=1024, path=path) as buffer:
        batch = draw(buffer, window=Window(40, start="segment", across=True))
        assert 2048 / 32 < buffer.stats().stored_bytes / buffer.stats().steps < 2048 / 8
    for (time, lane_, _), state in zip(batch.index, batch.state, strict=True):
        assert np.array_equal(state, segments[time // 16].state[lane_])
        assert time % 16 == 0
    assert not path or stitcher.verify(path, progress=False).ok


@pytest.mark.optimized
def test_keys_and_narrow_floats_survive_a_window():
    keys = jax.random.split(jax.random.key(0), (10, 2))
    obs = {"key": keys, "half": np.arange(20).reshape(10, 2).astype(jax.numpy.bfloat16)}
    segment = dataclasses.replace(
        counting(0, 10), obs=obs, final_obs=obs, extras=keys, state=keys[0]
    )
    batch = filled(segment).sample(8, window=Window(3, start="segment", across=False), stack=2)
    lanes = batch.index[:, 1]
    assert (batch.state == keys[0, lanes]).all()
    assert (batch.extras == keys[:3, lanes].T).all()
    assert (batch.obs["key"][:, :, 1] == keys[:4, lanes].T).all()
    assert np.array_equal(batch.obs["half"][:, 2, 0], 2 + np.asarray(lanes))


@pytest.mark.parametrize(
    "form", [{"n_step": 3, "gamma": 1}, {"window": 6}, {"window": "episode"}, {"stack": 2}]
)
def test_prefetched_batches_have_the_form_of_sampled_ones(form):
    with filled(counting(0, 40), relabel=FUTURE) as buffer, buffer.batches((2, 8), **form) as ahead:
        shapes = jax.tree.map(np.shape, buffer.sample((2, 8), **form))
        for _ in range(24):
            batch = jax.device_get(next(ahead))
            assert jax.tree.map(np.shape, batch) == shapes
            first = (
                batch.obs[..., -1, 0] if "stack" in form else batch.obs.reshape(2, 8, -1)[..., 0]
            )
            assert np.array_equal(first, 1000 * batch.index[..., 0] + batch.index[..., 1])


def test_passes_are_shuffled_anew_and_hold_their_rows_while_more_are_added():
    with filled(counting(0, 40), capacity=80) as buffer:
        buffer.add(counting(40, 50))
        passes = buffer.passes(8, newest=20, count=2)
        buffer.add(counting(50, 500))
        buffer.wait()
        batches = list(passes)
    assert [len(batch.obs) for batch in batches] == [8, 8, 4] * 2
    for batch in batches:
        check_counting_batch(batch)
    first, second = np.concatenate([batch.obs[:, 0] for batch in batches]).reshape(2, 20).tolist()
    assert first != second
    assert sorted(first) == sorted(second) == [1000 * t + b for t in range(40, 50) for b in (0, 1)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_step": 0}, "n_step must be an integer"),
        ({"n_step": 2, "window": 4}, "n_step or window, not both"),
        ({"window": "episodes"}, "'episode'"),
        ({"window": 2.5}, "length must be an integer"),
        ({"window": Window(4, start="segment")}, r"Pass Segment\(state=...\)"),
        ({"stack": 2, "pad": "edge"}, "'zeros', 'first'"),
        ({"beta": 2}, "beta must be a number"),
    ],
)
def test_bad_options_are_named(options, message):
    buffer = filled(counting(0, 10))
    with pytest.raises(ValueError, match=message):
        buffer.sample(4, **options)
    with pytest.raises(ValueError, match=message):
        next(buffer.batches(4, **options))


def test_a_state_with_a_time_axis_is_refused():
    with pytest.raises(ValueError, match=r"state has shape \(8, 2, 3\); expected \[B, ...\]"):
        filled(dataclasses.replace(counting(0, 8), state=np.zeros((8, 2, 3))))
