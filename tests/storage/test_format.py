"""The store is plain Zarr v3, and the same in RAM and on disk."""

import gc
import re
import threading
import time
import weakref
from functools import partial

import numpy as np
import pytest
import zarr
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from stores import writing

from helpers import FUTURE, assert_same_bits, counting, draw, filled, run_python
from stitcher_storage import (
    Commit,
    Directory,
    Layout,
    Store,
    open_arrays,
    parallel,
    range_reads,
)


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
def test_stock_readers_need_nothing_of_ours(tmp_path, codec):
    options = {"relabel": FUTURE, "capacity": 2500, "codec": codec}
    filled(counting(0, 43, lanes=19), path=tmp_path, **options).close()
    code = """
import sys, warnings
import numpy as np, tensorstore as ts, xarray, zarr
warnings.simplefilter("error")
root = zarr.open_group(sys.argv[1], mode="r")
data = {}
for name, node in root.members(max_depth=None):
    if isinstance(node, zarr.Array):
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{sys.argv[1]}/{name}/"}}
        data[name] = node[:]
        assert np.array_equal(ts.open(spec).result().read().result(), data[name])
time, lane = np.mgrid[:43, :19]
assert root["steps/obs"].metadata.dimension_names == ("time", "lane", "obs_0")
assert np.array_equal(data["steps/obs"][..., 7], 1000 * time + lane)
steps = xarray.open_zarr(sys.argv[1], group="steps", consolidated=False, chunks=None)
assert np.array_equal(steps["obs"], data["steps/obs"]) and np.array_equal(steps["action"], time)
attributes = root.attrs["episode_stitcher"]["commit"]["attributes"]
for row in data["episodes"]:
    e = dict(zip(attributes["episode_columns"], row))
    last = data["steps/obs"][e["stop"] - 1, e["lane"]]
    assert np.array_equal(data["final/obs"][e["final_stop"] - 1], -last - 1)
    remaps = data["remaps"][e["remap_stop"] - 5 : e["remap_stop"]]
    goals = np.arange(5)[:, None] + np.ascontiguousarray(remaps).view("<i4")[..., 0]
    assert (goals > np.arange(5)[:, None]).all() and (goals <= 5).all()
assert not any(name.startswith(("stitcher", "jax")) for name in sys.modules)
print(len(data["episodes"]), *sorted(data))
"""
    arrays = "episodes final/obs remaps steps/action steps/obs steps/reward"
    assert run_python(code, tmp_path) == f"{8 * 19} {arrays}\n"


def test_ram_and_disk_hold_the_same_bytes_but_for_the_stamps(tmp_path):
    options = {"capacity": 400, "relabel": FUTURE}
    in_ram = filled(counting(0, 301), **options)
    in_ram.save(tmp_path / "saved")
    with filled(path=tmp_path / "written", **options) as on_disk:
        for start in range(0, 301, 7):
            on_disk.add(counting(start, start + 7))
            on_disk.flush()
    stamp = re.compile(rb".{36}stitcher", re.DOTALL)
    saved, written = (
        {x.relative_to(root): stamp.split(x.read_bytes()) for x in root.glob("steps/*/c.*")}
        for root in (tmp_path / "saved", tmp_path / "written")
    )
    assert saved == written != {}
    shards = sum(file.stat().st_size for file in (tmp_path / "written").rglob("c.*"))
    assert on_disk.stats().stored_bytes == pytest.approx(shards, rel=0.01)
    groups = in_ram.episodes.to_zarr(), on_disk.episodes.to_zarr()
    assert_same_bits(*(group["steps/obs"][101:] for group in groups))


