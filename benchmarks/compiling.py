"""What the first batch costs, in a process that has compiled nothing and has no cache on disk."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import numpy as np

import stitcher
from benchmarks.common import Workload, new_buffer, same_position
from benchmarks.figures import Figure, latencies, seconds

STEPS, LANES = 64, 8


def first_batches(leaves: int) -> dict[str, float]:
    """The seconds for batches of 256, from observations of so many leaves."""
    jax.config.update("jax_enable_compilation_cache", False)
    rng, rows = np.random.default_rng(0), (STEPS, LANES)
    names = ["position", *(f"leaf {i}" for i in range(1, leaves))]
    obs = {name: rng.integers(0, 9, (*rows, 4)).astype(np.float32) for name in names}
    zeros, done = np.zeros(rows, np.float32), rng.random(rows) < 0.1

    def filled() -> stitcher.EpisodeBuffer:
        relabel = stitcher.Hindsight(same_position, achieved="position")
        with new_buffer(packed=False, relabel=relabel) as buffer:
            buffer.add(stitcher.Segment(obs, zeros, zeros, done, final_obs=obs))
        return buffer

    sample = partial(filled().sample, 256)
    return {
        "first batch": seconds(sample),
        "first with n_step=3": seconds(partial(sample, n_step=3, gamma=0.99)),
        "first of a new, equal Hindsight": seconds(partial(filled().sample, 256)),
        "later batch": float(latencies({"later": sample}, 1, 15)["later"]),
    }


def first_batch(work: Workload) -> Iterator[Figure]:
    for leaves in (2, 16, 200):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            times = pool.submit(first_batches, leaves).result()
        for name, time in times.items():
            yield Figure(f"{leaves} leaves: {name}", 1e3 * time, "ms")
