"""What the planner finds in a first segment, and that no plan ever loses a value."""

import dataclasses
import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zarr
from rows import pack, pack_on_device

from helpers import assert_same_bits, counting, filled
from stitcher._src.packing.planning import plan
from stitcher.packing import (
    Bits,
    Concat,
    Grid,
    Integers,
    OneHot,
    Patched,
    Raw,
    Reorder,
    Repeat,
    Sparse,
    from_json,
)

DTYPES = [bool, "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8"]
DTYPES += [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2]
LEAD = 8, 32


def fits(x, plan):
    """Whether rows `[T, B, ...]` need no outlier."""
    return not pack(x, plan.packing, 2).misfit_column.any()


def one_hot(rng, shape, width, seen=None):
    return rng.integers(0, seen or width, (*shape, 1)) == np.arange(width)


def world(rng, lead, *, late=False):
    """40 tiles of 23 kinds and 6 flags, then 15 counts. Early on, most of those are never seen."""
    kinds = one_hot(rng, (*lead, 40), 23, None if late else 12)
    flags = (rng.random((*lead, 40, 6)) < 0.02) & (late | (np.arange(6) == 3))
    counts = rng.integers(0, 10, (*lead, 15)) / 10 * (late | (np.arange(15) > 11))
    tiles = np.concatenate([kinds, flags], axis=-1).reshape(*lead, -1)
    return np.concatenate([tiles, counts], axis=-1, dtype=np.float32)


def some_columns(rng, lead):
    width = int(rng.integers(1, 200))
    match rng.integers(8):
        case 0:
            return rng.random((*lead, width)) < rng.choice([0, 0.02, 0.5])
        case 1:
            return one_hot(rng, lead, width)
        case 2:
            return rng.integers(rng.choice([0, -5]), rng.choice([4, 200, 3000]), (*lead, width))
        case 3:
            return rng.integers(0, 256, (*lead, width)) / rng.choice([10, 255])
        case 4:
            return rng.choice([np.nan, np.inf, -0.0, 1e-40, 1e30, 1], (*lead, width % 9 + 1))
        case 5:
            return rng.normal(size=(*lead, width % 30 + 1))
        case 6:
            return world(rng, lead)
    tiles = one_hot(rng, (*lead, 12), width % 20 + 1), rng.normal(size=(*lead, 12, 1))
    return np.concatenate(tiles, axis=-1).reshape(*lead, -1)


def first_rows(rng, dtype):
    lead = rng.choice([1, 8]), rng.choice([1, 3, 16])
    x = np.concatenate([some_columns(rng, lead) for _ in range(rng.integers(1, 3))], axis=-1)
    with np.errstate(all="ignore"):
        x = x.astype(dtype)
    return x.reshape(*lead, -1, 4) if x.shape[-1] % 4 == 0 else x


def later_rows(rng, first):
    """The first rows, some with a few odd values, and some with any bits in all columns."""
    rows = first.reshape(-1, *first.shape[2:])
    few = rows[rng.integers(len(rows), size=4)]
    with np.errstate(all="ignore"):
        odd = np.array([np.nan, -0.0, 3, -1, np.inf, 0.3]).astype(first.dtype)
    few.reshape(4, -1)[:, rng.integers(rows[0].size, size=6)] = odd
    noise = rng.integers(0, 2 if first.dtype == bool else 256, few.nbytes, np.uint8)
    return np.concatenate([rows[:8], few, noise.view(first.dtype).reshape(few.shape)])


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda x: np.dtype(x).name)
def test_any_later_values_come_back_from_any_plan(dtype):
    planned = 0
    for seed in range(12):
        rng = np.random.default_rng([seed, DTYPES.index(dtype)])
        first = first_rows(rng, dtype)
        if (packing := plan(first, [None, 1, 64][seed % 3])) is None:
            continue
        planned += 1
        assert from_json(json.loads(json.dumps(packing.to_json()))) == packing
        assert not pack(first, packing, 2).misfit_column.any()
        later = later_rows(rng, first)
        assert_same_bits(pack(later, Patched(packing.packing, later[0].size), 1).unpack(), later)
    assert planned == 0 if dtype == "c8" else planned >= 2


@pytest.mark.optimized
def test_a_plan_has_the_same_bytes_on_the_device():
    rng = np.random.default_rng(0)
    first = world(rng, LEAD)
    packing, later = plan(first), later_rows(rng, first)
    on_host, on_device = pack(later, packing, 1), pack_on_device(later, packing, 1)
    assert_same_bits(on_device.data, on_host.data)
    assert_same_bits(on_device.misfit_column, on_host.misfit_column)


