"""What each way of sampling costs, beside single transitions from the same steps."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

import stitcher
from benchmarks.common import Workload, filled
from benchmarks.figures import Figure, latencies

BATCH, WINDOWS, LENGTH = 256, 32, 64


def samplers(work: Workload) -> Iterator[Figure]:
    """Batches stay packed, as an accelerator receives them."""
    sample = partial(work.full.sample, unpack=False)
    others = {
        "a goal set of 512": filled(with_masks(work), relabel=stitcher.GoalSet("mask")),
        "priorities": prioritized(work),
        "a mixture of two buffers": stitcher.Mixture(
            [(work.full, 0.5), (filled(work.packed), 0.5)]
        ),
    }
    cases = {
        "single": partial(sample, BATCH),
        "n_step=3": partial(sample, BATCH, n_step=3, gamma=0.99),
        "stack=4": partial(sample, BATCH, stack=4),
        **{name: partial(x.sample, BATCH, unpack=False) for name, x in others.items()},
        f"{WINDOWS} windows of {LENGTH}": partial(sample, WINDOWS, window=LENGTH),
    }
    times = latencies(cases, 3 * work.rounds - 2, 30)
    single = times.pop("single")
    yield Figure(f"sample {BATCH}, still packed", 1e3 * single, "ms")
    for name, time in times.items():
        yield Figure(f"  time over that, with {name}", time / single, "x")


def prioritized(work: Workload) -> stitcher.EpisodeBuffer:
    buffer, rng = filled(work.packed, prioritize=0.6), np.random.default_rng(0)
    for _ in range(10):
        buffer.update_priorities(buffer.sample(4096, unpack=False).index, rng.random(4096))
    return buffer


def with_masks(work: Workload) -> list[stitcher.Segment]:
    """The first segments, with a mask over 512 regions of the map: where the player stands."""
    segments = []
    for segment in work.packed[:32]:
        obs, final = (
            x | {"mask": (np.asarray(x["position"]) // 3 @ [23, 1])[..., None] == np.arange(512)}
            for x in (segment.obs, segment.final_obs)
        )
        segments.append(replace(segment, obs=obs, final_obs=final, goal=segment.action))
    return segments
