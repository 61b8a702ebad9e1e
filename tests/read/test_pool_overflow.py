"""Rows with more outliers than a pool has slots: they come back whole, and widen no others."""

import json
import warnings
from dataclasses import replace

import jax
import numpy as np
import pytest

import stitcher
from helpers import assert_same_bits, filled, run_python
from stitcher.packing import Bits, Patched

pytestmark = pytest.mark.filterwarnings("ignore:The (plan|packing) of .* has too many outliers")

KEY, WIDTH, DECLARED = jax.random.key(0), 800, Patched(Bits(), 2)
GOALS = stitcher.Hindsight(lambda achieved, goal, _: (achieved == goal).all(-1).astype(np.float32))


def segment(seed, odd=0, values=WIDTH):
    """Four episodes of 8 steps. `odd` of their 36 states have so many arbitrary `values`."""
    rng = np.random.default_rng(seed)
    states = np.float32(rng.random((36, WIDTH)) < 0.02)
    states[rng.choice(36, odd, replace=False), :values] = rng.normal(size=(odd, values))
    states, zeros = states.reshape(9, 4, WIDTH), np.zeros((8, 4), np.float32)
    done = np.broadcast_to(np.arange(8)[:, None] == 7, (8, 4))
    return stitcher.Segment(states[:-1], zeros, zeros, done, final_obs=states[1:])


def add(new, *buffers):
    for buffer in buffers:
        buffer.add(new)
        buffer.wait()


def nbytes(pool):
    return sum(x.nbytes for x in jax.tree.leaves(pool))


def shapes(tree):
    return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def is_odd(obs):
    return (np.asarray(obs) % 1 != 0).any(axis=-1)


def joined(*batches, newest):
    """The rows of some batches, as `take` gives them."""
    return jax.tree.map(lambda *x: np.concatenate(x)[::-1][:newest], *jax.device_get(batches))


@pytest.mark.parametrize(
    ("pack", "form"),
    [
        ("auto", {}),
        pytest.param(DECLARED, {"window": 3, "stack": 2}, marks=pytest.mark.long),
        pytest.param(DECLARED, {"n_step": 3}, marks=pytest.mark.slow),
    ],
)
def test_every_row_is_that_of_a_buffer_without_packing_as_odd_rows_come_and_go(pack, form):
    ours, plain = (filled(segment(0), capacity=32, pack=x, relabel=GOALS) for x in (pack, None))
    pool, drawn = ours.pool(32, **form), [plain.sample(32, gamma=0.5, **form)]
    first = shapes(pool)
    kinds = [(2, 40), (2, 40), (36, WIDTH), (36, WIDTH), (1, WIDTH), *[(0, 0)] * 5]
    for seed, kind in enumerate(kinds, 1):
        add(segment(seed, *kind), ours, plain)
        pool = ours.refill(pool, 20)
        drawn.append(plain.sample(20, gamma=0.5, **form))
        assert_same_bits(pool.take(KEY, 32, 0.5)[1], joined(*drawn[-3:], newest=32))
    assert is_odd(drawn[4].obs).any()
    assert is_odd(drawn[4].goal).all()
    assert shapes(pool) == first


@pytest.mark.parametrize("pool_first", [True, False])
def test_one_odd_row_takes_room_for_itself_alone(pool_first):
    calm = [segment(seed) for seed in range(20)]
    buffer = filled(*calm, pack="auto")
    before = nbytes(pool := buffer.pool(4000))
    add(segment(20, odd=1), buffer)
    pool = buffer.refill(pool, 4000) if pool_first else buffer.pool(4000)
    assert before < nbytes(pool) < 1.5 * before
    assert 0 < is_odd(pool.take(KEY, 4000)[1].obs).sum() < 20


def test_a_pool_of_odd_rows_alone_has_room_for_each_once():
    buffer = filled(segment(0, odd=36), pack=DECLARED)
    pool = buffer.refill(buffer.refill(buffer.pool(65), 65), 30)
    packed = pool.sample(KEY, 65, unpack=False)
    assert nbytes(pool) < 1.05 * nbytes(packed)


def test_a_leaf_whose_every_value_has_a_slot_needs_no_overflow():
    odd = segment(0, odd=36)
    odd = replace(odd, obs=odd.obs[..., :3], final_obs=odd.final_obs[..., :3])
    buffer = filled(odd, pack=Patched(Bits(), 3))
    batch = jax.device_get(buffer.refill(buffer.pool(16), 8).sample(KEY, 16))
    assert_same_bits(batch.obs, odd.obs[batch.index[:, 0], batch.index[:, 1]])


def test_the_overflow_goes_once_its_rows_are_evicted_and_taken():
    buffer = filled(segment(0), capacity=32, pack=DECLARED)
    first = shapes(pool := buffer.pool(32))
    add(segment(1, odd=36), buffer)
    pool, batch, _ = buffer.refill(pool, 16).take(KEY, 16)
    assert is_odd(batch.obs).all()
    for seed in (2, 3):
        add(segment(seed), buffer)
    assert shapes(buffer.refill(pool, 1)) == first


