"""What is drawn when the user has not said: running episodes, seeds, discounts and rewards."""

import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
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
    pairs,
    reward_if_equal,
)
from stitcher import Mixture, Sampler, Window

KEY = jax.random.key(0)


def times(reader, **options):
    return set(draw(reader, 2048, **options).index[:, 0].tolist())


@pytest.mark.parametrize("prioritize", [None, 1])
@pytest.mark.parametrize(
    ("options", "stop"),
    [
        ({}, 8),
        ({"relabel": FUTURE}, 5),
        ({"unfinished": False}, 5),
        ({"relabel": FUTURE, "unfinished": True}, 8),
    ],
)
def test_running_episodes_are_drawn_unless_a_relabeler_waits(tmp_path, options, stop, prioritize):
    options = options | {"prioritize": prioritize}
    with filled(counting(0, 9), path=tmp_path, **options) as buffer:
        assert buffer.stats().transitions == 2 * stop
    for reader in (buffer, Sampler(tmp_path, **options), Sampler(buffer, **options)):
        assert (len(reader), times(reader)) == (2 * stop, set(range(stop)))


@pytest.mark.parametrize("prioritize", [None, 1])
def test_a_relabeler_stops_waiting_once_episodes_outlive_the_buffer(tmp_path, prioritize):
    options = {"relabel": FUTURE, "prioritize": prioritize}
    buffer = filled(counting(0, 16, length=999), capacity=32, path=tmp_path, **options)
    follower = Sampler(buffer, **options)
    for reader in (buffer, follower):
        with pytest.raises(stitcher.NotReady):
            reader.sample(1)
    buffer.add(counting(16, 20, length=999))
    token = buffer.checkpoint()
    for reader in (buffer, follower, Sampler(tmp_path, **options)):
        assert (len(reader), times(reader)) == (30, set(range(4, 19)))
        check_counting_batch(reader.sample(64), length=999)
    buffer.close()
    with filled(capacity=32, path=tmp_path, resume=token, **options) as resumed:
        assert times(resumed) == set(range(4, 19))


def test_priorities_that_were_saved_without_running_episodes_gain_them(tmp_path):
    with filled(counting(0, 9), path=tmp_path, prioritize=1, unfinished=False) as buffer:
        buffer.update_priorities(np.array([[t, b, t] for t in range(5) for b in (0, 1)]), [0] * 10)
        token = buffer.checkpoint()
    assert times(filled(load=tmp_path, resume=token, prioritize=1)) == {5, 6, 7}


@pytest.mark.parametrize("prioritize", [None, 1])
def test_whole_episodes_are_whole_unless_running_ones_are_asked_for(prioritize):
    buffer = filled(counting(0, 3), prioritize=prioritize)
    with pytest.raises(stitcher.NotReady, match="no whole one"):
        buffer.sample(1, window="episode")
    for start, stop, expected in [(3, 9, {0}), (9, 13, {0, 5})]:
        buffer.add(counting(start, stop))
        buffer.wait()
        batch = draw(buffer, window="episode")
        assert pairs(batch.index[:, 0], batch.valid.sum(axis=1)) == {(t, 5) for t in expected}
    assert times(Sampler(buffer, unfinished=True), window="episode") == {0, 5, 10}


def readers(tmp_path):
    """Each way to make a reader, with the seed that it is given."""
    options = {"capacity": 10_000, "autoreset": "same_step", "load": tmp_path}
    buffer = stitcher.EpisodeBuffer(**options)
    return {
        "new": lambda **seed: filled(counting(0, 500), **{"seed": None} | seed),
        "loaded": lambda **seed: stitcher.EpisodeBuffer(**options, **seed),
        "store": lambda **seed: Sampler(tmp_path, **seed),
        "live": lambda **seed: Sampler(buffer, **seed),
        "chosen": lambda **seed: Sampler(buffer.episodes, **seed),
        "mixture": lambda **seed: Mixture([(buffer, 1)], **seed),
    }


def test_readers_draw_alike_only_under_one_seed(tmp_path):
    filled(counting(0, 500), path=tmp_path).close()
    for name, make in readers(tmp_path).items():
        assert not np.array_equal(draw(make()).index, draw(make()).index), name
        assert_same_bits(draw(make(seed=3)), draw(make(seed=3)))


