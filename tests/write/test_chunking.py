"""Which codec and chunks a store gets, and that every way to draw gives the same rows from each."""

import dataclasses

import numpy as np
import pytest

import stitcher
from helpers import FUTURE, assert_same_bits, check_counting, counting, draw, filled
from stitcher.cli import main
from stitcher.packing import Bits, Concat, OneHot, Patched, Raw, Repeat

STEPS, LANES = 256, 4


def of_frames(frames):
    time = np.broadcast_to(np.arange(len(frames), dtype=np.int32)[:, None], frames.shape[:2])
    return stitcher.Segment(frames, time % 7, np.float32(time == 9), time % 100 == 99)


def sprite_on_a_background():
    frames = np.tile(
        np.random.default_rng(0).integers(0, 9, (21, 21), np.uint8), (STEPS, LANES, 1, 1)
    )
    frames = frames.repeat(4, 2).repeat(4, 3)
    for t in range(STEPS):
        frames[t, :, t % 80 : t % 80 + 4, 30:34] = 255
    return frames


def dice():
    """No row resembles another, but few values occur, which only zstd can use."""
    return np.random.default_rng(0).integers(0, 6, (STEPS, LANES, 500), np.uint8)


def floats():
    return np.random.default_rng(0).normal(size=(STEPS, LANES, 40)).astype(np.float32)


def stored(frames, first=8, **options):
    pieces = np.split(frames, [first])
    with filled(*map(of_frames, pieces), capacity=10**5, **options) as buffer:
        return buffer


def chunks_of(episodes, name="steps/obs"):
    array = episodes.to_zarr()[name]
    return array.compressors[0].to_dict()["name"].replace("blosc", "lz4"), array.chunks[0]


@pytest.mark.parametrize("first", [1, 8])
@pytest.mark.parametrize(
    ("make", "expected"),
    [(sprite_on_a_background, ("lz4", 16)), (dice, ("zstd", 32)), (floats, ("lz4", 32))],
)
def test_the_first_rows_decide(make, first, expected):
    buffer = stored(make(), first, codec="auto")
    assert chunks_of(buffer.episodes) == expected
    assert chunks_of(buffer.episodes, "steps/action")[0] == "lz4"
    usual = stored(make(), codec="zstd", chunk_steps=2 if make is sprite_on_a_background else 32)
    assert buffer.stats().stored_bytes <= 1.15 * usual.stats().stored_bytes


def test_a_codec_that_is_asked_for_holds_for_all_that_batches_read():
    assert chunks_of(stored(dice(), codec="lz4").episodes)[0] == "lz4"
    for codec in ("lz4", "zstd"):
        buffer = filled(counting(0, 99), relabel=FUTURE, codec=codec)
        for name in ("steps/obs", "steps/reward", "final/obs", "remaps"):
            assert chunks_of(buffer.episodes, name)[0] == codec
    small, fast = (stored(sprite_on_a_background(), codec=x).stats() for x in ("zstd", "lz4"))
    assert small.stored_bytes < fast.stored_bytes
    with pytest.raises(ValueError, match=r"codec.*'gzip'"):
        filled(codec="gzip")


@pytest.mark.parametrize(
    "form", [{}, {"n_step": 3}, {"stack": 4}, {"window": 6}, {"window": "episode"}], ids=str
)
def test_the_codec_changes_no_batch(tmp_path, form):
    segment = counting(0, 203, lanes=5)  # Nearly every value is an outlier of these bits.
    options = {"relabel": FUTURE, "capacity": 600, "pack": Patched(Bits(), 2)}
    with pytest.warns(UserWarning, match="too many outliers"):
        buffers = [
            filled(segment, codec=codec, path=path, **options)
            for codec, path in (("zstd", None), ("lz4", None), ("lz4", tmp_path))
        ]
    for _ in range(2):
        expected, *others = (draw(buffer, 128, gamma=0.5, **form) for buffer in buffers)
        assert_same_bits(others, [expected] * 2)


@pytest.mark.parametrize(("first", "later"), [("zstd", "lz4"), ("lz4", "zstd")])
def test_an_array_keeps_its_codec_for_life_and_a_copy_may_change_it(tmp_path, first, later):
    path = tmp_path / "store"
    filled(counting(0, 50), path=path, codec=first).close()
    filled(counting(50, 300), path=path, codec=later, resume=True).close()
    for name, flags, codec in (("same", [], first), ("other", ["--codec", later], later)):
        assert main(["copy", str(path), str(tmp_path / name), "--quiet", *flags]) == 0
        assert chunks_of(stitcher.open(tmp_path / name))[0] == codec
    assert chunks_of(stitcher.open(path))[0] == first
    assert check_counting(stitcher.open(path)) == 600


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: Patched(x, 4)])
def test_a_store_keeps_the_wide_packing_that_craftax_had(tmp_path, wrap):
    wide = Concat(Repeat(99, Concat(OneHot(37), OneHot(5), Bits(41))), Raw(51))
    narrow = stitcher.craftax.packing("Craftax-Symbolic-v1")
    assert [x.nbytes(8268, np.dtype("f4")) for x in (wide, narrow)] == [996, 447]
    frames = np.zeros((40, 1, 8268), np.float32)
    frames[:, 0, 42:82] = np.tri(40)  # The later ones have more mobs than the narrow packing takes.
    early, late = (of_frames(x) for x in np.split(frames, 2))
    with filled(early, pack=wrap(wide), path=tmp_path) as buffer:
        token = buffer.checkpoint()
    for where in ({"load": tmp_path}, {"path": tmp_path}):
        with filled(pack=wrap(narrow), resume=token, **where) as buffer:
            buffer.add(buffer.pack(dataclasses.replace(late, terminated=late.action == 6)))
            buffer.truncate()
            assert_same_bits(np.concatenate([e.obs for e in buffer.episodes]), frames[:, 0])
    with pytest.raises(ValueError, match="written with the packing"):
        filled(pack=Raw(), resume=True, path=tmp_path)
