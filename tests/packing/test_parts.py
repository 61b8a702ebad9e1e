"""`Integers`, `Grid`, `Sparse` and `Reorder`: their bytes, and what they do with any values."""

import json
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rows import pack, pack_on_device

import stitcher
from helpers import assert_same_bits, draw, filled, run_python
from stitcher._src.packing.source import source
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
    Uint8,
    from_json,
)

FLOATS = [np.float16, np.float32, np.float64, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2]
DTYPES = [*FLOATS, bool, *(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))]


def every_part(dtype):
    tile = Reorder([2], Concat(Integers(1, bits=4), OneHot(3), Bits(2)))
    parts = [Integers(5, bits=2, low=-1), Integers(4, low=3), Integers(3, bits=16, low=-300)]
    parts += [Sparse(260, ones=4), Repeat(3, tile), Repeat(2, Sparse(9, ones=2)), Raw(2)]
    if dtype in FLOATS:
        parts += [Grid(6), Grid(6, multiply=True), Grid(5, bits=4, low=-8, divisor=10)]
    return Reorder([range(1, 40, 3), 300], Concat(*parts))


def any_values(dtype, width, seed=0):
    """Rows of random bits, of small numbers, of fractions and of mostly zeros."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    bits = rng.integers(0, 2 if dtype == np.bool_ else 256, (32, width * dtype.itemsize), np.uint8)
    whole = rng.integers(-9, 300, (8, width))
    odd = rng.choice([np.nan, -0.0, np.inf, -np.inf, 1e-40, 0.5, 1, 255.5], (8, width))
    with np.errstate(all="ignore"):
        rows = [x.astype(dtype) for x in (whole, whole / 255, odd, whole < -5)]
    return np.concatenate([bits.view(dtype), *rows])


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda x: np.dtype(x).name)
def test_any_values_come_back_given_the_slots(dtype):
    packing = Patched(every_part(dtype), 1000)
    x = any_values(dtype, packing.width)
    packed = pack(x, packing, 1)
    assert packed.data.shape == (len(x), packing.nbytes(packing.width, x.dtype))
    assert not packed.misfit_column.any()
    assert_same_bits(packed.unpack(), x)


@pytest.mark.parametrize(
    "dtype",
    [
        np.float32,
        *(pytest.param(x, marks=[pytest.mark.slow, pytest.mark.optimized]) for x in DTYPES),
    ],
    ids=lambda x: np.dtype(x).name,
)
def test_the_device_gives_the_bytes_and_the_values_of_the_host(dtype):
    packing = Patched(every_part(dtype), 1000)
    x = any_values(dtype, packing.width)
    with jax.enable_x64(x.itemsize == 8):
        packed = pack_on_device(x, packing, 1)
        assert_same_bits(packed.data, pack(x, packing, 1).data)
        assert_same_bits(jax.jit(lambda p: p.unpack())(packed), x)


@pytest.mark.parametrize(
    ("packing", "values", "data"),
    [
        (Integers(), [0, 7, 255], [0, 7, 255]),
        (Integers(low=-128), [0, -1, 127], [0, 255, 127]),
        (Integers(bits=4), [1, 2, 15], [0x21, 0x0F]),
        (Integers(bits=2, low=-1), [1, 2, -1, 0, 1], [0b00111001, 1]),
        (Integers(bits=16), [258, 1], [2, 1, 1, 0]),
        (Grid(divisor=10), [0, 0.1, 25.5], [0, 1, 255]),
        (Sparse(ones=3), [0, 1, 0, 0, 1], [2, 3, 0]),
        (Sparse(ones=2), np.isin(np.arange(400), [0, 300]), [1, 44, 0, 1]),
        (Reorder([2], Concat(Integers(1), Bits(3))), [1, 0, 9, 1], [9, 0b101]),
    ],
)
def test_the_bytes_are_those_of_the_format(packing, values, data):
    x = np.array(values, np.float32)
    packed = pack(x, packing, 0)
    assert packed.data.tolist() == data
    assert packed.misfit_column == 0
    assert_same_bits(packed.unpack(), x)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, jnp.bfloat16])
def test_every_pixel_fits_the_grid_that_made_it(dtype):
    k = np.arange(256).astype(dtype)
    assert pack(k / dtype(255), Grid(), 0).misfit_column == 0
    assert pack(k * dtype(1 / 255), Grid(multiply=True), 0).misfit_column == 0


@pytest.mark.parametrize(
    ("packing", "values"),
    [
        (Integers(), [1, 256]),
        (Integers(), [1, -0.0]),
        (Integers(bits=4), [1, 2.5]),
        (Grid(), [1, np.nextafter(np.float32(0.2), 1)]),
        (Grid(), [1, np.nan]),
        (Sparse(ones=1), [1, 1]),
        (Sparse(ones=2), [1, 2]),
        (Reorder([1], Concat(Bits(1), Raw(1))), [5, 5]),
        (Reorder([1], Concat(Uint8(1), Raw(1))), [5, 5]),
    ],
)
def test_a_value_that_does_not_fit_is_found_in_its_own_column(packing, values):
    assert pack(np.array(values, np.float32), packing, 0).misfit_column == 2


def test_any_bytes_decode_alike_on_the_host_and_the_device():
    packing, dtype = Concat(Sparse(300, ones=9), Integers(3, bits=2), Grid(2)), np.dtype("f4")
    data = np.random.default_rng(0).integers(0, 256, (50, packing.nbytes(305, dtype)), np.uint8)
    data[::2, 9:18] = 0
    on_device = jax.jit(lambda x: packing.decode(x, 305, dtype))(data)
    assert_same_bits(on_device, packing.decode(data, 305, dtype))


def one_episode(obs):
    """It terminates with no final observation. NumPy packs its rows, since they are float64."""
    last = np.arange(len(obs))[:, None] == len(obs) - 1
    return stitcher.Segment(np.float64(obs[:, None]), last, last, last)


@pytest.mark.parametrize(
    ("packing", "value"),
    [
        (Integers(low=-128), -3),
        (Grid(low=-8, bits=4), 1 / 255),
        (Patched(Sparse(ones=8), 2), 1),
        (Integers(low=1), 1),
        (Patched(Reorder([3], Grid(8, low=1)), 2), 1),
    ],
)
def test_a_missing_state_is_zeros_whatever_zero_bytes_unpack_to(packing, value):
    batch = draw(filled(one_episode(np.full((2, 8), value)), pack=packing), 16)
    assert set(batch.has_next) == {False, True}
    assert np.array_equal(batch.next_obs, batch.obs * batch.has_next[:, None])
    assert batch.obs.all()


def test_a_packing_comes_back_from_json_pickle_and_source():
    packing = Patched(every_part(np.float32), 3)
    described = json.loads(json.dumps(packing.to_json()))
    assert described == packing.to_json()
    copies = from_json(described), eval(source(packing), vars(stitcher.packing).copy())
    assert {*copies, pickle.loads(pickle.dumps(packing))} == {packing}


def test_info_reads_every_part_without_jax(tmp_path):
    packing = Patched(every_part(np.float64), 8)
    filled(one_episode(np.zeros((2, packing.width))), pack=packing, path=tmp_path).close()
    code = "import sys, stitcher.cli as x; x.main(sys.argv[1:]); assert 'jax' not in sys.modules"
    assert "obs" in run_python(code, "info", tmp_path)


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"kind": "Integers", "bits": 3}, "bits must be 2, 4, 8 or 16"),
        ({"kind": "Integers", "low": 2**40}, "low must be an integer"),
        ({"kind": "Grid", "divisor": 0}, "divisor must be a number"),
        ({"kind": "Grid", "divisor": float("nan")}, "divisor must be a number"),
        ({"kind": "Grid", "divisor": "255"}, "divisor must be a number"),
        ({"kind": "Grid", "multiply": "yes"}, "multiply must be True or False"),
        ({"kind": "Sparse", "ones": 0}, "ones must be an integer"),
        ({"kind": "Reorder", "first": [8]}, "from 0 to 7"),
        ({"kind": "Reorder", "first": []}, "Reorder moves 1 to"),
        ({"kind": "Reorder", "first": [1, [0, 4, 1]]}, "each of them once"),
        ({"kind": "Reorder", "first": [[0, 10**30, 1]]}, "within its 8 columns"),
        ({"kind": "Reorder", "first": [[4, 0, -1]]}, "rising ranges"),
    ],
)
def test_a_bad_description_is_refused(description, message):
    part = {"part": Bits(8).to_json()} if "first" in description else {}
    with pytest.raises(ValueError, match=message):
        from_json(description | part)


@pytest.mark.parametrize("wrap", [Concat, lambda x: Repeat(2, x), lambda x: Reorder([0], x)])
def test_patched_must_be_outermost(wrap):
    with pytest.raises(ValueError, match="Patched must be the outermost part"):
        wrap(Patched(Bits(8), 1))


def test_a_grid_is_for_floats():
    with pytest.raises(ValueError, match="Use Integers"):
        Grid().nbytes(8, np.dtype(np.uint8))


@pytest.mark.parametrize("seed", range(12))
def test_a_reordered_row_has_the_same_bytes_on_the_host_and_the_device(seed):
    """The device takes regular columns as slices. Tiles here may end past the row, or go back."""
    rng, width = np.random.default_rng(seed), 120
    size, start = int(rng.integers(3, 12)), int(rng.integers(9))
    tile = rng.permutation(size)[: rng.integers(1, size)]
    first = (np.arange(start, width, size)[:, None] + (tile if seed % 2 else np.sort(tile))).ravel()
    first = rng.permutation(first) if seed < 2 else first
    first = first[first < width].tolist()
    words = np.arange(2 * width, dtype=np.uint8).reshape(2, width)
    expected = words[:, first + sorted(set(range(width)) - set(first))]
    encode = partial(Reorder(first, Raw(width)).encode, dtype=words.dtype)
    assert_same_bits([encode(words), jax.jit(encode)(words)], [expected] * 2)
