"""`take`, priorities and odd rows on four forced host devices. They need a process of their own."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import stitcher
from helpers import ROOT, assert_same_bits, check_counting_batch, filled, run_python
from read.test_pool_overflow import DECLARED, add, is_odd, segment, shapes
from read.test_pool_take import is_zeros, many, names, prioritized

KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("ignore:The packing of .* has too many outliers")


@pytest.mark.long
def test_in_a_process_with_four_devices(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=4", prepend=" ")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    code = "import sys, pytest; sys.exit(pytest.main(['-qpno:cacheprovider', sys.argv[1]]))"
    output = run_python(code, f"{__file__}::Sharded", cwd=ROOT, timeout=280)
    assert re.search(r"\d+ passed in", output), output


def over(spec, shape=(4,), kind=AxisType.Auto):
    return NamedSharding(jax.make_mesh(shape, ("a", "b")[: len(shape)], (kind,) * len(shape)), spec)


def per_device(function, sharding):
    specs = {"in_specs": sharding.spec, "out_specs": sharding.spec}
    return jax.jit(jax.shard_map(function, mesh=sharding.mesh, **specs))


class Sharded:
    __test__ = jax.device_count() == 4

    @pytest.mark.parametrize(
        ("size", "spec", "mesh", "kind"),
        [
            (16, P("a"), (4,), AxisType.Auto),
            ((2, 8), P(None, "b"), (2, 2), AxisType.Explicit),
            ((4, 4), P("b", "a"), (2, 2), AxisType.Auto),
        ],
    )
    def test_takes_give_the_rows_of_sample_once(self, size, spec, mesh, kind):
        ours, theirs, sharding = many(), many(), over(spec, mesh, kind)
        take = jax.jit(lambda pool: pool.take(KEY, size))
        with jax.set_mesh(sharding.mesh):
            pool = ours.refill(ours.pool(40, sharding=sharding, empty=True), 32)
            for _ in range(2):
                pool, first, _ = take(pool)
                pool, second, ready = pool.take(KEY, size)
                assert ready
                assert sorted(names(first) + names(second)) == names(theirs.sample(32))
                assert first.reward.sharding.is_equivalent_to(sharding, first.reward.ndim)
                pool, batch, ready = take(pool)
                assert is_zeros(batch)
                assert not ready
                pool = ours.refill(pool, 32)

    @pytest.mark.parametrize("mixed", [False, True])
    def test_take_inside_shard_map(self, mixed):
        buffer, sharding = many(), over(P("a"))
        reader = stitcher.Mixture([(buffer, 0.5), (buffer, 0.5)], seed=0) if mixed else buffer

        def take(pool):
            pool, batch, ready = pool.take(KEY, 4)
            return pool, batch, ready[None]

        pool, seen, take = reader.pool(32, sharding=sharding), [], per_device(take, sharding)
        everything = names(pool.take(KEY, 32)[1])
        for expected in (True, True, False):
            pool, batch, ready = take(pool)
            assert ready.tolist() == [expected] * 4
            seen += names(batch) * expected
        assert sorted(seen) == everything
        assert take(reader.refill(pool, 16))[2].all()

    def test_weights_are_over_the_largest_of_all_devices(self):
        sharding = over(P("a"))
        pool = prioritized(np.arange(1.0, 11)).pool(64, sharding=sharding)
        inside = per_device(lambda pool: pool.sample(KEY, 2, beta=0.5), sharding)(pool)
        for batch in jax.device_get([pool.sample(KEY, 8, beta=0.5), inside]):
            check_counting_batch(batch)
            weight = (1.0 + batch.index[:, 0]) ** -0.5
            assert np.allclose(batch.weight, weight / weight.max())
            assert len(set(weight.reshape(4, 2).max(axis=1))) > 1

    @pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
    def test_odd_rows_come_back_on_each_device(self, kind):
        parts, sharding = [segment(0)], over(P("a"), kind=kind)
        buffer = filled(*parts, capacity=32, pack=DECLARED)
        first, odd = shapes(pool := buffer.pool(96, sharding=sharding)), []
        for seed, count in enumerate([3, 36, 0, 0, 0, 0], 1):
            parts.append(segment(seed, count))
            add(parts[-1], buffer)
            pool = buffer.refill(pool, 80)
            assert shapes(pool) == shapes(buffer.pool(96, sharding=sharding, empty=True))
            batch = jax.device_get(pool.sample(KEY, 256))
            at = batch.index[:, 0], batch.index[:, 1]
            assert_same_bits(batch.obs, np.vstack([x.obs for x in parts])[at])
            assert_same_bits(batch.next_obs, np.vstack([x.final_obs for x in parts])[at])
            odd.append(is_odd(batch.obs).any())
        assert odd == [True] * 3 + [False] * 3
        assert shapes(pool) == first

    def test_a_pool_stays_on_its_default_device_through_takes_and_odd_rows(self):
        buffer, device = filled(segment(0), pack=DECLARED), jax.devices()[2]
        with jax.default_device(device):
            pool = buffer.pool(32)
        add(segment(1, odd=9), buffer)
        for rows in (32, 0):
            pool = buffer.refill(pool, rows)
            assert {y for x in jax.tree.leaves(pool) for y in x.devices()} == {device}
        pool = buffer.refill(pool.take(KEY, 8)[0], 8)
        assert {y for x in jax.tree.leaves(pool) for y in x.devices()} == {device}
