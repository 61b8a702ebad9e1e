"""Several seeds in one program, each with a buffer of its own."""

import dataclasses
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stitcher
from helpers import FUTURE, assert_same_bits, counting, filled, run_python, same_first_column
from stitcher.packing import Bits

slow = pytest.mark.slow


def make(count, *segments, **options):
    return stitcher.Runs(filled(*segments, seed=seed, **options) for seed in range(count))


def marked(segment, mark):
    """A segment whose observations say whose it is."""
    return dataclasses.replace(segment, obs=segment.obs + 100 * mark)


def marks(buffer):
    return {int(x) for e in buffer.episodes for x in np.unique(np.asarray(e.obs) % 1000 // 100)}


def adder(runs, **shape):
    return lambda run, mark: runs.in_jit(run).add(marked(counting(0, 5, **shape), mark))


def each(function, *arguments):
    results = [function(*row) for row in zip(*arguments, strict=True)]
    return jax.tree.map(lambda *xs: np.stack(xs), *results)


def nested(train, *arguments):
    results = jax.jit(jax.vmap(jax.vmap(train)))(*(x.reshape(2, 2) for x in arguments))
    return jax.tree.map(lambda x: np.reshape(np.asarray(x), (4, *x.shape[2:])), results)


WAYS = {
    "jit of vmap": lambda train, *xs: jax.jit(jax.vmap(train))(*xs),
    "map": lambda train, *xs: jax.lax.map(lambda row: train(*row), xs),
    "calls": lambda train, *xs: each(jax.jit(train), *xs),
    "vmap of jit": lambda train, *xs: jax.vmap(jax.jit(train))(*xs),
    "bare vmap": lambda train, *xs: jax.vmap(train)(*xs),
    "nested vmap": nested,
    "map in groups": lambda train, *xs: jax.lax.map(lambda row: train(*row), xs, batch_size=3),
}


def check_training(name, **form):
    segments = each(lambda t: counting(t, t + 2, lanes=4), range(0, 12, 2))
    order, shares = np.int32([2, 0, 3, 1]), np.float32([0.3, 0.5, 0.9, 1])
    runs, alone = (make(4, relabel=FUTURE, prioritize=0.5) for _ in range(2))

    def train(run, share):
        def step(_, segment):
            buffer = runs.in_jit(run)
            buffer.add(marked(segment, run))
            batch, ready = buffer.sample(16, gamma=share, beta=share, **form)
            buffer.update_priorities(batch.index, batch.index[:, 0].astype(float), ready=ready)
            return None, (batch, ready)

        return jax.lax.scan(step, None, segments)[1]

    batches, ready = jax.device_get(WAYS[name](train, order, shares))
    assert ready.tolist() == [[False] * 2 + [True] * 4] * 4
    for i, (run, share) in enumerate(zip(order, shares, strict=True)):
        buffer = alone[run]
        for t in range(6):
            buffer.add(marked(jax.tree.map(lambda x, t=t: x[t], segments), run))
            buffer.wait()
            batch = jax.tree.map(lambda x, at=(i, t): x[at], batches)
            if buffer.can_sample(16):
                expected = buffer.sample(16, gamma=share, beta=share, **form)
                buffer.update_priorities(expected.index, np.asarray(expected.index)[:, 0])
                assert_same_bits(batch, expected)
            else:
                assert not any(x.any() for x in jax.tree.leaves(batch))
        assert marks(runs[run]) == {run}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[slow] * (i > 1)) for i, n in enumerate(WAYS)]
)
def test_each_run_draws_what_its_buffer_draws_alone(name):
    check_training(name)


@slow
@pytest.mark.optimized
@pytest.mark.parametrize("form", [{}, {"n_step": 3}, {"window": 4, "stack": 2}])
def test_also_in_every_form_of_batch(form):
    check_training("jit of vmap", **form)


@pytest.mark.parametrize("name", WAYS)
def test_a_buffer_that_is_taken_out_holds_all_that_its_run_added(name):
    runs = make(4)
    WAYS[name](adder(runs), np.int32([3, 1, 0, 2]), np.int32([5, 6, 7, 8]))
    assert [marks(buffer) for buffer in runs] == [{7}, {6}, {8}, {5}]
    assert [buffer.stats().steps for buffer in runs] == [10] * 4


def test_runs_are_a_sequence_and_all_close_even_if_one_raises(tmp_path):
    buffers = [filled(path=tmp_path / str(i), pack=Bits()) for i in range(3)]
    runs = stitcher.Runs(buffers)
    assert (len(runs), list(runs), runs[-1], runs[1:]) == (3, buffers, buffers[2], buffers[1:])
    ones = np.ones((1, 2), np.float32)
    add = jax.jit(lambda run, x: runs.in_jit(run).add(stitcher.Segment(x, ones, ones, ones)))
    for run, value in enumerate([1, 0.5, 1]):
        add(run, np.full((1, 2, 8), value, np.float32))
    with pytest.raises(stitcher.PackingError, match=r"value 0\.5"), runs:
        pass
    assert [len(stitcher.open(tmp_path / str(i))) for i in (0, 2)] == [2, 2]
    for buffer in runs:
        with pytest.raises(ValueError, match="closed"):
            buffer.add(counting(0, 1))


