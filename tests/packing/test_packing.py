"""Packing restores every bit or refuses, on the host and on the device."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rows import pack, pack_on_device

import stitcher
from helpers import assert_same_bits, check_counting, counting, draw, filled
from stitcher.packing import Bits, Concat, OneHot, Raw, Repeat, Uint8, from_json

PACKING = Concat(Repeat(3, Concat(OneHot(4), Bits(9))), Raw(2))
WIDTH = 41


def frames(*lead, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    hot = rng.integers(0, 5, (*lead, 3, 1)) == np.arange(4)
    tiles = np.concatenate([hot, rng.integers(0, 2, (*lead, 3, 9))], -1).reshape(*lead, 39)
    return np.concatenate([tiles, rng.uniform(0, 99, (*lead, 2))], -1).astype(dtype)


def segment(start=0, **options):
    obs, final_obs = frames(5, 2, seed=start, **options), frames(5, 2, seed=start + 1, **options)
    return dataclasses.replace(counting(start, start + 5), obs=obs, final_obs=final_obs)


def same_frame(achieved, goal, extras):
    return (achieved == goal).all(-1)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16, np.int32, np.uint8, bool])
@pytest.mark.optimized
def test_round_trip(dtype):
    x = frames(6, 2, dtype=dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        x[:4, 0, -1] = [np.nan, -0.0, np.inf, jnp.finfo(dtype).smallest_subnormal]
        x.view(f"u{x.itemsize}")[0, 0, -1] |= 3  # A payload in the NaN.
    packed = pack_on_device(x, PACKING, 2)
    assert packed.data.shape == (6, 2, 9 + 2 * x.itemsize)
    assert not np.any(packed.misfit_column)
    assert_same_bits(packed.unpack(), x)
    assert_same_bits(jax.jit(lambda p: p.unpack())(packed), x)
    on_host = pack(x, PACKING, 2)
    assert not np.any(on_host.misfit_column)
    assert_same_bits([on_host.data, on_host.unpack()], [packed.data, x])


def test_the_bytes_are_those_of_the_format():
    x = np.array([0, 0, 1, 1, 0, 1, 0, 0, 0, 0, 1, 1, 1.5], np.float32)
    packing = Concat(Repeat(2, Concat(OneHot(3), Bits(3))), Raw(1))
    assert pack(x, packing, 0).data.tolist() == [3, 0, 0b101, 0b110, 0, 0, 0xC0, 0x3F]
    assert from_json(packing.to_json()) == packing


@pytest.mark.parametrize("width", [255, 256, 700])
def test_wide_one_hot(width):
    x = np.eye(width + 1, width, dtype=np.float32)
    assert_same_bits(pack_on_device(x, OneHot(), 1).unpack(), x)


@pytest.mark.parametrize("value", [0.5, 2, -1, -0.0, np.nan, 1e-45, 1 + 2**-23])
@pytest.mark.optimized
def test_every_column_refuses_what_it_would_lose(value):
    x = np.where(np.eye(39, WIDTH, dtype=bool), np.float32(value), np.float32(0))
    packed = pack_on_device(x, PACKING, 1)
    for column in (packed.misfit_column, pack(x, PACKING, 1).misfit_column):
        assert np.array_equal(column, np.arange(39) + 1)
    assert_same_bits(packed.misfit_value, np.full(39, value, np.float32))


def test_two_hot_is_refused():
    assert pack_on_device(np.array([0, 1, 0, 1.0], np.float32), OneHot(), 0).misfit_column == 2


@pytest.mark.parametrize("how", ["numpy", "jax", "packed", "packed numpy", "in scan"])
def test_every_way_in_gives_the_batches_of_an_unpacked_buffer(how, path):
    relabel = stitcher.Hindsight(same_frame)
    segments = [dataclasses.replace(segment(t), goal=frames(5, 2, seed=99)) for t in (0, 5, 10, 15)]
    expected = draw(filled(*segments, relabel=relabel))
    with filled(relabel=relabel, pack=PACKING, path=path) as buffer:
        prepare = {
            "numpy": lambda s: s,
            "jax": jax.device_put,
            "packed": jax.jit(buffer.pack),
            "packed numpy": lambda s: jax.device_get(buffer.pack(s)),
            "in scan": lambda s: jax.lax.scan(lambda c, row: (c, buffer.pack(row)), 0, s)[1],
        }[how]
        for raw in segments:
            buffer.add(prepare(raw))
        buffer.wait()
        assert_same_bits(draw(buffer), expected)
        assert_same_bits(np.asarray(buffer.episodes[0].goal), segments[0].goal[:, 0])


@pytest.mark.parametrize("jit", [True, False])
def test_batches_can_stay_packed_until_the_update(jit):
    relabel = stitcher.Hindsight(same_frame, jit=jit)
    first, second = (filled(segment(), relabel=relabel, pack=PACKING) for _ in range(2))
    packed = first.sample((3, 8), unpack=False)
    for tree in (packed.obs, packed.next_obs, packed.goal):
        assert [(x.shape, x.dtype) for x in jax.tree.leaves(tree)] == [((3, 8, 17), np.uint8)]
    expected = second.sample((3, 8))
    assert_same_bits(first.unpack(packed), expected)
    assert_same_bits(jax.lax.map(first.unpack, packed), expected)
    assert_same_bits(first.unpack(expected), expected)


def test_packing_by_key_covers_a_goal_of_that_key():
    base = segment()
    obs = {"map": base.obs, "time": base.action}
    relabel = stitcher.Hindsight(same_frame, achieved="map")
    added = dataclasses.replace(base, obs=obs, final_obs=obs, goal=base.final_obs)
    batch = filled(added, relabel=relabel, pack={"map": PACKING}).sample(4, unpack=False)
    assert [x.shape for x in jax.tree.leaves([batch.obs, batch.goal])] == [(4, 17), (4,), (4, 17)]


def test_axes_of_size_one_everywhere():
    added = jax.tree.map(lambda x: x[:, :, None], segment())
    buffer = filled(pack=PACKING)
    buffer.add(buffer.pack(added))
    buffer.wait()
    assert_same_bits(np.asarray(buffer.episodes[1].obs), added.obs[:, 1])


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_64_bit_leaves_are_packed_exactly(dtype):
    added = segment(dtype=dtype)
    buffer = filled(added, pack=PACKING)
    assert_same_bits(np.asarray(buffer.episodes[0].obs), added.obs[:, 0])
    batch = draw(buffer)
    expected = added.obs[batch.index[:, 0], batch.index[:, 1]]
    assert_same_bits(batch.obs, expected.astype(jax.dtypes.canonicalize_dtype(dtype)))


@pytest.mark.parametrize("prepare", [lambda s: s, jax.device_put])
@pytest.mark.parametrize("field", ["obs", "final_obs"])
def test_a_misfit_stops_the_buffer_until_truncate(prepare, field, tmp_path):
    bad = segment(5)
    getattr(bad, field)[4, 1, 20] = 0.25
    unfinished = dataclasses.replace(segment(), terminated=np.arange(10).reshape(5, 2) == 4)
    buffer = filled(unfinished, pack=PACKING, path=tmp_path)
    buffer.add(prepare(bad))
    for call in (buffer.flush, buffer.wait, buffer.checkpoint, lambda: buffer.add(segment(10))):
        with pytest.raises(stitcher.PackingError, match=r"0\.25 in column 20.*truncate") as caught:
            call()
        error = caught.value
        assert (error.segment, error.leaf, error.column, error.value) == (1, field, 20, 0.25)
        assert (error.step, error.lane) == (4, 1)
    assert len(stitcher.open(tmp_path)) == 1
    assert set(draw(buffer).action) == {0, 1, 2, 3}

    buffer.truncate()
    buffer.add(segment(15))
    buffer.close()
    assert [np.asarray(e.action).tolist() for e in buffer.episodes if e.lane == 1] == [
        [0, 1, 2, 3, 4],
        [15, 16, 17, 18, 19],
    ]


def test_a_misfit_is_never_dropped_in_silence(tmp_path):
    bad = segment(5)
    bad.obs[0, 0, 0] = 3
    buffer = filled(segment(), pack=PACKING)
    buffer.add(bad)
    with pytest.raises(stitcher.PackingError, match="dropped"):
        buffer.truncate()
    buffer.add(bad)
    buffer.save(tmp_path)
    assert len(stitcher.open(tmp_path)) == 2
    with pytest.raises(stitcher.PackingError):
        buffer.close()


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 1), (0, 255)])
@pytest.mark.optimized
def test_uint8_keeps_its_error_bound(low, high):
    packing = Uint8(low=low, high=high)
    pixels = np.random.default_rng(0).uniform(low, high, (5, 2, 30, 30, 3)).astype(np.float32)
    pixels[:, :, 0, 0, :2] = low, high
    buffer = filled(dataclasses.replace(counting(0, 5), obs=pixels, final_obs=None), pack=packing)
    batch = draw(buffer, 64)
    error = np.abs(batch.obs - pixels[batch.index[:, 0], batch.index[:, 1]]).max()
    assert 0.9 * packing.error_bound < error <= packing.error_bound * 1.001
    time, lane, _ = batch.index[0]
    assert_same_bits(batch.obs[0], buffer.episodes[lane].obs[time])
    assert (~batch.has_next).any()
    assert not batch.next_obs[~batch.has_next].any()


@pytest.mark.optimized
def test_uint8_refuses_values_outside_its_range():
    x = np.array([[1.001], [-0.001], [np.nan], [np.inf], [1], [0]], np.float32)
    for run in (pack, pack_on_device):
        assert run(x, Uint8(), 1).misfit_column.tolist() == [1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Bits(0), "width must be an integer of at least 1"),
        (lambda: Concat(Bits(), Raw(2)), "parts with a width"),
        (lambda: Uint8(low=1, high=1), "low < high"),
        (lambda: filled(segment(), pack=Bits(40)), "41 columns, but its packing covers 40"),
        (lambda: filled(segment(), pack={"map": Bits()}), r"obs\['map'\], which is not"),
        (lambda: filled(counting(0, 5), pack=Uint8()), "real floats, not int32"),
        (lambda: filled(filled(pack=Bits()).pack(segment()), pack=PACKING), "not packed by this"),
        (lambda: stitcher.craftax.packing("Craftax-Pixels-v1"), "Uint8"),
    ],
)
def test_packings_that_cannot_work_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


class Renamed(Raw):
    pass


class InvertedParts(Concat):
    """A store would call it a plain `Concat`, and give other values."""

    def encode(self, words, dtype):
        return super().encode(~words, dtype)

    def decode(self, data, width, dtype):
        return ~super().decode(data, width, dtype)


class Halves(Concat):
    def __init__(self):
        super().__init__(Raw(20), Raw(20))


@pytest.mark.parametrize(
    "packing", [Renamed(), InvertedParts(Raw(40)), Concat(Repeat(2, Renamed(20)))], ids=repr
)
def test_a_subclass_never_reaches_a_store(tmp_path, packing):
    with pytest.raises(TypeError, match=r"(Renamed|InvertedParts) is a subclass of a packing"):
        filled(pack=packing, path=tmp_path / "store")
    with pytest.raises(TypeError, match="is a subclass of a packing"):
        filled(counting(0, 5), pack=packing).save(tmp_path / "store")
    assert not list(tmp_path.iterdir())


def test_a_subclass_that_only_chooses_parts_is_stored_as_those(tmp_path):
    filled(counting(0, 5), pack=Halves(), path=tmp_path).close()
    assert check_counting(stitcher.open(tmp_path)) == 10
