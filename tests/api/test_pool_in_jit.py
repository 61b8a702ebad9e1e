"""A pool that one jitted program fills, refills and draws from, for one seed or several."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stitcher
from helpers import FUTURE, assert_same_bits, check_counting_batch, counting, filled, lanes_from

KEY, ROWS, REFILL = jax.random.key(0), 512, 200


def segments(first_lane=0):
    """Eight of two steps. The first episodes end in the third."""
    parts = [lanes_from(first_lane, counting(t, t + 2)) for t in range(0, 16, 2)]
    return jax.tree.map(lambda *xs: np.stack(xs), *parts)


def train(buffer, segments):
    def iteration(pool, segment):
        buffer.add(segment)
        pool = buffer.refill(pool, REFILL)
        return pool, (pool.ready, pool.sample(KEY, 16))

    pool = buffer.pool(ROWS, like=jax.tree.map(lambda x: x[0], segments))
    return jax.lax.scan(iteration, pool, segments)


def on_the_host(buffer, segments):
    pool = buffer.pool(ROWS, like=counting(0, 1))
    for i in range(8):
        buffer.add(jax.tree.map(lambda x, i=i: x[i], segments))
        buffer.wait()
        pool = buffer.refill(pool, REFILL)
    return pool


def test_a_scan_gets_the_pools_of_a_python_loop(path):
    with filled(relabel=FUTURE, path=path) as buffer:
        program = jax.jit(lambda s: train(buffer.in_jit, s))
        pool, (ready, batches) = jax.block_until_ready(program(segments()))
    assert ready.tolist() == [False] * 2 + [True] * 6
    assert not any(x[:2].any() for x in jax.tree.leaves(jax.device_get(batches)))
    check_counting_batch(jax.tree.map(lambda x: x[2:], batches))
    assert_same_bits(pool, on_the_host(filled(relabel=FUTURE), segments()))


def test_each_seed_of_a_vmap_has_the_pool_of_its_own_buffer():
    data = [segments(10 * seed) for seed in range(3)]
    with stitcher.Runs([filled(relabel=FUTURE, seed=seed) for seed in range(3)]) as runs:
        program = jax.jit(jax.vmap(lambda run, s: train(runs.in_jit(run), s)))
        pools, _ = program(jnp.arange(3), jax.tree.map(lambda *xs: np.stack(xs), *data))
    assert pools.ready.tolist() == [True] * 3
    for seed in range(3):
        alone = on_the_host(filled(relabel=FUTURE, seed=seed), data[seed])
        assert_same_bits(jax.tree.map(lambda x, seed=seed: x[seed], pools), alone)


def test_a_new_pool_is_filled_whole_in_several_calls():
    buffers = [filled(counting(0, 20, width=5000)) for _ in range(2)]  # The pool has 20 MB.
    pool = jax.jit(lambda: buffers[0].in_jit.pool(ROWS + 1))()
    assert pool.added == ROWS + 1
    assert_same_bits(pool, buffers[1].pool(ROWS + 1))


def test_seeds_that_share_a_buffer_get_rows_of_their_own():
    buffer = filled(counting(0, 1000, width=1))

    def rows(_):
        first = buffer.in_jit.pool(32)
        return [x.take(KEY, 32)[1] for x in (first, buffer.in_jit.refill(first, 32))]

    batches = jax.jit(jax.vmap(rows))(jnp.arange(3))
    for batch in batches:
        check_counting_batch(batch)
    assert len(np.unique([batch.obs for batch in batches])) > 0.9 * 2 * 3 * 32


def test_a_scan_that_refills_and_takes_gets_the_batches_of_sample():
    ours, theirs = (filled(relabel=FUTURE, prioritize=0.5) for _ in range(2))

    def iteration(pool, segment):
        ours.in_jit.add(segment)
        pool, batch, ready = ours.in_jit.refill(pool, 16).take(KEY, 16)
        return pool, (batch, ready)

    pool = ours.pool(64, like=counting(0, 1))
    batches, ready = jax.jit(lambda *x: jax.lax.scan(iteration, *x)[1])(pool, segments())
    assert ready.tolist() == [False] * 2 + [True] * 6
    for i in range(8):
        theirs.add(counting(2 * i, 2 * i + 2))
        theirs.wait()
        if ready[i]:
            assert_same_bits(jax.tree.map(lambda x, i=i: x[i, ::-1], batches), theirs.sample(16))


def test_a_refill_that_the_rate_limit_would_hold_up_changes_nothing():
    buffer = filled(counting(0, 20), rate_limit=stitcher.RateLimit(1, tolerance=REFILL))
    refill = jax.jit(lambda pool: buffer.in_jit.refill(pool, REFILL))
    first = buffer.pool(ROWS)
    second = refill(first)
    assert not np.array_equal(second.sample(KEY, 64).index, first.sample(KEY, 64).index)
    third = refill(second)
    assert (second.added, third.added) == (REFILL, 0)
    assert_same_bits(third.take(KEY, ROWS)[1], second.take(KEY, ROWS)[1])


def test_what_cannot_work_inside_jit_is_refused():
    with pytest.raises(ValueError, match="Pass an example segment as `like`"):
        filled().in_jit.pool(ROWS)
    buffer, sharding = filled(counting(0, 20)), jax.device_put(0).sharding
    with pytest.raises(ValueError, match="takes no sharding"):
        buffer.in_jit.pool(ROWS, sharding=sharding)
    with pytest.raises(ValueError, match="takes no sharding"):
        buffer.in_jit.refill(buffer.pool(ROWS, sharding=sharding), 8)
    with pytest.raises(ValueError, match="rows must be an integer"):
        jax.jit(buffer.in_jit.refill)(buffer.pool(ROWS), 8)
