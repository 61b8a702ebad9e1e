"""Training loops that are one jitted scan."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stitcher
from helpers import FUTURE, assert_same_bits, check_counting_batch, counting, filled, run_python
from stitcher.packing import Bits


def stacked(segments):
    return jax.tree.map(lambda *xs: np.stack(xs), *segments)


@pytest.mark.parametrize("form", [{}, {"n_step": 3}, {"window": 4, "stack": 2}])
def test_a_scan_draws_the_same_batches_as_a_python_loop(form):
    segments = [counting(t, t + 2, lanes=4) for t in range(0, 20, 2)]
    inside, outside = (filled(relabel=FUTURE, prioritize=0.5) for _ in range(2))

    def step(_, segment):
        inside.in_jit.add(segment)
        batch, ready = inside.in_jit.sample(16, gamma=0.9, **form)
        update = batch.index, batch.index[:, 0].astype(float)
        jax.lax.cond(ready, lambda: inside.in_jit.update_priorities(*update), lambda: None)
        return None, (batch, ready)

    batches, ready = jax.jit(lambda xs: jax.lax.scan(step, None, xs)[1])(stacked(segments))
    assert ready.tolist() == [False] * 2 + [True] * 8
    for i, segment in enumerate(segments):
        outside.add(segment)
        outside.wait()
        batch = jax.tree.map(lambda x, i=i: x[i], batches)
        if outside.can_sample(16):
            expected = outside.sample(16, gamma=0.9, **form)
            outside.update_priorities(expected.index, expected.index[:, 0])
            assert_same_bits(batch, expected)
        else:
            assert not any(x.any() for x in jax.tree.leaves(batch))


def test_packing_keys_and_errors():
    buffer = filled(pack={"bits": Bits()}, unfinished=True)

    @jax.jit
    def step(value, key):
        obs = {"bits": jnp.full((2, 3, 50_000), value), "key": jax.random.split(key, (2, 3))}
        zeros = np.zeros((2, 3), np.float32)
        buffer.in_jit.add(stitcher.Segment(obs, zeros, zeros, zeros))
        return buffer.in_jit.sample(2)[0]

    batch = step(1.0, jax.random.key(0))
    assert batch.obs["bits"].all()
    assert (
        batch.next_obs["key"] == jax.random.split(jax.random.key(0), (2, 3))[1, batch.index[:, 1]]
    ).all()
    step(0.5, jax.random.key(0))
    with pytest.raises(stitcher.PackingError, match=r"value 0\.5"):
        buffer.wait()


def test_what_cannot_work_is_refused_while_tracing():
    buffer = filled()
    with pytest.raises(ValueError, match=r"Put in_jit\.add before"):
        jax.jit(lambda: buffer.in_jit.sample(4))()
    buffer.add(counting(0, 5))
    with pytest.raises(ValueError, match="needs a length"):
        jax.jit(lambda: buffer.in_jit.sample(4, window="episode"))()
    with pytest.raises(ValueError, match="obs has shape"):
        jax.jit(buffer.in_jit.add)(counting(5, 10, width=3))
    check_counting_batch(jax.jit(lambda: buffer.in_jit.sample(4)[0])())


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["bare", "jit"])
def test_under_vmap_the_error_names_runs(wrap):
    buffer = filled(counting(0, 5), prioritize=1)
    calls = [
        (buffer.in_jit.add, stacked([counting(5, 10)] * 2)),
        (lambda x: buffer.in_jit.update_priorities(np.zeros(3, int), x), jnp.ones(2)),
    ]
    for call, argument in calls:
        with pytest.raises(ValueError, match=r"under vmap.*stitcher\.Runs"):
            jax.vmap(wrap(call))(argument)
    buffer.wait()
    assert buffer.stats().steps == 10


def test_priorities_change_only_if_the_batch_is_ready():
    buffer = filled(counting(0, 5), prioritize=1)
    update = jax.jit(lambda x: buffer.in_jit.update_priorities(np.zeros(3, int), 1e9, ready=x))
    for ready in (False, True):
        update(ready)
        buffer.wait()
        assert (not buffer.sample(64).index.any()) == ready
    with pytest.raises(ValueError, match="ready must be the one flag"):
        update(np.ones(2, bool))


def test_gamma_and_beta_can_be_annealed_in_a_scan_also_on_a_closed_buffer():
    inside, outside = (filled(counting(0, 20), relabel=FUTURE, prioritize=1) for _ in range(2))
    index = np.array([[t, 0, 0] for t in range(20)])
    for buffer in (inside, outside):
        buffer.update_priorities(index, np.arange(1.0, 21))
        buffer.close()

    def draw(share):
        return inside.in_jit.sample(16, n_step=2, gamma=share, beta=share)[0]

    shares = np.float32([0.25, 0.5, 1])
    batches = jax.lax.map(draw, shares)
    for i, share in enumerate(shares):
        expected = outside.sample(16, n_step=2, gamma=share, beta=share)
        assert_same_bits(jax.tree.map(lambda x, i=i: x[i], batches), expected)
    slope = jax.jit(jax.grad(lambda gamma: inside.in_jit.sample(16, gamma=gamma)[0].discount.sum()))
    assert slope(0.5) == outside.sample(16).discount.sum()
    with pytest.raises(ValueError, match="gamma must be one number"):
        jax.jit(draw)(shares)


TRACED_TOO_LARGE = """
from helpers import *
buffer = filled(counting(0, 5))
try:
    jax.block_until_ready(jax.jit(lambda beta: buffer.in_jit.sample(4, beta=beta))(99.0))
except Exception as error:
    print(error, flush=True)
os._exit(0)  # A failed effect would be raised again by every later barrier.
"""


def test_a_traced_share_is_checked_when_the_program_runs():
    assert "beta must be a number from 0 to 1, not 99.0" in run_python(TRACED_TOO_LARGE)


ONE_CORE = """
import os, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from helpers import *
import jax.numpy as jnp
buffer = filled(queue_bytes=1, relabel=FUTURE, path=sys.argv[1])
first = jax.tree.map(jnp.asarray, counting(0, 5, lanes=50, width=1001))  # A megabyte.

def step(time, _):
    obs = first.obs + 1000 * time
    row = obs, first.action + time, first.reward, first.terminated
    buffer.in_jit.add(stitcher.Segment(*row, final_obs=-obs - 1))
    return time + 5, buffer.in_jit.sample(64)[0]

train = jax.jit(lambda time: jax.lax.scan(step, time.astype(jnp.int32), length=20))
# An argument that is not ready yet makes JAX run the program on a thread of its own.
slow = jax.jit(lambda x: jnp.linalg.matrix_power(x, 64).sum())
zeros = jnp.zeros((1000, 1000))
check_counting_batch(train(slow(zeros))[1])
train(slow(zeros) + 100)  # It is still running when Python exits.
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.optimized
@pytest.mark.long
def test_large_segments_and_a_full_queue_on_one_core(tmp_path):
    run_python(ONE_CORE, tmp_path)
    assert len(stitcher.open(tmp_path)) == 40 * 50
