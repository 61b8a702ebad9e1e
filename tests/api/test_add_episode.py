"""Whole episodes go in, and come out as they were."""

import dataclasses
import threading
import tracemalloc
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stitcher
from helpers import FUTURE, assert_same_bits, contents, counting, draw, filled, pairs, with_masks
from stitcher import packing
from stitcher._src.api import whole_episodes

both_resets = pytest.mark.parametrize("autoreset", ["same_step", "next_step"])


def episode(number, length, *, ending="terminated", final=True):
    """Each observation is 100 * number + step."""
    states = np.repeat(100 * number + np.arange(length + 1, dtype=np.int32)[:, None], 40, axis=1)
    last = np.arange(length) == length - 1
    return stitcher.Segment(
        obs=states[:-1],
        action=np.arange(length, dtype=np.int32),
        reward=np.full(length, number, np.float32),
        terminated=last & (ending in ("terminated", "both")),
        truncated=last & (ending in ("truncated", "both")),
        final_obs=states[-1] if final else None,
    )


KINDS = [
    {"length": length, "ending": ending, "final": final}
    for length in (1, 4)
    for ending in ("terminated", "truncated", "both", None)
    for final in (False, True)
]


def of_episodes(episodes, autoreset="same_step", **options):
    buffer = stitcher.EpisodeBuffer(100_000, autoreset=autoreset, **options)
    for x in episodes:
        buffer.add_episode(x)
    return buffer


def assert_holds(stored, episodes):
    assert len(stored) == len(episodes)
    for ours, theirs in zip(stored, episodes, strict=True):
        for name in ("obs", "action", "reward", "goal", "extras", "final_obs"):
            assert_same_bits(getattr(ours, name), getattr(theirs, name))
        assert ours.terminated == np.ravel(theirs.terminated)[-1] != ours.truncated


@both_resets
@pytest.mark.parametrize("piece_bytes", [2**24, 400])
def test_every_kind_of_ending_gives_exactly_its_transitions(autoreset, piece_bytes, monkeypatch):
    monkeypatch.setattr(whole_episodes, "_PIECE_BYTES", piece_bytes)
    episodes = [episode(i, **kind) for i, kind in enumerate(KINDS)]
    buffer = of_episodes(episodes, autoreset)
    assert_holds(buffer.episodes, episodes)

    expected = set()
    for i, kind in enumerate(KINDS):
        for step in range(kind["length"]):
            state, last = 100 * i + step, step == kind["length"] - 1
            known = not last or kind["final"]
            terminated = last and kind["ending"] in ("terminated", "both")
            if known or terminated:
                expected.add((state, step, (state + 1) * known, terminated, last > terminated))
    batch = draw(buffer)
    columns = batch.obs[:, 0], batch.index[:, 2], batch.next_obs[:, 0]
    assert set(zip(*columns, batch.terminated, batch.truncated, strict=True)) == expected
    assert len(buffer) == len(expected)


@both_resets
def test_goals_come_from_the_row_s_own_episode(autoreset):
    episodes = [episode(i, 3, final=i != 1) for i in range(3)]
    with pytest.warns(UserWarning, match="An episode has no final_obs") as caught:
        batch = draw(
            of_episodes(episodes, autoreset, relabel=dataclasses.replace(FUTURE, remaps=False))
        )
    assert caught[0].filename == __file__
    assert set(zip(batch.obs[:, 0], batch.goal[:, 0], strict=True)) == {
        (100 * i + step, 100 * i + goal)
        for i in range(3)
        for goal in range(3 if i == 1 else 4)
        for step in range(goal)
    }


@both_resets
def test_a_store_of_episodes_is_resumed_and_remembers_how_it_is_fed(autoreset, tmp_path):
    episodes = [episode(i, **kind) for i, kind in enumerate(KINDS)]
    of_episodes(episodes[:5], autoreset, path=tmp_path, pack="auto").close()
    with of_episodes(episodes[5:], autoreset, path=tmp_path, pack="auto", resume=True) as buffer:
        with pytest.raises(ValueError, match=r"fed by add_episode, so it takes no add\b.*Mixture"):
            buffer.add(counting(0, 5, lanes=1))
        assert_holds(buffer.episodes, episodes)
    assert_holds(stitcher.open(tmp_path), episodes)
    assert stitcher.verify(tmp_path, progress=False).damaged_files == {}


