"""Every row that carries a derived leaf is checked, and right rows pass on any device."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import stitcher
from helpers import assert_same_bits, filled, run_python
from stitcher._src.write import derive_checks
from stitcher.rollouts import Collector

STEPS, LANES = 10, 7
DERIVE = {"twice": lambda obs: 2 * obs["x"]}


def doubled(steps=STEPS, lanes=LANES, width=3):
    """Each lane's episode ends in the last step. No other row of `final_obs` is right."""
    x = np.random.default_rng(0).random((2, steps, lanes, width), np.float32)
    done = np.arange(steps)[:, None].repeat(lanes, 1) == steps - 1
    obs, final = ({"x": a, "twice": 2 * a} for a in x)
    final["twice"][:-1] = -1
    zeros = np.zeros((steps, lanes), np.float32)
    return stitcher.Segment(
        obs, zeros, zeros, done & False, done, final, goal=jax.tree.map(np.copy, obs)
    )


@partial(jax.jit, static_argnums=0)
def in_jit(buffer, segment):
    buffer.in_jit.add(segment)


WAYS = {
    "numpy": lambda b, x: b.add(x),
    "device": lambda b, x: b.add(jax.device_put(x)),
    "mixed": lambda b, x: b.add(
        replace(jax.device_put(x), obs=x.obs | {"x": jnp.array(x.obs["x"])})
    ),
    "pack": lambda b, x: b.add(b.pack(x)),
    "scan": lambda b, x: b.add(jax.lax.map(b.pack, jax.device_put(x))),
    "vmap": lambda b, x: b.add(jax.vmap(jax.vmap(b.pack))(jax.device_put(x))),
    "in_jit": in_jit,
    "constants": lambda b, x: jax.jit(lambda: b.in_jit.add(x))(),
}


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of 4 rows, for a function of its own, so that no earlier program is used."""
    monkeypatch.setattr(derive_checks, "_BLOCK_BYTES", 100)
    return {"twice": lambda obs: 2 * obs["x"]}


@pytest.mark.parametrize("add", WAYS.values(), ids=WAYS)
def test_one_wrong_value_anywhere_refuses_its_segment(add, small_blocks):
    places = [
        ("obs", 0, 0),
        ("obs", 9, 6),
        ("goal", 4, 3),
        ("final_obs", 9, 0),
        ("final_obs", 9, 6),
    ]
    with filled(derive=small_blocks) as buffer:
        add(buffer, doubled())
        buffer.wait()
        for name, step, lane in places:
            bad = doubled()
            getattr(bad, name)["twice"][step, lane, 2] = 5
            add(buffer, bad)
            with pytest.raises(stitcher.DeriveError) as raised:
                buffer.wait()
            error = raised.value
            assert (error.leaf, error.step, error.lane) == (f"{name}['twice']", step, lane)
            assert (error.column, error.value) == (2, 5)
            buffer.truncate()
        assert buffer.stats().steps == STEPS * LANES


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
@pytest.mark.parametrize("row", [0, 64, 149, None])
def test_every_row_of_a_whole_episode_is_checked(autoreset, row):
    episode = jax.tree.map(lambda x: x[:, 0], replace(doubled(150, 1), goal=None))
    episode = replace(episode, final_obs=jax.tree.map(lambda x: x[-1], episode.final_obs))
    with filled(derive=DERIVE, autoreset=autoreset) as buffer:
        buffer.add_episode(episode)
        (episode.final_obs["twice"] if row is None else episode.obs["twice"][row])[1] = 5
        with pytest.raises(stitcher.DeriveError) as raised:
            buffer.add_episode(episode)
        assert row in (None, raised.value.step)
        assert len(buffer.episodes) == 1


class Count:
    """It counts from 0 to 5, and `twice` is wrong at one number, in about one episode of ten."""

    def __init__(self, wrong_at):
        self.wrong_at = wrong_at

    def reset(self, key):
        state = jnp.float32(0), jax.random.bernoulli(key, 0.1)
        return self._obs(*state), state

    def step(self, key, state, action):
        x, rare = state[0] + 1, state[1]
        return self._obs(x, rare), (x, rare), x, x == 5, jnp.bool_(0), {}

    def _obs(self, x, rare):
        return {"x": x, "twice": jnp.where(rare & (x == self.wrong_at), -1, 2 * x)}


@pytest.mark.parametrize(("wrong_at", "leaf"), [(3, "obs['twice']"), (5, "final_obs['twice']")])
def test_a_collector_checks_every_lane_and_final_observation(wrong_at, leaf):
    buffer, key = filled(derive=DERIVE), jax.random.key(0)
    Collector(buffer, Count(wrong_at), lambda _, obs, *rest: obs["x"], lanes=64, key=key).collect()
    with pytest.raises(stitcher.DeriveError) as raised:
        buffer.close()
    assert (raised.value.leaf, buffer.stats().steps) == (leaf, 0)


def test_the_check_takes_little_memory_and_leaves_a_few_bytes_a_row(monkeypatch):
    monkeypatch.setattr(derive_checks, "_BLOCK_BYTES", 2**16)
    buffer = filled(derive={"twice": lambda obs: jnp.tile(obs["x"], (1, 1000)).cumsum(axis=1)})
    segment = replace(doubled(32, 32, 1), goal=None)
    obs = segment.obs | {"twice": np.zeros((32, 32, 1000), np.float32)}
    program = jax.jit(buffer.pack).lower(replace(segment, obs=obs, final_obs=obs)).compile()
    memory = program.memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < obs["twice"].nbytes / 8


def of_obs(obs):
    zeros = np.zeros(next(iter(obs.values())).shape[:2], np.float32)
    return stitcher.Segment(obs, zeros, zeros, zeros == 0)


@pytest.mark.parametrize("put", [lambda x: x, jax.device_put])
def test_the_rounding_of_a_small_difference_is_no_error(put):
    x = np.random.default_rng(0).random((64, 64, 3), np.float32)
    true = x[..., 0].astype(np.float64) * x[..., 1] / 3 - x[..., 2] / 7
    derive = {"y": lambda obs: obs["x"][:, 0] * obs["x"][:, 1] / 3 - obs["x"][:, 2] / 7}
    segment = put(of_obs({"x": x, "y": true.astype(np.float32)}))
    assert filled(segment, derive=derive).stats().steps == 64 * 64


RGB = np.random.default_rng(0).integers(256, size=(6, 2, 8, 8, 3), dtype=np.uint8)


def grey(*, gpu, red=0.299, dtype=np.float32, precision=None):
    """On a `gpu`, a matmul's factors keep 10 bits unless JAX is asked for all."""

    @jax.jit
    def function(obs):
        x, w = obs["rgb"].astype(np.float32), jnp.float32([red, 0.587, 0.114])
        if gpu and (precision or jax.config.jax_default_matmul_precision) != "highest":
            x, w = (jax.lax.reduce_precision(a, 8, 10) for a in (x, w))
        return jnp.matmul(x, w, precision=precision).astype(dtype)

    return {"grey": function}


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_rows_made_with_tf32_pass_and_come_back_alike_on_every_device(dtype, tmp_path):
    on_gpu, on_cpu = (grey(gpu=x, dtype=dtype) for x in (True, False))
    coarse, exact = (np.array(x["grey"]({"rgb": RGB})) for x in (on_gpu, on_cpu))
    segments = [of_obs({"rgb": RGB, "grey": x}) for x in (coarse, exact)]
    with filled(*segments, derive=on_gpu, path=tmp_path) as buffer:
        batch = buffer.sample(8)
    # Two programs may round the last bit differently. TF32 is off by hundreds of times more.
    assert not np.allclose(coarse, exact, rtol=1e-6, atol=0)
    np.testing.assert_allclose(batch.obs["grey"], on_cpu["grey"](batch.obs), rtol=1e-6)
    for derive in (on_gpu, on_cpu):
        first = stitcher.open(tmp_path, derive=derive)[0].obs["grey"][0]
        np.testing.assert_allclose(first, exact[0, 0], rtol=1e-6)
        filled(derive=derive, path=tmp_path, resume=True).close()
    with pytest.raises(ValueError, match="has changed"):
        stitcher.open(tmp_path, derive=grey(gpu=False, red=0.3, dtype=dtype))
    coarse[3, 1, 2, 2] += 3
    with pytest.raises(stitcher.DeriveError, match="step 3, lane 1"):
        filled(segments[0], derive=on_gpu)