def test_in_jit_refills_a_pool_that_still_holds_odd_rows():
    ours, plain = (filled(segment(0, odd=9), capacity=32, pack=x) for x in (DECLARED, None))
    pool, drawn = ours.pool(32), [plain.sample(32)]
    for seed in (1, 2):
        add(segment(seed), ours, plain)
    refill = jax.jit(lambda pool: ours.in_jit.refill(pool, 12))
    for odd_ones_are_left in (True, True, False):
        pool = refill(pool)
        drawn.append(plain.sample(12))
        assert_same_bits(batch := pool.take(KEY, 32)[1], joined(*drawn, newest=32))
        assert is_odd(batch.obs).any() == odd_ones_are_left


@pytest.mark.long
def test_in_jit_cannot_add_odd_rows_and_names_a_setting_that_works():
    code = """
import os
from read.test_pool_overflow import *
for slots in (64, None):
    buffer = filled(segment(0, 9, 40), pack=DECLARED, patch_slots=slots)
    try:
        print(jax.jit(lambda x: buffer.in_jit.refill(x, 8))(buffer.pool(32)).added, flush=True)
    except jax.errors.JaxRuntimeError as error:
        print(error, flush=True)
os._exit(0)  # JAX would raise it again at exit.
"""
    added, error = run_python(code).split("\n", 1)
    assert added == "8"
    assert "Make room with patch_slots=64 or more" in error


@pytest.mark.long
@pytest.mark.parametrize("mixed", [False, True])
def test_orbax_restores_pools_of_two_forms_into_their_templates_after_a_resume(mixed, tmp_path):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        import orbax.checkpoint as ocp

    def reader(buffer, token=None):
        sources = [(buffer, 0.5), (buffer, 0.5)]
        return stitcher.Mixture(sources, resume=token) if mixed else buffer

    options = {"pack": "auto", "path": tmp_path / "store", "prioritize": 0.5}
    with filled(segment(0), **options) as buffer, ocp.StandardCheckpointer() as orbax:
        ours = reader(buffer)
        pools = {"plain": ours.pool(64), "windows": ours.pool(64, window=2)}
        add(segment(1, odd=9), buffer)
        pools["plain"], pools["windows"] = ours.refill(pools["plain"], 32), ours.pool(64, window=2)
        orbax.save(tmp_path / "pools", pools)
        orbax.wait_until_finished()
        tokens = json.loads(json.dumps([ours.checkpoint() if mixed else None, buffer.checkpoint()]))
        expected = {name: ours.refill(pool, 16) for name, pool in pools.items()}
    with filled(resume=tokens[1], **options) as buffer, ocp.StandardCheckpointer() as orbax:
        ours = reader(buffer, tokens[0])

        def templates():
            return {
                "plain": ours.pool(64, empty=True),
                "windows": ours.pool(64, empty=True, window=2),
            }

        assert shapes(jax.eval_shape(templates)) == shapes(templates())
        pools = orbax.restore(tmp_path / "pools", templates())
        assert_same_bits({name: ours.refill(pool, 16) for name, pool in pools.items()}, expected)
    assert is_odd(expected["plain"].sample(KEY, 256).obs).any()


def test_each_form_of_pool_has_its_own_template():
    buffer = filled(segment(0), pack=DECLARED)
    narrow = buffer.pool(32, window=2)
    add(segment(1, odd=9), buffer)
    wide = buffer.pool(32)
    assert shapes(buffer.pool(32, window=2, empty=True)) == shapes(narrow)
    assert shapes(jax.eval_shape(lambda: buffer.pool(32, empty=True))) == shapes(wide)


def test_a_pool_with_odd_rows_meets_a_store_with_another_plan(tmp_path):
    other = segment(2)
    other = replace(other, obs=other.obs + 0.5, final_obs=other.final_obs + 0.5)
    parts = [segment(0), segment(1, odd=9)]
    filled(*parts, pack="auto", path=tmp_path / "a").close()
    sampler = stitcher.Sampler(tmp_path, seed=0)
    pool = sampler.pool(64)
    filled(other, other, pack="auto", path=tmp_path / "b").close()
    sampler.refresh()
    pool = sampler.refill(pool, 64)
    assert shapes(pool) == shapes(sampler.pool(64, empty=True))
    batch = jax.device_get(pool.take(KEY, 64)[1])
    obs = np.hstack([np.vstack([x.obs for x in parts]), np.vstack([other.obs] * 2)])
    assert_same_bits(batch.obs, obs[batch.index[:, 0], batch.index[:, 1]])
    assert set(batch.index[:, 1] // 4) == {0, 1}
