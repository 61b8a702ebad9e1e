"""Input as people really pass it, and the errors for input that cannot work."""

import collections
import dataclasses
from pathlib import Path
from typing import NamedTuple

import chex
import flax.core
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zarr

import stitcher
from helpers import assert_same_bits, check_counting, counting, draw, filled, reward_if_equal
from stitcher import Hindsight

replace = dataclasses.replace
X = np.arange(10, dtype=np.int32).reshape(5, 2)


class Named(NamedTuple):
    z: np.ndarray
    a: np.ndarray


@flax.struct.dataclass
class Flax:
    z: np.ndarray
    a: np.ndarray
    note: str = flax.struct.field(pytree_node=False, default="static")


@chex.dataclass
class Chex:
    z: np.ndarray
    a: np.ndarray


def with_obs(obs):
    return replace(counting(0, 5), obs=obs, final_obs=obs)


def rows_of(tree, batch):
    time, lane, _ = np.asarray(batch.index).T
    return jax.tree.map(lambda x: x[time, lane], tree)


@pytest.mark.parametrize(
    "obs",
    [
        X,
        {"b": {"c": X, "a": None}, "a": (X + 1, [X + 2, {}])},
        {2: X, 1: X + 1},
        collections.OrderedDict(z=X, a=X + 1),
        flax.core.FrozenDict(z=X, a=X + 1),
        Named(X, X + 1),
        Flax(X, X + 1),
        Chex(z=X, a=X + 1),
    ],
    ids=lambda obs: type(obs).__name__,
)
def test_trees_come_back_and_can_be_resumed(obs, tmp_path):
    with filled(with_obs(obs), path=tmp_path) as buffer:
        batch = buffer.sample(8)
        assert_same_bits(batch.obs, rows_of(obs, batch))
    stored = jax.tree.leaves_with_path(stitcher.open(tmp_path)[1].obs)
    for (path, leaf), (own_path, own) in zip(stored, jax.tree.leaves_with_path(obs), strict=True):
        assert jax.tree_util.keystr(path) == jax.tree_util.keystr(own_path)
        assert np.array_equal(leaf, own[:, 1])
    with filled(with_obs(obs), path=tmp_path, resume=True) as buffer:
        assert jax.tree.structure(buffer.sample(8).obs) == jax.tree.structure(obs)


@pytest.mark.parametrize("kind", [Named, Flax, Chex])
def test_achieved_and_desired_may_name_fields(kind):
    relabel = Hindsight(reward_if_equal, achieved="z", desired="a", strategy="final", fraction=1)
    batch = draw(filled(with_obs(kind(z=X, a=X + 100)), relabel=relabel))
    assert np.array_equal(batch.obs.a, 8 + batch.index[:, 1])


def test_keys_stay_data(tmp_path):
    keys = ["a/b", "a.b", "a b", "a_b", "A_B", "..", "../../out", "/", "", "zarr.json", "c.0.0"]
    keys += ["größe", "位置", "x" * 999, "x" * 1000, "a\0b", "a\\b", "__lock", "$(id)", "\ud800"]
    obs = {key: X + i for i, key in enumerate(keys)}
    store = tmp_path / "deep" / "store"
    filled(with_obs(obs), path=store).close()
    assert {p for p in tmp_path.rglob("*") if store not in p.parents} == {store, store.parent}
    read = jax.tree.map(np.asarray, stitcher.open(store)[0].obs)
    assert_same_bits(read, jax.tree.map(lambda x: x[:, 0], obs))
    assert len(list(zarr.open_group(store, mode="r")["steps"].arrays())) == len(keys) + 2


