"""`"auto"` and `Patched` in a buffer: whatever comes, it comes back, by every way of reading."""

import json
import warnings
from dataclasses import replace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import stitcher
from helpers import assert_same_bits, filled, run_python
from stitcher._src.api.buffer import store_of
from stitcher.packing import Bits, Patched, Uint8
from stitcher.rollouts import Collector

WIDTH, LANES, LENGTH = 400, 3, 5
DECLARED = Patched(Bits(), 2)

pytestmark = pytest.mark.filterwarnings("ignore:The (plan|packing) of .* has too many outliers")


class Run:
    """Sparse binary frames. From step 8 on, about one row in `every` has `odd` arbitrary words."""

    def __init__(self, steps=32, *, odd=3, every=1, dtype=np.float32, seed=0):
        rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
        frames = (rng.random((2, steps, LANES, WIDTH)) < 0.05).astype(dtype)
        self.odd = np.zeros(frames.shape, bool)
        for at in np.ndindex(2, steps, LANES):
            if at[1] >= 8 and rng.integers(every) == 0:
                self.odd[at][rng.choice(WIDTH, odd, replace=False)] = True
        noise = rng.integers(2, 63, (self.odd.sum(), dtype.itemsize), np.uint8)
        frames[self.odd] = noise.view(dtype)[:, 0]
        self.obs, self.final = frames
        self.done = (np.arange(steps)[:, None] + np.arange(LANES)) % LENGTH == LENGTH - 1

    def segment(self, start, stop, to=np.asarray):
        obs, final, done = (x[start:stop] for x in (self.obs, self.final, self.done))
        zeros = np.zeros(done.shape, np.float32)
        return jax.tree.map(to, stitcher.Segment(obs, zeros, zeros, done, final_obs=final))

    def segments(self, start=0, stop=None, to=np.asarray):
        return [self.segment(t, t + 8, to) for t in range(start, stop or len(self.obs), 8)]

    def after(self, time, lane):
        following = self.obs[np.minimum(time + 1, len(self.obs) - 1), lane]
        return np.where(self.done[time, lane][..., None], self.final[time, lane], following)

    def check_batch(self, batch):
        batch = jax.device_get(batch)
        time, lane = batch.index[..., 0], batch.index[..., 1] % LANES
        assert_same_bits(batch.obs, self.obs[time, lane])
        assert_same_bits(batch.next_obs, self.after(time, lane))
        return time

    def check_episodes(self, episodes):
        assert len(episodes)
        for episode in episodes:
            stop = episode.start + episode.length
            assert_same_bits(np.asarray(episode.obs), self.obs[episode.start : stop, episode.lane])
            if episode.terminated:
                assert_same_bits(episode.final_obs, self.final[stop - 1, episode.lane])


def same(achieved, goal, extras):
    return (achieved[:, 0] == goal[:, 0]).astype(np.float32)


@pytest.mark.parametrize("pack", ["auto", DECLARED])
@pytest.mark.parametrize("odd", [1, 40, WIDTH])
@pytest.mark.parametrize("to", [np.asarray, jnp.asarray])
def test_any_number_of_outliers_comes_back(pack, odd, to, path):
    run = Run(odd=odd, every=2)
    with filled(*run.segments(to=to), pack=pack, path=path) as buffer:
        assert run.check_batch(buffer.sample(256)).max() > 24
        run.check_batch(buffer.unpack(buffer.sample(256, unpack=False)))
        run.check_episodes(buffer.episodes)
        stats = buffer.stats()
    assert stats.added_steps == 32 * LANES
    odd_values = run.odd[0].sum() + run.odd[1][run.done].sum()
    assert stats.exceptions == odd_values if pack is DECLARED else stats.exceptions >= odd_values
    if path:
        run.check_episodes(stitcher.open(path))
        run.check_batch(stitcher.Sampler(path).sample(256))
        assert stitcher.verify(path, progress=False).ok


DTYPES = [bool, np.uint8, np.int8, np.int16, np.uint32, np.int64, np.float16, np.float32]
DTYPES += [np.float64, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.complex64]


