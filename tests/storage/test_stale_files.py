"""Any mixture of old, new and foreign files gives the right rows or an error.

Each such file is intact, so no checksum shows it. `rsync`, gcsfuse and NFS make these mixtures.
"""

import contextlib
import dataclasses
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import stitcher
from helpers import FUTURE, ROOT, check_counting, check_counting_batch, counting, draw, filled
from stitcher_storage import Directory, locate, open_arrays, page_cache

OPTIONS = {"capacity": 64, "relabel": FUTURE}


def other(start, stop):
    """Steps of the same form, which `check_counting` rejects."""
    segment = counting(start, stop, length=3)
    changes = {x: getattr(segment, x) + 7 for x in ("obs", "action", "reward", "final_obs")}
    return dataclasses.replace(segment, **changes)


def add_each(buffer, steps, *times):
    for start, stop in zip(times, times[1:], strict=False):  # noqa: RUF007
        buffer.add(steps(start, stop))
        buffer.flush()


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A store, and every version of each file: its own, a sibling's and a stranger's."""
    root, versions, write = tmp_path_factory.mktemp("history"), {}, Directory.write

    def record(self, files):
        for key, file in files.items():
            versions.setdefault(key, {})[file] = self.name
        write(self, files)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Directory, "write", record)
        with filled(path=root / "store", **OPTIONS) as buffer:
            add_each(buffer, counting, 0, 7, 20)
            token = buffer.checkpoint()
            add_each(buffer, other, 20, 27, 60)  # A future that is abandoned.
        with filled(path=root / "store", resume=token, **OPTIONS) as buffer:
            add_each(buffer, counting, 20, 23, 35)
        shutil.copytree(root / "store", root / "sibling")
        with filled(path=root / "sibling", resume=True, **OPTIONS) as buffer:
            add_each(buffer, other, 35, 47, 55)
        with filled(path=root / "store", resume=True, **OPTIONS) as buffer:
            add_each(buffer, counting, 35, 41, 50)
        with filled(path=root / "stranger", **OPTIONS) as buffer:
            add_each(buffer, other, 0, 30, 50)
    return root / "store", versions


@pytest.fixture(params=["page cache", "tensorstore"])
def store(request, history, monkeypatch):
    """A copy of that store, on a real disk since the page cache cannot be asked on a tmpfs."""
    (ROOT / ".cache").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / ".cache") as folder:
        path = shutil.copytree(history[0], Path(folder, "store"))
        if request.param == "tensorstore":
            monkeypatch.setattr(page_cache, "is_available", lambda file: False)
        elif not page_cache.is_available(path / "zarr.json"):
            pytest.skip("needs a file system that can read without waiting")
        yield path


@contextlib.contextmanager
def put(store, files):
    """Replaces files for a while, by renaming as the tools do."""

    def replace(key, file):
        (store / "new").write_bytes(file)
        (store / "new").replace(store / key)

    originals = {key: (store / key).read_bytes() for key in files}
    for key, file in files.items():
        replace(key, file)
    yield
    for key, file in originals.items():
        replace(key, file)


def read_all(arrays):
    """Each block of each array, or `None` where it is refused. A gather and a range must agree."""
    blocks = {}
    for name, array in arrays.items():
        size = array.layout.shard_rows
        for block in array.layout.blocks(array.start, array.stop):
            start, stop = max(block * size, array.start), min((block + 1) * size, array.stop)
            try:
                rows = array.read_range(start, stop)
            except (stitcher.DamagedStore, stitcher.Evicted):
                rows = None
                with pytest.raises((stitcher.DamagedStore, stitcher.Evicted)):
                    array.read(np.arange(start, stop))
            else:
                assert np.array_equal(array.read(np.arange(start, stop)), rows[:, 0])
            blocks[name, block] = None if rows is None else rows.tobytes()
    return blocks


def arrays_of(store):
    folder = locate(store)
    return open_arrays(folder, folder.commit())


def live_shards(store):
    return [
        f"{name}/{key}"
        for name, array in arrays_of(store).items()
        for key in array.layout.keys(array.layout.blocks(array.start, array.stop))
    ]


@pytest.mark.long
def test_each_version_of_each_shard_in_turn(store, history):
    check_counting(stitcher.open(store))
    old_reader = arrays_of(store)
    expected, outcomes = read_all(old_reader), []
    assert None not in expected.values()
    for key in live_shards(store):
        for file, owner in history[1][key].items():
            with put(store, {key: file}):
                found = read_all(arrays_of(store))
                assert read_all(old_reader) == found  # What it has cached makes no difference.
                assert all(rows in (None, expected[where]) for where, rows in found.items())
                report = stitcher.verify(store, progress=False)
                assert report.ok or list(report.damaged_files) == [store / key]
                assert not report.ok or found == expected
                assert not report.ok or owner != "stranger"
                outcomes.append(report.ok)
    assert outcomes.count(False) > 50
    assert outcomes.count(True) >= len(live_shards(store))


def test_a_shard_under_another_name(store):
    obs = store / "steps/obs"
    for source, key in [(obs / "c.1.0.0", "c.2.0.0"), (store / "steps/action/c.2.0", "c.2.0.0")]:
        with put(store, {f"steps/obs/{key}": source.read_bytes()}):
            assert read_all(arrays_of(store))["steps/obs", 2] is None


def test_each_version_of_the_commit_in_turn(store, history, tmp_path):
    """An older commit shows the store as it was then. Another store's shows what both have."""
    gave_rows = 0
    for file in history[1]["zarr.json"]:
        with put(store, {"zarr.json": file}), contextlib.suppress(stitcher.DamagedStore):
            for episode in stitcher.open(store):
                with contextlib.suppress(stitcher.DamagedStore, stitcher.Evicted):
                    gave_rows += check_counting([episode])
    assert gave_rows > 100


def test_a_writer_goes_on_from_the_newer_of_the_two_commits(history, tmp_path):
    store = shutil.copytree(history[0], tmp_path / "store")
    older = [file for file, owner in history[1]["zarr.json"].items() if owner == "store"][-4]
    (store / "zarr.json").write_bytes(older)
    with filled(path=store, resume=True, **OPTIONS) as buffer:
        assert check_counting(buffer.episodes) == buffer.stats().steps
        assert buffer.stats().added_steps == 100


def test_random_mixtures_never_reach_a_batch_or_a_resumed_run(store, history, tmp_path):
    choose, errors = random.Random(0), 0
    for i in range(12):
        keys = choose.sample(live_shards(store), 1 + i % 3)
        with put(store, {key: choose.choice(list(history[1][key])) for key in keys}):
            copy = shutil.copytree(store, tmp_path / str(i))
            for open_it in (
                lambda: stitcher.Sampler(store, relabel=FUTURE),
                lambda: filled(load=store, **OPTIONS),
                lambda: filled(counting(50, 55), path=copy, resume=True, **OPTIONS),  # noqa: B023
            ):
                try:
                    check_counting_batch(draw(open_it()))
                except stitcher.DamagedStore:
                    errors += 1
    assert 6 < errors < 36


def test_the_error_says_that_a_file_may_be_behind(store, history):
    key = "steps/obs/c.2.0.0"
    with (
        put(store, {key: next(iter(history[1][key]))}),
        pytest.raises(stitcher.DamagedStore, match=r"c\.2\.0\.0 .* older than the commit"),
    ):
        draw(stitcher.Sampler(store))
