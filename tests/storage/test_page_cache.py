"""Chunks that come from the page cache are those that TensorStore reads, and damage still shows."""

import gc
import pickle
import tempfile
from pathlib import Path

import psutil
import pytest

import stitcher
from helpers import FUTURE, ROOT, assert_same_bits, check_counting_batch, counting, draw, filled
from stitcher_storage import kernel, page_cache, range_reads
from stitcher_storage.files import ShardFiles


@pytest.fixture(params=["lz4", "zstd"])
def store(request):
    """On a real disk, since the tests' usual folder may be a tmpfs."""
    (ROOT / ".cache").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / ".cache") as folder:
        filled(
            counting(0, 300, lanes=70), capacity=20_000, path=folder, codec=request.param
        ).close()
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
    return draw(stitcher.Sampler(store, relabel=FUTURE, seed=0), size)


def test_both_ways_give_the_same_batch(store, slow_chunks, monkeypatch):
    batch = batch_of(store)
    quick = sum(slow_chunks)
    monkeypatch.setattr(page_cache, "is_available", lambda file: False)
    assert_same_bits(batch_of(store), batch)
    assert quick < sum(slow_chunks) / 10
    check_counting_batch(batch)


def test_only_what_is_not_cached_goes_to_tensorstore(store, slow_chunks, monkeypatch):
    """Linux decides what stays cached, so here every third chunk is made to miss."""
    fetch = kernel.fetch

    def with_misses(files, shards, entries):
        frames = fetch(files, shards, entries)
        return [x if i % 3 else b"" for i, x in zip(entries, frames, strict=True)]

    with monkeypatch.context() as patch:
        patch.setattr(page_cache, "is_available", lambda file: False)
        expected, all_chunks = batch_of(store), sum(slow_chunks)
    slow_chunks.clear()
    monkeypatch.setattr(kernel, "fetch", with_misses)
    assert_same_bits(batch_of(store), expected)
    assert 0.2 < sum(slow_chunks) / all_chunks < 0.5


@pytest.mark.parametrize("store", ["lz4"], indirect=True)
def test_the_kernel_alone_reads_files_that_have_been_checked_and_leaves_none_open(
    store, monkeypatch
):
    sampler, process = stitcher.Sampler(store, relabel=FUTURE, seed=0), psutil.Process()
    draw(sampler, 20_000)
    monkeypatch.setattr(ShardFiles, "read", None)
    check_counting_batch(draw(sampler))
    assert not [file for file in process.open_files() if file.path.startswith(str(store))]
    monkeypatch.undo()
    copy = pickle.loads(pickle.dumps(sampler))
    expected = draw(sampler)
    del sampler  # With it goes all that the kernel was pointed at.
    gc.collect()
    assert_same_bits(draw(copy), expected)


@pytest.mark.parametrize("seen_before", [False, True])
@pytest.mark.parametrize("damage", ["chunk", "index", "stamp", "shorter", "gone"])
def test_a_damaged_file_is_named(store, damage, seen_before):
    sampler = stitcher.Sampler(store, relabel=FUTURE, seed=0)
    if seen_before:
        draw(sampler, 20_000)
    path = store / "steps/obs/c.3.0.0"
    data = bytearray(path.read_bytes())
    if damage == "gone":
        path.unlink()
    elif damage == "shorter":
        path.write_bytes(data[:-9])
    else:
        data[{"chunk": 40, "index": -20, "stamp": data.rindex(b"stitcher") - 9}[damage]] ^= 0x55
        path.write_bytes(data)
    if seen_before and damage in ("index", "shorter"):  # It still has the index from before.
        check_counting_batch(draw(sampler, 20_000))
        sampler = stitcher.Sampler(store, relabel=FUTURE, seed=0)
    with pytest.raises(stitcher.DamagedStore, match=r"steps/obs/c\.3\.0\.0 is"):
        draw(sampler, 20_000)
