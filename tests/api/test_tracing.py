"""Host calls under JAX's transformations, where they would run once and never again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stitcher
from counter_env import KEY, LANES, Counter, chance
from helpers import assert_same_bits, counting, draw, filled
from stitcher.rollouts import Collector, GymnasiumCollector

TRANSFORMS = {
    "jit": lambda f: jax.jit(f)(1.0),
    "scan": lambda f: jax.lax.scan(lambda x, _: (f(x), None), 1.0, length=2),
    "cond": lambda f: jax.lax.cond(True, f, lambda x: x, 1.0),
    "vmap": lambda f: jax.vmap(f)(jnp.ones(2)),
    "jit of grad": lambda f: jax.jit(jax.grad(f))(1.0),
    "grad of checkpoint": lambda f: jax.grad(jax.checkpoint(f))(1.0),
}
READS = {
    "sample": lambda reader: reader.sample(4),
    "can_sample": lambda reader: reader.can_sample(4),
    "batches": lambda reader: reader.batches(4),
    "passes": lambda reader: reader.passes(4, newest=8),
    "update_priorities": lambda reader: reader.update_priorities(np.zeros((1, 3), int), [1e9]),
}


def assert_refused(name, call):
    def body(x):
        call()
        return x

    for transform in TRANSFORMS.values():
        with pytest.raises(ValueError, match=rf"{name}\)? is being traced.*in_jit.*vmap.*Runs"):
            transform(body)


def test_no_call_of_a_buffer_can_be_traced_and_trying_changes_nothing(tmp_path):
    buffer, twin = (filled(counting(0, 7), prioritize=1) for _ in range(2))
    for name, call in READS.items():
        assert_refused(name, lambda call=call: call(buffer))
    for name in ("wait", "flush", "checkpoint", "truncate", "close"):
        assert_refused(name, getattr(buffer, name))
    assert_refused("add", lambda: buffer.add(counting(7, 9)))  # No array of it is traced.
    assert_refused("save", lambda: buffer.save(tmp_path))
    assert not list(tmp_path.iterdir())
    for each in (buffer, twin):
        each.add(counting(7, 10))
        each.wait()
    assert_same_bits(draw(buffer), draw(twin))


def test_nor_of_a_sampler(tmp_path):
    filled(counting(0, 5), path=tmp_path).close()
    sampler = stitcher.Sampler(tmp_path, prioritize=1)
    for name, call in READS.items():
        assert_refused(name, lambda call=call: call(sampler))
    assert_refused("refresh", sampler.refresh)


@pytest.mark.parametrize("name", ["batches", "passes"])
def test_nor_of_an_iterator_that_was_made_outside(name):
    ours, twin = (READS[name](filled(counting(0, 5))) for _ in range(2))
    assert_refused(name, lambda: next(ours))
    assert_same_bits(next(ours), next(twin))


def test_nor_of_a_collector():
    import gymnasium as gym

    def stay(*_):
        return np.zeros(LANES, int)

    device = Collector(filled(), Counter(), chance, lanes=LANES, key=KEY)
    host = GymnasiumCollector(None, gym.make_vec("CartPole-v1", LANES), stay, key=KEY)
    carry = device.carry
    assert_refused("carry", lambda: setattr(device, "carry", carry))
    for collector in (device, host):
        assert_refused("collect", collector.collect)
        assert_refused("reset", lambda collector=collector: collector.reset(KEY))
        assert collector.collect().reward.shape == (8, LANES)


def test_a_collector_can_be_made_and_rolled_out_inside_jit():
    buffer = filled()

    @jax.jit
    def train(key):
        collector = Collector(buffer, Counter(), chance, lanes=LANES, key=key)
        buffer.in_jit.add(collector.rollout(collector.carry)[1])

    train(KEY)
    buffer.wait()
    assert buffer.stats().steps == 8 * LANES


def test_a_bare_gradient_runs_python_each_time_and_so_may_sample():
    buffer, twin = (filled(counting(0, 50)) for _ in range(2))
    gradient = jax.grad(lambda w: w * buffer.sample(8).action.sum().astype(float))
    assert [int(gradient(1.0)) for _ in range(3)] == [draw(twin, 8).action.sum() for _ in range(3)]
    with pytest.raises(ValueError, match="call add outside"):
        jax.jvp(lambda r: buffer.add(stitcher.Segment(r, r, r, r)), *[(jnp.ones((1, 2)),)] * 2)
