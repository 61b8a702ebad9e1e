"""No call needs an implicit transfer. The ways to draw are in `test_every_source.py`."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import stitcher
from helpers import GUARDS, assert_same_bits, counting, filled, same_first_column
from stitcher.packing import Bits, OneHot, Patched

HINDSIGHT = stitcher.Hindsight(same_first_column, achieved="id")
KINDS = {
    "packed": {"pack": {"bits": Bits()}, "relabel": HINDSIGHT},
    "auto": {"pack": "auto", "relabel": HINDSIGHT},
    "overflowing": {"pack": {"bits": Patched(OneHot(), 1)}, "relabel": HINDSIGHT},
    "derived": {"derive": {"bits": lambda obs: bits(obs["id"])}, "relabel": HINDSIGHT},
    "scored on the host": {"pack": {"bits": Bits()}, "relabel": replace(HINDSIGHT, jit=False)},
    "goal set": {"relabel": stitcher.GoalSet("mask")},
}
MARKS = {"packed": (), "derived": pytest.mark.long}


def bits(ids):
    return (ids % 3 == 0).astype(np.float32)


def segment(start, kind):
    base = counting(start, start + 10, width=4)
    obs, final = ({"id": x, "bits": bits(x), "mask": x > 0} for x in (base.obs, base.final_obs))
    goal = np.zeros((10, 2), np.int32) if kind == "goal set" else None
    keys = jax.random.split(jax.random.key(start), (10, 2))
    return replace(base, obs=obs, final_obs=final, goal=goal, extras=keys)


def use(path, options, segments, key, sharding):
    """What a run gets from every call that is not a plain draw."""
    with filled(path=path, prioritize=1, **options) as buffer:
        buffer.add(segments[0])
        buffer.wait()
        buffer.add(segments[1])
        buffer.add(segments[2], copy=False)
        buffer.add(segments[3], device_axis=True)
        buffer.wait()
        batch = buffer.sample(8, unpack=False)
        buffer.update_priorities(batch.index, batch.weight)
        episode, step = buffer.episode_of(jax.device_get(batch.index)[0])
        found = [buffer.can_sample(8), buffer.unpack(batch), step, np.asarray(episode.obs["bits"])]
        found += [episode.extras, episode[1].obs, episode.final_obs]
        found += [buffer.sample(8, sharding=sharding), *buffer.passes(32, newest=80)]
        found += [buffer.sample(8, window=3), next(buffer.batches(8, sharding=sharding))]
        found += [str(stitcher.goal_summary(buffer, 64, progress=False))]
        if options["relabel"].jit:
            pool = buffer.refill(buffer.pool(64, like=segments[0], sharding=sharding), 8)
            found += [pool.ready, pool.added, pool.sample(key, 8)]
            found += [buffer.pool(64, empty=True).ready]
    with filled(**options) as copy:
        copy.add_episode(episode)
        found += [copy.sample(8)]
    with filled(load=path, prioritize=1, **options) as loaded:
        sampler = stitcher.Sampler(path, relabel=options["relabel"], derive=options.get("derive"))
        mixture = stitcher.Mixture([(loaded, 1), (sampler, 0)], seed=0)
        return [*found, mixture.sample(8, sharding=sharding)]


def without_keys(x):
    is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(x) if is_key else x


@pytest.mark.filterwarnings("ignore:The packing of")
@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=MARKS.get(x, pytest.mark.slow)) for x in KINDS]
)
def test_every_call_gives_the_same_under_a_guard(kind, tmp_path):
    segments = [segment(start, kind) for start in (0, 10, 20, 30)]
    segments[1:3] = jax.device_put(segments[1:3])
    segments[3] = jax.device_put(jax.tree.map(lambda x: x[None], segments[3]))
    sharding = NamedSharding(jax.make_mesh((1,), ("data",)), P("data"))
    arguments, found = (KINDS[kind], segments, jax.random.key(0), sharding), []
    for name, guard in GUARDS.items():  # First, since a constant travels only when it is compiled.
        with guard():
            found.append(use(tmp_path / name, *arguments))
    found.append(use(tmp_path / "unguarded", *arguments))
    *guarded, expected = jax.tree.map(without_keys, found)
    assert_same_bits(guarded, [expected] * 2)


@pytest.mark.parametrize("kind", ["packed", "derived"])
def test_numpy_segments_are_added_under_a_guard_for_the_process(kind):
    first = segment(0, kind)
    with GUARDS["process"](), filled(first, **KINDS[kind]) as buffer:
        assert_same_bits(buffer.episodes[0].obs["bits"], first.obs["bits"][:5, 0])


@pytest.mark.parametrize("kind", ["packed", "auto", "derived"])
def test_a_jitted_loop_adds_and_updates_priorities_under_a_guard(kind):
    buffer, first = filled(prioritize=1, **KINDS[kind]), jax.device_put(segment(0, kind))

    @jax.jit
    def step(segment):
        buffer.in_jit.add(segment)
        buffer.in_jit.truncate()
        batch, ready = buffer.in_jit.sample(8)
        buffer.in_jit.update_priorities(batch.index, batch.weight * 1e9, ready=ready)
        return batch.index

    jax.effects_barrier()
    with GUARDS["process"]():
        favourites = jax.device_get(step(first)).tolist()
        buffer.wait()
        assert all(x in favourites for x in jax.device_get(buffer.sample(8).index).tolist())
        step(first)  # After a barrier, JAX needs a new token.
        buffer.wait()
    assert len(buffer) == 40
