"""The table with a row for each step."""

import dataclasses

import jax
import numpy as np
import pytest

import stitcher
from helpers import counting, filled, lane


def walk(start, stop, lanes=2):
    """`counting`, with a frame beside its observation."""
    segment = counting(start, stop, lanes=lanes, width=2)

    def obs(x):
        return {"arm": {"position": x}, "eye": np.zeros((*x.shape[:2], 32, 32), np.uint8)}

    return dataclasses.replace(segment, obs=obs(segment.obs), final_obs=obs(segment.final_obs))


def check(episodes):
    """Each row names its own time and lane."""
    table = episodes.table(steps=["obs.arm.position", "action"])
    rows = [
        (i, x.id, x.lane, t, x.start + t) for i, x in enumerate(episodes) for t in range(len(x))
    ]
    names = "episode", "id", "lane", "step", "action"
    assert list(zip(*(table[name].tolist() for name in names), strict=True)) == rows != []
    assert np.array_equal(table["obs.arm.position[1]"], 1000 * table["action"] + table["lane"])
    assert np.array_equal(table["terminated"], table["action"] % 5 == 4)
    assert not table["truncated"].any()
    return table


def test_rows_follow_the_episodes_of_a_store_or_a_selection(path):
    with filled(walk(0, 203), capacity=256, path=path) as buffer:
        buffer.flush()
        episodes = stitcher.open(path) if path else buffer.episodes
        assert episodes[0].evicted
        check(episodes)
        check(episodes[[7, 2, 7]])
        assert check(episodes[:2] + episodes.running)["running"].sum() == 6


def test_a_folder_with_uneven_lanes(tmp_path):
    filled(walk(0, 10), path=tmp_path / "even").close()
    with filled(path=tmp_path / "uneven") as buffer:
        for steps, number in ((17, 2), (5, 0)):
            column = jax.tree.map(lambda x, n=number: x[:, n : n + 1], walk(0, steps, 3))
            buffer.add(column, lanes=[number])
    assert check(stitcher.open(tmp_path))["store"].tolist() == ["even"] * 20 + ["uneven"] * 20


@pytest.mark.parametrize("steps", [True, ["obs.arm", "next_obs.arm", "action"]])
def test_no_frame_is_decoded(decoded, steps):
    episodes = filled(walk(0, 200)).episodes
    decoded.clear()
    frame = episodes.to_pandas(steps=steps)
    assert len(frame) == 400
    assert "obs.arm.position[0]" in frame
    assert 0 < max(read.layout.row_bytes for read in decoded) <= 8


@pytest.mark.parametrize("name", ["obs.arm", "obs.arm.position", "obs['arm']['position']"])
def test_names_are_those_of_only(name):
    buffer = filled(walk(0, 5))
    assert buffer.sample(1, only=[name], to="numpy").obs["eye"] is None
    assert list(buffer.episodes.table(steps=name))[6:] == [f"obs.arm.position[{i}]" for i in (0, 1)]


def test_next_obs_ends_with_the_final_state_or_nan():
    episodes = filled(lane([1, 2, 3, 4], terminated=[1], final={1: 9})).episodes
    table = (episodes[:] + episodes.running).table({"n": len}, steps="next_obs")
    np.testing.assert_equal(table["next_obs"], [2, 9, 4, np.nan])
    assert table["n"].tolist() == [2] * 4


def test_an_empty_selection_has_the_same_columns():
    episodes = filled(walk(0, 5)).episodes
    some, none = (x.to_pandas(steps=True) for x in (episodes[:1], episodes[:0]))
    assert (len(none), dict(none.dtypes)) == (0, dict(some.dtypes))
    assert (episodes[:] + episodes.running).table()["running"].tolist() == [False, False]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"steps": ["position"]}, ValueError, "no leaf. The leaves are obs.arm.position, obs.eye"),
        ({"steps": ["obs"]}, ValueError, "obs.eye, a frame of 1,024 numbers.*obs.arm.position"),
        ({"steps": 3}, TypeError, "names of leaves"),
        ({"steps": True, "columns": {"reward": len}}, ValueError, "another name"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        filled(walk(0, 5)).episodes.table(**options)


def test_stores_with_other_shapes_are_refused():
    a, b = (filled(counting(0, 5, width=width)).episodes[:] for width in (1, 2))
    assert len((a + b).table(steps="action")["action"]) == 20
    with pytest.raises(ValueError, match="leaves that they share"):
        (a + b).table(steps="obs")
