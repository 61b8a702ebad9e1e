"""What a buffer costs a real rollout and learner, in time and in device memory.

These run on JAX's default device. On a CPU, the rollout and the writer share the same cores.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import stitcher
from benchmarks.common import SMALL_GOAL, Workload
from benchmarks.figures import Figure, latencies
from benchmarks.recording import ENV, SEGMENT, moving_policy
from stitcher.rollouts import Collector

CLASSIC = "Craftax-Classic-Symbolic-v1"
BATCH, ROUND_SECONDS = 256, 1.5


def make_learner(width: int) -> Callable[[Any], jax.Array]:
    """One step of gradient descent on a TD error, with two hidden layers of 512."""
    sizes = [(width, 512), (512, 512), (512, 1)]
    params = [jax.random.normal(jax.random.key(0), size) / 32 for size in sizes]

    def value(params: Any, obs: Any) -> jax.Array:
        return (jax.nn.relu(jax.nn.relu(obs["symbolic"] @ params[0]) @ params[1]) @ params[2])[:, 0]

    @jax.jit
    def update(params: Any, batch: stitcher.Batch) -> Any:
        target = batch.reward + batch.discount * value(params, batch.next_obs)
        grads = jax.grad(lambda p: jnp.mean((value(p, batch.obs) - target) ** 2))(params)
        return jax.tree.map(lambda p, g: p - 1e-4 * g, params, grads)

    def learn(batch: stitcher.Batch) -> jax.Array:
        params[:] = update(params, batch)
        return params[0]

    return learn


def rollout(work: Workload) -> Iterator[Figure]:
    """The full game too, where there is an accelerator: a CPU takes minutes over it."""
    for name in (CLASSIC,) if jax.default_backend() == "cpu" else (CLASSIC, ENV):
        yield from _rollout(name, work.lanes, 3 * work.rounds)


def _rollout(name: str, lanes: int, rounds: int) -> Iterator[Figure]:
    env = stitcher.craftax.Env(name, observe=lambda state: {"position": state.player_position})
    packing = stitcher.craftax.packing(name)
    buffer = stitcher.EpisodeBuffer(
        10_000_000,
        autoreset="same_step",
        relabel=SMALL_GOAL,
        pack={"symbolic": packing},
        unfinished=True,
    )

    def policy(params: None, obs: Any, state: None, key: jax.Array) -> jax.Array:
        return moving_policy(key, lanes, env.num_actions)

    options = {"lanes": lanes, "key": jax.random.key(0), "resets": max(lanes // 16, 1)}
    storing, dropping = (Collector(b, env, policy, **options) for b in (buffer, None))
    segment = storing.collect()
    buffer.wait()
    learn, fixed = make_learner(packing.width), buffer.sample(BATCH)
    count = max(round(ROUND_SECONDS / latencies({name: storing.collect}, 3, 1)[name]), 4)

    def run(collector: Collector, batch: Callable[[], Any] | None) -> Any:
        for _ in range(count):
            last = collector.collect().reward, batch and learn(batch())
        buffer.wait()
        return last

    with buffer, buffer.batches(BATCH) as batches:
        cases = {
            "drop": partial(run, dropping, None),
            "store": partial(run, storing, None),
            "drop, learn": partial(run, dropping, lambda: fixed),
            "store, learn": partial(run, storing, partial(next, batches)),
        }
        times = latencies(cases, rounds, 1)
    rate = count * SEGMENT * lanes / times["drop"]
    yield Figure(f"{name} rollout that drops its segments", rate, "steps/s")
    slowdown = times["store"] / times["drop"]
    yield Figure("  time with the buffer attached", slowdown, "x")
    slowdown = times["store, learn"] / times["drop, learn"]
    yield Figure("  the same, with a learner fed from it", slowdown, "x")

    held = sum(x.nbytes for x in jax.tree.leaves(segment))
    longest = max((episode.length for episode in buffer.episodes), default=SEGMENT)
    whole = lanes * longest * packing.width * 4
    yield Figure("  device memory of one segment", held / 1e6, "MB")
    yield Figure(f"  of raw frames for the longest episode seen ({longest})", whole / 1e6, "MB")
    if memory := jax.local_devices()[0].memory_stats():
        yield Figure("  peak of this process so far", memory["peak_bytes_in_use"] / 1e6, "MB")