@pytest.mark.optimized
def test_every_bit_is_kept_under_vmap():
    runs = make(2, pack={"bits": Bits()})
    words = np.arange(2 * 2**16).astype(np.uint16).reshape(2, 1, 2, -1)  # Large, and every NaN.
    wide, ones = np.full((1, 2), 2**40 + 1), np.ones((1, 2), np.float32)
    keys = jax.random.split(jax.random.key(0), (2, 1, 2))

    def add(run, narrow, key):
        obs = {"bits": jnp.full((1, 2, 9), run), "narrow": narrow, "key": key, "wide": wide}
        runs.in_jit(run).add(stitcher.Segment(obs, ones, ones, ones))

    jax.jit(jax.vmap(add))(jnp.arange(2), words.view(jnp.bfloat16), keys)
    for run, lane in np.ndindex(2, 2):
        expected = {
            "bits": np.full((1, 9), run, np.int32),
            "narrow": words[run, :, lane].view(jnp.bfloat16),
            "key": np.asarray(jax.random.key_data(keys))[run, :, lane],
            "wide": wide[:, lane],
        }
        assert_same_bits(runs[run].episodes[lane].obs, expected)


def test_a_gradient_may_sample():
    runs, alone = (make(2, counting(0, 20)) for _ in range(2))
    slope = jax.grad(lambda gamma, run: runs.in_jit(run).sample(16, gamma=gamma)[0].discount.sum())
    slopes = jax.jit(jax.vmap(slope))(jnp.float32([0.5, 0.25]), jnp.arange(2))
    assert slopes.tolist() == [np.sum(np.asarray(b.sample(16).discount)) for b in alone]


def test_threads_may_share_one_program_with_large_segments():
    runs, start = make(3), threading.Barrier(3)
    add = jax.jit(adder(runs, width=20_000)).lower(0, 0).compile()

    def work(run):
        start.wait(60)
        for _ in range(5):
            add(run, run)
        return marks(runs[run]), runs[run].stats().steps

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(3))) == [({run}, 50) for run in range(3)]


@pytest.mark.parametrize("run", [-1, 2, 2**32, 1.0, True, None, "0", [0], np.arange(2)])
def test_a_run_that_is_no_index_is_refused(run):
    with pytest.raises(ValueError, match=r"run must be one integer|Pass 0 to 1"):
        make(2).in_jit(run)


def test_also_if_it_is_traced():
    runs = make(2)
    for run in (1.0, True, np.arange(2)):
        with pytest.raises(ValueError, match="run must be one integer"):
            jax.jit(runs.in_jit)(run)
    with pytest.raises(ValueError, match=r"Use runs\.in_jit"):
        jax.jit(lambda run: runs[run])(0)


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ([0, 2], "run is 2, and there are 2"),
        ([0, -1], "run is -1"),
        ([1, 1], "Run 1 comes 2 times"),
    ],
)
def test_wrong_runs_stop_the_program_before_any_buffer_changes(order, message):
    runs = make(2)

    def work():  # A failed effect is raised again by every later barrier of its thread.
        with pytest.raises(Exception, match=message):  # noqa: PT012
            jax.jit(jax.vmap(adder(runs)))(np.int32(order), np.int32(order))
            jax.effects_barrier()
        return [buffer.stats().steps for buffer in runs]

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == [0, 0]


def test_seeds_that_would_share_a_run_are_refused_while_tracing():
    runs, two = make(2), jnp.arange(2)
    add = adder(runs)
    for program in (
        lambda: jax.vmap(lambda mark: add(0, mark))(two),
        lambda: jax.vmap(jax.jit(add), (None, 0))(0, two),
        lambda: jax.vmap(jax.vmap(add), (None, 0))(two, jnp.eye(2, dtype=int)),
        lambda: jax.vmap(jax.vmap(add, (None, 0)))(two, jnp.eye(2, dtype=int)),
    ):
        with pytest.raises(ValueError, match="all would share one buffer"):
            program()
    with pytest.raises(ValueError, match="maps 3 seeds, and there are 2 runs"):
        jax.vmap(add)(jnp.arange(3), jnp.arange(3))
    assert [buffer.stats().steps for buffer in runs] == [0, 0]


