"""Rows a second from a pool, refills included, beside flashbax's pairs."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import stitcher
from benchmarks.common import Workload, filled
from benchmarks.figures import Figure, interleaved, seconds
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


def training(buffer: stitcher.EpisodeBuffer, *, unpack: bool) -> Callable[[], float]:
    """A stopwatch for a loop of refills and batches. It gives the seconds for each row drawn."""
    pool, learn = buffer.pool(POOL_ROWS), learner(from_pool(unpack=unpack), REFILL // BATCH)
    iterations = 4 if unpack else 16

    def stopwatch() -> float:
        nonlocal pool
        start = time.perf_counter()
        for _ in range(iterations):
            pool = buffer.refill(pool, REFILL)
            batch = learn(pool)
        jax.block_until_ready(batch)
        return (time.perf_counter() - start) / (iterations * REFILL)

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
    """One row is refilled for each row drawn. flashbax counts by its faster way to draw."""
    large = filled(work.replay(work.many // 10))
    ours = {"still packed": training(large, unpack=False), "unpacked": training(large, unpack=True)}
    times = interleaved(ours | alone(*flashbax_buffer(work.raw), 32), 3 * work.rounds - 2)
    best = min(min(times[way].rounds) for way in WAYS)
    yield Figure("flashbax's pairs of raw frames, at its best", 1 / best, "rows/s")
    for name in ours:
        yield Figure(f"pool on {work.many // 10:,} steps, {name}", 1 / times[name], "rows/s")
        yield Figure("  rate over flashbax at its best", best / times[name], "x")
    nbytes = sum(x.nbytes for x in jax.tree.leaves(large.pool(POOL_ROWS)))
    yield Figure("a pool's bytes for each row", nbytes / POOL_ROWS, "B")