@pytest.mark.parametrize("seed", range(2 * len(DTYPES)))
def test_any_first_segment_and_any_later_values_come_back_bit_for_bit(seed):
    rng, dtype = np.random.default_rng(seed), np.dtype(DTYPES[seed % len(DTYPES)])
    shape = [(), (1,), (70,), (6, 6, 8), (300,)][rng.integers(5)]

    def values(steps):
        size = (steps, 2, *shape)
        kinds = [
            np.zeros(size),
            rng.random(size) < 0.03,
            rng.random(size) < 0.5,
            rng.integers(0, 6, size),
            rng.integers(0, 256, size) / 255,
        ]
        return kinds[rng.integers(len(kinds))].astype(dtype)

    def spoiled(x, share):
        noise = rng.integers(0, 2 if dtype.kind == "b" else 256, x.nbytes, np.uint8).view(dtype)
        if dtype.kind in "fV":
            noise[::3], noise[1::7] = np.nan, -0.0
        at = rng.random(x.size) < share
        x.reshape(-1)[at] = noise[at]
        return x

    frames = [values(rng.choice([1, 8])), *(spoiled(values(4), x) for x in (0, 0.01, 1, 0.2, 0))]
    with filled(pack="auto", autoreset="same_step") as buffer:
        for obs in frames:
            zeros = np.zeros(obs.shape[:2], np.float32)
            buffer.add(stitcher.Segment(obs, zeros, zeros, zeros))
        buffer.truncate()
        whole = np.concatenate(frames)
        for episode in buffer.episodes:
            assert_same_bits(np.asarray(episode.obs), whole[:, episode.lane])
        if dtype.itemsize < 8:
            batch = jax.device_get(buffer.sample(64))
            assert_same_bits(batch.obs, whole[batch.index[:, 0], batch.index[:, 1]])


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_wide_numbers_reach_batches_and_pools_narrowed(dtype):
    run = Run(odd=0, dtype=dtype)
    run.obs[8:, :, :30] = 7
    buffer = filled(*run.segments(), pack="auto")
    assert buffer.stats().exceptions
    run.obs, run.final = map(np.asarray, jax.device_put((run.obs, run.final)))
    run.check_batch(buffer.sample(64))
    run.check_batch(buffer.refill(buffer.pool(64), 16).sample(jax.random.key(0), 64))


def test_auto_takes_one_key_or_all_and_leaves_keys_and_other_fields_alone():
    first = Run().segment(0, 8)
    keys = jax.random.split(jax.random.key(0), (8, LANES))
    obs = {"map": {"a": first.obs, "b": first.obs}, "raw": first.obs, "key": keys}
    segment = replace(first, obs=obs, final_obs=obs, extras=first.obs)

    def packed(pack):
        batch = filled(segment, pack=pack).sample(4, unpack=False)
        leaves = {**batch.obs["map"], **batch.obs, "extras": batch.extras}
        return {name for name, x in leaves.items() if hasattr(x, "packing")}

    assert packed("auto") == {"a", "b", "raw"}
    assert packed({"map": "auto"}) == {"a", "b"}
    assert packed({"map": {"a": "auto", "b": Bits()}}) == {"a", "b"}
    with pytest.raises(ValueError, match=r"pack names obs\['maps'\]"):
        packed({"maps": "auto"})
    with pytest.raises(TypeError, match='or "auto"'):
        packed("automatic")


def test_a_refusal_names_both_ways_out():
    with pytest.raises(stitcher.PackingError, match=r'pack="auto".*Patched\(packing, slots\)'):
        filled(*Run().segments(), pack=Bits())


def test_the_segment_may_be_donated_while_its_outliers_wait(go):
    run = Run(odd=40)
    with stitcher.EpisodeBuffer(1000, autoreset="same_step", pack=DECLARED) as buffer:
        for segment in run.segments(to=jnp.asarray):
            buffer.add(segment)
            jax.tree.map(lambda x: x.delete(), segment)
        go.set()
        buffer.wait()
        run.check_episodes(buffer.episodes)


def test_a_lossy_packing_keeps_what_it_would_refuse_and_padding_stays_zeros():
    run = Run(odd=WIDTH, every=3)
    run.obs[run.odd[0]], run.final[run.odd[1]] = np.nan, 7
    buffer = filled(*run.segments(), pack=Patched(Uint8(low=-1.0), 2))
    batch = jax.device_get(buffer.sample(64, window=8))
    time, lane = batch.index[:, 0], batch.index[:, 1]
    np.testing.assert_allclose(batch.obs[:, 0], run.obs[time, lane], atol=2 / 509)
    assert np.isnan(batch.obs).any()
    assert not batch.obs[:, LENGTH + 1 :].any()


