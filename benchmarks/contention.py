"""What another thread that runs pure Python costs the writer and the samplers."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import jax

import stitcher
from benchmarks.common import Workload, busy_thread, time_adding
from benchmarks.figures import Figure, interleaved, seconds


def alone_and_beside(
    case: Callable[[], float], rounds: int, repeats: int = 1
) -> tuple[float, float]:
    def beside() -> float:
        with busy_thread():
            return case()

    times = interleaved({"alone": case, "beside": beside}, rounds, repeats)
    return times["alone"], times["beside"]


def time_batches(buffer: stitcher.EpisodeBuffer, shape: tuple[int, ...], count: int) -> float:
    """The seconds for a batch, once the prefetcher has found its pace."""
    with buffer.batches(shape) as batches:
        for _ in range(count // 2):
            jax.block_until_ready(next(batches))
        start = time.perf_counter()
        for _ in range(count):
            jax.block_until_ready(next(batches))
        return (time.perf_counter() - start) / count


def time_freeing(buffer: stitcher.EpisodeBuffer) -> float:
    """What a consumer pays whoever made its batch: JAX lets go of the GIL to free each array."""
    batches = [jax.block_until_ready(buffer.sample(256)) for _ in range(32)]
    with busy_thread():
        return seconds(batches.clear) / 32


def slowdown(work: Workload) -> Iterator[Figure]:
    packed, raw = work.full(packed=True), work.full(packed=False)
    cases = {
        "writer, packed": partial(time_adding, work.packed, packed=True),
        "writer, no packing": partial(time_adding, work.raw, packed=False),
        "batches of 256, packed": partial(time_batches, packed, (256,), 256),
        "batches of 256, no packing": partial(time_batches, raw, (256,), 64),
        "batches of (32, 256), packed": partial(time_batches, packed, (32, 256), 4),
    }
    for name, case in cases.items():
        alone, beside = alone_and_beside(case, work.rounds)
        if name.startswith("batches"):
            yield Figure(f"{name}, alone", 1e3 * alone, "ms")
        yield Figure(f"{name}, beside a busy thread", beside / alone, "x", ("<=", 3))
    yield Figure("freeing one batch of 256, beside a busy thread", 1e3 * time_freeing(packed), "ms")
    for name, size, unpack, target in (
        ("sample 256", 256, True, ("<=", 50)),
        ("sample 256, left packed", 256, False, ("<=", 50)),
        ("sample (128, 256), left packed", (128, 256), False, None),
    ):
        case = partial(seconds, partial(packed.sample, size, unpack=unpack))
        alone, beside = alone_and_beside(case, work.rounds, 15)
        yield Figure(f"{name}, alone", 1e3 * alone, "ms")
        yield Figure("  beside a busy thread", 1e3 * beside, "ms", target)
