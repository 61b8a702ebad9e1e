"""Columns of the table, from any leaf and from the parts of a reward."""

import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import stitcher
from helpers import counting, filled, with_masks
from stitcher.packing import Bits

SWEEP = "stitcher._src.inspect.sweep"


def rollout(steps=90, lanes=35, *, final=True, ends=0.1):
    rng = np.random.default_rng(0)

    def obs():
        bits = rng.random((steps, lanes, 24)) < 0.02
        wide = rng.integers(0, 99, (steps, lanes, 20), np.int32)
        return {"bits": bits, "wide": wide, "x": rng.integers(0, 99, (steps, lanes), np.int32)}

    terminated, truncated = rng.random((2, steps, lanes)) < ends / 2
    action, reward = rng.integers(0, 9, (2, steps, lanes)).astype(np.float32)
    return stitcher.Segment(obs(), action, reward, terminated, truncated, obs() if final else None)


COLUMNS = {
    "any": lambda e: e.states["bits"][:, 3].any(),
    "states": lambda e: e.states["x"].sum() + 1000 * len(e.states["x"]),
    "rows": lambda e: np.sum(e.obs["x"] * e.action[:].astype(int)),
    "final": lambda e: -1 if e.final_obs is None else int(e.final_obs["x"]),
    "wide": lambda e: e.states["wide"][-1, 7],
    "row": lambda e: e[-1].action + e[:2].reward.max(),
    "text": lambda e: f"{e.id} {e.lane} {e.start} {e.evicted} {e.truncated}",
}


@pytest.mark.filterwarnings("ignore:Episodes outlive")
@pytest.mark.parametrize(
    ("autoreset", "final", "limits"),
    [
        ("same_step", True, {}),
        ("same_step", True, {"_BLOCK_BYTES": 400, "_LARGEST_EPISODE": 50}),
        ("same_step", False, {"_BLOCK_ROWS": 50}),
        ("next_step", False, {"_BLOCK_BYTES": 1000}),
    ],
)
def test_a_column_is_its_function_of_each_episode(monkeypatch, autoreset, final, limits):
    for name, limit in limits.items():
        monkeypatch.setattr(f"{SWEEP}.{name}", limit)
    segment, options = rollout(60, final=final), {"pack": {"bits": Bits()}, "capacity": 35 * 32}
    episodes = filled(segment, autoreset=autoreset, **options).episodes
    table = episodes.table(COLUMNS)
    assert table["evicted"].any()
    np.testing.assert_array_equal(table["return"], episodes.table()["return"])
    for name, function in COLUMNS.items():
        assert table[name].tolist() == [function(episode) for episode in episodes], name
    assert (table["any"].dtype, table["wide"].dtype) == (bool, np.int32)


def test_what_the_last_action_unlocks_counts(tmp_path):
    segment = with_masks([set(), set(), {1}], [set(), {0}, {0}], [set(), {1}, {1}])
    with filled(segment, path=tmp_path / "run") as buffer:
        pass
    columns = {"made": lambda e: e.states["mask"][:, 1].any()}
    for episodes in (buffer.episodes, buffer.episodes[:], stitcher.open(tmp_path)):
        assert [e.id for e in episodes[episodes.table(columns=columns)["made"]]] == [0, 2]
        assert episodes.to_pandas(columns=columns)["made"].tolist() == [True, False, True]
    assert buffer.episodes[0].states["mask"][:, 1].tolist() == [False, False, True]


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_whole_episodes_may_lack_a_final_observation(autoreset):
    buffer, obs = filled(autoreset=autoreset), np.array([1, 2], np.int32)
    for final in (None, np.int32(10), None, np.int32(20)):
        buffer.add_episode(stitcher.Segment(obs, None, obs, obs < 0, final_obs=final))
    table = buffer.episodes.table({"sum": lambda e: e.states.sum()})
    assert table["sum"].tolist() == [3, 13, 3, 23]


def test_derived_and_planned_leaves_give_columns(tmp_path):
    segment = rollout(40, 2)
    filled(segment, path=tmp_path, pack={"wide": "auto"}).close()
    episodes = stitcher.open(tmp_path, derive={"twice": lambda obs: 2 * obs["wide"][:, 0]})
    table = episodes.table({"twice": lambda e: e.states["twice"].sum(), **COLUMNS})
    ends = table["start"] + table["length"] - 1, table["lane"]
    assert table["wide"].tolist() == segment.final_obs["wide"][*ends, 7].tolist()
    sums = [e.obs["wide"][:, 0].sum() + e.final_obs["wide"][0] for e in episodes]
    assert table["twice"].tolist() == [2 * x for x in sums]


