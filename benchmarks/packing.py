"""What `pack="auto"` and `advise` make of real environments, beside no packing and an expert's."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

import stitcher
from benchmarks import environments
from benchmarks.common import SMALL_GOAL, Workload
from benchmarks.figures import Figure, interleaved, seconds
from benchmarks.recording import SEGMENT, recording, segments
from benchmarks.sampling import BATCH

CRAFTAX, CRAFTAX_SIZE = ("Craftax-Symbolic-v1", "Craftax-Classic-Symbolic-v1"), (64, 512)
RATIOS = {"Breakout": 109, "Asterix": 208, "DoorKey": 12, "Overcooked": 29}  # For "auto".
ADVISED_BYTES = {"Pong": 50, "MsPacman": 150}
LAPS, POOL_ROWS, REFILL, REFILLS = 8, 2**16, 2**14, 8


def in_segments(run: stitcher.Segment) -> Iterator[stitcher.Segment]:
    for start in range(0, len(run.reward), SEGMENT):
        yield jax.tree.map(lambda x, start=start: x[start : start + SEGMENT], run)


def stored(run: stitcher.Segment, **options: Any) -> stitcher.Stats:
    """Of a buffer in RAM that the run just fills. `"auto"` plans from the first 8 steps."""
    with stitcher.EpisodeBuffer(run.reward.size, autoreset="same_step", **options) as buffer:
        for segment in in_segments(run):
            buffer.add(segment)
        buffer.flush()
        return buffer.stats()


def compare(
    name: str, run: stitcher.Segment, by_hand: Any = None, **shared: Any
) -> Iterator[Figure]:
    advice = stitcher.advise(run, progress=False, **shared)
    ways = {"no packing": {}, "auto": {"pack": "auto"}}
    ways |= {"by hand": {"pack": by_hand}} if by_hand else {}
    ways["zstd"] = {"pack": by_hand or "auto", "codec": "zstd"}
    ways["advised"] = {"pack": advice.pack, "chunk_steps": advice.chunk_steps}
    stats = {way: stored(run, **options, **shared) for way, options in ways.items()}
    size = {way: x.stored_bytes / x.steps for way, x in stats.items()}

    yield Figure(f"{name}, no packing", size["no packing"], "B/step")
    yield Figure(f"{name}, auto", size["auto"], "B/step")
    yield Figure("  over no packing", size["auto"] / size["no packing"], "x", ("<=", 1))
    target = (">=", RATIOS[name]) if name in RATIOS else None
    yield Figure("  raw / stored bytes", stats["auto"].ratio, "x", target)
    yield Figure("  exceptions", stats["auto"].exceptions, "values")
    if by_hand:
        yield Figure(f"{name}, packed by hand", size["by hand"], "B/step")
        yield Figure("  auto over that", size["auto"] / size["by hand"], "x", ("<=", 1.3))
    yield Figure(f"{name}, packed, with zstd", size["zstd"], "B/step")
    target = ("<=", ADVISED_BYTES[name]) if name in ADVISED_BYTES else None
    title = f"{name}, advised, with chunk_steps={advice.chunk_steps}"
    yield Figure(title, size["advised"], "B/step", target)
    yield Figure("  predicted", advice.store.bytes_a_step, "B/step")
    error = abs(advice.store.bytes_a_step / size["advised"] - 1)
    yield Figure("  error of the prediction", 100 * error, "%", ("<=", 20))
    yield Figure("  exceptions", stats["advised"].exceptions, "values")
    yield Figure("  decoding 256 rows", 1e3 * advice.store.read_seconds, "ms")


def craftax_runs(work: Workload | None) -> Iterator[tuple[str, stitcher.Segment]]:
    """Each as one segment. A quick workload has one environment, and a smaller recording."""
    known = work.sizes if work else dict.fromkeys(CRAFTAX, CRAFTAX_SIZE)
    for env in (env for env in CRAFTAX if env in known):
        pieces = segments(recording(env, *min(known[env], CRAFTAX_SIZE)))
        yield env, jax.tree.map(lambda *leaves: np.concatenate(leaves), *pieces)


def sizes(work: Workload | None = None) -> Iterator[Figure]:
    """All stored bytes. Only Craftax has stored goals, as in the other benchmarks."""
    for env, run in craftax_runs(work):
        by_hand = {"symbolic": stitcher.craftax.packing(env)}
        yield from compare(env, run, by_hand, relabel=SMALL_GOAL)
    others = list(environments.ENVIRONMENTS.items())
    for name, environment in others[:1] if work and work.rounds == 1 else others:
        if (rows := environments.recorded(name)) is None:
            print(f"{name} is skipped: it has no recording, and {environment.module} is missing.")
            continue
        run = stitcher.Segment(rows["obs"], rows["action"], rows["reward"], rows["done"])
        yield from compare(name, replace(run, final_obs=rows["final_obs"]))


def stopwatches(run: stitcher.Segment, pack: Any) -> dict[str, Callable[[], float]]:
    """For adding packed segments, drawing batches and refilling a pool. In seconds a row."""
    options = {"autoreset": "same_step", "relabel": SMALL_GOAL, "pack": pack}
    first, *rest = in_segments(run)

    def started() -> stitcher.EpisodeBuffer:
        buffer = stitcher.EpisodeBuffer(10_000_000, **options)
        buffer.add(first)
        buffer.wait()
        return buffer

    with started() as full:
        packed = [jax.device_put(full.pack(segment)) for segment in rest] * LAPS
        for segment in packed:
            full.add(segment)
    pool = full.pool(POOL_ROWS)

    def adding() -> float:
        with started() as buffer:
            start = time.perf_counter()
            for segment in packed:
                buffer.add(segment)
            buffer.flush()
            return (time.perf_counter() - start) / (len(packed) * first.reward.size)

    def refilling() -> float:
        nonlocal pool
        start = time.perf_counter()
        for _ in range(REFILLS):
            pool = jax.block_until_ready(full.refill(pool, REFILL))
        return (time.perf_counter() - start) / (REFILLS * REFILL)

    def sampling(*, unpack: bool) -> float:
        draw = partial(full.sample, BATCH, unpack=unpack)
        return statistics.median(seconds(draw) for _ in range(50)) / BATCH

    return {
        "adding packed segments": adding,
        "refilling a pool": refilling,
        "sample, left packed": partial(sampling, unpack=False),
        "sample, unpacked": partial(sampling, unpack=True),
    }


def speed(work: Workload | None = None) -> Iterator[Figure]:
    """The host's side of `"auto"`, beside that of the packing made by hand."""
    for env, run in craftax_runs(work):
        watch = partial(stopwatches, run)
        ways = {"auto": watch("auto"), "hand": watch({"symbolic": stitcher.craftax.packing(env)})}
        cases = {(job, way): x for way, jobs in ways.items() for job, x in jobs.items()}
        times = interleaved(cases, work.rounds if work else 3)
        for job in ways["auto"]:
            yield Figure(f"{env}, auto, {job}", 1 / times[job, "auto"], "rows/s")
            ratio = times[job, "hand"] / times[job, "auto"]
            target = 0.77 if job.startswith("sample") else 0.5
            yield Figure("  over the packing made by hand", ratio, "x", (">=", target))


if __name__ == "__main__":
    for benchmark in (sizes, speed):
        for figure in benchmark():
            print(figure, flush=True)
