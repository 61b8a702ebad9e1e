"""Segments and batches on four forced host devices. They need a process of their own."""

import dataclasses
import os
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import stitcher
import walks
from helpers import (
    FUTURE,
    GUARDS,
    ROOT,
    assert_same_bits,
    check_counting_batch,
    counting,
    draw,
    filled,
    lanes_from,
    run_python,
)
from stitcher._src.write import transfer
from stitcher.packing import Bits

OPTIONS = {"relabel": stitcher.Hindsight(FUTURE.reward_fn, achieved="id"), "pack": {"bits": Bits()}}
NAMES, COLLECTIVES = ("model", "data"), "all-gather|all-to-all|all-reduce|collective-permute"
WINDOW = stitcher.Window(7, start="segment", across=True)


@pytest.mark.skipif(jax.device_count() == 4, reason="this is that process")
@pytest.mark.long
def test_in_a_process_with_four_devices(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=4", prepend=" ")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    code = (
        "import sys, pytest; sys.exit(pytest.main(['-q', '-p', 'no:cacheprovider', sys.argv[1]]))"
    )
    output = run_python(code, f"{__file__}::Sharded", cwd=ROOT, timeout=280)
    assert re.search(r"\d+ passed in", output), output


def mesh(shape=(4,), names=("data",), kind=AxisType.Auto):
    return jax.make_mesh(shape, names, (kind,) * len(shape))


def whole():
    base = counting(0, 10, lanes=8, width=4)
    obs, final = (
        {"id": x, "bits": (x % 3 == 0).astype(np.float32)} for x in (base.obs, base.final_obs)
    )
    keys, state = jax.random.split(jax.random.key(0), (10, 8)), np.arange(8, dtype=np.int32)
    return dataclasses.replace(base, obs=obs, final_obs=final, extras=keys, state=state)


def over_lanes(segment, mesh, axes="data"):
    rows = jax.device_put(
        dataclasses.replace(segment, state=None), NamedSharding(mesh, P(None, axes))
    )
    return dataclasses.replace(
        rows, state=jax.device_put(segment.state, NamedSharding(mesh, P(axes)))
    )


def by_shard_map(segment):
    specs = dataclasses.replace(jax.tree.map(lambda _: P(None, "data"), segment), state=P("data"))
    return jax.jit(jax.shard_map(lambda x: x, mesh=mesh(), in_specs=(specs,), out_specs=specs))(
        segment
    )


def by_pmap(segment):
    rows = jax.tree.map(
        lambda x: jnp.moveaxis(x.reshape(10, 4, 2, *x.shape[2:]), 1, 0),
        dataclasses.replace(segment, state=None),
    )
    return jax.pmap(lambda x: x)(dataclasses.replace(rows, state=segment.state.reshape(4, 2)))


def mixed(segment):
    """As XLA may leave it: some arrays on every device, one on one, and one on the host."""
    reward = jax.device_put(segment.reward, NamedSharding(mesh(), P()))
    action = jax.device_put(segment.action, jax.devices()[2])
    sharded = over_lanes(segment, mesh())
    return dataclasses.replace(sharded, reward=reward, action=action, terminated=segment.terminated)


def plain(batch):
    return dataclasses.replace(batch, extras=jax.random.key_data(batch.extras))


LAYOUTS = {
    "named": lambda s: over_lanes(s, mesh()),
    "explicit": lambda s: over_lanes(s, mesh(kind=AxisType.Explicit)),
    "one device": lambda s: over_lanes(s, mesh((1,), kind=AxisType.Explicit)),
    "replicas": lambda s: over_lanes(s, mesh((2, 2), NAMES)),
    "packed": lambda s: jax.jit(filled(**OPTIONS).pack)(
        over_lanes(s, mesh(kind=AxisType.Explicit))
    ),
    "shard_map": by_shard_map,
    "pmap": by_pmap,
    "mixed": mixed,
}