@pytest.mark.parametrize("lead", [(1, 1), (8, 1), LEAD])
@pytest.mark.parametrize("counts_first", [False, True])
def test_tiles_are_found_and_what_early_rows_hide_still_fits(lead, counts_first):
    rng, shift = np.random.default_rng(0), 15 * counts_first
    packing = plan(np.roll(world(rng, lead), shift, axis=-1))
    assert packing.packing.parts[not counts_first] == Raw(15)
    later = np.roll(world(rng, LEAD, late=True), shift, axis=-1)
    data = pack(later, packing, 2).data
    assert fits(later, packing)
    assert data.nbytes < later.nbytes / 12
    if lead == LEAD:
        tiles = packing.packing.parts[counts_first]
        assert (tiles.part if isinstance(tiles, Reorder) else tiles) in (
            Repeat(40, Concat(OneHot(12), Bits(17))),
            Concat(Repeat(40, OneHot(12)), Bits(40), Sparse(640, ones=40)),
        )


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda k: k < 128, Bits()),
        (lambda k: np.float32(k < 128), Bits()),
        (lambda k: np.float32(k), Integers()),
        (lambda k: np.int64(k - 128), Integers(low=-128)),
        (lambda k: np.int32(k * 100 + k[::-1]), Integers(bits=16)),
        (lambda k: np.float32(k % 10), Integers(bits=4)),
        (lambda k: np.float32(k) / 255, Grid()),
        (lambda k: np.float32(k) * np.float32(1 / 255), Grid(multiply=True)),
        (lambda k: k / 10, Grid(divisor=10)),
        (lambda k: np.where(k == 0, np.nan, k), Integers()),
    ],
)
def test_the_values_that_a_leaf_takes_are_found(make, expected):
    levels = np.random.default_rng(0).integers(0, 256, (8, 8, 20, 20, 3))
    assert plan(make(levels)).packing == expected


def test_one_hot_groups_and_sparse_rows_are_found():
    rng = np.random.default_rng(0)
    groups = np.concatenate([one_hot(rng, LEAD, n) for n in (20, 30, 13)], -1, dtype=np.float32)
    assert plan(groups).packing == Concat(OneHot(20), OneHot(30), OneHot(13))
    assert isinstance(plan(np.float32(rng.random((*LEAD, 5000)) < 0.002)).packing, Sparse)


@pytest.mark.parametrize("columns", [np.arange(3, 1000, 25), np.arange(40) ** 2 % 997])
def test_real_columns_are_found_among_binary_ones(columns):
    rng = np.random.default_rng(0)
    x = np.float32(rng.random((*LEAD, 1000)) < 0.3)
    x[..., columns] = rng.normal(size=(*LEAD, 40))
    packing = plan(x)
    assert packing.packing.nbytes(1000, x.dtype) == 40 * 4 + 960 // 8
    assert fits(x, packing)
    assert len(json.dumps(packing.to_json())) < 600


def test_a_dark_background_is_not_taken_for_binary():
    rng, x = np.random.default_rng(0), np.zeros((64, 4, 32, 32), np.float32)
    for time in range(64):
        x[time, :, time // 3 : time // 3 + 10, 4:20] = rng.integers(0, 256, (4, 10, 16)) / 255
    packing = plan(x[:8])
    assert fits(x, packing)


@pytest.mark.parametrize(
    "rows",
    [
        np.random.default_rng(0).normal(size=(*LEAD, 300)).astype(np.float32),
        np.random.default_rng(0).integers(0, 256, (*LEAD, 30, 30), np.uint8),
        np.zeros((*LEAD, 300), np.float32),
        np.ones((*LEAD, 15), np.float32),
        np.ones(LEAD, np.float32),
        np.ones((*LEAD, 0), np.float32),
        np.full((1, 1, 300), np.nan),
    ],
    ids=["reals", "noise", "zeros", "tiny", "scalar", "empty", "nan"],
)
def test_a_leaf_that_nothing_helps_is_left_alone(rows):
    assert plan(rows) is None


def test_a_plan_depends_on_the_values_alone_and_needs_no_device():
    x = world(np.random.default_rng(0), LEAD)
    other = np.asfortranarray(x)
    other.flags.writeable = False
    with jax.transfer_guard("disallow"):
        assert plan(other) == plan(x)


@pytest.mark.parametrize("shape", [(8, 4096, 4000), (2, 2, 2**24)])
def test_a_huge_segment_takes_little_memory(shape):
    x = np.broadcast_to(np.float32(np.arange(shape[-1]) % 7 == 0), shape)
    tracemalloc.start()
    try:
        packing = plan(x)
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()
    assert packing.nbytes(shape[-1], x.dtype) < x[0, 0].nbytes / 16


@pytest.mark.parametrize(("chunk_steps", "expected"), [(None, 128), (8, 8)])
def test_narrow_patched_rows_get_long_chunks_of_one_lane(tmp_path, chunk_steps, expected):
    segment = dataclasses.replace(counting(0, 5), obs=np.ones((5, 2, 80), bool), final_obs=None)
    filled(segment, pack=Patched(Bits(), 1), chunk_steps=chunk_steps, path=tmp_path).close()
    assert zarr.open_group(tmp_path)["steps/obs"].chunks[:2] == (expected, 1)
