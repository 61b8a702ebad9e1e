"""Chunks that come from the page cache are those that TensorStore reads, and damage still shows."""

import tempfile
from pathlib import Path

import pytest

import stitcher
from helpers import FUTURE, ROOT, assert_same_bits, check_counting_batch, counting, draw, filled
from stitcher_storage import page_cache, range_reads
from stitcher_storage.shard import Part


@pytest.fixture
def store():
    """On a real disk, since the tests' usual folder may be a tmpfs."""
    (ROOT / ".cache").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / ".cache") as folder:
        filled(counting(0, 300, lanes=70), capacity=20_000, path=folder).close()
        if not page_cache.is_available(Path(folder, "zarr.json")):
            pytest.skip("needs a file system that can read without waiting")
        for file in Path(folder).rglob("c.*"):
            file.read_bytes()
        yield Path(folder)


@pytest.fixture
def slow_chunks(monkeypatch):
    """The chunks of `obs` in each read that is left to TensorStore."""
    counts, read = [], range_reads.read_parts

    def spy(folder, chunks, wanted):
        counts.extend(len(x) for key, x in wanted.items() if key.startswith("steps/obs/"))
        return read(folder, chunks, wanted)

    monkeypatch.setattr(range_reads, "read_parts", spy)
    return counts


def batch_of(store, size=512):
    return draw(stitcher.Sampler(store, relabel=FUTURE), size)


@pytest.mark.parametrize("gap", [0, 512])
def test_both_ways_give_the_same_batch(store, slow_chunks, monkeypatch, gap):
    monkeypatch.setattr(page_cache, "_GAP_ENTRIES", gap)
    batch = batch_of(store)
    quick = sum(slow_chunks)
    monkeypatch.setattr(page_cache, "is_available", lambda file: False)
    assert_same_bits(batch_of(store), batch)
    assert quick < sum(slow_chunks) / 10
    check_counting_batch(batch)


def test_only_what_is_not_cached_goes_to_tensorstore(store, slow_chunks, monkeypatch):
    """The kernel decides what stays cached, so here every third chunk is made to miss."""
    read = page_cache.CacheReader.read

    def with_misses(self, key, entries):
        stamp, frames = read(self, key, entries)
        return Part(stamp, [x if i % 3 else b"" for i, x in zip(entries, frames, strict=True)])

    with monkeypatch.context() as patch:
        patch.setattr(page_cache, "is_available", lambda file: False)
        expected, all_chunks = batch_of(store), sum(slow_chunks)
    slow_chunks.clear()
    monkeypatch.setattr(page_cache.CacheReader, "read", with_misses)
    assert_same_bits(batch_of(store), expected)
    assert 0.2 < sum(slow_chunks) / all_chunks < 0.5


@pytest.mark.parametrize("seen_before", [False, True])
@pytest.mark.parametrize("damage", ["chunk", "index", "shorter", "gone"])
def test_a_damaged_file_is_named(store, damage, seen_before):
    if seen_before:
        batch_of(store, 20_000)
    path = store / "steps/obs/c.3.0.0"
    data = bytearray(path.read_bytes())
    data[{"chunk": 40, "index": -20}.get(damage, 0)] ^= 0x55
    path.unlink() if damage == "gone" else path.write_bytes(
        data[: -9 if damage == "shorter" else None]
    )
    with pytest.raises(stitcher.DamagedStore, match=r"steps/obs/c\.3\.0\.0 is"):
        batch_of(store, 20_000)
