"""A pool's rows, its refills and its errors. `test_model_forms` has its rows beside the model."""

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
    filled,
    lanes_from,
    with_masks,
)
from stitcher.packing import Bits, Uint8

KEY, ROWS = jax.random.key(0), 4096


def times(pool):
    return np.asarray(pool.sample(KEY, 4096).index[:, 0])


def shapes(tree):
    return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def varied(start=0, stop=40):
    """Leaves of every awkward kind. Each tells its row."""
    base = counting(start, stop, lanes=4, width=1)

    def obs(x):
        nan = (np.uint16(0x7F81) + (x % 7).astype(np.uint16)).view(jnp.bfloat16)
        level = np.broadcast_to((x % 2 * 2 - 1).astype(np.float32), (*x.shape[:2], 3))
        return {"id": x, "bits": (x % 2).astype(np.float32), "level": level, "nan": nan}

    keys = jax.vmap(jax.vmap(jax.random.key))(base.obs[..., 0])
    extras = {"key": keys, "wide": base.obs[..., 0].astype(np.int64)}
    return dataclasses.replace(
        base, obs=obs(base.obs), final_obs=obs(base.final_obs), extras=extras
    )


VARIED = {
    "relabel": stitcher.Hindsight(FUTURE.reward_fn, achieved="id", strategy="final"),
    "pack": {"bits": Bits(), "level": Uint8(low=-1)},
}


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("form", "unpack"), [({}, True), ({}, False), ({"window": 3, "stack": 2}, True)]
)
def test_a_batch_is_that_of_sample_bit_for_bit(form, unpack):
    buffer = filled(varied(), **VARIED)
    ours = buffer.pool(ROWS, **form).sample(KEY, (4, 256), 0.5, unpack)
    theirs = buffer.sample((4, 1024), gamma=0.5, unpack=unpack, **form)
    assert shapes(ours) == shapes(jax.tree.map(lambda x: x[:, :256], theirs))

    def by_row(batch):
        extras = batch.extras | {"key": jax.random.key_data(batch.extras["key"])}
        batch = jax.device_get(dataclasses.replace(batch, extras=extras))
        _, first = np.unique(batch.index.reshape(-1, 3), axis=0, return_index=True)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[first], batch)

    ours, theirs = by_row(ours), by_row(theirs)
    assert len(ours.index) > 150
    same = np.isin(theirs.index @ [4, 1, 0], ours.index @ [4, 1, 0])
    assert_same_bits(ours, jax.tree.map(lambda x: x[same], theirs))


def test_sample_is_pure_under_jit_scan_and_vmap_with_a_traced_gamma():
    pool = filled(counting(0, 40), relabel=FUTURE).pool(ROWS)
    keys, gammas = jax.random.split(KEY, 3), jnp.array([0.25, 0.5, 1.0])

    def draw(pool, key, gamma):
        return pool.sample(key, 32, gamma)

    mapped = jax.jit(jax.vmap(draw, (None, 0, 0)))
    scanned = jax.lax.scan(lambda pool, x: (pool, draw(pool, *x)), pool, (keys, gammas))[1]
    assert_same_bits(mapped(pool, keys, gammas), scanned)
    assert "callback" not in mapped.lower(pool, keys, gammas).as_text()
    check_counting_batch(scanned)
    assert np.array_equal(scanned.discount, np.where(scanned.terminated, 0, gammas[:, None]))
    assert not np.array_equal(scanned.index[0], scanned.index[1])
    assert np.isnan(mapped(pool, keys, gammas + 1).discount[~scanned.terminated]).all()


@pytest.mark.parametrize("like", [None, counting(0, 1)])
def test_an_empty_pool_is_a_template_and_has_no_effect(like):
    buffer, other = (filled(counting(0, 40), relabel=FUTURE) for _ in range(2))
    pool, expected = (x.refill(x.pool(ROWS), 100) for x in (buffer, other))
    template = buffer.pool(ROWS, like, empty=True)
    abstract = jax.eval_shape(lambda: buffer.pool(ROWS, like, empty=True))
    assert not template.ready
    assert shapes(template) == shapes(abstract) == shapes(pool)
    assert_same_bits(buffer.refill(pool, 200), other.refill(expected, 200))


def test_an_equal_relabeler_scores_with_what_its_function_reads_now():
    bonus = [0.0]

    def reward_fn(achieved, goal, extras):
        return jnp.full(len(goal), bonus[0])

    for bonus[0] in (1.0, 2.0):
        pool = filled(counting(0, 10), relabel=stitcher.Hindsight(reward_fn)).pool(64)
        assert pool.sample(KEY, 1).reward == bonus[0]
        assert jax.jit(lambda pool: pool.sample(KEY, 1))(pool).reward == bonus[0]


