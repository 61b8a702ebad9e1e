"""How small the store is, how fast it fills, and what `add` costs its caller."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

import stitcher
from benchmarks.common import Workload, filled, new_buffer, time_adding
from benchmarks.figures import Figure, interleaved, seconds
from benchmarks.recording import SEGMENT


def size(work: Workload) -> Iterator[Figure]:
    """A running episode has no remaps yet, so a short recording is a little too small."""
    steps = work.many // 10
    for kind, buffer, target in (
        ("packed", work.full(packed=True), 900),
        (f"packed, replayed to {steps:,} steps", filled(work.replay(steps), capacity=steps), 900),
        ("the same with zstd", filled(work.replay(steps), capacity=steps, codec="zstd"), 1230),
        ("no packing", work.full(packed=False), 40),
    ):
        stats = buffer.stats()
        yield Figure(f"raw / stored bytes, {kind}", stats.ratio, "x", (">=", target))
        yield Figure(f"stored bytes a step, {kind}", stats.stored_bytes / stats.steps, "B")


def throughput(work: Workload) -> Iterator[Figure]:
    def rate(added: list[stitcher.Segment], *, disk: bool = False, **options: bool) -> float:
        with tempfile.TemporaryDirectory() as folder:
            elapsed = time_adding(added, path=folder if disk else None, **options)
        return len(added) * SEGMENT * work.lanes / elapsed

    rates = interleaved(
        {
            "packed": partial(rate, work.packed, packed=True),
            "handed": partial(rate, work.packed, packed=True, copy=False),
            "raw": partial(rate, work.raw, packed=False),
            "packing": partial(rate, work.raw, packed=True),
            "disk": partial(rate, work.packed, packed=True, disk=True),
            "flushing": partial(rate, work.packed, packed=True, disk=True, flush_each=True),
        },
        work.rounds,
    )
    yield Figure("adding, packed beforehand", rates["packed"], "steps/s", (">=", 300_000))
    yield Figure(
        "  with copy=False, as a collector adds", rates["handed"], "steps/s", (">=", 600_000)
    )
    yield Figure("adding, no packing", rates["raw"], "steps/s", (">=", 25_000))
    yield Figure("adding raw frames, packed on the CPU", rates["packing"], "steps/s")
    yield Figure("adding to disk, packed beforehand", rates["disk"], "steps/s")
    share = rates["flushing"] / rates["disk"]
    yield Figure("the same with a flush after each add", share, "x", (">=", 0.5))


def blocking(work: Workload) -> Iterator[Figure]:
    for kind, segment in (("JAX", work.packed[0]), ("NumPy", jax.device_get(work.packed[0]))):
        with new_buffer(packed=True, unfinished=True) as buffer:

            def add(
                buffer: stitcher.EpisodeBuffer = buffer, segment: stitcher.Segment = segment
            ) -> float:
                buffer.wait()
                start = time.perf_counter()
                buffer.add(segment)
                return time.perf_counter() - start

            copy = partial(seconds, partial(jax.tree.map, np.array, segment))
            times = interleaved({"add": add, "copy": copy}, work.rounds, 10)
        extra = 1e3 * (times["add"] - times["copy"])
        yield Figure(f"time in add, packed {kind} segment", 1e3 * times["add"], "ms")
        yield Figure("  less one copy of the segment", extra, "ms", ("<=", 1))