@pytest.mark.parametrize("gpu", [False, True])
def test_digests_in_the_default_precision_are_accepted(gpu, tmp_path):
    """Earlier releases wrote the same digests as a function does that asks for that precision."""
    filled(of_obs({"rgb": RGB}), derive=grey(gpu=gpu, precision="default"), path=tmp_path).close()
    for here in (False, True):
        assert len(stitcher.open(tmp_path, derive=grey(gpu=here))) == 12
    with pytest.raises(ValueError, match="has changed"):
        stitcher.open(tmp_path, derive=grey(gpu=False, red=0.31))


def test_whole_numbers_made_with_tf32_are_accepted_on_such_a_device(tmp_path):
    derive = grey(gpu=True, dtype=np.uint8, precision="default")
    filled(of_obs({"rgb": RGB}), derive=derive, path=tmp_path).close()
    assert len(stitcher.open(tmp_path, derive=grey(gpu=True, dtype=np.uint8))) == 12


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_all_that_can_be_traced_can_be_traced_under_a_mesh(kind):
    key, buffer = jax.random.key(0), filled(derive=DERIVE, prioritize=1)
    plain, mixed = filled(derive=DERIVE), None

    def step(segment):
        plain.in_jit.add(plain.pack(segment))
        buffer.in_jit.add(segment)
        batch = buffer.in_jit.sample(4)[0]
        buffer.in_jit.update_priorities(batch.index, batch.weight)
        pool = plain.in_jit.refill(plain.in_jit.pool(32), 8)
        pooled = plain.unpack(pool.sample(key, 4, unpack=False))
        return batch, pooled, mixed.in_jit.sample(4)[0], mixed.in_jit.pool(32).sample(key, 4)

    with jax.set_mesh(jax.make_mesh((1,), ("data",), axis_types=(kind,))):
        mixed = stitcher.Mixture([(plain, 0.5), (stitcher.Sampler(plain), 0.5)])
        for batch in jax.jit(step)(doubled()):
            assert batch.obs["x"].all()
            assert_same_bits(batch.obs["twice"], 2 * batch.obs["x"])


