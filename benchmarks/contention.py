"""What another thread that runs pure Python costs the writer and the samplers."""

from collections.abc import Callable, Iterator
from functools import partial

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


def slowdown(work: Workload) -> Iterator[Figure]:
    sample = partial(work.full.sample, unpack=False)
    for name, case, repeats in (
        ("adding the packed recording", partial(time_adding, work.packed), 1),
        ("sample 256, still packed", partial(seconds, partial(sample, 256)), 15),
        ("sample (128, 256), still packed", partial(seconds, partial(sample, (128, 256))), 5),
    ):
        alone, beside = alone_and_beside(case, work.rounds, repeats)
        yield Figure(f"{name}, beside a busy thread", 1e3 * beside, "ms")
        yield Figure("  over its time alone", beside / alone, "x")
