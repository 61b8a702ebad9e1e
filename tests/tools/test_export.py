"""Exports, read back by xarray and Minari themselves."""

import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import minari
import numpy as np
import pytest
import xarray as xr

import stitcher
from helpers import assert_same_bits, counting, filled, lane
from stitcher import export
from stitcher.export import _exporting
from stitcher.packing import Bits


def as_zarr(episodes, folder):
    return xr.open_zarr(export.to_zarr(episodes, folder / "out", progress=False), chunks=None)


def as_minari(episodes, folder, **options):
    path = export.to_minari(episodes, "out-v0", root=folder, progress=False, **options)
    return minari.MinariDataset(path / "data")


@pytest.fixture(params=["zarr", "minari"])
def write(request):
    """Exports to `folder / "out-v0"`."""
    if request.param == "zarr":
        return lambda eps, folder, **kw: export.to_zarr(eps, folder / "out-v0", **kw)
    return lambda eps, folder, **kw: export.to_minari(eps, "out-v0", root=folder, **kw)


@pytest.fixture(params=[2, 2**16], ids=["pieces", "whole"])
def _pieces(request, monkeypatch):
    monkeypatch.setattr(_exporting, "PIECE_ROWS", request.param)


def half_evicted(path=None):
    """Episodes of 5 steps, of which the first two have lost their heads."""
    segment = counting(0, 20, width=3)
    segment = replace(segment, goal=segment.action + 100, extras={"cost": segment.action + 200})
    buffer = filled(segment, capacity=24, path=path)
    buffer.close()
    assert buffer.episodes[0].evicted
    return buffer.episodes


def of_leaves(obs, **fields):
    """One episode of 3 rows. The leaves are `[3, 1, ...]`."""
    done = np.array([[False], [False], [True]])
    fields = {"action": done, "reward": np.zeros((3, 1), np.float32)} | fields
    return filled(stitcher.Segment(obs, terminated=done, final_obs=obs, **fields)).episodes


def rows(value, dtype=np.int32):
    return (value + np.arange(3))[:, None].astype(dtype)


@pytest.mark.usefixtures("_pieces")
def test_xarray_reads_chosen_episodes_in_the_order_given(tmp_path, path):
    episodes = half_evicted(path)
    chosen = [(stitcher.open(path) if path else episodes)[i] for i in (4, 1, 2)]
    data = as_zarr(chosen, tmp_path)
    assert data.sizes["step"] == sum(map(len, chosen))
    for position, episode in enumerate(chosen):
        record = data.isel(episode=position)
        for name in ("id", "lane", "start", "length", "evicted", "terminated", "truncated"):
            assert record[name] == getattr(episode, name)
        steps = record.isel(step=slice(int(record.offset), int(record.offset + record.length)))
        time = episode.start + np.arange(episode.length, dtype=np.int32)
        obs = np.repeat(1000 * time[:, None] + episode.lane, 3, axis=1)
        got = [steps[name].values for name in ("obs", "final_obs", "action", "goal", "extras.cost")]
        assert_same_bits(got, [obs, -obs[-1] - 1, time, time + 100, time + 200])
        assert (steps.reward == episode.lane).all()
        assert np.array_equal(steps.t, time % 5)
        assert (steps.episode_index == position).all()
        assert record.has_final


@pytest.mark.usefixtures("_pieces")
def test_minari_reads_chosen_episodes_in_the_order_given(tmp_path):
    chosen = [half_evicted()[i] for i in (4, 1, 2)]
    dataset = as_minari(chosen, tmp_path)
    assert (dataset.total_episodes, dataset.total_steps) == (3, sum(map(len, chosen)))
    records = dataset.storage.get_episode_metadata(range(3))
    for episode, got, record in zip(chosen, dataset, records, strict=True):
        time = episode.start + np.arange(episode.length, dtype=np.int32)
        obs = np.repeat(1000 * time[:, None] + episode.lane, 3, axis=1)
        assert_same_bits(got.observations, np.concatenate([obs, -obs[-1:] - 1]))
        assert_same_bits(got.actions, time)
        assert got.rewards.tolist() == [episode.lane] * len(time)
        assert np.array_equal(got.terminations, time % 5 == 4)
        assert not got.truncations.any()
        assert got.infos["goal"].tolist() == [*(time + 100), time[-1] + 100]
        assert got.infos["extras"]["cost"].tolist() == [0, *(time + 200)]
        assert (record["source_id"], record["evicted"]) == (episode.id, episode.evicted)
        assert record["total_steps"] == episode.length
        assert got.observations[0] in dataset.observation_space


