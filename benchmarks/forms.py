"""What each way of sampling costs, beside single transitions from the same steps."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import stitcher
from benchmarks.common import SMALL_GOAL, Workload, filled, time_adding
from benchmarks.figures import Figure, interleaved, latencies, seconds

BATCH, WINDOWS, LENGTH = 256, 32, 64


def samplers(work: Workload) -> Iterator[Figure]:
    """Frames are left packed, as an accelerator receives them."""
    buffer = work.full(packed=True)
    sample = partial(buffer.sample, unpack=False)
    mixture = {"current": 0.2, stitcher.geometric(0.99): 0.5, "random": 0.3}
    others = {
        "goals drawn when sampling": filled(work.packed, relabel=replace(SMALL_GOAL, remaps=False)),
        "a mixture of goals": filled(work.packed, relabel=replace(SMALL_GOAL, strategy=mixture)),
        "a goal set of 512": filled(with_masks(work), relabel=stitcher.GoalSet("mask")),
    }
    loose = stitcher.RateLimit(1, tolerance=2**40)  # It keeps count, and nobody has to wait.
    others["a rate limit"] = filled(work.packed, rate_limit=loose)
    passes = buffer.passes(BATCH, newest=128 * work.lanes, count=10**6, unpack=False)
    with tempfile.TemporaryDirectory() as folder:
        buffer.save(folder)
        others["a Sampler, from a warm disk"] = stitcher.Sampler(folder, relabel=SMALL_GOAL)
        cases = {
            "single": partial(sample, BATCH),
            "n_step=3": partial(sample, BATCH, n_step=3, gamma=0.99),
            "stack=4": partial(sample, BATCH, stack=4),
            "a shuffled pass": partial(next, passes),
            **{name: partial(x.sample, BATCH, unpack=False) for name, x in others.items()},
            "window": partial(sample, WINDOWS, window=LENGTH),
            "window, across": partial(sample, WINDOWS, window=stitcher.Window(LENGTH, across=True)),
            "whole episode": partial(sample, WINDOWS, window="episode"),
            "window, unpacked": partial(buffer.sample, WINDOWS, window=LENGTH),
            "single, unpacked": partial(buffer.sample, BATCH),
        }
        times = latencies(cases, work.rounds, 15)
    single, unpacked = times.pop("single"), times.pop("single, unpacked")
    yield Figure(f"sample {BATCH}, left packed", 1e3 * single, "ms")
    for name, time in times.items():
        if name.startswith(("window", "whole")):
            cost = BATCH / WINDOWS * (time / (unpacked if "unpacked" in name else single))
            target = ("<=", 8) if name.startswith("window") else None
            yield Figure(f"one {name}, in single transitions", cost, "x", target)
        else:
            yield Figure(f"  with {name}", time / single, "x")

    masked = with_masks(work)
    adding = {
        kind: partial(time_adding, masked, packed=True, relabel=relabel)
        for kind, relabel in (("set", stitcher.GoalSet("mask")), ("none", None))
    }
    times = interleaved(adding, work.rounds)
    yield Figure(
        "time to add with a goal set of 512, over no relabeling", times["set"] / times["none"], "x"
    )


def without_buffer(work: Workload) -> Iterator[Figure]:
    """The pure function, jitted, on a trajectory of 64 steps from each lane."""
    segments = jax.tree.map(lambda *xs: jnp.concatenate(xs).swapaxes(0, 1), *work.packed[:8])
    obs, final = ({"position": x["position"]} for x in (segments.obs, segments.final_obs))
    relabel = jax.jit(partial(stitcher.relabel, hindsight=SMALL_GOAL, autoreset="same_step"))
    case = partial(relabel, jax.random.key(0), replace(segments, obs=obs, final_obs=final))
    rate = segments.reward.size / latencies({"relabel": case}, work.rounds, 15)["relabel"]
    yield Figure("stitcher.relabel on positions, with no buffer", rate, "rows/s")


def prefetching(work: Workload) -> Iterator[Figure]:
    def rate() -> float:
        with work.full(packed=True).batches((32, BATCH), unpack=False) as batches:
            elapsed = [seconds(partial(next, batches)) for _ in range(32)]
        return 32 * 32 * BATCH / sum(elapsed)

    rates = interleaved({"rate": rate}, work.rounds)
    yield Figure(f"batches((32, {BATCH}), unpack=False)", rates["rate"], "rows/s", (">=", 150_000))


def growth(work: Workload) -> Iterator[Figure]:
    """The recording is replayed, lap after lap."""
    small, large = work.many // 100, work.many
    buffers = {size: filled(work.replay(size), capacity=size) for size in (small, large)}
    cases = {size: partial(buffer.sample, BATCH) for size, buffer in buffers.items()}
    times = latencies(cases, work.rounds, 50)
    name = f"sample {BATCH} from {large:,} steps, over {small:,}"
    yield Figure(name, times[large] / times[small], "x", ("<=", 1.3))


def priorities(work: Workload) -> Iterator[Figure]:
    size, rng = work.many // 10, np.random.default_rng(0)
    uniform, prioritized = (
        filled(work.replay(size), capacity=size, prioritize=p) for p in (None, 0.6)
    )
    for _ in range(10):
        batch = prioritized.sample(4096, unpack=False)
        prioritized.update_priorities(batch.index, rng.random(4096))
    index, errors = np.asarray(prioritized.sample(BATCH).index), rng.random(BATCH)
    cases = {
        "uniform": partial(uniform.sample, BATCH),
        "sample": partial(prioritized.sample, BATCH),
        "update": partial(prioritized.update_priorities, index, errors),
    }
    times = latencies(cases, work.rounds, 50)
    ratio = times["sample"] / times["uniform"]
    yield Figure(
        f"sample {BATCH} by priority from {size:,} steps, over uniform", ratio, "x", ("<=", 1.25)
    )
    yield Figure("  their update, over the same", times["update"] / times["uniform"], "x")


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