def test_a_branch_or_loop_that_differs_by_seed_is_refused_under_vmap_and_works_under_map():
    runs = make(2)
    add = adder(runs)

    def branch(run):
        jax.lax.cond(run == 0, lambda: add(run, 1), lambda: None)

    def loop(run):
        jax.lax.while_loop(lambda i: i < run, lambda i: add(run, 2) or i + 1, 0)

    for program in (branch, loop):
        with pytest.raises(Exception, match=r"IO effects? not supported in vmap"):
            jax.jit(jax.vmap(program))(jnp.arange(2))
        jax.lax.map(program, jnp.arange(2))
    assert [(marks(buffer), buffer.stats().steps) for buffer in runs] == [({1}, 10), ({2}, 10)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"relabel": FUTURE}, "relabel"),
        ({"pack": Bits()}, "pack"),
        ({"autoreset": "next_step"}, "autoreset"),
        ({"prioritize": 0.5}, "whether they prioritize"),
    ],
)
def test_buffers_that_need_different_programs_are_refused(options, message):
    with pytest.raises(ValueError, match=f"Runs 0 and 2 differ in {message}"):
        stitcher.Runs([filled(), filled(), filled(**options)])


def test_so_are_other_lists_and_no_more_than_that():
    buffer = filled()
    with pytest.raises(ValueError, match="no buffers"):
        stitcher.Runs([])
    with pytest.raises(ValueError, match="0 and 1 are the same buffer"):
        stitcher.Runs([buffer] * 2)
    for wrong in (buffer, [buffer, None]):
        with pytest.raises(TypeError, match="list of EpisodeBuffers"):
            stitcher.Runs(wrong)
    sweep = stitcher.Runs(
        filled(capacity=100 * i, prioritize=1 / i, relabel=stitcher.Hindsight(same_first_column))
        for i in (1, 2)
    )
    assert len(sweep) == 2


def test_segments_must_have_one_form():
    with pytest.raises(ValueError, match="0 and 1 hold segments that differ"):
        stitcher.Runs([filled(counting(0, 5)), filled(counting(0, 5, width=3))])
    runs = make(2)
    runs[1].add(counting(0, 5, width=3))
    with pytest.raises(ValueError, match="add one segment to each buffer"):
        runs.in_jit(1).sample(4)
    with pytest.raises(ValueError, match="obs has shape"):
        adder(runs)(0, 0)
    runs[0].add(counting(0, 5, width=4))
    with pytest.raises(ValueError, match="0 and 1 hold segments that differ"):
        runs.in_jit(1).sample(4)


class Obs(NamedTuple):
    frame: np.ndarray


def test_a_resumed_store_may_join_new_ones(tmp_path):
    plain = counting(0, 5)
    segment = dataclasses.replace(plain, obs=Obs(plain.obs), final_obs=Obs(plain.final_obs))
    filled(segment, path=tmp_path).close()
    with stitcher.Runs([filled(path=tmp_path, resume=True), filled(segment), filled()]) as runs:
        jax.lax.map(lambda run: runs.in_jit(run).add(segment), jnp.arange(3))
        assert isinstance(runs.in_jit(0).sample(4)[0].obs, Obs)
    assert [len(buffer.episodes) for buffer in runs] == [4, 4, 2]


ONE_CORE = """
import os, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from helpers import *
import jax.numpy as jnp
runs = stitcher.Runs(filled(queue_bytes=1, path=f"{sys.argv[1]}/{i}") for i in range(3))
# With 50 lanes a segment is a megabyte. With 2 it is small, but three together are not.
first = jax.tree.map(jnp.asarray, counting(0, 5, lanes=int(sys.argv[2]), width=1001))

def train(run, time):
    def step(time, _):
        obs = first.obs + 1000 * time
        row = obs, first.action + time, first.reward, first.terminated
        runs.in_jit(run).add(stitcher.Segment(*row, final_obs=-obs - 1))
        return time + 5, runs.in_jit(run).sample(8)[0]

    return jax.lax.scan(step, time.astype(jnp.int32), length=10)

train = jax.jit(jax.vmap(train, (0, None)))
# An argument that is not ready yet makes JAX run the program on a thread of its own.
slow = jax.jit(lambda x: jnp.linalg.matrix_power(x, 64).sum())
zeros = jnp.zeros((1000, 1000))
check_counting_batch(train(np.arange(3), slow(zeros))[1])
train(np.arange(3), slow(zeros) + 50)
assert [buffer.stats().steps for buffer in runs] == [100 * int(sys.argv[2])] * 3
train(np.arange(3), slow(zeros) + 100)  # It is still running when Python exits.
"""


@slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.optimized
@pytest.mark.parametrize("lanes", [2, 50])
def test_large_segments_and_full_queues_on_one_core(tmp_path, lanes):
    run_python(ONE_CORE, tmp_path, lanes)
    assert [len(stitcher.open(tmp_path / str(i))) for i in range(3)] == [30 * lanes] * 3
