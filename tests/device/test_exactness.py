"""Values that JAX would change on the way: 64-bit ones, and the NaNs of narrow floats."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stitcher
from counter_env import KEY, LANES, Counter, chance
from helpers import assert_same_bits, filled, for_the_process
from stitcher.packing import Raw
from stitcher.rollouts import Act, Collector

BIG = 2**40 + 7
ANY_GOAL = stitcher.Hindsight(lambda achieved, goal, extras: jnp.zeros(len(extras)))


def one_episode(x, **fields):
    """Two steps of one lane, with `x` in every observation."""
    x, reward = jax.tree.map(lambda x: np.stack([x[None]] * 2), x), np.zeros((2, 1), np.float32)
    done = np.array([[False], [True]])
    return stitcher.Segment(x, x, reward, done, final_obs=x, extras=reward, **fields)


def add_in_jit(buffer, segment):
    jax.jit(lambda: buffer.in_jit.add(segment))()
    buffer.wait()


@pytest.mark.parametrize("pack", [None, Raw()])
@pytest.mark.parametrize("value", [np.int64(BIG), np.uint64(2**63 + 1), np.float64(0.1)], ids=repr)
def test_in_jit_add_keeps_a_64_bit_constant(value, pack):
    buffer, rows = filled(pack=pack), [np.array([value]), np.ones(1, value.dtype)]
    for row in rows:
        add_in_jit(buffer, one_episode(row))
    for episode, row in zip(buffer.episodes, rows, strict=True):
        assert_same_bits((episode.obs[0], episode.action[1], episode.final_obs), (row,) * 3)


def test_a_constant_that_fits_32_bits_mixes_with_traced_arrays_and_a_larger_one_is_refused():
    buffer, small = filled(), one_episode(np.array([7]))
    add_in_jit(buffer, small)
    jax.jit(buffer.in_jit.add)(small)
    with pytest.raises(ValueError, match="obs has dtype int64; expected int32"):
        add_in_jit(buffer, one_episode(np.array([BIG])))
    buffer.wait()
    assert [episode.obs[0, 0] for episode in buffer.episodes] == [7, 7]


def test_a_constant_is_copied_when_it_is_traced():
    buffer, segment = filled(), one_episode(np.array([BIG]))
    add = jax.jit(lambda: buffer.in_jit.add(segment))
    add()
    segment.obs[:] = 0
    add()
    buffer.wait()
    assert [episode.obs[0, 0] for episode in buffer.episodes] == [BIG, BIG]


def relabeled(segment, **options):
    trajectory = jax.tree.map(lambda x: x[:, 0], segment)
    return stitcher.relabel(KEY, trajectory, ANY_GOAL, autoreset="same_step", **options)


def test_relabel_refuses_an_integer_that_would_wrap():
    segment = one_episode({"id": np.array([BIG])})
    packed = filled(pack={"id": Raw()}).pack(segment)
    for given in (segment, packed):
        with pytest.raises(ValueError, match=rf"obs\['id'\] holds {BIG}.*jax_enable_x64"):
            relabeled(given)
    with pytest.raises(ValueError, match="packed int64 leaf cannot be unpacked"):
        relabeled(replace(packed, obs=jax.device_put(packed.obs)))
    assert relabeled(one_episode(np.array([7]))).goal.tolist() == [[7], [7]]
    with jax.enable_x64(True):
        assert relabeled(segment).goal["id"].tolist() == [[BIG], [BIG]]


def test_a_collector_refuses_an_integer_that_would_wrap():
    ids = np.full(LANES, BIG)

    def new(policy=chance, **options):
        return Collector(None, Counter(), policy, lanes=LANES, key=KEY, **options)

    collector = new()
    for name, call in {
        "params": lambda: collector.collect({"goal": ids}),
        "carry": lambda: setattr(collector, "carry", collector.carry._replace(key=np.int64(BIG))),
        "policy_state": lambda: new(policy_state=ids),
        "Act.goal": new(lambda *arguments: Act(chance(*arguments), goal=ids)).collect,
        "extras": new(extras_fn=lambda step: ids).collect,
    }.items():
        with pytest.raises(ValueError, match=f"{name}.* holds {BIG}"):
            call()


def every_value():
    """All bit patterns of two dtypes. The larger leaf goes to a callback in pieces."""
    bits = np.arange(2**16, dtype=np.uint16)
    return {
        "large": bits.view(jnp.bfloat16),
        "small": bits[:256].astype("u1").view(jnp.float8_e5m2),
    }


def assert_every_value(*trees):
    for tree in jax.device_get(trees):
        for name, expected in every_value().items():
            for row in tree[name].reshape(-1, len(expected)):
                assert row.tobytes() in (expected.tobytes(), bytes(expected.nbytes))
            assert tree[name].view(np.uint8).any()


@pytest.mark.optimized
def test_narrow_nans_pass_in_jit_add():
    buffer = filled()
    jax.jit(buffer.in_jit.add)(one_episode(every_value()))
    buffer.wait()
    assert_same_bits(
        (buffer.episodes[0][1].obs, buffer.episodes[0].final_obs), (every_value(),) * 2
    )


@pytest.mark.parametrize(
    "form", [{}, {"n_step": 2, "gamma": 1, "stack": 2}, {"window": 2}], ids=str
)
@pytest.mark.optimized
def test_narrow_nans_pass_sample(form):
    segment = one_episode(every_value())
    buffer = filled(replace(segment, goal=segment.obs), relabel=ANY_GOAL)
    for batch in buffer.sample(2, **form), jax.jit(lambda: buffer.in_jit.sample(2, **form)[0])():
        last = batch.own_goal if "window" in form else batch.next_obs
        assert_every_value(batch.obs, batch.action, batch.goal, last)


@pytest.mark.optimized
def test_narrow_nans_and_gradients_pass_relabel():
    batch = jax.jit(relabeled)(one_episode(every_value()))
    assert_every_value(batch.obs, batch.next_obs, batch.goal)

    @jax.jit
    def total(obs):
        return relabeled(replace(one_episode(np.ones(1, obs.dtype)), obs=obs)).next_obs.sum()

    assert jax.grad(total)(jnp.ones((2, 1, 1), jnp.bfloat16)).ravel().tolist() == [0, 1]


DTYPES = {
    "bytes": "bool int8 uint8 float8_e4m3fn float8_e5m2fnuz float8_e8m0fnu",
    "less than bytes": "int2 int4 uint4 float4_e2m1fn",
    "words": "int16 uint16 float16 bfloat16 int32 uint32 float32 complex64",
    "x64": "bool int64 uint64 float64 complex128",
}


def any_bits(name, shape, rng):
    dtype = np.dtype(name)
    if name == "bool":
        return rng.random(shape) < 0.5
    data = rng.integers(2 ** min(jax.dtypes.itemsize_bits(dtype), 8), size=(*shape, dtype.itemsize))
    return data.astype(np.uint8).view(dtype)[..., 0]


@pytest.mark.parametrize("compiled", ["quickly", pytest.param("fully", marks=pytest.mark.slow)])
@pytest.mark.parametrize("group", DTYPES)
def test_every_dtype_passes_the_callbacks_bit_for_bit(group, compiled):
    rng, done = np.random.default_rng(0), np.arange(15).reshape(5, 3) >= 12
    # Odd sizes, so that no leaf leaves the next one aligned.
    leaves = {name: any_bits(name, (5, 3, 7), rng) for name in DTYPES[group].split()}
    scalars = jax.tree.map(lambda x: x[..., 0], leaves)
    segment = stitcher.Segment(leaves, scalars, np.zeros((5, 3), np.float32), done)
    with for_the_process("jax_enable_x64", group == "x64"):
        inside, outside = filled(), filled(jax.device_put(segment))

        @jax.jit
        def program(segment):
            inside.in_jit.add(segment)
            return inside.in_jit.sample(15)[0], inside.in_jit.pool(15).take(KEY, 15)[1]

        batches = jax.device_get([*program(segment), outside.sample(15)])
    for batch in batches:
        at = batch.index[:, 0], batch.index[:, 1]
        expected = jax.tree.map(lambda x, at=at: x[at], (leaves, scalars))
        assert_same_bits((batch.obs, batch.action), expected)


def test_an_empty_leaf_is_refused_and_an_empty_update_passes_a_callback():
    buffer = filled(prioritize=1)
    with pytest.raises(ValueError, match="Use None in place of an empty one"):
        jax.jit(buffer.in_jit.add)(one_episode(np.zeros(0, np.float32)))
    segment = one_episode(np.ones(1, np.float32))
    jax.jit(buffer.in_jit.add)(jax.tree.map(lambda x: x[:0], segment))
    jax.jit(buffer.in_jit.add)(segment)
    jax.jit(buffer.in_jit.update_priorities)(np.zeros((0, 3), np.int32), np.zeros(0, np.float32))
    buffer.wait()
    assert len(buffer) == 2
    assert buffer.sample(8).weight.tolist() == [1] * 8


def test_relabel_checks_gamma():
    segment = one_episode(np.zeros(1, np.float32))
    for gamma in (99, -0.1, np.nan, jnp.array(1.5)):
        with pytest.raises(ValueError, match="gamma must be a number from 0 to 1"):
            relabeled(segment, gamma=gamma)
    discount = jax.jit(lambda gamma: relabeled(segment, gamma=gamma).discount)
    assert discount(0.5).tolist() == [0.5, 0]
    assert np.isnan(discount(99.0)[0])
