"""How small the store is, and how fast it fills."""

import tempfile
from collections.abc import Iterator
from functools import partial

from benchmarks.common import Workload, filled, time_adding
from benchmarks.figures import Figure, interleaved


def size(work: Workload) -> Iterator[Figure]:
    """A running episode has no remaps yet, so a short recording is a little too small."""
    steps = work.many // 10
    for kind, buffer in (
        (f"packed, replayed to {steps:,} steps", filled(work.replay(steps), capacity=steps)),
        ("the same with zstd", filled(work.replay(steps), capacity=steps, codec="zstd")),
        ("no packing", work.full_unpacked),
    ):
        stats = buffer.stats()
        yield Figure(f"raw / stored bytes, {kind}", stats.ratio, "x")
        yield Figure(f"stored bytes a step, {kind}", stats.stored_bytes / stats.steps, "B")


def throughput(work: Workload) -> Iterator[Figure]:
    """Segments that are packed beforehand, added with `copy=False` as a collector adds them."""

    def rate(*, disk: bool) -> float:
        with tempfile.TemporaryDirectory() as folder:
            path = folder if disk else None
            elapsed = time_adding(work.packed, copy=False, path=path)
        return work.steps * work.lanes / elapsed

    cases = {"RAM": partial(rate, disk=False), "disk": partial(rate, disk=True)}
    for place, value in interleaved(cases, work.rounds).items():
        yield Figure(f"adding packed segments to {place}", value, "steps/s")
