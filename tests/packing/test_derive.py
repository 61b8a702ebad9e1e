"""Derived leaves: every way of reading gives what it would have given had they been stored."""

import json
import pickle
import warnings
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zarr
from PIL import Image

import stitcher
from helpers import assert_same_bits, contents, filled
from stitcher import export, plots
from stitcher.cli import main
from stitcher.packing import Patched, Raw, Uint8
from stitcher.rollouts import Collector

LANES, LENGTH = 3, 5


def draw(obs):
    """`[N, 32, 32, 3]`, and never zeros."""
    rows, columns = jnp.indices((32, 32))
    across, down = (obs["place"][:, i, None, None] for i in range(2))
    picture = jnp.stack(
        [(rows[None] + across) % 32, (columns[None] + down) % 32, across + 0 * rows[None]], -1
    )
    return (picture + 1).astype(np.float32) / 128


def brighter(obs):
    return draw(obs) + 1 / 512


def far(obs):
    return obs["place"][:, :1] > jnp.arange(0, 40, 10)[None]


DERIVE = {"pixels": draw}
NAME = f"{__name__}:draw"


def observe(place, carry=True):
    obs = {"place": place, "other": place[..., 0] * 2}
    if not carry:
        return obs
    pixels = np.asarray(draw({"place": place.reshape(-1, 2)}))
    return obs | {"pixels": pixels.reshape(*place.shape[:-1], 32, 32, 3)}


def segments(start=0, stop=32, *, carry=True, **fields):
    for first in range(start, stop, 8):
        time, lane = np.mgrid[first : first + 8, :LANES].astype(np.int32)
        place, done = np.stack([time, lane], -1), (time + lane) % LENGTH == LENGTH - 1
        obs, final = observe(place, carry), observe(place + 50, carry)
        more = {name: make(obs) for name, make in fields.items()}
        yield stitcher.Segment(obs, time, lane.astype(np.float32), done, final_obs=final, **more)


def first_pixel(achieved, goal, extras):
    achieved, goal = (x["pixels"] if isinstance(x, dict) else x for x in (achieved, goal))
    return (achieved[:, 0, 0, 2] == goal[:, 0, 0, 2]).astype(np.float32)


GOALS = {
    "none": (None, {}),
    "whole": (stitcher.Hindsight(first_pixel), {}),
    "own": (stitcher.Hindsight(first_pixel), {"goal": lambda obs: obs}),
    "key": (stitcher.Hindsight(first_pixel, achieved="pixels"), {"goal": lambda x: x["pixels"]}),
    "host": (stitcher.Hindsight(first_pixel, achieved="pixels", jit=False), {}),
}


FORMS = [{}, {"n_step": 3, "stack": 2}, {"window": 6}]


@pytest.mark.parametrize(
    ("goals", "form"),
    [
        pytest.param(goals, form, marks=[] if (i - j) % 3 == 0 else pytest.mark.slow)
        for i, goals in enumerate(GOALS)
        for j, form in enumerate(FORMS)
    ],
)
def test_batches_are_those_of_a_buffer_that_stores_the_leaf(goals, form):
    relabel, fields = GOALS[goals]
    data, pack = list(segments(**fields)), {"place": Patched(Raw(), 1)}
    ours = filled(*data, relabel=relabel, derive=DERIVE, pack=pack)
    stored = filled(*data, relabel=relabel)
    assert_same_bits(*(x.sample((4, 8), gamma=0.9, **form) for x in (ours, stored)))
    waiting = ours.sample(32, gamma=0.9, unpack=False, **form)
    assert_same_bits(jax.jit(ours.unpack)(waiting), stored.sample(32, gamma=0.9, **form))
    if goals in ("none", "whole"):
        assert sum(x.nbytes for x in jax.tree.leaves(waiting)) < 32 * 2000
    if goals in ("own", "key"):
        pools = (x.refill(x.pool(64, **form), 16) for x in (ours, stored))
        assert_same_bits(*(pool.sample(jax.random.key(0), 32, gamma=0.9) for pool in pools))