def test_goals_windows_stacks_and_passes_keep_their_outliers():
    run = Run(odd=20, every=2)
    segments = [replace(x, goal=x.obs) for x in run.segments()]
    ours, plain = (
        filled(*segments, pack=pack, relabel=stitcher.Hindsight(same)) for pack in ("auto", None)
    )
    for options in ({}, {"n_step": 3, "gamma": 0.9, "stack": 2}, {"window": 4}):
        assert_same_bits(ours.sample(64, **options), plain.sample(64, **options))
    assert_same_bits(*(list(x.passes(48, newest=96)) for x in (ours, plain)))


def test_a_goal_set_reads_a_mask_that_overflows():
    rng, run = np.random.default_rng(0), Run()
    masks = rng.random((2, 32, LANES, 64)) < 0.2
    segments = [
        replace(x, obs={"m": a}, final_obs={"m": b}, goal=np.zeros((8, LANES), np.int32))
        for x, a, b in zip(run.segments(), *masks.reshape(2, 4, 8, LANES, 64), strict=True)
    ]
    options = {"relabel": stitcher.GoalSet("m"), "unfinished": True}
    pack = {"m": Patched(stitcher.packing.OneHot(), 1)}
    ours, plain = filled(*segments, pack=pack, **options), filled(*segments, **options)
    assert_same_bits(ours.sample(256), plain.sample(256))


def test_a_warning_comes_once_for_many_outliers_and_not_for_rare_outliers():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        filled(*Run(odd=1).segments(), pack="auto").close()
        filled(*Run(odd=WIDTH, every=16).segments(), pack="auto").close()
        assert not caught
        filled(*Run(odd=WIDTH).segments(), pack="auto").close()
    (warning,) = caught
    assert "The plan of obs has too many outliers" in str(warning.message)
    assert warning.filename.endswith("helpers.py")


def test_eviction_frees_the_overflow_and_rows_get_narrow_again(path):
    run, calm = Run(256, odd=40), Run(128, odd=1)
    with filled(*run.segments(), capacity=32 * LANES, pack=DECLARED, path=path) as buffer:
        run.check_episodes(buffer.episodes)
        run.check_batch(buffer.sample(256))
        pages = store_of(buffer).stitcher.store.arrays["patches/obs"]
        assert pages.stop - pages.start < pages.stop / 5
        assert buffer.sample(1, unpack=False).obs.packing.slots == 64
        for segment in calm.segments():
            buffer.add(segment)
        buffer.wait()
        pages = store_of(buffer).stitcher.store.arrays["patches/obs"]
        assert pages.start == pages.stop
        assert buffer.sample(1, unpack=False).obs.packing.slots == 2


@pytest.mark.parametrize("how", ["resume", "token", "load"])
def test_the_plan_and_the_outliers_survive_a_resume(how, tmp_path):
    run, options = Run(64, odd=100, every=2), {"pack": "auto", "capacity": 40 * LANES}
    with filled(*run.segments(0, 32), path=tmp_path, **options) as buffer:
        token = json.loads(json.dumps(buffer.checkpoint()))
        for segment in Run(96, odd=200, seed=1).segments(32) if how != "resume" else ():
            buffer.add(segment)
    where = {"load" if how == "load" else "path": tmp_path}
    resume = True if how == "resume" else token
    with filled(*run.segments(32), resume=resume, **where, **options) as buffer:
        run.check_episodes(buffer.episodes)
        run.check_batch(buffer.sample(256))
        assert buffer.stats().exceptions == filled(*run.segments(), **options).stats().exceptions
    with pytest.raises(ValueError, match=r"packing \(pack=\)"):
        filled(path=tmp_path, resume=True)


def test_verify_names_the_episodes_that_lose_outliers(tmp_path):
    run = Run(odd=40, every=8)
    filled(*run.segments(), pack=DECLARED, path=tmp_path).close()
    (shard,) = (tmp_path / "patches/obs").glob("c.*")
    shard.unlink()
    lost = []
    for episode in stitcher.open(tmp_path):
        try:
            run.check_episodes([episode])
        except stitcher.DamagedStore:
            lost.append(episode.id)
    assert 0 < len(lost) < len(stitcher.open(tmp_path))
    assert stitcher.verify(tmp_path, progress=False).damaged_episodes == lost


def test_a_sampler_joins_stores_with_different_plans(tmp_path):
    runs = [Run(), Run(seed=1)]
    runs[1].obs[:, :, :200] = runs[1].final[:, :, :200] = 0.5
    filled(*runs[0].segments(), pack="auto", path=tmp_path / "a").close()
    sampler = stitcher.Sampler(tmp_path)
    pool = sampler.pool(64)
    filled(*runs[1].segments(), pack="auto", path=tmp_path / "b").close()
    sampler.refresh()
    for batch in (sampler.sample(128), sampler.refill(pool, 16).sample(jax.random.key(0), 128)):
        batch = jax.device_get(batch)
        for i, run in enumerate(runs):
            own = batch.index[:, 1] // LANES == i
            assert len(run.check_batch(jax.tree.map(lambda x, own=own: x[own], batch)))