def test_64_bit_leaves_are_whole_with_x64_and_never_wrap_without():
    segment = counting(0, 10)
    buffer = filled(dataclasses.replace(segment, extras=segment.action + np.int64(2**40)))
    with pytest.raises(ValueError, match="does not fit the int32"):
        buffer.pool(64)
    jax.config.update("jax_enable_x64", True)
    try:
        pool = buffer.refill(buffer.refill(buffer.pool(64, n_step=2, stack=2), 16), 16)
        batch = jax.device_get(pool.sample(KEY, 64, gamma=1))
    finally:
        jax.config.update("jax_enable_x64", False)
    assert np.array_equal(batch.extras - 2**40, batch.action)


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
@pytest.mark.parametrize("x64", [False, True])
def test_packed_64_bit_leaves_come_as_from_sample(dtype, x64):
    base = counting(0, 10)
    obs = (base.obs % 3 == 0).astype(dtype)
    segment = dataclasses.replace(base, obs=obs, final_obs=1 - obs)
    with jax.enable_x64(x64):
        ours, theirs = (filled(segment, pack=Bits()) for _ in range(2))
        pool = ours.refill(ours.pool(16, like=segment, empty=True), 16)
        batch = jax.device_get(pool.take(KEY, 16)[1])
        assert_same_bits(jax.tree.map(np.flipud, batch), theirs.sample(16))
    assert batch.obs.itemsize == (8 if x64 else 4)


@pytest.mark.slow
def test_a_leaf_of_more_than_two_gigabytes_gives_the_right_rows():
    base = counting(0, 200, width=1)
    obs = np.broadcast_to((base.action % 251).astype(np.uint8)[..., None], (200, 2, 1000))
    buffer = filled(dataclasses.replace(base, obs=obs, final_obs=obs))
    batch = jax.device_get(buffer.pool(2_200_000).sample(KEY, 4096))
    assert (batch.obs == batch.index[:, :1] % 251).all()


