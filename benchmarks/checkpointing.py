"""Checkpoints a full, prioritized buffer of 100 million tiny rows on disk, and resumes it.

Every row has a random priority, which compresses worst. Between checkpoints, a hundredth of the
rows get new priorities, and as many steps are added. The store is deleted at the end.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

import stitcher
from benchmarks.common import Workload
from benchmarks.figures import Figure, Measured, seconds
from benchmarks.recording import CACHE

LANES, EPISODE, BATCH, ROUNDS = 250, 200, 256, 9


class Run:
    """A buffer that steps are added to and priorities are set in, a hundredth at a time."""

    def __init__(self, buffer: stitcher.EpisodeBuffer, rows: int) -> None:
        self.buffer, self.held, self.now = buffer, max(rows // LANES, EPISODE), 0
        self.steps, self.random = max(self.held // 100, 1), np.random.default_rng(0)

    def add(self) -> None:
        step, lane = np.mgrid[self.now : self.now + self.steps, :LANES]
        byte, done = step.astype(np.uint8), (step + lane + 1) % EPISODE == 0
        self.buffer.add(stitcher.Segment(byte, byte, done.astype(np.float32), done), copy=False)
        self.buffer.wait()
        self.now += self.steps

    def update(self, cells: np.ndarray) -> None:
        index = np.stack([*np.divmod(cells, LANES), np.zeros_like(cells)], axis=-1)
        self.buffer.update_priorities(index, self.random.random(len(cells)))

    def fill(self) -> None:
        for start in tqdm(range(0, self.held, self.steps), "Filling", mininterval=1):
            self.add()
            self.update(np.arange(max(start - EPISODE, 0) * LANES, self.now * LANES))

    def go_on(self) -> None:
        self.add()
        oldest = self.now - self.held
        self.update(self.random.integers(oldest * LANES, self.now * LANES, self.steps * LANES))


def cost(call: Callable[[], object], path: Path) -> tuple[float, float]:
    """A call's seconds, and the megabytes of the files that it wrote."""

    def files() -> set[tuple[Path, int, int]]:
        stats = {file: file.stat() for file in path.rglob("*") if file.is_file()}
        return {(file, stat.st_mtime_ns, stat.st_size) for file, stat in stats.items()}

    before, elapsed = files(), seconds(call)
    return elapsed, sum(size for *_, size in files() - before) / 1e6


def checkpointing(rows: int, path: Path) -> Iterator[Figure]:
    open_buffer = partial(
        stitcher.EpisodeBuffer, rows, autoreset="same_step", path=path, prioritize=0.6
    )
    with open_buffer() as buffer:
        run = Run(buffer, rows)
        run.fill()
        buffer.flush()
        elapsed, written = cost(buffer.checkpoint, path)
        yield Figure(f"the first checkpoint of {buffer.stats().steps:,} steps", elapsed, "s")
        yield Figure("the first checkpoint writes", written, "MB")

        flushes, checkpoints = [], []
        for _ in range(ROUNDS):
            run.go_on()
            flushes.append(cost(buffer.flush, path))
            checkpoints.append(np.add(flushes[-1], cost(buffer.checkpoint, path)))
        for name, costs in (("flush", flushes), ("flush and a later checkpoint", checkpoints)):
            times, sizes = np.transpose(costs).tolist()
            yield Figure(name, 1e3 * Measured(times), "ms")
            yield Figure(f"{name}: written", Measured(sizes), "MB")
        token, expected = buffer.checkpoint(), buffer.sample(BATCH)

    start = time.perf_counter()
    with open_buffer(resume=token) as buffer:
        batch = buffer.sample(BATCH)
        yield Figure("resuming, and the first batch", time.perf_counter() - start, "s")
    if not all(map(np.array_equal, (batch.index, batch.weight), (expected.index, expected.weight))):
        raise AssertionError("The resumed buffer draws another batch.")


def with_priorities(work: Workload) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        yield from checkpointing(work.many, Path(folder))
