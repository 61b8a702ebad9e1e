"""A program with a pool compiled in would never see a refill. Right programs are not refused."""

from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import stitcher
from helpers import counting, filled

KEYS = jax.random.split(jax.random.key(0), 1)


@pytest.fixture
def buffer():
    return filled(counting(0, 20, width=1))


def learn(pool, keys):
    return pool.sample(keys.reshape(()), 4).reward


def drain(pool, keys):
    return jax.lax.scan(lambda pool, key: pool.take(key, 4)[:2], pool, keys)[1].reward


def on_one_device(function):
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(function, mesh=mesh, in_specs=P(), out_specs=P())


def of_an_object(pool):
    agent = SimpleNamespace(pool=pool)
    return jax.jit(lambda keys: learn(agent.pool, keys))


jitted = jax.jit(learn)
WRONG = {
    "a closure": lambda pool: jax.jit(lambda keys: learn(pool, keys)),
    "partial": lambda pool: jax.jit(partial(learn, pool)),
    "an attribute": of_an_object,
    "in an inner jit": lambda pool: jax.jit(jax.jit(partial(learn, pool))),
    "handed to an inner jit": lambda pool: jax.jit(partial(jitted, pool)),
    "in a scan": lambda pool: jax.jit(partial(jax.lax.map, partial(learn, pool))),
    "a scan's first carry": lambda pool: jax.jit(partial(drain, pool)),
    "vmap": lambda pool: jax.jit(jax.vmap(partial(learn, pool))),
    "pmap": lambda pool: jax.pmap(partial(learn, pool)),
    "shard_map": lambda pool: jax.jit(on_one_device(partial(learn, pool))),
    "ready alone": lambda pool: jax.jit(lambda _: pool.ready),
}
RIGHT = {
    "a bare map": lambda function: jax.lax.map(function, KEYS),
    "a bare scan": lambda function: jax.lax.scan(lambda _, x: (None, function(x)), None, KEYS),
    "a bare vmap": lambda function: jax.vmap(function)(KEYS),
    "eval_shape": lambda function: jax.eval_shape(function, KEYS),
    "make_jaxpr": lambda function: jax.make_jaxpr(function)(KEYS),
    "a function that is gone": lambda function: jax.jit(lambda x: function(x))(KEYS),
}


@pytest.mark.parametrize("how", WRONG)
def test_a_refill_is_refused_while_a_program_has_the_pool_in_it(how, buffer):
    program = WRONG[how](pool := buffer.pool(16))
    first = program(KEYS)
    with pytest.raises(ValueError, match="Pass the pool as an argument"):
        buffer.refill(pool, 4)
    assert np.array_equal(program(KEYS), first)  # Without a refill, it is a right program.
    assert buffer.refill(buffer.pool(16), 4).added == 4


@pytest.mark.parametrize("how", RIGHT)
def test_a_closure_that_is_in_no_program_is_not_refused(how, buffer):
    function = partial(learn, pool := buffer.pool(16))
    RIGHT[how](function)
    assert buffer.refill(pool, 4).added == 4


def test_a_pool_may_be_an_argument_or_the_carry_of_a_bare_scan(buffer):
    pool = buffer.pool(16)
    for function in (jitted, drain, jax.jit(drain), jax.pmap(learn, in_axes=(None, 0))):
        function(pool, KEYS)
        pool = buffer.refill(pool, 4)
        assert pool.added == 4


def test_a_closure_is_found_after_eval_shape_has_traced_it_and_in_a_mixture(buffer):
    mixed = stitcher.Mixture([(buffer, 0.5), (buffer, 0.5)])
    program = jax.jit(partial(learn, pool := mixed.pool(16)))
    jax.eval_shape(program, KEYS)
    program(KEYS)
    with pytest.raises(ValueError, match="Pass the pool as an argument"):
        mixed.refill(pool, 4)


def test_taking_from_a_pool_that_is_compiled_in_is_refused_at_once(buffer):
    """The pool that comes back is another, so no refill could tell."""
    pool = buffer.pool(16)
    program = jax.jit(lambda key: pool.take(key, 4))
    assert jax.eval_shape(program, KEYS[0])[1].reward.shape == (4,)
    with pytest.raises(ValueError, match="every call would give the same rows"):
        program(KEYS[0])
    assert buffer.refill(pool, 4).added == 4