def test_episodes_with_no_stored_goals_are_loaded_and_resumed_with_any(tmp_path):
    of_episodes([episode(1, 3)], path=tmp_path).close()
    with of_episodes([episode(2, 3)], path=tmp_path, resume=True, relabel=FUTURE) as buffer:
        batch = draw(buffer)
    expected = {(i + t, i + g) for i in (100, 200) for g in range(4) for t in range(g)}
    assert pairs(batch.obs[:, 0], batch.goal[:, 0]) == expected
    assert stitcher.verify(tmp_path, progress=False).ok
    assert draw(of_episodes([], load=tmp_path)).goal is None

    of_episodes([episode(1, 3)], path=tmp_path / "goals", relabel=FUTURE).close()
    with pytest.raises(ValueError, match="written with the strategy 'future'"):
        of_episodes([], load=tmp_path / "goals")


def test_a_loaded_goal_set_counts_its_rarity(tmp_path):
    episodes = filled(with_masks([set(), {0, 1}], *[[set(), {0}]] * 15)).episodes
    of_episodes(episodes, path=tmp_path).close()
    goals = stitcher.GoalSet("mask", rarity=1, fraction=1)
    batch = draw(of_episodes([], load=tmp_path, relabel=goals), 4096)
    assert batch.goal[batch.index[:, 0] == 0].mean() == pytest.approx(16 / 17, abs=0.05)


def test_a_buffer_of_segments_takes_no_episode():
    buffer = filled(counting(0, 3, lanes=1))
    with pytest.raises(ValueError, match=r"fed by add, so it takes no add_episode.*Mixture"):
        buffer.add_episode(episode(0, 3))
    assert buffer.stats().steps == 3


class Parts(NamedTuple):
    bits: jax.Array
    key: jax.Array


@both_resets
def test_an_episode_of_another_store_keeps_its_trees_dtypes_and_keys(autoreset, tmp_path):
    segment = counting(0, 13)
    keys = jax.random.split(jax.random.key(0), (2, 13, 2))
    segment = dataclasses.replace(
        segment,
        obs=Parts(segment.obs % 2, keys[0]),
        final_obs=Parts(segment.final_obs % 2, keys[1]),
        goal=np.full((13, 2), 2**40),
        extras={"half": segment.reward.astype(jnp.bfloat16)},
    )
    with filled(segment, path=tmp_path, pack={"bits": packing.Bits()}) as source:
        source.truncate()  # These two have no final observation.
    for episodes in (source.episodes, stitcher.open(tmp_path)):
        copy = of_episodes(episodes, autoreset)
        assert_holds(copy.episodes, episodes)
        pool = copy.pool(4, empty=True)  # A batch would refuse the goals, which need 64 bits.
        assert jax.tree.leaves(pool.sample(keys[0, 0, 0], 1).obs)[1].dtype == keys.dtype


def test_columns_float_flags_and_jax_arrays_give_the_same_episode():
    clean = episode(1, 4)
    columns = {x: getattr(clean, x).astype(np.float32)[:, None] for x in ("reward", "terminated")}
    messy = dataclasses.replace(clean, **columns, truncated=None)
    assert_holds(of_episodes([messy, jax.device_put(clean)]).episodes, [clean, clean])


def test_the_caller_may_overwrite_its_arrays():
    mine = episode(1, 4)
    buffer = of_episodes([mine])
    for x in jax.tree.leaves(mine):
        x[...] = 0
    assert_holds(buffer.episodes, [episode(1, 4)])