@pytest.mark.parametrize("odd", [40, WIDTH])
def test_a_pool_grows_when_the_store_outgrows_it(odd):
    run, key = Run(odd=odd), jax.random.key(0)
    buffer = filled(run.segment(0, 8), pack=DECLARED)
    pool = buffer.refill(buffer.pool(256), 64)
    for segment in run.segments(8):
        buffer.add(segment)
    buffer.wait()
    for _ in range(2):
        pool = buffer.refill(pool, 64)
    assert run.check_batch(pool.sample(key, 256)).max() > 24
    assert pool.sample(key, 1, unpack=False).obs.packing.slots == min(1 << odd.bit_length(), WIDTH)
    assert jax.tree.structure(pool) == jax.tree.structure(buffer.refill(pool, 64))


def test_a_pool_from_before_the_plan_is_restored_and_goes_on_alike(tmp_path):
    run, key = Run(odd=40), jax.random.key(0)
    with filled(pack="auto", path=tmp_path) as buffer:
        pool = buffer.pool(128, like=run.segment(0, 8))
        for segment in run.segments():
            buffer.add(segment)
            buffer.wait()
            pool = buffer.refill(pool, 32)
        token, saved = buffer.checkpoint(), jax.tree.map(np.array, jax.tree.leaves(pool))
        expected = buffer.refill(pool, 32).sample(key, 64)
    with filled(pack="auto", path=tmp_path, resume=token) as buffer:
        template = buffer.pool(128, empty=True)
        assert [x.shape for x in jax.tree.leaves(template)] == [x.shape for x in saved]
        pool = jax.tree.structure(template).unflatten(jax.device_put(saved))
        assert_same_bits(buffer.refill(pool, 32).sample(key, 64), expected)
    run.check_batch(expected)


def test_a_pool_from_before_the_plan_that_only_jit_refills_has_its_template():
    run, buffer = Run(), filled(pack="auto")
    pool = buffer.pool(128, like=run.segment(0, 8), empty=True)
    buffer.add(run.segment(0, 8))
    pool = jax.block_until_ready(jax.jit(lambda pool: buffer.in_jit.refill(pool, 32))(pool))
    shapes = [[x.shape for x in jax.tree.leaves(y)] for y in (pool, buffer.pool(128, empty=True))]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize("pack", ["auto", DECLARED])
def test_pack_grows_when_it_can_and_otherwise_names_the_setting(pack):
    run = Run(odd=100)
    first, *later = run.segments(to=jnp.asarray)
    with filled(first, pack=pack) as buffer:
        buffer.add(jax.jit(buffer.pack)(later[0]))
        with pytest.raises(stitcher.PackingError, match=r"slots taken.*patch_slots="):
            buffer.wait()
    for options, wrap in (({"patch_slots": 128}, jax.jit), ({}, lambda f: f)):
        with filled(first, pack=pack, **options) as buffer:
            for packed in map(wrap(buffer.pack), later):
                assert packed.obs.data.dtype == np.uint8
                buffer.add(packed)
            buffer.wait()
            run.check_episodes(buffer.episodes)


def _stacked(run):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *run.segments())


@pytest.mark.parametrize("pack", ["auto", DECLARED])
def test_in_jit_never_refuses_and_plans_from_the_first_real_segment(pack):
    run, buffer = Run(odd=WIDTH, every=2), filled(pack=pack)

    def step(_, segment):
        buffer.in_jit.add(segment)
        return None, buffer.in_jit.sample(8)

    batches, ready = jax.jit(lambda xs: jax.lax.scan(step, None, xs)[1])(_stacked(run))
    assert ready.all()
    assert run.check_batch(batches).max() >= 16
    buffer.wait()
    run.check_episodes(buffer.episodes)
    assert buffer.stats() == filled(*run.segments(), pack=pack).stats()


def train_from_a_pool(run, **options):
    buffer = filled(**options)

    def step(pool, segment):
        buffer.in_jit.add(segment)
        return buffer.in_jit.refill(pool, 64), None

    def train(xs):
        pool = buffer.in_jit.pool(64, like=jax.tree.map(lambda x: x[0], xs))
        return jax.lax.scan(step, pool, xs)[0].sample(jax.random.key(0), 64)

    return jax.block_until_ready(jax.jit(train)(_stacked(run)))


