"""Stores of every format open and resume, whole. Reading one never changes it."""

import json
import shutil

import numpy as np
import pytest
import zarr

import stitcher
from fixtures import format_v1, format_v1_goal_set, format_v2, format_v3
from helpers import assert_same_bits, contents, draw, filled
from stitcher.cli import main
from stitcher_storage import FORMAT_VERSION, locate, open_arrays


def rows_of(path):
    """The committed rows of each array, which a stock reader must see too."""
    folder, root = locate(path), zarr.open_group(path, mode="r")
    arrays = open_arrays(folder, folder.commit()).items()
    rows = {name: x.read_range(x.start, x.stop).tobytes() for name, x in arrays}
    assert rows == {name: root[name][x.start : x.stop].tobytes() for name, x in arrays}
    return rows


@pytest.mark.parametrize("fixture", [format_v1, format_v1_goal_set, format_v2, format_v3])
def test_reading_changes_nothing(tmp_path, fixture):
    path = shutil.copytree(fixture.STORE, tmp_path / "store")
    assert stitcher.verify(path, progress=False).ok
    assert main(["info", str(path)]) == 0
    draw(stitcher.Sampler(path))
    with fixture.open_buffer(None, resume=True, load=path) as buffer:
        assert len(buffer.episodes) >= len(stitcher.open(path)) > 0
        draw(buffer)
    with pytest.raises(ValueError, match="The store was written with"):
        filled(path=path, resume=True)
    assert contents(path) == contents(fixture.STORE)


@pytest.mark.parametrize("fixture", [format_v1, format_v1_goal_set])
def test_an_upgrade_keeps_every_row_and_then_refuses_the_old_files(tmp_path, fixture):
    path = shutil.copytree(fixture.STORE, tmp_path / "store")
    before, reader = rows_of(path), stitcher.open(path)
    fixture.open_buffer(path, resume=True).close()
    sealed = zarr.open_group(path, mode="r").attrs["episode_stitcher"]
    assert sealed["format"] == FORMAT_VERSION
    assert all(rows.startswith(before[name]) for name, rows in rows_of(path).items())
    assert_same_bits(*(np.asarray(x[0].action) for x in (reader, stitcher.open(path))))
    for old in fixture.STORE.rglob("c.*"):
        file = path / old.relative_to(fixture.STORE)
        stamped = file.read_bytes()
        file.write_bytes(old.read_bytes())
        assert list(stitcher.verify(path, progress=False).damaged_files) == [file]
        file.write_bytes(stamped)


def test_format_2_opens_and_resumes(tmp_path):
    path = shutil.copytree(format_v2.STORE, tmp_path / "store")
    assert [e.id for e in stitcher.open(path)] == list(range(18, 23))
    format_v1.check(stitcher.open(path))
    assert "saved/priorities" in rows_of(path)
    with format_v2.open_buffer(path, resume=json.loads(format_v2.TOKEN.read_text())) as buffer:
        assert (buffer.stats().steps, buffer.stats().added_steps) == (40, 60)
        format_v1.check(buffer.episodes)
        assert (draw(buffer).index[:, :2] == format_v2.FAVORITE).all(-1).mean() > 0.9
        buffer.add(format_v1.steps(30, 64))
    assert stitcher.open(path)[-1].start == 54
    format_v1.check(stitcher.open(path))
    assert {x.layout.codec for x in locate(path).commit().arrays.values()} == {"zstd"}
    assert stitcher.verify(path, progress=False).ok


def test_format_3_opens_and_resumes(tmp_path):
    path = shutil.copytree(format_v3.STORE, tmp_path / "store")
    assert [e.id for e in stitcher.open(path)] == list(range(4, 9))
    format_v1.check(stitcher.open(path))
    with format_v3.open_buffer(path, resume=json.loads(format_v3.TOKEN.read_text())) as buffer:
        buffer.add(format_v3.steps(30, 37))
    format_v1.check(stitcher.open(path))
    windows = draw(buffer, window=stitcher.Window(2, start="segment", across=False))
    assert set(windows.index[:, 0]) == {18, 30}
    assert (windows.state == windows.index[:, :1]).all()


@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_format_1_opens_and_resumes(tmp_path, from_checkpoint):
    path = shutil.copytree(format_v1.STORE, tmp_path / "store")
    assert stitcher.verify(path, progress=False).ok
    episodes = stitcher.open(path)
    assert [(e.id, e.lane, e.start, e.length, e.evicted, e.terminated) for e in episodes] == [
        (4, 0, 18, 3, 4, True),
        (5, 1, 18, 9, 0, False),
        (6, 0, 21, 7, 0, True),
        (7, 0, 28, 7, 0, True),
        (8, 1, 27, 9, 0, False),
    ]
    assert np.asarray(episodes[0].remaps).tolist() == [[1, 1], [3, 2], [3, 3]]
    format_v1.check(episodes)

    token = json.loads(format_v1.TOKEN.read_text())
    if from_checkpoint:  # Format 1 kept nothing for its checkpoints.
        with pytest.warns(UserWarning, match="Up to 16 of the checkpoint's steps were evicted"):
            buffer = format_v1.open_buffer(path, resume=token)
    else:
        buffer = format_v1.open_buffer(path, resume=True)
    with buffer:
        buffer.add(format_v1.steps(30 if from_checkpoint else 39, 46))
    assert (buffer.episodes[-1].start, buffer.episodes[-1].length) == (
        (36, 9) if from_checkpoint else (39, 6)
    )
    format_v1.check(stitcher.open(path))
    batch = draw(buffer)
    assert np.array_equal(batch.obs["time"], batch.index[:, 0])
    assert (batch.goal > batch.obs["time"])[batch.relabeled].all()


def test_format_1_with_a_goal_set_and_states_opens_and_resumes(tmp_path):
    path = shutil.copytree(format_v1_goal_set.STORE, tmp_path / "store")
    assert stitcher.verify(path, progress=False).ok
    assert [(e.lane, e.start, e.length) for e in stitcher.open(path)] == [
        (1, 0, 3), (0, 0, 6), (1, 4, 6), (0, 7, 6), (1, 11, 6), (0, 14, 6),
    ]  # fmt: skip
    with format_v1_goal_set.open_buffer(path, resume=True) as buffer:
        buffer.add(format_v1_goal_set.steps(24))
    batch = draw(buffer)
    old = batch.relabeled & (batch.index[:, 0] < 18)
    goal_step = batch.obs["step"] + batch.goal_index[:, 0] - batch.index[:, 0]
    assert set(batch.goal[old].tolist()) == {0, 1, 2}
    assert np.array_equal(goal_step[old], 2 * batch.goal[old] + 2)
    assert (goal_step > batch.obs["step"])[old].all()
    windows = draw(buffer, window=stitcher.Window(2, start="segment", across=False))
    assert np.array_equal(windows.state, 100 * windows.index[:, 0] + windows.index[:, 1])
