"""What whole episodes, selections and mixtures cost, beside one buffer of the same steps."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

import stitcher
from benchmarks.common import PACK, SMALL_GOAL, Workload, time_adding
from benchmarks.figures import Figure, interleaved, latencies, seconds
from benchmarks.pool import from_pool, learner
from benchmarks.recording import ENV
from benchmarks.sampling import BATCH

LANES, EPISODES, POOL_ROWS = 64, 32, 2**16


def small(work: Workload) -> Workload:
    """The recording of few lanes, which the packing benchmarks use too."""
    return Workload({ENV: (min(work.lanes, LANES), work.steps)}, work.rounds, work.many)


def copied(episodes: list[Any], pack: Any) -> stitcher.EpisodeBuffer:
    buffer = stitcher.EpisodeBuffer(10**7, autoreset="same_step", relabel=SMALL_GOAL, pack=pack)
    for episode in episodes:
        buffer.add_episode(episode)
    return buffer


def whole_episodes(work: Workload) -> Iterator[Figure]:
    """Both start from raw frames in NumPy, and pack them."""
    work = small(work)
    episodes = [
        stitcher.Segment(**vars(jax.device_get(x[:])) | {"final_obs": x.final_obs})
        for x in work.full(packed=True).episodes[:EPISODES]
    ]
    steps = sum(len(x.terminated) for x in episodes)
    cases = {
        "episodes": lambda: seconds(partial(copied, episodes, PACK)) / steps,
        "auto": lambda: seconds(partial(copied, episodes, "auto")) / steps,
        "segments": lambda: (
            time_adding(work.raw, packed=True) / sum(x.reward.size for x in work.raw)
        ),
    }
    times = interleaved(cases, work.rounds)
    yield Figure("add_episode of raw frames", 1 / times["episodes"], "steps/s")
    yield Figure("  its time over that of add", times["episodes"] / times["segments"], "x")
    yield Figure('  with pack="auto"', 1 / times["auto"], "steps/s")


def sources(work: Workload) -> Iterator[Figure]:
    buffer = small(work).full(packed=True)
    episodes = buffer.episodes
    mixtures = {
        "packed alike": stitcher.Mixture([(copied(episodes[:EPISODES], PACK), 0.5), (buffer, 0.5)]),
        "packed apart": stitcher.Mixture(
            [(copied(episodes[:EPISODES], "auto"), 0.5), (buffer, 0.5)]
        ),
    }
    others = {
        "a Sampler over half the episodes": stitcher.Sampler(episodes[::2], relabel=SMALL_GOAL),
        "a Sampler over the buffer": stitcher.Sampler(buffer, relabel=SMALL_GOAL),
        **{f"a Mixture, {name}": x for name, x in mixtures.items()},
    }
    cases = {name: partial(x.sample, BATCH) for name, x in {"one": buffer, **others}.items()}
    times = latencies(cases, work.rounds, 15)
    for name in others:
        yield Figure(f"sample {BATCH} from {name}, over a buffer", times[name] / times["one"], "x")

    learn = learner(from_pool(unpack=True), 16)
    cases = {k: partial(learn, x.pool(POOL_ROWS)) for k, x in {"one": buffer, **mixtures}.items()}
    times = latencies(cases, work.rounds, 5)
    for name in mixtures:
        yield Figure(f"pool.sample from a Mixture, {name}", times[name] / times["one"], "x")