@pytest.mark.parametrize("options", [{"pack": "auto"}, {"pack": DECLARED, "patch_slots": 40}])
def test_a_pool_in_jit_has_room(options):
    run = Run(odd=40)
    assert run.check_batch(train_from_a_pool(run, **options)).max() >= 8


def test_a_pool_in_jit_that_is_outgrown_names_the_setting():
    code = """
import os
from packing.test_outliers import *
try:
    train_from_a_pool(Run(odd=40), pack=DECLARED)
except jax.errors.JaxRuntimeError as error:
    print(error, flush=True)
os._exit(0)  # JAX would raise it again at exit.
"""
    assert "Make room with patch_slots=64 or more" in run_python(code)


def test_each_run_has_its_own_plan():
    data = [Run(odd=40), Run(odd=40, seed=1)]
    data[1].obs[:, :, :200] = data[1].final[:, :, :200] = 0.5
    runs = stitcher.Runs([filled(run.segment(0, 8), pack="auto") for run in data])

    def train(run, segment):
        buffer = runs.in_jit(run)
        buffer.add(segment)
        return buffer.sample(16)[0], buffer.pool(64).sample(jax.random.key(0), 16)

    segments = jax.tree.map(lambda *xs: jnp.stack(xs), *(run.segment(8, 32) for run in data))
    for batches in jax.jit(jax.vmap(train))(jnp.arange(2), segments):
        for i, run in enumerate(data):
            run.check_batch(jax.tree.map(lambda x, i=i: x[i], batches))


class Spreading:
    """At step t of its episode, the first 3 * t columns are t / 8."""

    def reset(self, key):
        return jnp.zeros(WIDTH), jnp.int32(0)

    def step(self, key, time, action):
        obs = jnp.where(jnp.arange(WIDTH) < 3 * (time + 1), (time + 1).astype(float) / 8, 0)
        return obs, time + 1, jnp.float32(0), time == 39, jnp.bool_(False), {}


@pytest.mark.parametrize("pack", ["auto", DECLARED])
def test_a_collector_never_drops_a_step(pack):
    def policy(params, obs, state, key):
        return jnp.zeros(len(obs))

    with filled(pack=pack) as buffer:
        collector = Collector(buffer, Spreading(), policy, lanes=2, key=jax.random.key(0), steps=2)
        for _ in range(20):
            collector.collect()
    time = np.arange(40)[:, None]
    expected = np.where(np.arange(WIDTH) < 3 * time, time / 8, 0).astype(np.float32)
    assert_same_bits(np.asarray(buffer.episodes[1].obs), expected)


@pytest.mark.long
def test_outliers_and_derived_leaves_on_several_devices():
    code = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 3)
from dataclasses import replace
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from helpers import assert_same_bits, filled
from packing.test_outliers import Run

for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((3,), ("d",), axis_types=(kind,))
    run, rows = Run(odd=100, every=2), NamedSharding(mesh, P("d"))
    segments = [
        replace(x, obs={"x": x.obs, "y": -x.obs}, final_obs={"x": x.final_obs})
        for x in run.segments(to=lambda x: jax.device_put(x, NamedSharding(mesh, P(None, "d"))))
    ]
    with jax.set_mesh(mesh):
        buffer = filled(segments[0], pack="auto", derive={"y": lambda obs: -obs["x"]})
        pool = buffer.pool(96, sharding=rows)
        buffer.add(segments[1])
        for segment in segments[2:]:
            buffer.add(buffer.pack(segment))
        buffer.wait()
        pool = buffer.refill(pool, 96)
        batches = [buffer.sample(96, sharding=rows), pool.sample(jax.random.key(0), 96)]
        batches.append(buffer.unpack(buffer.sample(96, sharding=rows, unpack=False)))
        second = NamedSharding(mesh, P(None, "d"))
        wide = buffer.unpack(buffer.sample((2, 6), sharding=second, unpack=False))
    assert_same_bits(wide.obs["y"], -np.asarray(wide.obs["x"]))
    for batch in batches:
        assert batch.obs["y"].sharding.is_equivalent_to(rows, 2)
        assert_same_bits(batch.obs["y"], -np.asarray(batch.obs["x"]))
        plain = replace(batch, obs=batch.obs["x"], next_obs=batch.next_obs["x"])
        assert run.check_batch(plain).max() > 24
print("done")
"""
    assert run_python(code).split() == ["done"]