def test_refills_replace_the_oldest_rows_with_those_of_that_moment(path):
    buffer = filled(counting(0, 100), capacity=200, relabel=FUTURE, path=path)
    pool, laps = buffer.pool(160), [0] * 160
    for lap in range(1, 7):  # Each lap evicts the one before.
        buffer.add(counting(lap * 200 - 100, lap * 200 + 100))
        buffer.wait()
        pool, laps = buffer.refill(pool, 45), [lap] * 45 + laps[:-45]
        check_counting_batch(batch := pool.take(KEY, 160)[1])
        assert ((batch.index[:, 0] + 100) // 200).tolist() == laps
        assert pool.added == 45
    buffer.close()


@pytest.mark.parametrize("mixed", [False, True])
def test_nothing_compiles_again_whatever_the_size_of_a_refill(mixed):
    def reader(segment, relabel):
        buffer = filled(segment, relabel=relabel)
        return stitcher.Mixture([(buffer, 0.3), (buffer, 0.7)]) if mixed else buffer

    def count(event, *_, **__):
        compiled.extend([event] * ("jaxpr_to_mlir" in event))

    buffer, compiled = reader(counting(0, 40), FUTURE), []
    pool = buffer.refill(buffer.pool(ROWS), 100)
    learner = jax.jit(lambda pool: pool.sample(KEY, 8).reward)
    learner(pool)
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        for rows in (0, 1, 100, 1000, 10**9):
            pool = buffer.refill(pool, rows)
            learner(pool)
        learner(reader(counting(0, 10, lanes=5), dataclasses.replace(FUTURE)).pool(ROWS))
        assert not compiled
        jax.jit(lambda x: x + 1)(np.ones(1))
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(count)


def test_the_same_calls_give_the_same_pools_on_any_threads_and_on_disk(tmp_path):
    def run(threads, seed=0, **options):
        stitcher.set_threads(threads)
        try:
            buffer = filled(counting(0, 50), capacity=200, relabel=FUTURE, seed=seed, **options)
            pool = buffer.pool(ROWS + 1)
            for i, rows in enumerate([3000, ROWS + 1, 500, 900, 900], 1):
                buffer.add(counting(50 * i, 50 * i + 50))
                buffer.wait()
                pool = buffer.refill(pool, rows)
            buffer.close()
            return pool
        finally:
            stitcher.set_threads(None)

    pool = run(1)
    check_counting_batch(pool.sample(KEY, 4096))
    assert_same_bits(run(3), pool)
    assert_same_bits(run(2, path=tmp_path), pool)
    assert not np.array_equal(times(run(1, seed=1)), times(pool))


def test_a_resumed_run_refills_as_the_first_did(tmp_path):
    with filled(counting(0, 40), relabel=FUTURE, path=tmp_path) as buffer:
        pool = buffer.refill(buffer.pool(ROWS), 1000)
        token, saved = buffer.checkpoint(), jax.tree.map(np.array, pool)
        pool = buffer.refill(pool, 1000)
    with filled(relabel=FUTURE, path=tmp_path, resume=token) as resumed:
        assert_same_bits(resumed.refill(pickle.loads(pickle.dumps(saved)), 1000), pool)


@pytest.mark.parametrize("abstract", [False, True])
def test_an_empty_pool_gives_zeros_until_a_refill_finds_rows(abstract):
    buffer = stitcher.EpisodeBuffer(1000, autoreset="same_step", relabel=FUTURE)
    with pytest.raises(stitcher.NotReady, match="No step has been stored"):
        buffer.pool(ROWS)
    like = counting(0, 1, lanes=7)
    pool = buffer.pool(ROWS, like=jax.eval_shape(lambda: like) if abstract else like)
    buffer.add(counting(0, 3))
    buffer.wait()
    with pytest.raises(stitcher.NotReady, match="6 steps wait"):
        buffer.pool(ROWS)
    pool = buffer.refill(pool, 100)
    assert not pool.ready
    assert not any(x.any() for x in jax.tree.leaves(jax.device_get(pool.sample(KEY, 4096))))

    buffer.add(counting(3, 10))
    buffer.wait()
    pool = buffer.refill(pool, 100)
    assert pool.ready
    check_counting_batch(pool.sample(KEY, 4096))
    assert shapes(pool) == shapes(buffer.pool(ROWS)) == shapes(buffer.pool(ROWS, like=like))
    assert buffer.pool(ROWS, like=like).ready


def test_a_sampler_fills_pools_from_several_stores_even_before_they_exist(tmp_path):
    sampler = stitcher.Sampler(tmp_path, relabel=FUTURE)
    pool = sampler.pool(ROWS, like=counting(0, 1))
    filled(counting(0, 10), path=tmp_path / "a").close()
    filled(lanes_from(2, counting(0, 30)), path=tmp_path / "b").close()
    sampler.refresh()
    pool = pickle.loads(pickle.dumps(sampler)).refill(sampler.refill(pool, ROWS), 1000)
    check_counting_batch(batch := pool.sample(KEY, 4096))
    assert np.mean(batch.index[:, 1] >= 2) == pytest.approx(0.75, abs=0.1)


def test_a_sampler_takes_the_packing_of_its_store_or_of_the_example(tmp_path):
    buffer = stitcher.EpisodeBuffer(1000, autoreset="same_step", path=tmp_path / "a", **VARIED)
    sampler, segment = stitcher.Sampler(tmp_path), dataclasses.replace(varied(), extras=None)
    early, raw = (sampler.pool(64, like=like) for like in (buffer.pack(segment), segment))
    with buffer:
        buffer.add(segment)
    sampler.refresh()
    assert shapes(sampler.refill(early, 64)) == shapes(sampler.pool(64, like=segment))
    with pytest.raises(ValueError, match=r"obs\['bits'\] float32\[1\] packed"):
        sampler.refill(raw, 64)


def test_a_sampler_draws_again_when_a_writer_evicts_its_rows(tmp_path):
    with filled(counting(0, 100), capacity=200, path=tmp_path) as buffer:
        buffer.flush()
        sampler = stitcher.Sampler(tmp_path, refresh_seconds=None)
        pool = sampler.pool(ROWS)
        buffer.add(counting(100, 400))
    pool = sampler.refill(pool, ROWS)
    check_counting_batch(pool.sample(KEY, 4096))
    assert times(pool).min() >= 250


def test_a_rate_limit_counts_the_rows_that_are_refilled():
    limit = stitcher.RateLimit(10, tolerance=1000)
    buffer = filled(counting(0, 40), rate_limit=limit)
    pool = buffer.refill(buffer.pool(ROWS), 1000)
    with pytest.raises(TimeoutError, match="the actor to add"):
        buffer.refill(pool, 100, timeout=0.01)
    buffer.add(counting(40, 45))
    assert buffer.refill(pool, 100).ready


@pytest.mark.parametrize("mixed", [False, True])
def test_a_failed_refill_leaves_the_pool_as_it_was(mixed, tmp_path):
    def reader():
        sampler = stitcher.Sampler(tmp_path)
        return (
            stitcher.Mixture([(filled(counting(0, 10)), 0.5), (sampler, 0.5)]) if mixed else sampler
        )

    filled(counting(0, 40), path=tmp_path).close()
    pool = reader().pool(ROWS)
    before = jax.tree.map(np.array, pool)
    for file in (tmp_path / "steps").glob("obs*/c.*"):
        file.write_bytes(b"damaged")
    with pytest.raises(stitcher.DamagedStore):
        reader().refill(pool, 1000)
    assert_same_bits(pool, before)


@pytest.mark.parametrize(
    ("form", "frames"), [({}, 2), ({"n_step": 5, "stack": 4}, 10), ({"window": 32}, 33)]
)
def test_a_row_takes_little_more_than_its_frames(form, frames):
    pool = filled().pool(1000, like=counting(0, 40, width=250), **form)
    assert 1 < sum(x.nbytes for x in jax.tree.leaves(pool)) / (1000 * frames * 1000) < 1.05


def test_goal_sets_score_rows_under_their_new_ids():
    segment = with_masks([set(), {0}, {0}, {0, 2}], [set(), set()], own=3)
    pool = filled(segment, relabel=stitcher.GoalSet("mask", k=64, fraction=0.5)).pool(ROWS)
    batch = jax.device_get(pool.sample(KEY, 4096))
    columns = batch.index[:, 0], batch.goal, batch.reward, batch.terminated, batch.goal_index[:, 0]
    own = {(t, 3, 7, False, t) for t in range(4)}
    new = {(0, 0, 1, True, 1), (0, 2, 0, False, 3), (1, 2, 0, False, 3), (2, 2, 1, True, 3)}
    assert set(zip(*(x.tolist() for x in columns), strict=True)) == own | new


@pytest.mark.parametrize(
    ("options", "arguments", "error", "message"),
    [
        ({"relabel": dataclasses.replace(FUTURE, jit=False)}, {}, ValueError, "needs jit=True"),
        ({}, {"window": "episode"}, ValueError, "window needs a length"),
        ({}, {"window": stitcher.Window(2, start="segment")}, ValueError, "segments with a state"),
        ({}, {"gamma": 0.9}, TypeError, "Give gamma and unpack to pool.sample"),
        ({}, {"rows": 0}, ValueError, "rows must be an integer from 1"),
        ({}, {"rows": 2**30, "stack": 4}, ValueError, "Ask for fewer rows"),
        ({}, {"like": counting(0, 1, width=3)}, ValueError, r"obs int32\[3\].*obs int32\[4000\]"),
        ({}, {"like": {"obs": 1}}, ValueError, "Expected a stitcher.Segment"),
    ],
)
def test_pools_that_cannot_be_are_refused(options, arguments, error, message):
    with pytest.raises(error, match=message):
        filled(counting(0, 5, width=4000), **options).pool(**{"rows": 64} | arguments)


def test_wrong_uses_of_a_pool_are_refused():
    buffer = filled(counting(0, 40), relabel=FUTURE)
    old = buffer.pool(ROWS)
    pool = buffer.refill(old, 1)
    for call, error, message in [
        (lambda: old.sample(KEY, 8), ValueError, "was donated"),
        (lambda: buffer.refill(old, 8), ValueError, "was donated"),
        (lambda: buffer.refill(8, pool), TypeError, "takes a pool and then the rows"),
        (lambda: buffer.refill(pool, -1), ValueError, "rows must be"),
        (lambda: filled(counting(0, 5)).refill(pool, 8), ValueError, "another `relabel`"),
        (lambda: filled(relabel=FUTURE, prioritize=1).refill(pool, 8), ValueError, "prioritize"),
        (lambda: stitcher.Mixture([(buffer, 1)]).refill(pool, 8), TypeError, "no mixture"),
        (lambda: old.take(KEY, 8), ValueError, "was donated"),
        (lambda: pool.take(KEY, ROWS + 1), ValueError, "Make a larger pool"),
        (lambda: pool.sample(KEY, 8, beta=2), ValueError, "beta must be"),
        (lambda: pool.sample(8, KEY), TypeError, "PRNG key first"),
        (lambda: pool.sample(KEY, 0), ValueError, "size must be"),
        (lambda: pool.sample(KEY, 8, jnp.array(1.5)), ValueError, "gamma must be"),
        (lambda: jax.tree.map(lambda x: x[None], pool).sample(KEY, 8), ValueError, "pools in one"),
        (lambda: jax.jit(lambda: buffer.pool(8))(), ValueError, "in_jit"),
        (lambda: jax.jit(lambda pool: buffer.refill(pool, 8))(pool), ValueError, "in_jit"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert pool.ready