def test_a_recurrent_state_is_that_of_the_first_row(monkeypatch):
    monkeypatch.setattr(whole_episodes, "_PIECE_BYTES", 400)
    episodes = [dataclasses.replace(episode(i, 5), state=np.full(2, i, np.int32)) for i in (1, 2)]
    batch = draw(of_episodes(episodes), 64, window=stitcher.Window(2, start="segment"))
    assert set(zip(batch.obs[:, 0, 0], batch.state[:, 0], strict=True)) == {(100, 1), (200, 2)}


GOOD, LONG = episode(1, 4), episode(2, 60)


@both_resets
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"truncated": np.array([0, 1, 0, 0])}, "Row 1 of 4 is terminated or truncated"),
        ({"obs": episode(1, 5).obs}, r"obs has shape \(5, 40\); expected 4 rows.*as final_obs"),
        ({"action": np.zeros(3, np.int32)}, r"action has shape \(3,\); expected 4 rows"),
        ({"truncated": np.zeros(3, bool)}, r"truncated has shape \(3,\); expected 4 rows"),
        ({"terminated": np.zeros((4, 2), bool)}, r"bool\[4, 2\]; expected \[L\].*go to add"),
        ({"terminated": True}, "terminated is a bool; expected a JAX, NumPy or PyTorch array"),
        ({"terminated": np.zeros(0), "truncated": None}, "has no rows"),
        ({"action": [1, 2, 3, 4]}, r"action\[0\] is a int"),
        ({"action": np.zeros(4, np.float32)}, "action has dtype float32; expected int32"),
        ({"obs": GOOD.obs[:, :7], "final_obs": None}, r"rows of shape \(7,\); expected \(40,\)"),
        ({"final_obs": GOOD.obs}, r"final_obs has shape \(4, 40\); expected one observation"),
        ({"final_obs": GOOD.final_obs / 2}, "obs has dtype float64; expected int32"),
        ({"extras": {"x": GOOD.reward}}, r"extras\['x'\] is new"),
    ],
)
def test_a_wrong_episode_is_refused_and_leaves_nothing(autoreset, changes, message):
    buffer = of_episodes([GOOD], autoreset)
    with pytest.raises(ValueError, match=message) as caught:
        buffer.add_episode(dataclasses.replace(GOOD, **changes))
    assert "truncate()" not in str(caught.value)
    buffer.add_episode(GOOD)
    assert_holds(buffer.episodes, [GOOD, GOOD])


def test_other_things_are_refused():
    buffer = of_episodes([GOOD])
    with pytest.raises(TypeError, match="not a list. For several"):  # noqa: RUF043
        buffer.add_episode([GOOD])
    with pytest.raises(ValueError, match="a segment of one lane"):
        of_episodes([counting(0, 5, lanes=1)])
    with pytest.raises(ValueError, match="add_episode is being traced"):
        jax.jit(buffer.add_episode)(GOOD)
    buffer.close()
    with pytest.raises(ValueError, match="closed"):
        buffer.add_episode(GOOD)


def test_a_value_that_does_not_fit_late_in_an_episode_adds_none_of_it(monkeypatch, tmp_path):
    monkeypatch.setattr(whole_episodes, "_PIECE_BYTES", 400)
    good, bad = (
        dataclasses.replace(x, obs=np.float32(x.obs), final_obs=None) for x in (GOOD, LONG)
    )
    buffer = of_episodes([good], pack=packing.Uint8(low=0, high=255), path=tmp_path)
    buffer.flush()
    before = contents(tmp_path)
    with pytest.raises(stitcher.PackingError, match=r"256.0 .*row 56 of the episode.*Nothing was"):
        buffer.add_episode(bad)
    assert contents(tmp_path) == before
    buffer.add_episode(good)
    assert_holds(buffer.episodes, [good, good])
    buffer.close()