@pytest.mark.usefixtures("_pieces")
def test_a_reset_never_stands_in_for_a_missing_final_observation(tmp_path):
    segment = lane([1, 2, 3, 10, 20, 21, 22, 30], terminated=[2], truncated=[3, 6])
    episodes = filled(segment).episodes[:]
    data = as_zarr(episodes, tmp_path)
    assert data.obs.values.tolist() == [1, 2, 3, 10, 20, 21, 22]
    assert data.has_final.values.tolist() == [False] * 3
    assert data.final_obs.values.tolist() == [0] * 3

    dataset = as_minari(episodes, tmp_path)
    dead, cut = dataset
    assert (dead.observations.tolist(), dead.terminations.tolist()) == ([1, 2, 3, 0], [0, 0, 1])
    assert (cut.observations.tolist(), cut.truncations.tolist()) == ([20, 21, 22], [0, 1])
    assert (cut.actions.tolist(), dataset.total_steps) == ([200, 210], 5)
    assert [r["has_final"] for r in dataset.storage.get_episode_metadata([0, 1])] == [False, True]
    with pytest.raises(ValueError, match="no transition"):
        as_minari(episodes[1:2], tmp_path / "none")


def test_a_whole_store_is_exported_with_its_running_episodes(tmp_path, path):
    with filled(lane([1, 2, 10, 11, 12], terminated=[1]), path=path) as buffer:
        pass
    episodes = stitcher.open(path) if path else buffer.episodes
    data = as_zarr(episodes, tmp_path)
    assert data.obs.values.tolist() == [1, 2, 10, 11, 12]
    assert data.action.values.tolist() == [10, 20, 100, 110, 120]
    assert (data.truncated.values.tolist(), data.id.values.tolist()) == ([False, True], [0, 1])
    _, cut = as_minari(episodes, tmp_path)
    assert (cut.observations.tolist(), cut.truncations.tolist()) == ([10, 11, 12], [0, 1])
    assert as_zarr(episodes[:], tmp_path / "chosen").obs.values.tolist() == [1, 2]
    assert as_zarr(filled(lane([7, 8])).episodes, tmp_path / "only").obs.values.tolist() == [7, 8]


def test_next_step_resets_give_their_row_as_the_final_observation(tmp_path):
    episodes = filled(lane([1, 2, 3, 10], truncated=[1]), autoreset="next_step").episodes[:]
    data, (got,) = as_zarr(episodes, tmp_path), as_minari(episodes, tmp_path)
    assert (data.obs.values.tolist(), data.final_obs.values.tolist()) == ([1, 2], [3])
    assert (got.observations.tolist(), got.truncations.tolist()) == ([1, 2, 3], [0, 1])


def test_packed_leaves_are_unpacked_and_images_lose_nothing(tmp_path):
    rng = np.random.default_rng(0)
    obs = {
        "bits": rng.integers(0, 2, (3, 1, 20)).astype(np.float32),
        "image": rng.integers(0, 256, (3, 1, 32, 32, 3), np.uint8),
    }
    done = rows(0) == 2
    segment = stitcher.Segment(obs, rows(0), rows(0), done, final_obs=obs)
    episodes = filled(segment, pack={"bits": Bits(20)}).episodes
    data, (got,) = as_zarr(episodes, tmp_path), as_minari(episodes, tmp_path)
    for key, value in obs.items():
        assert_same_bits(data[f"obs.{key}"].values, value[:, 0])
        assert_same_bits(got.observations[key], value[[0, 1, 2, 2], 0])


class Pair(NamedTuple):
    left: object
    right: object


