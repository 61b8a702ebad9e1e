"""Writes a billion Craftax-Symbolic steps to disk, then reopens, checks and samples them.

    python -m benchmarks.scale

The recording is replayed lap after lap. The store is deleted at the end.
"""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

import stitcher
from benchmarks.common import SMALL_GOAL, Workload, new_buffer, peak_bytes
from benchmarks.figures import Figure, Measured, seconds
from benchmarks.recording import CACHE, SEGMENT

BYTES_A_STEP, BATCH, CHECKED = 37, 256, 4096


def write(path: Path, segments: list[stitcher.Segment], count: int) -> tuple[float, int, int]:
    """The seconds, the raw bytes and the peak resident bytes, in a process of its own."""
    start = time.perf_counter()
    with new_buffer(packed=True, capacity=count * segments[0].reward.size, path=path) as buffer:
        for i in tqdm(range(count), "Writing", unit="segment", mininterval=1):
            buffer.add(segments[i % len(segments)], copy=False)
    return time.perf_counter() - start, buffer.stats().raw_bytes, peak_bytes()


def forget(path: Path) -> None:
    """Drops a store from the page cache."""
    for file in filter(Path.is_file, path.rglob("*")):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def check(work: Workload, sampler: stitcher.Sampler) -> None:
    """Compares rows from all over the store with the raw recording, bit for bit."""
    batch = jax.device_get(sampler.sample(CHECKED))
    time, lane = batch.index[:, 0] % work.steps, batch.index[:, 1]
    after = np.where(batch.terminated, time, (time + 1) % work.steps)
    for name, actual, at, rows in (
        ("obs", batch.obs["symbolic"], time, np.ones(CHECKED, bool)),
        ("obs", batch.next_obs["symbolic"], after, ~batch.terminated),
        ("final_obs", batch.next_obs["symbolic"], after, batch.terminated),
        ("action", batch.action, time, np.ones(CHECKED, bool)),
    ):
        if _rows(work, name, at[rows], lane[rows]).tobytes() != actual[rows].tobytes():
            raise AssertionError(f"The store's {name} differs from the recording.")


def _rows(work: Workload, name: str, time: np.ndarray, lane: np.ndarray) -> np.ndarray:
    array = work.recording[name]
    rows = np.empty((len(time), *array.shape[2:]), array.dtype)
    for start in np.unique(time // SEGMENT) * SEGMENT:
        mine = (time >= start) & (time < start + SEGMENT)
        rows[mine] = array[start : start + SEGMENT][time[mine] - start, lane[mine]]
    return rows


def billion(work: Workload, steps: int, folder: Path) -> Iterator[Figure]:
    fits = int(0.9 * shutil.disk_usage(folder).free / BYTES_A_STEP)
    if fits < steps:
        print(f"The disk has room for {fits:,} steps only, so that many are written.")
    count = -(-min(steps, fits) // (SEGMENT * work.lanes))
    steps = count * SEGMENT * work.lanes
    with tempfile.TemporaryDirectory(dir=folder) as name:
        path = Path(name)
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            elapsed, raw, peak = pool.submit(
                write, path, jax.device_get(work.packed), count
            ).result()
        used = sum(file.stat().st_blocks * 512 for file in path.rglob("*"))
        yield Figure(f"writing {steps:,} steps", steps / elapsed, "steps/s")
        yield Figure("raw", raw / 1e12, "TB")
        yield Figure("on disk", used / 1e9, "GB")
        yield Figure("peak resident, with the recording", peak / 1e9, "GB")

        forget(path)
        yield Figure(
            "stitcher.open and a frame, cold",
            seconds(lambda: stitcher.open(path)[-1].obs["symbolic"][0]),
            "s",
        )
        start, sampler = time.perf_counter(), stitcher.Sampler(path, relabel=SMALL_GOAL)
        yield Figure("opening a Sampler", time.perf_counter() - start, "s")
        check(work, sampler)
        yield Figure("rows that equal the recording", CHECKED, "rows")
        with new_buffer(packed=True, capacity=steps, path=path, resume=True) as buffer:
            token, _ = buffer.checkpoint(), buffer.sample(BATCH)
        # The same batches twice: the second time, their files are in the page cache.
        forget(path)
        for kind in ("cold", "warm"):
            with new_buffer(packed=True, capacity=steps, path=path, resume=token) as buffer:
                times = [seconds(partial(buffer.sample, BATCH)) for _ in range(20)]
            yield Figure(f"sample {BATCH}, {kind}", 1e3 * Measured(times), "ms")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--steps", type=float, default=1e9)
    parser.add_argument("--folder", type=Path, default=CACHE, help="where to put the store")
    parser.add_argument("--quick", action="store_true", help="replay the small recording")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for figure in billion(Workload.of(quick=args.quick), int(args.steps), args.folder):
        print(figure, flush=True)


if __name__ == "__main__":
    main()
