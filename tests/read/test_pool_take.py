"""A pool's rows are those of `sample`, with their priorities, and `take` gives each out once."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

import stitcher
from helpers import FUTURE, assert_same_bits, check_counting_batch, counting, filled
from stitcher import Window

KEY = jax.random.key(0)
ROWS = np.array([[t, 0, 0] for t in range(10)])


def is_zeros(batch):
    return not any(x.any() for x in jax.tree.leaves(jax.device_get(batch)))


def names(batch):
    return sorted(np.ravel(batch.obs).tolist())


def many():
    """So many rows that a few draws all differ."""
    return filled(counting(0, 5000, lanes=10, width=1))


def prioritized(priorities):
    buffer = filled(counting(0, 10, lanes=1, width=1), prioritize=1)
    buffer.update_priorities(ROWS, priorities)
    return buffer


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"n_step": 3, "stack": 2, "pad": "first"},
        {"window": Window(7, across=True)},
        pytest.param({"window": Window(5, start="episode"), "stack": 3}, marks=pytest.mark.slow),
        pytest.param({"window": Window(3, start="segment", across=True)}, marks=pytest.mark.slow),
    ],
)
def test_a_refill_and_a_take_give_the_batch_of_sample(form):
    relabel = None if "window" in form and form["window"].across else FUTURE
    ours, theirs = (filled(capacity=60, relabel=relabel, prioritize=0.5) for _ in range(2))
    like = dataclasses.replace(counting(0, 1), state=np.zeros(2, np.int32))
    pool = ours.pool(40, like=like, **form)
    for start in range(0, 60, 10):
        for buffer in (ours, theirs):
            buffer.add(dataclasses.replace(counting(start, start + 10), state=like.state + start))
            buffer.wait()
        pool, batch, ready = ours.refill(pool, 32).take(KEY, 32, 0.5, beta=0.7)
        expected = theirs.sample(32, gamma=0.5, beta=0.7, **form)
        batch = jax.tree.map(np.flipud, jax.device_get(batch))
        assert ready
        assert np.allclose(batch.weight, expected.weight, rtol=1e-5)
        assert_same_bits(*(dataclasses.replace(x, weight=None) for x in (batch, expected)))
        for buffer in (ours, theirs):
            buffer.update_priorities(batch.index, 1 + batch.index[:, 0] % 7)
    assert len(np.unique(batch.weight)) > 2


def test_takes_and_refills_are_those_of_a_plain_list_as_the_ring_wraps():
    ours, theirs, rng = many(), many(), np.random.default_rng(0)
    pool, model = ours.pool(13), np.ravel(theirs.sample(13).obs).tolist()
    refused = 0
    for _ in range(60):
        if rows := int(rng.choice([0, 1, 8, 13], p=[0.4, 0.2, 0.3, 0.1])):
            pool = ours.refill(pool, rows)
            model = (model + np.ravel(theirs.sample(rows).obs).tolist())[-13:]
        before, (pool, batch, ready) = pool, pool.take(KEY, (2, 2))
        assert ready == (len(model) >= 4)
        if ready:
            assert np.ravel(batch.obs).tolist() == [model.pop() for _ in range(4)]
        else:
            assert is_zeros(batch)
            assert_same_bits(pool, before)
            refused += 1
        assert pool.ready == bool(model)
        assert set(names(pool.sample(KEY, 256))) == set(model or [0])
    assert 5 < refused < 30


def test_take_under_scan_and_vmap():
    buffer = many()
    pools = [buffer.pool(20), buffer.pool(20).take(KEY, 8)[0]]

    def drain(pool):
        def step(pool, _):
            pool, *out = pool.take(KEY, 8)
            return pool, out

        return jax.lax.scan(step, pool, length=3)[1]

    batches, ready = jax.jit(jax.vmap(drain))(jax.tree.map(lambda *x: jnp.stack(x), *pools))
    assert ready.tolist() == [[True, True, False], [True, False, False]]
    for i, size in enumerate([16, 8]):
        assert names(jax.tree.map(lambda x, i=i: x[i][ready[i]], batches)) == names(
            pools[i].take(KEY, size)[1]
        )
    assert is_zeros(jax.tree.map(lambda x: x[~ready], batches))


def test_a_mixture_gives_each_row_once_in_its_shares_until_one_source_runs_out():
    buffer = many()
    mixed = stitcher.Mixture([(filled(), 0), (buffer, 0.3), (buffer, 0.7)], seed=0)
    pool, seen, counts = mixed.pool(100), [], []
    for key in jax.random.split(KEY, 10):  # Each takes 3 and 6 rows, of which it uses 8.
        pool, batch, ready = pool.take(key, 8)
        assert ready
        seen += names(batch)
        counts.append(np.bincount(batch.source).tolist())
    assert len(set(seen)) == 80
    assert set(map(tuple, counts)) == {(0, 2, 6), (0, 3, 5)}
    after, batch, ready = pool.take(KEY, 8)
    assert not ready
    assert is_zeros(batch)
    assert_same_bits(after, pool)
    assert mixed.refill(pool, 8).take(KEY, 8)[2]


def test_rows_follow_priorities_and_keep_the_weights_of_their_refill():
    old, new = np.arange(1.0, 11), np.arange(10.0, 0, -1) ** 2
    buffer = prioritized(old)
    pool = buffer.refill(buffer.pool(4000, empty=True), 2000)
    buffer.update_priorities(ROWS, new)
    batch = jax.device_get(buffer.refill(pool, 2000).take(KEY, (2, 2000), beta=0.5)[1])
    check_counting_batch(batch)
    chances, time = np.array([new / new.sum(), old / old.sum()]), batch.index[..., 0]
    for times, chance in zip(time, chances, strict=True):
        assert chisquare(np.bincount(times), 2000 * chance).pvalue > 1e-3
    weight = np.take_along_axis(chances, time, axis=1) ** -0.5
    assert np.allclose(batch.weight, weight / weight.max(), rtol=1e-5)


def test_beta_may_be_traced_and_any_priorities_give_finite_weights():
    priorities = np.array([0, 1e30, *[1e29] * 8])
    pool, betas = prioritized(priorities).pool(256), jnp.array([0, 0.4, 1, 1.5])
    batch = jax.jit(jax.vmap(lambda p, x: p.sample(KEY, 64, beta=x), (None, 0)))(pool, betas)
    expected = (priorities[batch.index[:3, :, 0]] / 1e29) ** -np.asarray(betas)[:3, None]
    assert np.allclose(batch.weight[:3], expected, rtol=1e-4)
    assert np.isnan(batch.weight[3]).all()
    assert filled(counting(0, 5)).pool(8).sample(KEY, 4, beta=0.5).weight is None


def test_a_mixture_weighs_within_each_source_and_takes_the_priorities_of_its_pool():
    buffer = prioritized(np.arange(1.0, 11))
    mixed = stitcher.Mixture([(many(), 0.5), (buffer, 0.5)], seed=0)
    batch = jax.device_get((pool := mixed.pool(512)).sample(KEY, 256))
    plain, own = batch.weight[batch.source == 0], batch.source == 1
    assert np.allclose(plain, batch.weight[own].mean())
    products = batch.weight[own] * (1 + batch.index[own, 0])
    assert np.allclose(products, products[0])
    mixed.update_priorities(batch.index, np.where(batch.index[:, 0] == 3, 1e9, 1))
    batch = jax.device_get(mixed.refill(pool, 512).sample(KEY, 256))
    assert set(batch.index[batch.source == 1, 0]) == {3}


@pytest.mark.parametrize("how", ["buffer", "in_jit", "sampler", "mixture"])
def test_a_pool_that_is_made_early_does_not_stay_early(how):
    buffer = filled(counting(0, 10, width=1))
    reader = {
        "sampler": stitcher.Sampler(buffer, seed=0),
        "mixture": stitcher.Mixture([(buffer, 0.5), (buffer, 0.5)], seed=0),
    }.get(how, buffer)
    make, refill = reader.pool, reader.refill
    if how == "in_jit":
        make = jax.jit(reader.in_jit.pool, static_argnums=0)
        refill = jax.jit(reader.in_jit.refill, static_argnums=1)
    pool = refill(make(10_000), 0)
    assert pool.take(KEY, 10_000)[2]
    for start in range(10, 410, 10):
        buffer.add(counting(start, start + 10, width=1))
        buffer.wait()
        pool = refill(pool, 20)
    early = np.mean(pool.sample(KEY, 4096).index[:, 0] < 10)
    assert 0.05 < early < 0.18  # The first of 41 segments earns 1/41 of (1 + 1/2 + ... + 1/41).


@pytest.mark.parametrize(("taken", "kept"), [(50, 20), (90, 10)])
def test_the_first_refill_keeps_as_many_rows_as_the_buffer_had_if_they_were_not_taken(taken, kept):
    buffer = filled(counting(0, 10, width=1))
    pool = buffer.refill(buffer.pool(100).take(KEY, taken)[0], 5)
    assert [pool.take(KEY, kept + more)[2] for more in (5, 6)] == [True, False]