def test_odd_keys_and_trees_keep_every_leaf_apart(tmp_path):
    keys = ["a/b", "a_b", "A_b", "", ".", "../up", "nul\0", "é", "zarr.json", "x" * 300]
    obs = {key: rows(10 * i) for i, key in enumerate(keys)}
    action = Pair([rows(1), None, (rows(2),)], {7: rows(3)})
    episodes = of_leaves(obs, action=action)
    data = as_zarr(episodes, tmp_path)
    by_label = {x.attrs["leaf"]: x.values[0] for x in data.values() if "leaf" in x.attrs}
    assert [by_label[f"obs[{key!r}]"] for key in keys] == list(range(0, 100, 10))
    assert [by_label[f"final_obs[{key!r}]"] for key in keys] == list(range(2, 100, 10))
    assert data["action.right.7"].values.tolist() == [3, 4, 5]

    (got,) = as_minari(episodes, tmp_path)
    assert sorted(x[0] for x in got.observations.values()) == list(range(0, 100, 10))
    assert (got.observations["a_b"][0], got.observations["é"][0]) == (10, 70)
    first = jax.tree.map(lambda x: x[0], got.actions)
    assert first == {"left": (1, {}, (2,)), "right": {"7": 3}}
    assert {p.name for p in tmp_path.iterdir()} == {"out", "out-v0"}


def test_every_dtype_keeps_its_values(tmp_path):
    kept = {str(np.dtype(t)): rows(0, t) for t in (bool, np.uint8, np.int8, np.float16)}
    kept |= {"int64": rows(2**62, np.int64), "uint64": rows(0, np.uint64) + np.uint64(2**63)}
    kept |= {"float64": np.array([[np.nan], [-np.inf], [1 + 2**-50]])}
    odd = {"bfloat16": rows(0.5, jnp.bfloat16), "float8": rows(0.5, jnp.float8_e5m2)}
    key = jax.random.split(jax.random.key(0), (3, 1))
    extras = {"complex": rows(1j, np.complex64)}
    episodes = of_leaves(kept | odd | {"key": key}, extras=extras)
    expected = kept | {name: x.astype(np.float32) for name, x in odd.items()}
    expected["key"] = np.asarray(jax.random.key_data(key))

    data, (got,) = as_zarr(episodes, tmp_path), as_minari(episodes, tmp_path)
    for name, value in expected.items():
        assert_same_bits(data[f"obs.{name}"].values, value[:, 0])
        assert_same_bits(got.observations[name], value[[0, 1, 2, 2], 0])
    assert data["obs.bfloat16"].attrs["source_dtype"] == "bfloat16"
    assert_same_bits(data["extras.complex"].values, extras["complex"][:, 0])
    assert_same_bits(got.infos["extras"]["complex"][1:], extras["complex"][:, 0])
    with pytest.raises(ValueError, match=r"cannot hold complex64\. Use to_zarr"):
        as_minari(of_leaves(extras), tmp_path / "complex")


def test_minari_finds_the_dataset_and_its_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gym.make("CartPole-v1")
    episodes = of_leaves(np.zeros((3, 1, 4), np.float32), action=rows(0) % 2)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    name, metadata = "lab/cartpole/random-v3", {"author": "A lab", "description": "Three steps"}
    export.to_minari(episodes, name, env_spec=env.spec, metadata=metadata, **spaces)
    dataset = minari.load_dataset(name)
    assert dataset.action_space == gym.spaces.Discrete(2)
    assert dataset.recover_environment().spec.id == "CartPole-v1"
    assert minari.list_local_datasets()[name]["author"] == ["A lab"]
    assert minari.namespace.list_local_namespaces() == ["lab", "lab/cartpole"]
    with pytest.raises(ValueError, match=r"action_space has the shapes \(4,\), but .* \(\)"):
        export.to_minari(episodes, "other-v0", action_space=env.observation_space)


@pytest.mark.parametrize("name", ["plain", "../up-v0", "/root-v0", "ab//cd/e-v0", "a b-v0"])
def test_a_bad_dataset_id_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="namespace/name-v0"):
        export.to_minari(of_leaves(rows(0)), name, root=tmp_path / "root")
    assert not list(tmp_path.iterdir())