@pytest.mark.slow
def test_rows_are_checked_on_several_devices():
    code = """
import jax, numpy as np, pytest, stitcher
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 4)
x, done = np.random.default_rng(0).random((5, 8, 3), np.float32), np.ones((5, 8), bool)
for kind in AxisType.Auto, AxisType.Explicit:
    mesh, spec = jax.make_mesh((4,), ("lanes",), axis_types=(kind,)), P(None, "lanes")
    buffer = stitcher.EpisodeBuffer(999, autoreset="same_step", derive={"y": lambda o: 2 * o["x"]})
    mapped = jax.jit(jax.shard_map(buffer.pack, mesh=mesh, in_specs=spec, out_specs=spec))
    for prepare in lambda x: x, buffer.pack, jax.jit(buffer.pack), mapped:
        obs, final = {"x": x, "y": 2 * x}, {"x": -x, "y": -2 * x}
        final["y"][3, 6, 1] = 9
        segment = stitcher.Segment(obs, x, x, done, final_obs=final)
        with jax.set_mesh(mesh):
            buffer.add(prepare(jax.device_put(segment, NamedSharding(mesh, spec))))
        error = pytest.raises(stitcher.DeriveError, buffer.wait).value
        print(error.step, error.lane)
        buffer.truncate()
"""
    assert run_python(code) == "3 6\n" * 8