@settings(max_examples=60)
@given(
    lanes=st.integers(1, 7),
    chunk=st.tuples(st.sampled_from([1, 2, 4]), st.integers(1, 3)),
    chunks_per_shard=st.tuples(st.sampled_from([1, 2, 4]), st.integers(1, 3)),
    planes=st.booleans(),
    codec=st.sampled_from(["lz4", "zstd"]),
    on_disk=st.booleans(),
    steps=st.lists(
        st.tuples(st.integers(1, 11), st.integers(0, 6), st.booleans()), min_size=1, max_size=6
    ),
)
def test_arrays_of_any_geometry_agree_with_numpy(
    tmp_path_factory, lanes, chunk, chunks_per_shard, planes, codec, on_disk, steps
):
    shard = chunk[0] * chunks_per_shard[0], chunk[1] * chunks_per_shard[1]
    layout = Layout(("time", "lane"), "int16", (2, 3), lanes, *chunk, *shard, planes, codec=codec)
    directory = Directory(tmp_path_factory.mktemp("array"))
    store = writing(directory, Commit()) if on_disk else Store()
    store.create({"a": layout}, {})
    data = np.arange(66 * lanes * 6, dtype=np.int16).reshape(66, lanes, 2, 3)
    start = stop = 0
    for added, evicted, commit in steps:
        store.append({"a": np.array_split(data[stop : stop + added], 2)})
        stop += added
        start = min(start + evicted, stop - 1)
        store.evict({"a": start})
        if commit:
            store.commit({})
            store = writing(directory, directory.commit()) if on_disk else store
        rows, columns = np.random.default_rng(stop).integers((start, 0), (stop, lanes), (30, 2)).T
        read = store.arrays["a"].read(rows, columns, where=rows % 3 > 0)
        assert_same_bits(read, data[rows, columns] * (rows % 3 > 0)[:, None, None])
        for outside in (start - 1, stop):
            with pytest.raises(IndexError):
                store.arrays["a"].read(np.array([outside]))
    store.commit({})
    if not on_disk:
        store.save(directory)
    reader = open_arrays(directory, directory.commit())["a"]
    assert_same_bits(reader.read_range(start, stop), data[start:stop])
    assert_same_bits(zarr.open_array(directory.path / "a", mode="r")[start:], data[start:stop])


@pytest.mark.parametrize(("codec", "batched"), [("lz4", True), ("zstd", True), ("zstd", False)])
@pytest.mark.parametrize("chunk", [(1, 1), (4, 1), (2, 3)])
@pytest.mark.parametrize(("cores", "most"), [(1, 2**24), (3, 2**24), (64, 2**24), (2, 1000)])
def test_work_may_be_cut_into_any_parts(tmp_path, monkeypatch, codec, batched, chunk, cores, most):
    monkeypatch.setattr(parallel, "cores", lambda: cores)
    monkeypatch.setattr(parallel, "_THREADS_BYTES", 1)
    monkeypatch.setattr(parallel, "_MOST_PART_BYTES", most)
    monkeypatch.setattr(range_reads, "_CACHE_BYTES", most)
    monkeypatch.setattr(range_reads, "_GAP_BYTES", 10 * cores)
    if not batched:  # As where zstandard is built on the system's zstd.
        monkeypatch.setattr(zstandard, "backend_features", set())
    rng, store = np.random.default_rng(0), Store()
    data = rng.integers(0, 256, (44, 11, 100), np.uint8)  # Noise grows when it is compressed.
    store.create(
        {"a": Layout(("time", "lane"), "uint8", (100,), 11, *chunk, 8, 6, codec=codec)}, {}
    )
    for pieces in np.split(data[:23], [3, 4, 17]), np.split(data[23:], [1]):
        store.append({"a": pieces})
    rows, lanes = rng.integers(0, (44, 11), (200, 2)).T
    assert_same_bits(store.arrays["a"].read(rows, lanes), data[rows, lanes])
    store.commit({})
    store.save(Directory(tmp_path))
    assert_same_bits(zarr.open_array(tmp_path / "a", mode="r")[:], data)
    reader = open_arrays(Directory(tmp_path), Directory(tmp_path).commit())["a"]
    assert_same_bits(reader.read(rows, lanes), data[rows, lanes])


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failed_job_frees_what_the_others_read_with_no_garbage_collector(failing):
    """Draws fail all the time on disk, where rows are evicted under them."""
    both, read = threading.Barrier(2), []

    def job(i):
        rows = np.zeros(10)
        read.append(weakref.ref(rows))
        both.wait(60)
        if i == failing:
            raise IndexError("evicted")
        return rows

    gc.disable()
    try:
        with pytest.raises(IndexError, match="evicted"):
            parallel.run_all([partial(job, 0), partial(job, 1)], nbytes=2**30)
        deadline = time.monotonic() + 10  # The helper lets go of its job a little later.
        while any(ref() is not None for ref in read) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert [ref() for ref in read] == [None, None]
    finally:
        gc.enable()


def test_a_read_too_large_for_one_pass(monkeypatch):
    monkeypatch.setattr("stitcher_storage.parallel._MOST_PART_BYTES", 20_000)
    batch = draw(filled(counting(0, 300), codec="zstd"))
    assert np.array_equal(batch.obs[:, -1], batch.index[:, 0] * 1000 + batch.index[:, 1])


def test_wide_steps_are_split_by_lanes():
    layout = Layout.for_lanes("float32", (130, 110, 3), 4096, max_rows=64)
    assert layout.shards_across == 11
    assert layout.shard_chunks * layout.chunk_bytes <= 2**26
