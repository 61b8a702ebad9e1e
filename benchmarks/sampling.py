"""What a batch of independent rows costs, beside flashbax's plain pairs of raw frames."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

import stitcher
from benchmarks.common import WHOLE_GOAL, Workload, filled, new_buffer, warm
from benchmarks.figures import Figure, Measured, latencies
from benchmarks.recording import ATARI, SEGMENT, recording, segments

BATCH, MANY, STACK = 256, (128, 256), 4


def flashbax_buffer(segments: Sequence[stitcher.Segment]) -> tuple[Callable[..., Any], Any]:
    """The `sample` and the state of a full flat buffer, filled with its state donated."""
    import flashbax

    steps, lanes = len(segments) * SEGMENT, segments[0].reward.shape[1]
    buffer = flashbax.make_flat_buffer(
        steps * lanes, lanes, BATCH, add_sequences=True, add_batch_size=lanes
    )
    # Of a packed leaf, it holds the bytes alone.
    obs = [{key: jax.tree.leaves(x)[0] for key, x in s.obs.items()} for s in segments]
    rows = [(x, s.action, s.reward, s.terminated) for x, s in zip(obs, segments, strict=True)]
    state = buffer.init(jax.tree.map(lambda x: x[0, 0], rows[0]))
    add = jax.jit(buffer.add, donate_argnums=0)
    for row in rows:
        state = add(state, jax.tree.map(lambda x: x.swapaxes(0, 1), row))
    return buffer.sample, state


def flashbax_sampler(raw: Sequence[stitcher.Segment]) -> Callable[[], Any]:
    """Draws pairs of raw frames, jitted."""
    sample, state = flashbax_buffer(raw)
    sample = jax.jit(sample)
    keys = iter(list(jax.random.split(jax.random.key(0), 2000)))  # Made outside the stopwatch.
    return lambda: sample(state, next(keys))


def latency(work: Workload) -> Iterator[Figure]:
    """The main buffer has 10 million steps, so that no cache holds its chunks."""
    large, zstd = (filled(work.replay(work.many // 10), codec=codec) for codec in ("auto", "zstd"))
    cases = {
        "still packed": partial(large.sample, BATCH, unpack=False),
        "unpacked": partial(large.sample, BATCH),
        "still packed, zstd": partial(zstd.sample, BATCH, unpack=False),
        "no packing": partial(work.full_unpacked.sample, BATCH),
        "whole observation as goal": partial(filled(work.packed, relabel=WHOLE_GOAL).sample, BATCH),
    }
    cases["flashbax"] = flashbax_sampler(work.raw)
    cases["many"] = partial(large.sample, MANY, unpack=False)
    times = latencies(cases, 3 * work.rounds - 2, 30)
    many, theirs = times.pop("many") / MANY[0], times["flashbax"]
    for name, time in times.items():
        yield Figure(f"sample {BATCH}, {name}", 1e3 * time, "ms")
        if time is not theirs:
            yield _over_flashbax(time, theirs)
    yield Figure(f"sample {MANY}, still packed", BATCH / many, "rows/s")
    yield Figure("  rate over flashbax's best round", min(theirs.rounds) / many, "x")


def stacks(work: Workload) -> Iterator[Figure]:
    """Atari with no options. flashbax holds each step's stack of frames, raw."""
    group = recording(ATARI, *work.sizes.get(ATARI, (8, 256)))
    frames = [
        replace(x, obs=x.obs["symbolic"], final_obs=x.final_obs["symbolic"])
        for x in segments(group)
    ]
    with stitcher.EpisodeBuffer(10**6, autoreset="same_step", unfinished=True) as buffer:
        for segment in frames:
            buffer.add(segment)
    stacked = [
        replace(x, obs={"stack": np.stack([np.roll(x.obs, i, 0) for i in range(STACK)], 2)})
        for x in frames
    ]
    cases = {
        "ours": partial(buffer.sample, BATCH, stack=STACK),
        "flashbax": flashbax_sampler(stacked),
    }
    times, stats = latencies(cases, 3 * work.rounds - 2, 30), buffer.stats()
    yield Figure("Atari at 84x84, stored", stats.stored_bytes / stats.steps, "B/step")
    yield Figure(f"flashbax's {BATCH} pairs of raw stacks", 1e3 * times["flashbax"], "ms")
    yield Figure(f"sample {BATCH}, stack={STACK}", 1e3 * times["ours"], "ms")
    yield _over_flashbax(times["ours"], times["flashbax"])


def from_disk(work: Workload) -> Iterator[Figure]:
    """The same steps in RAM, and on a disk whose files are all in the page cache."""
    with tempfile.TemporaryDirectory() as folder:
        in_ram = filled(work.replay(work.many), capacity=work.many)
        in_ram.save(folder, timeout=None)
        with new_buffer(packed=True, capacity=work.many, path=folder, resume=True) as on_disk:
            warm(folder)
            on_disk.sample(MANY, unpack=False)  # It reads each file's index.
            for size, repeats in ((BATCH, 30), (MANY, 3)):
                cases = {x: partial(x.sample, size, unpack=False) for x in (in_ram, on_disk)}
                times = latencies(cases, 2 * work.rounds - 1, repeats)
                name = f"sample {size}, still packed, {work.many:,} steps"
                yield Figure(f"{name}, warm disk", 1e3 * times[on_disk], "ms")
                yield Figure("  time over RAM's", times[on_disk] / times[in_ram], "x")


def _over_flashbax(ours: Measured, theirs: Measured) -> Figure:
    return Figure("  time over flashbax's best round", ours / min(theirs.rounds), "x")
