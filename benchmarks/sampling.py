"""The latency of a relabeled batch from RAM, beside flashbax's plain pairs."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax

import stitcher
from benchmarks.common import SMALL_GOAL, WHOLE_GOAL, Workload, new_buffer
from benchmarks.figures import Figure, latencies
from benchmarks.recording import SEGMENT

BATCH = 256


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


def flashbax_sampler(work: Workload) -> Callable[[], Any]:
    """Draws pairs of raw frames, jitted."""
    sample, state = flashbax_buffer(work.raw)
    sample = jax.jit(sample)
    keys = iter(list(jax.random.split(jax.random.key(0), 2000)))  # Made outside the stopwatch.
    return lambda: sample(state, next(keys))


def latency(work: Workload) -> Iterator[Figure]:
    targets = {
        "packed, small goal": (True, SMALL_GOAL, 3),
        "no packing, small goal": (False, SMALL_GOAL, 1.5),
        "packed, whole observation as goal": (True, WHOLE_GOAL, 2),
        "no packing, whole observation as goal": (False, WHOLE_GOAL, 2.5),
    }
    cases = {"flashbax": flashbax_sampler(work)}
    for name, (packed, relabel, _) in targets.items():
        cases[name] = partial(work.full(packed=packed, relabel=relabel).sample, BATCH)
    buffer = work.full(packed=True)
    cases["left packed, small goal"] = partial(buffer.sample, BATCH, unpack=False)
    cases["unpacking that alone"] = partial(buffer.unpack, buffer.sample(BATCH, unpack=False))
    with tempfile.TemporaryDirectory() as folder, new_buffer(packed=True, path=folder) as on_disk:
        for segment in work.packed:
            on_disk.add(segment)
        on_disk.flush()
        cases["packed, small goal, warm disk"] = partial(on_disk.sample, BATCH)
        times = latencies(cases, work.rounds, 30)
    limits = {name: x[2] for name, x in targets.items()} | {"left packed, small goal": 2}
    for name, time in times.items():
        yield Figure(
            f"sample {BATCH}, {name}", 1e3 * time, "ms", ("<=", 50) if "disk" in name else None
        )
        if name in limits:
            yield Figure("  over flashbax", time / times["flashbax"], "x", ("<=", limits[name]))