def test_a_goal_that_only_looks_like_the_stored_keys_gains_none(tmp_path):
    def stored_keys(obs):
        return {key: obs[key] for key in ("place", "other")}

    def near(achieved, goal, extras):
        return (achieved["other"] == goal["other"]).astype(np.float32)

    data, relabel = list(segments(goal=stored_keys)), stitcher.Hindsight(near, achieved=stored_keys)
    with filled(*data, relabel=relabel, derive=DERIVE, path=tmp_path) as ours:
        assert_same_bits(ours.sample(32), filled(*data, relabel=relabel).sample(32))
    assert set(stitcher.open(tmp_path, derive=DERIVE)[0].goal) == {"place", "other"}


@pytest.mark.parametrize("packing", [Uint8(high=9.0), Patched(Uint8(high=0.5), 1)])
def test_a_leaf_from_a_lossy_one_is_checked_as_a_reader_will_get_it(packing, tmp_path):
    first, x = next(segments()), np.random.default_rng(0).random((8, LANES, 4), np.float32)
    options = {"pack": {"x": packing}, "derive": {"y": lambda obs: 2 * obs["x"]}}
    bare = replace(first, obs={"x": x}, final_obs={"x": x * 0})
    with warnings.catch_warnings(action="ignore"):  # Half of the values are outliers.
        filled(bare, path=tmp_path, **options).close()
    obs = stitcher.open(tmp_path, derive=options["derive"])[0].obs
    assert_same_bits(obs["y"][:], 2 * obs["x"][:])
    with pytest.raises(stitcher.DeriveError):
        filled(replace(bare, obs={"x": x, "y": 2 * x}), **options)


def test_what_is_not_known_stays_zeros():
    data = [replace(x, final_obs=None) for x in segments()]
    ours, stored = filled(*data, derive=DERIVE), filled(*data)
    (batch,), (expected,) = (x.passes(96, newest=96) for x in (ours, stored))
    assert not batch.has_next.all()
    assert_same_bits(batch, expected)
    empty = filled(derive=DERIVE)
    pool = empty.pool(16, like=data[0])
    for unpack in (True, False):
        assert (
            not empty.unpack(pool.sample(jax.random.key(0), 4, unpack=unpack)).obs["pixels"].any()
        )


@pytest.mark.parametrize("carry", [True, False])
@pytest.mark.parametrize("prepare", [lambda b, x: x, lambda b, x: b.pack(jax.device_put(x))])
def test_the_leaf_is_never_stored_and_episodes_have_it(carry, prepare, tmp_path):
    with filled(derive=DERIVE, path=tmp_path) as buffer:
        for segment in segments(carry=carry):
            buffer.add(prepare(buffer, segment))
    stored = filled(*segments())
    assert not list(tmp_path.rglob("*pixels*"))
    for episodes in (buffer.episodes, stitcher.open(tmp_path, derive=DERIVE)):
        for ours, theirs in zip(episodes[::5], stored.episodes[::5], strict=True):
            assert_same_bits((ours.obs, ours.final_obs), (theirs.obs, theirs.final_obs))
            assert_same_bits((ours[-1], ours[::2]), (theirs[-1], theirs[::2]))
    stats = buffer.stats()
    assert stats.raw_bytes == stored.stats().raw_bytes
    assert stats.derived_bytes == (stats.steps + stats.episodes) * 32 * 32 * 3 * 4


class Obs(NamedTuple):
    place: np.ndarray
    key: jax.Array
    noise: np.ndarray | None = None


def test_obs_may_be_a_class_with_keys_and_wide_numbers(tmp_path):
    def noise(obs):
        return jax.vmap(jax.random.uniform)(obs.key) + obs.place.astype(float)

    first, keys = next(segments()), jax.random.split(jax.random.key(0), (8, LANES))
    obs = Obs(first.action.astype(np.int64), keys)
    segment, options = replace(first, obs=obs, final_obs=obs), {"derive": {"noise": noise}}
    filled(segment, path=tmp_path, **options).close()
    with filled(segment, path=tmp_path, resume=True, **options) as buffer:
        batch = buffer.sample(16)
    assert isinstance(batch.obs, Obs)
    assert_same_bits(batch.obs.noise, noise(batch.obs))
    episode = stitcher.open(tmp_path, **options)[0]
    expected = noise(Obs(jnp.arange(len(episode)), keys[: len(episode), episode.lane]))
    assert_same_bits(np.asarray(episode.obs.noise), expected)