@pytest.mark.parametrize(("rows", "most"), [(2**18, 1), (2**13, 1.3)])
def test_only_the_leaves_in_use_are_decoded_and_about_once(monkeypatch, decoded, rows, most):
    monkeypatch.setattr(f"{SWEEP}._BLOCK_ROWS", rows)
    segment = rollout(512, 64, ends=0.05)
    segment.terminated[-1] = True
    episodes = filled(segment, chunk_steps=32).episodes
    decoded.clear()  # The writer reads some final observations too.
    columns = {"a": lambda e: e.states["wide"][0, 0], "b": lambda e: e.obs["wide"][-1, 0]}
    episodes.table(columns | {"c": lambda e: e.final_obs["wide"][0] * e.reward[0]})
    chunks = {  # Those in the store.
        ("float32", (), "time"): 512 * 64 // 256,
        ("int32", (20,), "time"): 512 * 64 // 32,
    }
    found = Counter()
    for read in decoded:
        found[read.layout.dtype, read.layout.row_shape, read.layout.dims[0]] += read.chunks
    finals = found.pop(("int32", (20,), "ending"))
    assert len(episodes) // 16 <= finals <= most * (len(episodes) // 16 + 1)
    assert found.keys() == chunks.keys()
    assert all(chunks[key] <= found[key] <= most * chunks[key] for key in chunks)


def test_memory_does_not_grow_with_the_leaf(monkeypatch):
    monkeypatch.setattr(f"{SWEEP}._BLOCK_BYTES", 2**18)
    segment = counting(0, 1000, width=2000, length=10)
    episodes = filled(segment).episodes
    tracemalloc.start()
    table = episodes.table({"last": lambda e: e.obs[-1, 0]})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert table["last"].tolist() == (1000 * (table["start"] + 9) + table["lane"]).tolist()
    assert peak < segment.obs.nbytes / 8


@pytest.mark.slow
def test_many_short_episodes_are_read_in_a_few_calls(decoded):
    episodes = filled(counting(0, 2000, lanes=250), capacity=10**6).episodes
    table = episodes.table({"final": lambda e: e.states[-1, 0]})
    assert len(episodes) == 100_000
    assert np.array_equal(table["final"], -1 - 1000 * (table["start"] + 4) - table["lane"])
    assert 0 < len(decoded) < 20


def test_a_function_cannot_change_what_the_next_one_reads():
    def spoil(episode):
        episode.obs[:][:] = np.asarray(episode.obs)[:] = -5
        return 0

    table = filled(counting(0, 5)).episodes.table({"a": spoil, "b": lambda e: e.obs[1, 0]})
    assert table["b"].tolist() == [1000, 1001]


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        ({"length": len}, ValueError, "'length' is kept for a built-in"),
        ({"return.task": len}, ValueError, "built-in"),
        ({"x": lambda e: e.obs[:, 0]}, ValueError, r"\['x'\] gave shape \(5,\) for episode 0"),
        ({"x": lambda e: e.final_obs}, ValueError, r"gave shape \(40,\)"),
        ({"x": lambda e: e.goal}, ValueError, "gave a NoneType"),
        ({"x": lambda e: e.lane or "none"}, ValueError, "strings for some"),
        ({"x": lambda e: 1 / (1 - e.lane)}, ZeroDivisionError, r"columns\['x'\], for episode 1"),
        ({"x": "obs"}, TypeError, "a name and a function"),
        (["obs"], TypeError, "dict of functions"),
    ],
)
def test_mistakes_are_named(columns, error, message):
    with pytest.raises(error, match=message):
        filled(counting(0, 5)).episodes.table(columns)


def with_rewards(reward):
    segment = counting(0, 10)
    return filled(replace(segment, reward=reward(segment.action.astype(np.float32)))).episodes


def test_each_part_of_a_reward_has_a_return():
    episodes = with_rewards(lambda t: {"task": t, "team": np.stack([t > 6, t < 1], axis=-1)})
    expected = {
        "return": [11, 11, 38, 38],
        "return.task": [10, 10, 35, 35],
        "return.team[0]": [0, 0, 3, 3],
        "return.team[1]": [1, 1, 0, 0],
    }
    for table in (episodes.table(), episodes[:].table({"returns": len})):
        assert {name: table[name].tolist() for name in list(table)[7:11]} == expected
    mixed = (episodes[2:3] + with_rewards(lambda t: t)[:1]).table()
    assert mixed["return"].tolist() == [38, 10]
    np.testing.assert_array_equal(mixed["return.task"], [35, np.nan])


def test_a_reward_of_many_parts_has_its_sum_alone():
    episodes = with_rewards(lambda t: np.repeat(t[..., None], 100, axis=-1))
    table = episodes.table({"last": lambda e: e.reward[:, 99].sum()})
    assert list(table)[7:] == ["return", "last"]
    assert table["return"].tolist() == (100 * table["last"]).tolist() == [1000, 1000, 3500, 3500]
