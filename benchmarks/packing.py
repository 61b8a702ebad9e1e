"""What `pack="auto"` and `advise` make of real environments, beside a hand-written packing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

import stitcher
from benchmarks import environments
from benchmarks.common import SMALL_GOAL, Workload
from benchmarks.figures import Figure
from benchmarks.recording import SEGMENT, recording, segments

CRAFTAX, CRAFTAX_SIZE = ("Craftax-Symbolic-v1", "Craftax-Classic-Symbolic-v1"), (64, 512)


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
    ways["advised"] = {"pack": advice.pack, "chunk_steps": advice.chunk_steps}
    stats = {way: stored(run, **options, **shared) for way, options in ways.items()}
    for way, x in stats.items():
        yield Figure(f"{name}, {way}", x.stored_bytes / x.steps, "B/step")
    yield Figure(
        f"  predicted, for chunk_steps={advice.chunk_steps}", advice.store.bytes_a_step, "B/step"
    )
    yield Figure("  raw", stats["auto"].raw_bytes / stats["auto"].steps, "B/step")


def craftax_runs(work: Workload) -> Iterator[tuple[str, stitcher.Segment]]:
    """Each as one segment. A quick workload has one environment, and a smaller recording."""
    for env in (env for env in CRAFTAX if env in work.sizes):
        pieces = segments(recording(env, *min(work.sizes[env], CRAFTAX_SIZE)))
        yield env, jax.tree.map(lambda *leaves: np.concatenate(leaves), *pieces)


def sizes(work: Workload) -> Iterator[Figure]:
    """All stored bytes. Only Craftax has stored goals, as in the other benchmarks."""
    for env, run in craftax_runs(work):
        by_hand = {"symbolic": stitcher.craftax.packing(env)}
        yield from compare(env, run, by_hand, relabel=SMALL_GOAL)
    others = list(environments.ENVIRONMENTS.items())
    for name, environment in others[:1] if work.rounds == 1 else others:
        if (rows := environments.recorded(name)) is None:
            print(f"{name} is skipped: it has no recording, and {environment.module} is missing.")
            continue
        run = stitcher.Segment(rows["obs"], rows["action"], rows["reward"], rows["done"])
        yield from compare(name, replace(run, final_obs=rows["final_obs"]))