def _add(buffer, segment):
    buffer.add(segment)


def _add_packed_steps(buffer, segment):
    buffer.add(jax.lax.map(buffer.pack, jax.device_put(segment)))


@pytest.mark.parametrize("add", [_add, _add_packed_steps])
def test_a_function_that_disagrees_late_in_the_run_is_an_error(add):
    with filled(derive=DERIVE) as buffer:
        *good, bad = segments(0, 40)
        for segment in good:
            add(buffer, segment)
        bad.obs["pixels"] = bad.obs["pixels"].copy()
        bad.obs["pixels"][:, :, 3, 4, 1] += 1 / 256
        add(buffer, bad)
        with pytest.raises(stitcher.DeriveError, match=r"obs\['pixels'\].*`derive`") as raised:
            buffer.wait()
        assert (raised.value.segment, raised.value.column) == (4, (3 * 32 + 4) * 3 + 1)
        assert buffer.stats().steps == 32 * LANES


def test_every_lane_is_checked_and_rounding_is_no_error():
    (segment,) = segments(0, 8)
    pixels = segment.obs["pixels"]
    rounded = replace(segment, obs=segment.obs | {"pixels": np.nextafter(pixels, 2)})
    assert filled(rounded, derive=DERIVE).stats().steps == 8 * LANES
    for lane in range(LANES):
        wrong = pixels.copy()
        wrong[5, lane] = 0
        with pytest.raises(stitcher.DeriveError, match=f"step 5, lane {lane}"):
            filled(replace(segment, obs=segment.obs | {"pixels": wrong}), derive=DERIVE)


@pytest.mark.parametrize(
    ("derive", "error", "message"),
    [
        (draw, TypeError, "dict of functions"),
        ({"pixels": None}, TypeError, "dict of functions"),
        ({"pixels": lambda obs: obs["scene"]}, ValueError, r"KeyError(.|\n)*obs\['place'\]"),
        ({"pixels": lambda obs: np.asarray(obs["place"])}, ValueError, "must be a JAX function"),
        ({"pixels": lambda obs: obs["place"].sum()}, ValueError, r"jax\.vmap"),
        ({"pixels": lambda obs: obs}, ValueError, "expected one array"),
        ({"pixels": lambda obs: draw(obs)[:, 1:]}, ValueError, r"makes it float32\[8, 3, 31"),
        ({"pixels": draw, "place": draw, "other": draw}, ValueError, "besides the derived"),
        ({0: draw}, ValueError, "type of obs's keys"),
    ],
)
def test_a_bad_derive_is_refused_with_its_cause(derive, error, message):
    with pytest.raises(error, match=message):
        filled(*segments(), derive=derive)


def test_a_store_says_which_function_it_lacks(tmp_path):
    filled(*segments(), derive=DERIVE, path=tmp_path).close()
    before, episode = contents(tmp_path), stitcher.open(tmp_path)[0]
    for read in (
        lambda: stitcher.Sampler(tmp_path),
        lambda: filled(path=tmp_path, resume=True),
        lambda: episode.obs["pixels"][0],
        lambda: np.asarray(episode.final_obs["pixels"]),
    ):
        with pytest.raises(ValueError, match=rf"obs\['pixels'\] .* derived by {NAME}.*derive="):
            read()
    assert contents(tmp_path) == before
    assert episode.final_obs["place"][0] == episode[-1].obs["place"][0] + 50
    assert set(stitcher.Sampler(tmp_path, derive={"pixels": None}).sample(1).obs) == {
        "place",
        "other",
    }
    with pytest.raises(ValueError, match="is stored, so it cannot be derived"):
        stitcher.open(tmp_path, derive={"other": draw})


