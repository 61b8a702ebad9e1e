"""Resident memory beside `stored_bytes`, in a process that does nothing else."""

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
    yield Figure(f"peak resident, lap {LAPS} over lap 2", peaks[-1] / peaks[1], "x")