def test_no_length_compiles_a_program():
    calls = []

    def double(obs):
        calls.append(obs["x"].shape)
        return 2 * obs["x"]

    def in_dict(number, length, factor=2):
        x = episode(number, length)
        obs, final_obs = ({"x": a, "twice": factor * a} for a in (x.obs, x.final_obs))
        return dataclasses.replace(x, obs=obs, final_obs=final_obs)

    buffer = of_episodes([in_dict(0, 3)], derive={"twice": double}, pack="auto")
    traces = len(calls)
    with jax.no_tracing():
        for length in (1, 2, 9, 17):
            buffer.add_episode(in_dict(0, length))
    with pytest.raises(stitcher.DeriveError, match=r"obs\['twice'\].*Nothing was added"):
        buffer.add_episode(in_dict(1, 5, factor=3))
    assert len(calls) == traces
    assert_holds(buffer.episodes, [in_dict(0, length) for length in (3, 1, 2, 9, 17)])


def test_a_derived_leaf_is_stored_unless_the_new_buffer_derives_it(tmp_path):
    segment, derive = counting(0, 5), {"twice": lambda obs: 2 * obs["x"]}
    segment = dataclasses.replace(segment, obs={"x": segment.obs}, final_obs={"x": segment.obs})
    with filled(segment, path=tmp_path / "source", derive=derive) as source:
        expected = source.episodes
    stored = of_episodes(expected)
    derived = of_episodes(stitcher.open(tmp_path / "source"), derive=derive)
    stored.save(tmp_path / "stored")
    assert_holds(of_episodes(stitcher.open(tmp_path / "stored")).episodes, expected)
    derived.save(tmp_path / "derived")
    with pytest.raises(ValueError, match=r"obs\['twice'\] is not stored"):
        of_episodes(stitcher.open(tmp_path / "derived"))
    assert_holds(stored.episodes, expected)
    assert_holds(derived.episodes, expected)
    with pytest.raises(ValueError, match=r"obs\['twice'\] is not stored"):
        of_episodes(stitcher.open(tmp_path / "source"))


def test_episodes_from_several_threads_never_interleave(monkeypatch):
    monkeypatch.setattr(whole_episodes, "_PIECE_BYTES", 400)
    buffer, episodes = of_episodes([]), [episode(i, 9) for i in range(12)]
    threads = [threading.Thread(target=buffer.add_episode, args=(x,)) for x in episodes]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_holds(sorted(buffer.episodes, key=lambda x: x.reward[0]), episodes)


def test_a_packed_episode_is_never_unpacked_whole(monkeypatch):
    monkeypatch.setattr(whole_episodes, "_PIECE_BYTES", 2**18)
    obs = np.broadcast_to(np.float32(np.arange(4096) % 3 == 0), (1024, 4096))
    long = stitcher.Segment(obs, np.zeros(1024), np.zeros(1024), np.zeros(1024))
    stored = of_episodes([long], pack=packing.Bits()).episodes[0]
    copy = of_episodes([], pack=packing.Bits())
    tracemalloc.start()
    copy.add_episode(stored)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < obs.nbytes / 3
    assert np.array_equal(copy.episodes[0].obs, obs)


@both_resets
def test_a_full_buffer_evicts_the_oldest_and_a_checkpoint_comes_back(autoreset, tmp_path):
    episodes = [episode(i, 1 + i % 7, final=i % 3 > 0) for i in range(150)]
    options = {"autoreset": autoreset, "path": tmp_path}
    with stitcher.EpisodeBuffer(128, **options) as buffer:
        for i, x in enumerate(episodes):
            buffer.add_episode(x)
            if i == 99:
                token = buffer.checkpoint()
        whole = buffer.episodes[1:]
        assert 20 < len(whole) < 40
        assert_holds(whole, episodes[-len(whole) :])
    with stitcher.EpisodeBuffer(128, **options, resume=token) as buffer:
        buffer.add_episode(episodes[100])
        whole = buffer.episodes[1:]
        assert_holds(whole, episodes[101 - len(whole) : 101])
        batch = jax.device_get(buffer.pool(256).sample(jax.random.key(0), 256))
    assert np.array_equal(batch.next_obs, (batch.obs + 1) * batch.has_next[:, None])
    assert np.array_equal(batch.obs[:, 0], 100 * batch.reward + batch.index[:, 2])