@pytest.mark.parametrize(
    "dtype", ["?", "u1", "i2", "u4", "f2", "f4", "c8", jnp.bfloat16, jnp.float8_e4m3fn], ids=str
)
@pytest.mark.parametrize("place", [np.asarray, jax.device_put])
@pytest.mark.optimized
def test_every_bit_pattern_comes_back(dtype, place, path):
    noise = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 256, (40, 2, 256), np.uint8)
    obs = noise.view(dtype)
    if jnp.issubdtype(obs.dtype, jnp.floating):
        obs[:, :, :2] = np.nan, -0.0
        obs[:, 1] = -0.0  # Whole chunks that equal the fill value, but for their sign.
    segment = replace(counting(0, 40), obs=place(obs), final_obs=None)
    with filled(segment, path=path, capacity=128) as buffer:
        batch = buffer.sample(64)
    assert_same_bits(batch.obs, rows_of(obs, batch))
    assert_same_bits(
        np.asarray((stitcher.open(path) if path else buffer.episodes)[1].obs), obs[:5, 1]
    )


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.parametrize("copy", [True, False])
def test_prng_keys(impl, copy, tmp_path):
    keys = jax.random.split(jax.random.key(0, impl=impl), (5, 2))
    with filled(path=tmp_path) as buffer:
        buffer.add(with_obs({"key": keys}), copy=copy)
    with filled(path=tmp_path, resume=True) as buffer:
        batch = buffer.sample(8)
    assert batch.obs["key"].dtype == keys.dtype
    assert (batch.obs["key"] == rows_of(keys, batch)).all()
    assert np.array_equal(buffer.episodes[0].obs["key"], jax.random.key_data(keys[:, 0]))


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(x.dtype.newbyteorder(">")),
    ],
)
def test_memory_layouts(change, copy):
    buffer = filled()
    buffer.add(jax.tree.map(change, counting(0, 40)), copy=copy)
    buffer.wait()
    assert check_counting(buffer.episodes) == 80


def test_columns_single_steps_and_empty_segments():
    buffer = filled(counting(0, 0, lanes=7))
    for start, stop in [(0, 1), (1, 1), (1, 5)]:
        s = counting(start, stop, lanes=1)
        buffer.add(replace(s, reward=s.reward[..., None], terminated=s.terminated[..., None]))
    buffer.wait()
    assert check_counting(buffer.episodes) == 5
    assert buffer.sample(3).reward.shape == (3,)


def test_paths_with_a_tilde_and_spaces(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    name = "my runs/a#b?c%20|d é"
    filled(counting(0, 40), path=f"~/{name}", capacity=100).close()
    monkeypatch.chdir(tmp_path)
    assert check_counting(stitcher.open(Path("my runs") / ".." / name)) == 80


@pytest.mark.parametrize("jit", [True, False])
def test_64_bit_values_are_stored_exactly_and_never_wrap(jit):
    extras = {"big": X.astype(np.int64) + 2**40, "fine": X + 1e-12}
    relabel = Hindsight(reward_if_equal, jit=jit)
    buffer = filled(replace(with_obs(X.astype(np.int64)), extras=extras), relabel=relabel)
    read = jax.tree.map(np.asarray, buffer.episodes[0].extras)
    assert_same_bits(read, jax.tree.map(lambda x: x[:, 0], extras))
    with pytest.raises(ValueError, match=r"extras\['big'\] holds 10995116277.*jax_enable_x64"):
        buffer.sample(4)
    with jax.enable_x64():
        batch = buffer.sample(4)
        assert_same_bits(batch.extras, rows_of(extras, batch))
    assert filled(with_obs(X.astype(np.int64))).sample(4).obs.dtype == np.int32


def tree_segment(start):
    segment = counting(start, start + 3)
    return replace(segment, extras={"cost": segment.action, "more": {"x": segment.reward}})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: replace(s, obs=s.obs[..., :9]), r"obs has shape \(3, 2, 9\); .* \(3, 2, 40\)"),
        (lambda s: replace(s, action=s.action[:2]), r"action has shape \(2, 2\); .* \(3, 2\)"),
        (lambda s: replace(s, final_obs=s.obs[..., 0]), r"final_obs has shape \(3, 2\)"),
        (lambda s: replace(s, obs=s.obs.astype("f4")), "obs has dtype float32; expected int32"),
        (
            lambda s: replace(s, extras={"cost": s.action, "more": {"x": s.action}}),
            r"extras\['more'\]\['x'\] has dtype int32; expected float32",
        ),
        (
            lambda s: replace(s, extras={"price": s.action, "more": {"x": s.reward}}),
            r"extras\['cost'\] is missing; extras\['price'\] is new",
        ),
        (lambda s: replace(s, goal=s.action), "goal is new"),
        (lambda s: replace(s, final_obs=None), "final_obs: earlier segments had it"),
        (lambda s: replace(s, action=3), "action is a int; expected a JAX, NumPy or PyTorch array"),
        (lambda s: replace(s, truncated=s.terminated[:1]), r"truncated has shape \(1, 2\)"),
        (lambda s: replace(s, reward=s.obs), r"reward has shape \(3, 2, 40\)"),
        (lambda s: replace(s, obs=s.obs.swapaxes(0, 1)), r"obs has .* looks like \[B, T\]"),
        (lambda s: jax.tree.map(lambda x: x.swapaxes(0, 1), s), r"looks like \[B, T\]"),
        (lambda s: jax.tree.map(lambda x: x[:, :1], s), r"1 lanes; expected .* 2 lanes"),
        (lambda s: jax.tree.map(lambda x: x[0], s), "add a time axis"),
        (vars, "Expected a stitcher.Segment, not a dict"),
    ],
)
def test_a_wrong_segment_is_named_and_changes_nothing(change, message):
    buffer = filled(tree_segment(0))
    with pytest.raises(ValueError, match=message):
        buffer.add(change(tree_segment(3)))
    buffer.add(tree_segment(3))
    buffer.wait()
    assert check_counting(buffer.episodes) == 10
    assert buffer.stats().steps == 12


