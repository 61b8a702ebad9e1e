"""What a batch costs in a large buffer, or from long episodes, beside the same from small ones."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import stitcher
from benchmarks.common import SMALL_GOAL, Workload, filled
from benchmarks.figures import Figure, interleaved, latencies, seconds

BATCH, SEGMENT, TARGET = 256, 8, ("<=", 2.5)
LANES, LENGTH = 256, 2  # Of the many short episodes.
GOAL_LANES, GOALS = 16, 64  # Of the few long ones.

Steps = Callable[[int, int], stitcher.Segment]
Draw = Callable[[stitcher.EpisodeBuffer], Any]

FORMS: dict[str, tuple[Draw, dict[str, Any]]] = {
    "prioritized sample": (lambda x: x.sample(BATCH), {"prioritize": 0.6}),
    "across window": (lambda x: x.sample(32, window=stitcher.Window(8, across=True)), {}),
    "pass": (lambda x: next(x.passes(BATCH, newest=SEGMENT * LANES)), {}),
    "stack": (lambda x: x.sample(BATCH, stack=4), {"unfinished": True}),
    "window at a start": (lambda x: x.sample(32, window=stitcher.Window(8, start="episode")), {}),
}


def short_episodes(start: int, stop: int) -> stitcher.Segment:
    time, lane = np.mgrid[start:stop, :LANES].astype(np.int32)
    done = (time + lane + 1) % LENGTH == 0
    return stitcher.Segment(time, lane, np.zeros(time.shape, np.float32), done, final_obs=time)


def achievements(length: int, start: int, stop: int) -> stitcher.Segment:
    """Episodes that never end. Each goal is won within `length` steps, and every fourth is lost."""
    time, lane = np.mgrid[start:stop, :GOAL_LANES].astype(np.int32)
    won = np.random.default_rng(0).integers(0, length, (GOAL_LANES, GOALS))
    lost = np.where(np.arange(GOALS) % 4, np.inf, won + length // 10)
    obs = {"mask": (time[..., None] >= won) & (time[..., None] < lost)}
    reward = np.zeros(time.shape, np.float32)
    return stitcher.Segment(obs, lane, reward, time < 0, final_obs=obs, goal=lane)


class Run:
    """A buffer that was given `length` steps of each lane, and goes on a segment at a time."""

    def __init__(self, steps: Steps, length: int, **options: Any) -> None:
        self.buffer = stitcher.EpisodeBuffer(autoreset="same_step", **options)
        for start in range(0, length, 1024):
            self.buffer.add(steps(start, min(start + 1024, length)))
        self._steps, self._time = steps, length

    def after_adds(self, draw: Draw, adds: int, size: int = SEGMENT) -> float:
        """The mean seconds of the first draw after each add. A median would hide rare costs."""
        total = 0.0
        for _ in range(adds):
            self.buffer.add(self._steps(self._time, self._time + size))
            self._time += size
            self.buffer.wait()
            total += seconds(partial(draw, self.buffer))
        return total / adds


def many_episodes(work: Workload) -> Iterator[Figure]:
    """In a full buffer, each round spans an eviction, which comes within an eighth of its steps."""
    sizes = small, large = 30_000, max(work.many * 3 // 100, 60_000)
    for name, (draw, options) in FORMS.items():
        for state in ("growing", "full"):
            cases, runs = {}, []
            for episodes in sizes:
                length = episodes * LENGTH // LANES
                capacity = length * LANES * (1 if state == "full" else 100)
                adds = (max(length // 8 // 64, 4), 64) if state == "full" else (3, SEGMENT)
                runs.append(Run(short_episodes, length, capacity=capacity, **options))
                cases[episodes] = partial(runs[-1].after_adds, draw, *adds)
            times = interleaved(cases, work.rounds)
            for run in runs:
                run.buffer.close()
            title = f"{name} after add, {state}: {large:,} episodes / {small:,}"
            yield Figure(title, times[large] / times[small], "x", TARGET)


def long_episodes(work: Workload) -> Iterator[Figure]:
    short, long = 1000, max(work.many // 1000, 2000)
    options = {"capacity": 10**7, "relabel": stitcher.GoalSet("mask"), "unfinished": True}
    runs = {n: Run(partial(achievements, n), n, **options) for n in (short, long)}
    cases = {n: partial(x.after_adds, lambda x: x.sample(BATCH), 10) for n, x in runs.items()}
    times = interleaved(cases, work.rounds)
    for run in runs.values():
        run.buffer.close()
    title = f"goal set after add, running episodes of {long:,} steps / {short:,}"
    yield Figure(title, times[long] / times[short], "x", TARGET)


def after_each_add(work: Workload) -> Iterator[Figure]:
    yield from many_episodes(work)
    yield from long_episodes(work)


def many_stores(work: Workload) -> Iterator[Figure]:
    """The same Craftax lanes, dealt out to a few actors or to many, and read from a warm disk."""
    cases = {}
    with tempfile.TemporaryDirectory() as root:
        for count in (4, 40):
            for actor in range(count):
                lanes = np.arange(actor, max(work.lanes, 40), count) % work.lanes
                parts = (jax.tree.map(lambda x, at=lanes: x[:, at], s) for s in work.packed)
                filled(parts, path=f"{root}/{count}/{actor}").close()
            sampler = stitcher.Sampler(f"{root}/{count}", relabel=SMALL_GOAL, refresh_seconds=None)
            cases[count] = partial(sampler.sample, BATCH, unpack=False)
        times = latencies(cases, work.rounds, 20)
    yield Figure("a batch over 4 stores", 1e3 * times[4], "ms")
    yield Figure("a batch over 40 stores / over 4", times[40] / times[4], "x")
