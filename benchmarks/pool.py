"""Rows a second from a pool, refills included, beside flashbax's pairs."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import stitcher
from benchmarks.common import SMALL_GOAL, WHOLE_GOAL, Workload, filled, warm
from benchmarks.figures import Figure, Measured, interleaved, seconds
from benchmarks.sampling import BATCH, flashbax_buffer

POOL_ROWS, REFILL = 2**18, 2**15
WAYS = "scan", "calls"
KEY = jax.random.key(0)


def learner(draw: Callable[[Any, jax.Array], Any], batches: int) -> Callable[[Any], Any]:
    """A jitted scan over so many batches. Each is made in full, as the scan's carry."""

    @jax.jit
    def learn(source: Any, key: jax.Array) -> Any:
        first = jax.tree.map(jnp.zeros_like, jax.eval_shape(draw, source, key))
        keys = jax.random.split(key, batches)
        return jax.lax.scan(lambda _, key: (draw(source, key), None), first, keys)[0]

    keys = iter(list(jax.random.split(KEY, 1000)))
    return lambda source: learn(source, next(keys))


def from_pool(*, unpack: bool) -> Callable[[Any, jax.Array], Any]:
    return lambda pool, key: pool.sample(key, BATCH, 0.99, unpack)


def training(
    buffer: stitcher.EpisodeBuffer | stitcher.Sampler, *, reuse: int = 1, unpack: bool = False
) -> Callable[[], float]:
    """A stopwatch for a loop of refills and batches. It gives the seconds for each row drawn."""
    pool, learn = buffer.pool(POOL_ROWS), learner(from_pool(unpack=unpack), REFILL * reuse // BATCH)
    iterations = 4 if unpack else 16

    def stopwatch() -> float:
        nonlocal pool
        start = time.perf_counter()
        for _ in range(iterations):
            pool = buffer.refill(pool, REFILL)
            batch = learn(pool)
        jax.block_until_ready(batch)
        return (time.perf_counter() - start) / (iterations * REFILL * reuse)

    return stopwatch


def alone(draw: Callable[[Any, jax.Array], Any], source: Any, batches: int) -> dict[str, Any]:
    """Two stopwatches, for batches in a scan and in single calls. Each gives seconds a row."""
    learn, call = learner(draw, batches), jax.jit(draw)
    keys = list(jax.random.split(KEY, batches))

    def calls() -> None:
        for key in keys:
            jax.block_until_ready(call(source, key))

    jobs = zip(WAYS, (partial(learn, source), calls), strict=True)
    return {way: lambda job=job: seconds(job) / (batches * BATCH) for way, job in jobs}


def rates(work: Workload) -> Iterator[Figure]:
    small = filled(work.packed)
    with tempfile.TemporaryDirectory() as folder:
        filled(work.replay(work.many), path=folder, capacity=2 * work.many).close()
        cases: dict[Any, Callable[[], float]] = {
            "fresh": training(small),
            "large": training(filled(work.replay(work.many // 10))),
            "reused": training(small, reuse=8),
            "unpacked": training(small, unpack=True),
            "whole": training(filled(work.packed, relabel=WHOLE_GOAL)),
            "disk": training(stitcher.Sampler(folder, relabel=SMALL_GOAL, refresh_seconds=None)),
        }
        cases["disk"] = partial(_when_warm, folder, cases["disk"])
        pool = small.pool(POOL_ROWS)
        for name, (draw, source, batches) in {
            "flashbax": (*flashbax_buffer(work.raw), 32),
            "packed flashbax": (*flashbax_buffer(work.packed[: POOL_ROWS // 8 // work.lanes]), 256),
            "alone": (from_pool(unpack=False), pool, 256),
        }.items():
            cases |= {(name, way): x for way, x in alone(draw, source, batches).items()}
        times = interleaved(cases, 3 * work.rounds - 2)

    each_round = Measured(list(map(min, *(times["flashbax", way].rounds for way in WAYS))))
    best = min(each_round.rounds)
    yield Figure("flashbax's pairs of raw frames, at its best", 1 / best, "rows/s")
    for case, name, target in [
        ("fresh", "fresh rows, left packed", 3),
        ("large", f"the same, from {work.many // 10:,} steps", 3),
        ("reused", "one row refilled for 8 drawn", 15),
        ("unpacked", "fresh rows, unpacked", 0.8),
        ("whole", "fresh rows, left packed, whole observations as goals", 2),
    ]:
        yield Figure(f"pool, {name}", 1 / times[case], "rows/s")
        yield Figure("  over flashbax at its best", best / times[case], "x", (">=", target))
        yield Figure("  over flashbax in the same round", each_round / times[case], "x")
    for way in WAYS:
        yield Figure(f"pool.sample alone, {way}", 1e6 * BATCH * times["alone", way], "us")
        theirs = min(times["packed flashbax", way].rounds)
        ratio = times["alone", way] / theirs
        yield Figure("  time over flashbax with the same packed rows", ratio, "x", ("<=", 1.5))
    name = f"fresh rows from {work.many:,} steps on a warm disk / RAM"
    yield Figure(name, times["fresh"] / times["disk"], "x", (">=", 0.5))

    nbytes = sum(x.nbytes for x in jax.tree.leaves(pool))
    yield Figure("a pool's bytes for each row", nbytes / POOL_ROWS, "B")


def _when_warm(folder: str, stopwatch: Callable[[], float]) -> float:
    warm(folder)
    return stopwatch()