class Sharded:
    __test__ = "device_count=4" in os.environ.get("XLA_FLAGS", "")

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_a_sharded_segment_is_stored_like_a_whole_one_and_never_gathered(
        self, layout, monkeypatch
    ):
        expected = filled(whole(), **OPTIONS).sample(64, window=WINDOW)
        programs, take = [], transfer._pack_and_copy

        def spy(*arguments):
            programs.append(take.lower(*arguments).compile().as_text())
            bundle = take(*arguments)
            assert layout == "one device" or not any(x.is_fully_replicated for x in bundle.arrays)
            return bundle

        monkeypatch.setattr(transfer, "_pack_and_copy", spy)
        segment, buffer = LAYOUTS[layout](whole()), filled(**OPTIONS)
        buffer.add(segment, device_axis=layout == "pmap")
        for x in jax.tree.leaves(segment):
            if isinstance(x, jax.Array):
                x.delete()  # As donation does.
        buffer.wait()
        assert_same_bits(plain(buffer.sample(64, window=WINDOW)), plain(expected))
        assert len(programs) == 1
        assert not re.search(COLLECTIVES, programs[0])

    def test_segments_that_are_not_split_over_lanes_are_refused(self):
        with pytest.raises(ValueError, match="pass device_axis=True"):
            filled(by_pmap(whole()))
        segment = jax.device_put(counting(0, 4, lanes=4), NamedSharding(mesh(), P(None, "data")))
        features = jax.device_put(segment.obs, NamedSharding(mesh(), P(None, None, "data")))
        with pytest.raises(ValueError, match=r"obs is split as .* over its lanes alone"):
            filled(dataclasses.replace(segment, obs=features))

    @pytest.mark.parametrize(
        ("shape", "spec", "kind", "options"),
        [
            (64, P("data"), AxisType.Auto, {}),
            ((3, 8), P(None, "data"), AxisType.Explicit, {"n_step": 3, "gamma": 0.5, "stack": 2}),
            (8, P("data"), AxisType.Explicit, {"window": WINDOW, "unpack": False}),
        ],
    )
    @pytest.mark.parametrize("jit", [True, False])
    def test_each_device_gets_its_own_rows_of_the_same_batch(self, shape, spec, kind, options, jit):
        relabel = dataclasses.replace(OPTIONS["relabel"], jit=jit)
        buffers = [
            filled(whole(), **OPTIONS | {"relabel": relabel}, prioritize=1) for _ in range(2)
        ]
        sharding = NamedSharding(mesh(kind=kind), spec)
        batch = buffers[0].sample(shape, sharding=sharding, **options)
        assert_same_bits(plain(batch), plain(buffers[1].sample(shape, **options)))
        buffers[0].update_priorities(batch.index, batch.weight)
        prefetched = next(buffers[0].batches(shape, sharding=sharding, **options))
        for x in jax.tree.leaves([batch, prefetched, buffers[0].unpack(batch)]):
            assert x.sharding.is_equivalent_to(sharding, x.ndim)

    @pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
    def test_under_a_mesh_that_is_set_for_the_whole_program(self, kind):
        expected, ambient = (
            filled(whole(), whole(), **OPTIONS),
            mesh((2, 2), NAMES, kind),
        )
        expected = [plain(expected.sample(8, n_step=2, gamma=0.5)) for _ in range(2)]
        segments = whole(), over_lanes(whole(), ambient)
        with jax.set_mesh(ambient):
            buffer, sharding = filled(*segments, **OPTIONS), NamedSharding(ambient, P("data"))
            batches = [buffer.sample(8, n_step=2, gamma=0.5, sharding=s) for s in (None, sharding)]
        assert_same_bits(list(map(plain, batches)), expected)

    @pytest.mark.parametrize(
        ("shape", "spec", "kind"),
        [
            (256, P("data"), AxisType.Auto),
            ((2, 128), P(None, ("model", "data")), AxisType.Explicit),
        ],
    )
    def test_each_device_draws_from_its_own_part_of_a_pool(self, shape, spec, kind):
        buffer, devices = filled(counting(0, 500), relabel=FUTURE), mesh((2, 2), NAMES, kind)
        sharding, key = NamedSharding(devices, spec), jax.random.key(0)
        with jax.set_mesh(devices):
            pool = buffer.refill(buffer.refill(buffer.pool(2048, sharding=sharding), 700), 700)
            program = jax.jit(lambda pool: pool.sample(key, shape)).lower(pool).compile()
            batch = program(pool)
        check_counting_batch(batch)
        assert not re.search(COLLECTIVES, program.as_text())
        assert all(x.sharding.is_equivalent_to(sharding, x.ndim) for x in jax.tree.leaves(batch))
        shards = 2 ** len(jax.tree.leaves(tuple(spec)))
        for x in jax.tree.leaves(pool):
            assert len(x.addressable_shards[0].data) * shards == len(x)
        parts = {np.asarray(x.data).tobytes() for x in batch.index.addressable_shards}
        assert len(parts) == shards
        with pytest.raises(ValueError, match="a size that the devices divide"):
            pool.sample(key, 7)

    @pytest.mark.parametrize(("split", "spec"), [(True, P("data")), (True, P()), (False, P())])
    def test_a_pool_inside_shard_map(self, split, spec):
        sharding = NamedSharding(mesh(), P("data") if split else P())
        buffer, keys = filled(counting(0, 500)), jax.random.split(jax.random.key(0), 4)
        pool = buffer.pool(2048, like=counting(0, 1), **{"sharding": sharding} if split else {})
        pool = buffer.refill(pool if split else jax.device_put(pool, sharding), 100)
        options = {"mesh": mesh(), "in_specs": (spec, P("data")), "out_specs": P("data")}
        batch = jax.jit(jax.shard_map(lambda p, k: p.sample(k[0], 64), **options))(pool, keys)
        assert batch.obs.shape == (256, 40)
        check_counting_batch(batch)

    def test_a_mixed_pool_inside_shard_map(self):
        mixed = stitcher.Mixture([(filled(counting(0, 50)), x) for x in (0.25, 0.75)])
        pool = mixed.pool(512, sharding=NamedSharding(mesh(), P("data")))
        options = {"mesh": mesh(), "in_specs": P("data"), "out_specs": P("data")}
        keys = jax.random.split(jax.random.key(0), 4)
        batch = jax.jit(jax.shard_map(lambda p, k: p.sample(k[0], 8), **options))(pool, keys)
        assert np.asarray(batch.source).reshape(4, 8).sum(axis=1).tolist() == [6] * 4

    @pytest.mark.parametrize("spec", [P("data"), P(("data", "model"))])
    def test_a_resumed_run_refills_a_sharded_pool_as_the_first_did(self, spec, tmp_path):
        sharding = NamedSharding(mesh((2, 2), NAMES), spec)
        with filled(counting(0, 40), path=tmp_path) as buffer:
            pool = buffer.refill(buffer.pool(2048, sharding=sharding), 700)
            token, saved = buffer.checkpoint(), jax.tree.map(jnp.copy, pool)
            pool = buffer.refill(pool, 700)
        with filled(path=tmp_path, resume=token) as resumed:
            assert_same_bits(resumed.refill(saved, 700), pool)

    @pytest.mark.parametrize(
        ("shape", "spec", "kind", "pooled"),
        [
            ((3, 24), P(None, ("model", "data")), AxisType.Explicit, False),
            ((6, 12), P("model", "data"), AxisType.Auto, True),
        ],
    )
    def test_each_device_has_the_shares_of_a_mixture(self, shape, spec, kind, pooled):
        devices, key = mesh((2, 2), NAMES, kind), jax.random.key(0)
        sharding, segment = NamedSharding(devices, spec), counting(0, 2000, lanes=50, width=1)
        first = filled(segment, prioritize=None if pooled else 1)
        mixed = stitcher.Mixture([(first, 0.3), (filled(lanes_from(100, segment)), 0.7)])
        with jax.set_mesh(devices):
            if pooled:
                pool = mixed.refill(mixed.pool(2**17, sharding=sharding), 64)
                program = jax.jit(lambda pool: pool.sample(key, shape)).lower(pool).compile()
                batch = program(pool)
                assert not re.search(COLLECTIVES, program.as_text())
            else:
                batch = mixed.sample(shape, sharding=sharding)
                mixed.update_priorities(batch.index, batch.weight)
        assert all(x.sharding.is_equivalent_to(sharding, x.ndim) for x in jax.tree.leaves(batch))
        source, (time, lane, _) = (
            np.asarray(batch.source),
            np.moveaxis(np.asarray(batch.index), -1, 0),
        )
        assert np.array_equal(
            np.asarray(batch.obs)[..., 0], 1000 * time + lane % 2**24 + 100 * source
        )
        assert len(np.unique(batch.obs)) == 72
        hands = [row for x in batch.source.addressable_shards for row in np.asarray(x.data)]
        for rows in (source, *source, *hands):
            assert abs(rows.sum() - 0.7 * rows.size) < 1

    @pytest.mark.parametrize("way", ["pmap", "pmap of vmap"])
    def test_each_device_trains_runs_of_its_own(self, way):
        runs, alone = (
            stitcher.Runs(filled(seed=i, relabel=FUTURE, prioritize=1) for i in range(4))
            for _ in range(2)
        )
        segments = [counting(t, t + 5, width=3000) for t in (0, 5)]  # Each travels in pieces.
        segments, order = jax.tree.map(lambda *xs: np.stack(xs), *segments), np.int32([2, 0, 3, 1])

        def train(runs, run):
            def step(_, segment):
                buffer.add(lanes_from(10 * run, segment))
                batch, ready = buffer.sample(8)
                buffer.update_priorities(batch.index, batch.index[:, 0] + 1, ready=ready)
                return None, (batch, buffer.can_sample(16))

            buffer = runs.in_jit(run)
            batches = jax.lax.scan(step, None, segments)[1]
            return batches, buffer.refill(buffer.pool(16), 4).sample(jax.random.key(0), 8)

        ours = partial(train, runs)
        if way == "pmap":
            found = jax.pmap(ours)(order)
        else:
            found = jax.device_get(jax.pmap(jax.vmap(ours))(order.reshape(2, 2)))
            found = jax.tree.map(lambda x: x.reshape(4, *x.shape[2:]), found)
        assert_same_bits(found, jax.lax.map(partial(train, alone), order))
        for run, buffer in enumerate(runs):
            assert [episode.obs[0, 0] % 1000 // 10 for episode in buffer.episodes] == [run] * 4

    def test_devices_may_draw_from_one_buffer_but_not_add_to_it(self):
        buffer, devices = filled(counting(0, 50)), np.arange(4)
        batch = jax.pmap(lambda _: buffer.in_jit.sample(8)[0])(devices)
        check_counting_batch(batch)
        assert len({x.tobytes() for x in np.asarray(batch.index)}) == 4
        for in_jit in (buffer.in_jit, stitcher.Runs([buffer]).in_jit(0)):
            with pytest.raises(ValueError, match="every device would add to the same lanes"):
                jax.pmap(lambda _, in_jit=in_jit: in_jit.add(counting(50, 55)))(devices)
        jax.pmap(lambda _: buffer.in_jit.add(counting(50, 55)))(devices[:1])
        buffer.wait()
        assert len(buffer) == 110

    @pytest.mark.parametrize("guard", GUARDS)
    def test_sharded_segments_and_batches_under_a_transfer_guard(self, guard):
        sharding, key = NamedSharding(mesh(), P("data")), jax.random.key(0)
        segments = over_lanes(whole(), mesh()), mixed(whole()), by_pmap(whole())

        def use():
            buffer = filled(*segments[:2], relabel=OPTIONS["relabel"], prioritize=1)
            buffer.add(segments[2], device_axis=True)
            buffer.wait()
            batches = [buffer.sample(8, sharding=sharding)]
            buffer.update_priorities(batches[0].index, batches[0].weight)
            batches += buffer.passes(12, newest=16, sharding=sharding)
            for reader in (buffer, stitcher.Mixture([(buffer, 0.5)] * 2, seed=0)):
                pool = reader.refill(reader.pool(64, sharding=sharding), 16)
                batches += [next(reader.batches(8, sharding=sharding)), pool.take(key, 8)[1]]
            return batches

        with GUARDS[guard]():
            guarded = use()
        assert_same_bits(list(map(plain, guarded)), list(map(plain, use())))

    def test_a_pool_stays_on_the_device_that_it_was_made_on(self):
        buffer, device = filled(counting(0, 10)), jax.devices()[3]
        with jax.default_device(device):
            pool = buffer.refill(buffer.refill(buffer.pool(64), 16), 16)
            assert pool.sample(jax.random.key(0), 4).obs.devices() == {device}

    def test_one_device_and_passes(self):
        buffer, device = filled(counting(0, 10)), jax.devices()[3]
        assert buffer.sample(5, sharding=jax.device_put(0, device).sharding).obs.devices() == {
            device
        }
        sharding = NamedSharding(mesh(), P("data"))
        passes = buffer.passes(8, newest=20, sharding=sharding)
        assert [b.obs.addressable_shards[0].data.shape[0] for b in passes] == [2, 2, 1]
        with pytest.raises(ValueError, match="a size that the devices divide"):
            buffer.passes(8, newest=18, sharding=sharding)
        with pytest.raises(ValueError, match="a size that the devices divide"):
            draw(buffer, 6, sharding=sharding)
        with pytest.raises(ValueError, match="Name the batch's axes alone"):
            draw(buffer, 8, sharding=NamedSharding(mesh(), P(None, "data")))

    def test_further_goals_are_sharded_and_their_rows_are_read(self):
        sharding, goals = NamedSharding(mesh(), P("data")), {"actor": stitcher.Hindsight()}
        options = {"only": ["goals"], "stack": 2}
        with walks.buffer_of(goals=goals) as buffer, walks.buffer_of(goals=goals) as other:
            batch = buffer.sample(16, sharding=sharding, **options)
            assert_same_bits(batch, other.sample(16, **options))
            assert np.array_equal(buffer.read(batch.index).action, 2 * walks.code_of(batch.index))
        assert batch.goals["actor"].goal["xy"].sharding.is_equivalent_to(sharding, 2)