def nested(depth):
    return X if depth == 0 else [nested(depth - 1)]


@pytest.mark.parametrize(
    ("obs", "options", "message"),
    [
        (X.astype(object), {}, "obs has dtype object"),
        (X.astype(str), {}, "obs holds strings"),
        (np.zeros((5, 2, 0)), {}, "Use None"),
        (np.broadcast_to(np.uint8(0), (5, 2, 2**29)), {}, "268,435,456 bytes"),
        ({(1, 2): X}, {}, "strings or integers"),
        (nested(40), {}, "nested more than 32"),
        (None, {}, "obs holds no array"),
        (X, {"capacity": 1}, "capacity=1 is less than one step of 2 lanes"),
        (X, {"autoreset": "next_step"}, "Leave final_obs out"),
        ({"a": X}, {"relabel": Hindsight(reward_if_equal, achieved="b")}, r"'b' .* are \['a'\]"),
    ],
)
def test_a_first_segment_that_cannot_be_stored_sets_no_schema(obs, options, message):
    buffer = filled(**options)
    with pytest.raises(ValueError, match=message):
        buffer.add(with_obs(obs))
    other = replace(counting(0, 5, lanes=1), obs={"b": X[:, :1]}, final_obs=None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *args, **kwargs: None)
        buffer.add(other)
        buffer.wait()
    assert buffer.stats().added_steps == 5


def test_add_inside_jit_says_what_to_do():
    with pytest.raises(ValueError, match="call add outside"):
        jax.jit(filled().add)(counting(0, 5))


def test_one_environment_s_arrays_are_told_to_add_a_lane_axis():
    flat = jax.tree.map(lambda x: x[:, 0], counting(0, 5))
    with pytest.raises(ValueError, match=r"one environment, add a lane axis.*x\[:, None\]"):
        filled(flat)
    with pytest.raises(ValueError, match=r"obs has shape.*one environment, add a lane axis"):
        filled(replace(flat, reward=flat.reward[:, None], terminated=flat.terminated[:, None]))
    assert check_counting(filled(jax.tree.map(lambda x: x[:, None], flat)).episodes) == 5