def test_bad_input_is_refused_before_anything_is_written(tmp_path, write):
    episodes = of_leaves({"a": rows(0)})
    with pytest.raises(ValueError, match="no episodes"):
        write([], tmp_path)
    with pytest.raises(TypeError, match="not a generator"):
        write((episode for episode in episodes), tmp_path)
    with pytest.raises(TypeError, match=r"episodes\[0\] is a int"):
        write([0], tmp_path)
    with pytest.raises(ValueError, match=r"obs\['a'\] is int8\[\] in episodes\[1\], but int32"):
        write([*episodes, *of_leaves({"a": rows(0, np.int8)})], tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_relative_path_works(tmp_path, write, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert write(of_leaves(rows(0)), Path("new/folder")).samefile(tmp_path / "new/folder/out-v0")


def test_nothing_is_overwritten(tmp_path, write):
    (tmp_path / "out-v0").mkdir()
    (tmp_path / "out-v0/mine").write_text("kept")
    with pytest.raises(FileExistsError, match="out-v0 already exists"):
        write(of_leaves(rows(0)), tmp_path)
    assert [p.name for p in tmp_path.rglob("*")] == ["out-v0", "mine"]


def test_a_failed_export_leaves_nothing(tmp_path, write):
    with filled(counting(0, 10), capacity=40, path=tmp_path / "store") as buffer:
        buffer.flush()
        stale = stitcher.open(tmp_path / "store")
        buffer.add(counting(10, 200))
    with pytest.raises(stitcher.Evicted):
        write([*buffer.episodes[:2], *stale], tmp_path)
    assert [p.name for p in tmp_path.iterdir()] == ["store"]


def test_the_result_appears_only_when_complete_and_yields_to_a_rival(tmp_path):
    def race():
        with _exporting.staged(tmp_path / "out") as folder:
            (folder / "half").touch()
            (tmp_path / "out").write_text("rival")

    with pytest.raises(FileExistsError):
        race()
    assert [p.read_text() for p in tmp_path.iterdir()] == ["rival"]


def test_progress_counts_every_step(tmp_path, write, capsys):
    episodes = filled(lane([1, 2, 3, 4], terminated=[1], truncated=[3])).episodes
    write(episodes, tmp_path / "quiet", progress=False)
    assert capsys.readouterr().err == ""
    write(episodes, tmp_path)
    assert "4/4" in capsys.readouterr().err


@pytest.mark.parametrize("length", [256, 2], ids=["one long episode", "a list of short ones"])
@pytest.mark.long
def test_memory_is_bounded(tmp_path, write, length, monkeypatch):
    monkeypatch.setattr(_exporting, "PIECE_BYTES", 2**19)
    write(of_leaves(rows(0)), tmp_path / "imports")
    episodes = list(filled(counting(0, 256, lanes=1, length=length, width=2**14)).episodes)
    tracemalloc.start()
    try:
        write(episodes, tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * 2**20  # The rows are 16 MiB, and the short episodes' final frames 8 MiB.


def test_a_missing_minari_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    monkeypatch.delitem(sys.modules, "stitcher.export._to_minari", raising=False)
    monkeypatch.delattr(export, "_to_minari", raising=False)
    with pytest.raises(ImportError, match=r'pip install "\.\[minari\]"'):
        export.to_minari([], "out-v0")


@pytest.mark.usefixtures("_pieces")
def test_rewards_with_a_shape_or_a_tree(tmp_path):
    each = np.stack([rows(0, np.float32), rows(10, np.float32), rows(20, np.float32)], axis=-1)
    (episode,) = as_minari(of_leaves(rows(0), reward=each), tmp_path).iterate_episodes()
    assert_same_bits(episode.rewards, each[:, 0])

    tree = of_leaves(rows(0), reward={"each": each, "team": rows(7)})
    data = as_zarr(tree, tmp_path)
    assert_same_bits(data["reward.each"].values, each[:, 0])
    assert_same_bits(data["reward.team"].values, rows(7)[:, 0])
    with pytest.raises(
        ValueError, match=r"a tree: reward\['each'\], reward\['team'\]. Use to_zarr"
    ):
        as_minari(tree, tmp_path / "other")
    assert not (tmp_path / "other").exists()
