"""Damage raises an error that names the file. It never gives zeros, or another step's frame."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import stitcher
from helpers import FUTURE, check_counting, counting, filled
from stitcher_storage import FORMAT_VERSION, Layout, decoding, locate
from stitcher_storage.commit import NAMESPACE, checksum
from stitcher_storage.folder import COPY

OPTIONS = {"capacity": 400, "relabel": FUTURE}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template")
    filled(counting(0, 203), path=path, **OPTIONS).close()
    return path


@pytest.fixture
def store(template, tmp_path):
    return shutil.copytree(template, tmp_path / "store")


def unreadable(path, file):
    """The episodes that raise. All others must be right."""
    episodes, ids = stitcher.open(path), []
    for i in range(len(episodes)):
        try:
            episode = episodes[i]
            np.asarray(episode.remaps)
            check_counting([episode])
        except stitcher.DamagedStore as error:
            assert str(file) in str(error)  # noqa: PT017
            ids.append(i)
    return ids


def flip(file, position=20):
    data = bytearray(file.read_bytes())
    data[position] ^= 1 << position % 8
    file.write_bytes(data)


DAMAGE = {
    "flipped in a chunk": flip,
    "flipped in the index": lambda file: flip(file, -9),
    "shortened": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "emptied": lambda file: file.write_bytes(b""),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "deleted": lambda file: file.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "name",
    [
        "steps/obs/c.3.0.0",
        "steps/reward/c.12.0",
        "final/obs/c.0.0",
        "remaps/c.0.0.0",
        "episodes/c.0.0",
    ],
)
@pytest.mark.long
def test_verify_lists_exactly_the_episodes_that_raise(store, name, damage):
    DAMAGE[damage](store / name)
    report = stitcher.verify(store, progress=False)
    assert not report.ok
    assert list(report.damaged_files) == [store / name]
    assert report.damaged_episodes == unreadable(store, store / name) != []


def test_verify_knows_that_next_step_episodes_need_one_more_row(tmp_path):
    segment = dataclasses.replace(counting(0, 60, length=16), final_obs=None)
    filled(segment, path=tmp_path, capacity=200, autoreset="next_step").close()
    (tmp_path / "steps/obs/c.1.0.0").unlink()  # Steps 16 to 31.
    assert stitcher.verify(tmp_path, progress=False).damaged_episodes == [0, 1, 2, 3]


def test_an_intact_store_verifies_with_a_progress_bar(store, capsys):
    assert stitcher.verify(store) == stitcher.Report([], {})
    assert "100%" in capsys.readouterr().err


def test_no_flipped_bit_of_a_shard_gives_a_wrong_value(tmp_path):
    filled(counting(0, 16, lanes=1, length=16), path=tmp_path, capacity=16).close()
    file, episode = tmp_path / "steps/obs/c.0.0.0", stitcher.open(tmp_path)[0]
    intact, expected, caught = file.read_bytes(), np.asarray(episode.obs), 0
    for position in range(len(intact)):
        for bit in range(8):
            file.write_bytes(
                intact[:position] + bytes([intact[position] ^ 1 << bit]) + intact[position + 1 :]
            )
            try:
                assert np.array_equal(np.asarray(episode.obs), expected)
            except stitcher.DamagedStore:
                caught += 1
    assert caught > 7 * len(intact)


@pytest.mark.parametrize("damage", DAMAGE)
def test_sampling_names_the_file_and_the_steps(store, damage):
    DAMAGE[damage](store / "steps/obs/c.3.0.0")
    with (
        filled(path=store, resume=True, **OPTIONS) as buffer,
        pytest.raises(stitcher.DamagedStore, match=r"obs/c\.3\.0\.0 is .* steps 48 to 63"),
    ):
        buffer.sample(4096)


def test_an_older_version_of_a_shard_is_damage(tmp_path):
    with filled(counting(0, 20), path=tmp_path) as buffer:
        buffer.flush()
        file = tmp_path / "steps/obs/c.0.0.0"
        old = file.read_bytes()
        buffer.add(counting(20, 100))
    file.write_bytes(old)
    with pytest.raises(stitcher.DamagedStore, match="is damaged"):
        np.asarray(stitcher.open(tmp_path)[-1].obs)


def test_all_zero_data_is_not_missing_data(tmp_path):
    zeros = np.zeros((40, 2, 40), np.int32)
    filled(dataclasses.replace(counting(0, 40), obs=zeros), path=tmp_path, capacity=80).close()
    assert stitcher.verify(tmp_path, progress=False).ok
    assert np.array_equal(stitcher.open(tmp_path)[0].obs, zeros[:5, 0])


def test_no_flipped_bit_of_the_commit_changes_the_store(store):
    files, commit = (store / "zarr.json", store / COPY), locate(store).commit()
    intact = files[0].read_bytes()
    for position in range(intact.index(b'"attributes"'), len(intact), 7):
        flip(files[0], position)
        assert locate(store).commit() == commit
        flip(files[1], position)
        with pytest.raises(stitcher.DamagedStore, match=r"zarr\.json"):
            stitcher.open(store)
        for file in files:
            file.write_bytes(intact)


@pytest.mark.parametrize("key", ["zarr.json", COPY])
@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda file: file.write_bytes(b"")])
def test_one_damaged_copy_of_the_commit_costs_nothing_and_is_mended(store, key, damage):
    damage(store / key)
    report = stitcher.verify(store, progress=False)
    assert (report.damaged_episodes, list(report.damaged_files)) == ([], [store / key])
    assert check_counting(stitcher.open(store)) == 400
    with pytest.raises(FileExistsError, match="already holds a store"):
        filled(path=store, **OPTIONS)
    with filled(path=store, resume=True, **OPTIONS) as buffer:
        assert buffer.stats().added_steps == 406
    assert stitcher.verify(store, progress=False).ok


def test_damaged_array_metadata_is_reported_and_mended(store):
    file = store / "steps/obs/zarr.json"
    file.write_text(file.read_text().replace("int32", "int64"))
    report = stitcher.verify(store, progress=False)
    assert (report.damaged_episodes, list(report.damaged_files)) == ([], [file])
    assert check_counting(stitcher.open(store)) == 400
    filled(path=store, resume=True, **OPTIONS).close()
    assert stitcher.verify(store, progress=False).ok


def rewrite(store, keys, value):
    """Changes the commit record and seals it again, as another writer could."""
    document = json.loads((store / "zarr.json").read_text())
    node = sealed = document["attributes"][NAMESPACE]
    for key in keys[:-1]:
        node = node[key]
    node[keys[-1]] = value(node) if callable(value) else value
    sealed["crc32"] = checksum(sealed["commit"])
    (store / "zarr.json").write_text(json.dumps(document))


OBS = ("commit", "arrays", "steps/obs")
LEAF = ("commit", "attributes", "schema", "fields", "obs", "leaves", 0)


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        ((*OBS, "stop"), 10**30),
        ((*OBS, "stop"), 2**47),
        ((*OBS, "start"), -1),
        (("commit", "arrays", "episodes", "stop"), 2**40),
        ((*OBS, "layout", "row_shape"), [10**6, 10**6]),
        ((*OBS, "layout", "lanes"), 10**12),
        ((*OBS, "layout", "shard_rows"), 2**50),
        ((*OBS, "layout", "chunk_rows"), 0),
        ((*OBS, "layout", "dtype"), "object"),
        (("commit", "arrays", "../outside"), lambda arrays: arrays["steps/obs"]),
        ((*LEAF, "shape"), [10**15]),
        ((*LEAF, "dtype"), "O"),
        ((*LEAF, "array"), "../../x"),
        ((*LEAF, "packing"), {"kind": "Bits", "width": 10**15}),
        ((*LEAF, "packing"), {"kind": "eval"}),
        (("commit", "attributes", "schema", "lanes"), 10**12),
        (("commit", "attributes", "state", "running", "start"), [10**9, 0]),
    ],
)
def test_absurd_metadata_is_refused_and_left_alone(store, keys, value):
    rewrite(store, keys, value)
    before = (store / "zarr.json").read_bytes()
    for attempt in (stitcher.open, lambda path: filled(path=path, resume=True, **OPTIONS)):
        with pytest.raises(stitcher.DamagedStore, match=r"zarr\.json"):
            attempt(store)
    assert (store / "zarr.json").read_bytes() == before


def test_a_newer_format_is_refused(store):
    rewrite(store, ["format"], FORMAT_VERSION + 1)
    for attempt in (stitcher.open, lambda path: filled(path=path, resume=True, **OPTIONS)):
        with pytest.raises(ValueError, match=rf"format version {FORMAT_VERSION + 1}.*Upgrade"):
            attempt(store)


@pytest.mark.parametrize(
    "odd", [b"", decoding.zero_frame(63), decoding.zero_frame(65), b"not zstd"]
)
def test_one_odd_frame_cannot_shift_the_rows_after_it(odd):
    layout = Layout.for_lanes("uint8", (64,), 1, max_rows=1)
    with pytest.raises(stitcher.DamagedStore):
        decoding.decode(layout, [decoding.zero_frame(64), odd, decoding.zero_frame(64)])