@pytest.mark.parametrize("carry", [True, False])
@pytest.mark.parametrize(
    "changed", [brighter, lambda obs: draw(obs)[:, ::-1], lambda x: draw(x)[:, 1:]]
)
def test_a_changed_function_is_noticed_after_any_eviction(changed, carry, tmp_path):
    filled(*segments(0, 400, carry=carry), capacity=64, derive=DERIVE, path=tmp_path).close()
    before = contents(tmp_path)
    for call in (stitcher.open, stitcher.Sampler, lambda p, **x: filled(path=p, resume=True, **x)):
        with pytest.raises(ValueError, match=rf"derive\['pixels'\] has changed.*{NAME}"):
            call(tmp_path, derive={"pixels": changed})
    assert contents(tmp_path) == before
    rounding = {"pixels": lambda obs: draw(obs) * np.float32(1 + 2e-7)}
    assert len(stitcher.open(tmp_path, derive=rounding))


def test_a_change_to_a_mask_is_noticed_though_the_first_rows_agree(tmp_path):
    filled(*segments(0, 40), derive={"far": far}, path=tmp_path).close()
    with pytest.raises(ValueError, match="has changed"):
        stitcher.open(tmp_path, derive={"far": lambda obs: far(obs).at[:, 3].set(False)})


@pytest.mark.parametrize("unfinished", [False, True])
def test_a_sampler_tries_a_new_goal_set_on_an_old_run(unfinished, tmp_path):
    def mask(obs):
        return (
            obs["place"][..., :1] + np.arange(4).reshape(*[1] * (obs["place"].ndim - 1), 4)
        ) % 3 == 0

    def no_goal(obs):
        return jnp.full(len(obs["place"]), -1)

    def with_mask(obs):
        return obs | {"mask": mask(obs), "wish": np.full(obs["other"].shape, -1, np.int32)}

    old = list(segments(carry=False))
    new = [replace(x, obs=with_mask(x.obs), final_obs=with_mask(x.final_obs)) for x in old]
    new = [replace(x, reward=0 * x.reward) for x in new]  # No row reaches its own goal.
    filled(*old, path=tmp_path / "old").close()
    filled(*new, path=tmp_path / "new").close()
    options = {
        "relabel": stitcher.GoalSet("mask", desired="wish", rarity=1),
        "unfinished": unfinished,
        "seed": 0,
    }
    ours = stitcher.Sampler(tmp_path / "old", derive={"mask": mask, "wish": no_goal}, **options)
    stored = stitcher.Sampler(tmp_path / "new", **options)
    for form in ({}, {"n_step": 2, "gamma": 0.9}):
        batch = ours.sample(128, **form)
        assert_same_bits(batch, stored.sample(128, **form))
    assert 0.3 < batch.relabeled.mean() < 1
    assert_same_bits(*(x.pool(64).sample(jax.random.key(0), 64) for x in (ours, stored)))


def test_a_buffer_relabels_by_a_derived_mask_but_not_in_jit():
    data = list(segments(carry=False, goal=lambda obs: obs["other"] % 4))
    buffer = filled(*data, relabel=stitcher.GoalSet("far"), derive={"far": far})
    batch = jax.device_get(buffer.sample(256))
    new, rows = batch.relabeled, np.arange(256)
    assert new.any()
    assert not batch.obs["far"][rows, batch.goal][new].any()
    assert (batch.reward == batch.next_obs["far"][rows, batch.goal])[new].all()
    with pytest.raises(ValueError, match=r"in_jit cannot draw goals from the derived obs\['far'\]"):
        buffer.in_jit.sample(4)


def test_a_sampler_pickles_with_its_functions(tmp_path):
    filled(*segments(), derive=DERIVE, path=tmp_path).close()
    sampler = stitcher.Sampler(tmp_path, derive=DERIVE, seed=0)
    copy = pickle.loads(pickle.dumps(sampler))
    assert_same_bits(copy.sample(8), sampler.sample(8))
    batch = sampler.pool(32, like=next(segments())).sample(jax.random.key(0), 8)
    assert_same_bits(batch.obs["pixels"], draw(batch.obs))


