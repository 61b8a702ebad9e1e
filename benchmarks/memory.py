"""Resident memory beside `stored_bytes`, in a process that does nothing else."""

import gc
import itertools
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import jax
import psutil

import stitcher
from benchmarks.common import Workload, new_buffer
from benchmarks.figures import Figure
from benchmarks.recording import SEGMENT

LAPS, BATCHES = 4, 200


def trace(segments: list[stitcher.Segment], capacity: int, lanes: int) -> list[tuple[int, int]]:
    """Resident and stored bytes after each segment of a few laps, sampling along the way."""
    start, points = psutil.Process().memory_info().rss, []
    with new_buffer(packed=True, capacity=capacity, unfinished=True) as buffer:
        count = LAPS * capacity // (SEGMENT * lanes)
        for i, segment in enumerate(itertools.islice(itertools.cycle(segments), count)):
            buffer.add(segment)
            if i % 16 == 15:
                jax.block_until_ready(buffer.sample(256)) if len(buffer) else buffer.wait()
            points.append((psutil.Process().memory_info().rss - start, buffer.stats().stored_bytes))
    return points


def resident(work: Workload) -> Iterator[Figure]:
    capacity = 10 * work.steps * work.lanes
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        points = pool.submit(trace, jax.device_get(work.packed), capacity, work.lanes).result()
    lap = len(points) // LAPS
    peaks = [max(rss for rss, _ in points[i * lap : (i + 1) * lap]) for i in range(LAPS)]
    yield Figure(f"stored, full at {capacity:,} steps", max(s for _, s in points) / 1e6, "MB")
    yield Figure("most resident memory beyond that", max(r - s for r, s in points) / 1e6, "MB")
    yield Figure(f"peak resident, lap {LAPS} over lap 2", peaks[-1] / peaks[1], "x", ("<=", 1.1))


def stages(segments: list[stitcher.Segment], *, packed: bool) -> dict[str, int]:
    """The bytes stored, and what the process has grown by at each stage of a buffer's life."""
    jax.block_until_ready(jax.numpy.zeros(1))  # JAX's own start is not counted.
    process, sizes = psutil.Process(), {}
    start = process.memory_info().rss

    def note(stage: str) -> None:
        sizes[stage] = process.memory_info().rss - start

    with new_buffer(packed=packed, unfinished=True) as buffer:
        for segment in segments:
            buffer.add(segment)
        buffer.wait()
        sizes["stored"] = buffer.stats().stored_bytes
        for _ in range(BATCHES):
            jax.block_until_ready(buffer.sample(256))
        note("resident after sample")
        with buffer.batches(256) as batches:
            for _ in range(BATCHES):
                jax.block_until_ready(next(batches))
            note("resident with batches")
    note("resident once closed")
    del buffer, batches
    gc.collect()
    note("resident once dropped")
    return sizes


def overhead(work: Workload) -> Iterator[Figure]:
    """A small buffer. Each figure has 30 MB of the code of TensorStore and of XLA's compiler."""
    for kind, segments in (("packed", jax.device_get(work.packed[:32])), ("raw", work.raw[:8])):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            sizes = pool.submit(stages, segments, packed=kind == "packed").result()
        for stage, size in sizes.items():
            yield Figure(f"a small buffer, {kind}: {stage}", size / 1e6, "MB")