def test_copies_of_a_sampler_draw_alike_only_under_a_seed(tmp_path):
    filled(counting(0, 500), path=tmp_path).close()
    for seed in (None, 3):
        sampler = Sampler(tmp_path, seed=seed)
        data = pickle.dumps(sampler)
        copies = [pickle.loads(data), pickle.loads(data), copy.deepcopy(sampler), sampler]
        assert len({draw(x).index.tobytes() for x in copies}) == (4 if seed is None else 1)


def test_a_token_goes_on_with_its_draws_unless_another_seed_is_given(tmp_path):
    def next_rows(buffer):
        pool = buffer.refill(buffer.pool(512, empty=True), 512)
        batches = next(buffer.batches(64)), pool.sample(KEY, 64), buffer.sample(64)
        return [np.asarray(x.index).tobytes() for x in batches]

    with filled(counting(0, 500), path=tmp_path, seed=7) as buffer:
        batches = buffer.batches(64)
        next(batches)
        buffer.refill(buffer.pool(512), 512)
        token = buffer.checkpoint()
        expected = next_rows(buffer)
    for seed in (None, 7):
        assert next_rows(filled(load=tmp_path, resume=token, seed=seed)) == expected
    one, two = (next_rows(filled(load=tmp_path, resume=token, seed=seed)) for seed in (1, 2))
    assert len({*one, *two, *expected}) == 9


@pytest.mark.parametrize("source", ["buffer", "mixture", "one run"])
def test_under_vmap_each_seed_draws_its_own_batch(source):
    buffer = filled(counting(0, 500))
    in_jit = {
        "buffer": buffer.in_jit,
        "mixture": Mixture([(buffer, 1)]).in_jit,
        "one run": stitcher.Runs([buffer]).in_jit(0),
    }[source]

    @jax.jit
    def train(_):
        return jax.lax.scan(lambda *_: (None, in_jit.sample(16)[0]), None, length=2)[1]

    for function, shape in [(train, ()), (jax.vmap(jax.vmap(train)), (2, 3))]:
        batches = function(jnp.zeros(shape))
        check_counting_batch(batches)
        rows = np.asarray(batches.index).reshape(-1, 48)
        assert len(np.unique(rows, axis=0)) == len(rows) == 2 * np.prod(shape)


def test_under_vmap_each_seed_has_its_own_gamma():
    buffer = filled(counting(0, 20, length=99))
    sample = jax.vmap(lambda gamma: buffer.in_jit.sample(4, gamma=gamma)[0].discount)
    assert sample(jnp.array([0.5, 0.25])).tolist() == [[0.5] * 4, [0.25] * 4]


def test_a_second_call_of_a_program_starts_episodes_of_its_own():
    def train(in_jit):
        in_jit.truncate()
        in_jit.add(counting(0, 7))

    buffer, runs = filled(), stitcher.Runs([filled(), filled()])
    for _ in range(2):
        jax.jit(lambda: train(buffer.in_jit))()
        jax.jit(jax.vmap(lambda run: train(runs.in_jit(run))))(jnp.arange(2))
    buffer.wait()
    for each in (buffer, *runs):
        assert [(e.start, e.length) for e in each.episodes[::2]] == [(0, 5), (5, 2), (7, 5)]
    with pytest.raises(TypeError):
        buffer.truncate(2)