def test_in_jit_derives_and_checks(tmp_path):
    buffer = filled(derive=DERIVE, path=tmp_path)

    @jax.jit
    def step(segment):
        buffer.in_jit.add(segment)
        return buffer.in_jit.sample(8)[0], buffer.in_jit.pool(32).sample(jax.random.key(0), 8)

    for segment in segments(0, 16):
        for batch in step(segment):
            assert_same_bits(batch.next_obs["pixels"], draw(batch.next_obs))
    step(replace(segment, obs=segment.obs | {"pixels": segment.obs["pixels"] * 2}))
    with pytest.raises(stitcher.DeriveError):
        buffer.close()
    with pytest.raises(ValueError, match="has changed"):
        stitcher.open(tmp_path, derive={"pixels": brighter})


class Walk:
    def reset(self, key):
        return self._obs(place := jax.random.randint(key, (2,), 0, 9)), place

    def step(self, key, place, action):
        return self._obs(place + 1), place + 1, jnp.float32(0), place[0] > 12, jnp.bool_(0), {}

    def _obs(self, place):
        return {"place": place, "pixels": draw({"place": place[None]})[0]}


def test_a_collector_checks_the_pixels_and_drops_them_in_its_scan():
    def collect(derive):
        def policy(params, obs, state, key):
            return obs["pixels"].mean(axis=(1, 2, 3))

        with filled(derive=derive) as buffer:
            collector = Collector(buffer, Walk(), policy, lanes=4, key=jax.random.key(0), steps=16)
            return buffer, collector.collect()

    buffer, segment = collect(DERIVE)
    assert sum(x.nbytes for x in jax.tree.leaves(segment)) < 16 * 4 * 100
    batch = buffer.sample(32)
    np.testing.assert_allclose(batch.obs["pixels"].mean(axis=(1, 2, 3)), batch.action, rtol=1e-5)
    with pytest.raises(stitcher.DeriveError):
        collect({"pixels": brighter})


def test_plots_exports_and_commands_derive(tmp_path, capsys):
    store, option = tmp_path / "store", f"--derive=pixels={NAME}"
    filled(*segments(), derive=DERIVE, path=store).close()
    episodes, stored = stitcher.open(store, derive=DERIVE), filled(*segments()).episodes
    ours, theirs = (plots.animation(x[4], progress=False) for x in (episodes, stored))
    for name, gif in (("ours.gif", ours), ("theirs.gif", theirs)):
        gif.save(tmp_path / name)
    assert main(["show", str(store), "4", "-o", str(tmp_path / "cli.gif"), "-q", option]) == 0
    assert len({(tmp_path / f"{x}.gif").read_bytes() for x in ("ours", "theirs", "cli")}) == 1
    with Image.open(tmp_path / "cli.gif") as gif:
        assert gif.n_frames == len(episodes[4]) + 1

    export.to_zarr(stored, tmp_path / "theirs", progress=False)
    assert main(["export", str(store), "--zarr", str(tmp_path / "ours"), "-q", option]) == 0
    ours, theirs = (
        dict(zarr.open_group(tmp_path / x, mode="r").members(None)) for x in ("ours", "theirs")
    )
    arrays = [name for name, x in theirs.items() if isinstance(x, zarr.Array)]
    assert sum("pixels" in name for name in arrays) == 2
    assert all(np.array_equal(ours[name][...], theirs[name][...]) for name in arrays)

    capsys.readouterr()
    for more, message in (([], NAME), (["--derive=pixels=json:nothing"], "names no function")):
        assert main(["export", str(store), "--zarr", str(tmp_path / "none"), "-q", *more]) == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / "none").exists()
    assert (
        main(["export", str(store), "--zarr", str(tmp_path / "bare"), "--derive=pixels=None"]) == 0
    )
    assert not list((tmp_path / "bare").rglob("*pixels*"))
    capsys.readouterr()
    assert main(["info", str(store), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["derived_bytes"] > 10**6
    assert main(["info", str(store)]) == 0
    assert "re-rendered" in capsys.readouterr().out