def test_a_return_of_several_steps_needs_its_gamma():
    buffer = filled(counting(0, 20))
    mixture = Mixture([(buffer, 1)])
    calls = [lambda **options: next(buffer.passes(4, newest=8, n_step=3, **options))]
    for x in (buffer, Sampler(buffer), mixture):
        calls += [
            lambda x=x, **options: x.sample(4, n_step=3, **options),
            lambda x=x, **options: next(x.batches(4, n_step=3, **options)),
            lambda x=x, **options: x.in_jit.sample(4, n_step=3, **options)[0],
            lambda x=x, **options: x.pool(64, n_step=3).sample(KEY, 4, **options),
        ]
    for call in calls:
        with pytest.raises(ValueError, match=r"n_step=3 .* needs your gamma"):
            call()
        assert set(call(gamma=0.5).discount.tolist()) <= {0, 0.125, 0.25, 0.5}


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("jit", [False, True])
def test_a_refill_says_how_many_rows_it_added(jit, mixed):
    buffer = filled(counting(0, 1))
    source = Mixture([(buffer, 1)]) if mixed else buffer
    refill = jax.jit(source.in_jit.refill, static_argnums=1) if jit else source.refill
    pool = refill(source.pool(512, empty=True), 128)
    assert pool.added == 0
    buffer.add(counting(1, 500, length=500))
    buffer.wait()
    for _ in range(2):
        pool = refill(pool, 128)
        assert 120 <= pool.added <= 160
    assert refill(pool, 0).added == 0


def test_windows_from_segments_never_leave_out_the_steps_after_resets_unasked():
    def recurrent(length):
        segments = (counting(t, t + 4, length=length) for t in range(0, 40, 4))
        return filled(*(dataclasses.replace(x, state=np.zeros(2)) for x in segments))

    def steps(buffer, window):
        batch = draw(buffer, window=window)
        return set(batch.action[batch.valid].tolist())

    assert steps(recurrent(8), Window(4, start="segment")) == set(range(40))
    buffer, window = recurrent(5), Window(4, start="segment")
    for call in (buffer.sample, buffer.pool, Sampler(buffer).sample):
        with pytest.raises(ValueError, match=r"pass across=True.* over a segment's 4 steps"):
            call(64, window=window)
    assert steps(buffer, Window(5, start="segment", across=True)) == set(range(40))
    assert 5 not in steps(buffer, Window(4, start="segment", across=False))


def old_run(path):
    """One walk from 0 to 20, rewarded from 5 on. It dies there, with no final observation."""
    at = np.arange(20, dtype=np.int32)[:, None]
    obs = {"at": at, "old": np.stack([at >= 5, at >= 15], -1), "other": np.stack([at < 0] * 2, -1)}
    segment = stitcher.Segment(obs, at, np.float32(at >= 4) * 3, at == 19, goal=0 * at)
    with pytest.warns(UserWarning, match="no final_obs"):
        buffer = filled(segment, path=path, relabel=stitcher.GoalSet("old"))
    buffer.close()
    return buffer


@pytest.mark.parametrize("source", ["store", "buffer", "episodes"])
@pytest.mark.parametrize("mask", ["new", "other"])
def test_under_another_goal_set_no_row_keeps_its_old_reward(tmp_path, source, mask):
    buffer = old_run(tmp_path)
    source = {"store": tmp_path, "buffer": buffer, "episodes": buffer.episodes}[source]
    derive = {"new": lambda obs: jnp.stack([obs["at"] == 12, obs["at"] == 8], -1)}
    sampler = Sampler(source, relabel=stitcher.GoalSet(mask, fraction=0.5), derive=derive)
    for batch in (draw(sampler), jax.device_get(sampler.pool(512).sample(KEY, 512))):
        assert np.array_equal(batch.reward, batch.next_obs[mask][np.arange(512), batch.goal])
        assert set(batch.action[~batch.relabeled].tolist()) == set(range(19))
    windows = draw(sampler, window=3)
    held = windows.obs[mask][np.arange(512), 1:, windows.goal]
    assert np.array_equal(windows.reward, held & windows.valid)


def test_new_own_goals_get_new_rewards_and_the_same_goals_keep_theirs(tmp_path):
    old_run(tmp_path)
    relabel = stitcher.Hindsight(reward_if_equal, achieved="at", desired="wish", fraction=0.5)
    batch = draw(Sampler(tmp_path, relabel=relabel, derive={"wish": lambda obs: 0 * obs["at"] + 7}))
    assert np.array_equal(batch.reward, batch.next_obs["at"] == batch.goal)
    assert 0.3 < batch.relabeled.mean() < 0.7
    batch = draw(Sampler(tmp_path, relabel=stitcher.GoalSet("old")))
    assert np.array_equal(batch.reward[~batch.relabeled], 3 * (batch.action[~batch.relabeled] >= 4))
