"""A jitted Craftax-Classic rollout, in segments of 8 steps, through a buffer on disk.

The agent acts at random. Its goal is a position on the map, and hindsight replaces that goal with
positions that it did reach. Batches come from `sample`, and then from a pool on the device.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import trange

import stitcher
from stitcher.rollouts import Act, Collector, Step

ENV = "Craftax-Classic-Symbolic-v1"
ACTIONS = 17
BATCH = 256
POOL = 65_536  # Rows on the device.
UPDATES = 32  # Batches between two refills.


def reached(achieved: jax.Array, goal: jax.Array, extras: None) -> jax.Array:
    return (achieved == goal).all(axis=-1)


def success(step: Step) -> jax.Array:
    return reached(step.next_obs["position"], step.goal, None).astype(jnp.float32)


def wander(params: None, obs: Any, state: None, key: jax.Array) -> Act:
    coin, move, other = jax.random.split(key, 3)
    lanes = len(obs["position"])
    action = jnp.where(
        jax.random.uniform(coin, (lanes,)) < 0.7,
        jax.random.randint(move, (lanes,), 1, 5),
        jax.random.randint(other, (lanes,), 0, ACTIONS),
    )
    return Act(action, goal=jnp.full((lanes, 2), jnp.array([28, 36])))


@jax.jit
def learn(batch: stitcher.Batch) -> jax.Array:
    """Stands in for an update. It reads both frames, or XLA would not unpack them."""
    return jnp.abs(batch.next_obs["symbolic"] - batch.obs["symbolic"]).sum() + batch.reward.sum()


@jax.jit
def learn_from_pool(pool: stitcher.Pool, key: jax.Array) -> jax.Array:
    keys = jax.random.split(key, UPDATES)
    return jax.lax.map(lambda key: learn(pool.sample(key, BATCH, gamma=0.99)), keys)


def rows_a_second(updates: Callable[[int], Any]) -> float:
    """Times calls that each draw `UPDATES` batches, for two seconds. The first only compiles."""
    jax.block_until_ready(updates(0))
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < 2:
        calls += 1
        jax.block_until_ready(updates(calls))
    return calls * UPDATES * BATCH / (time.perf_counter() - start)


def show_pool(buffer: stitcher.EpisodeBuffer) -> None:
    """Feeds the same learner from `sample` and from a pool, with no rollout beside it."""
    pool, refill = buffer.pool(POOL), UPDATES * BATCH

    def from_sample(call: int) -> list[jax.Array]:
        return [learn(buffer.sample(BATCH, gamma=0.99)) for _ in range(UPDATES)]

    def from_pool(call: int) -> jax.Array:
        nonlocal pool
        pool = buffer.refill(pool, refill)  # Replaces the oldest rows, and donates the old pool.
        return learn_from_pool(pool, jax.random.key(call))

    sampled, pooled = rows_a_second(from_sample), rows_a_second(from_pool)
    print(f"sample    {sampled:,.0f} rows/s in batches of {BATCH}, with no rollout beside them")
    print(f"pool      {pooled:,.0f} rows/s drawn inside jit: {pooled / sampled:.1f}x sample's")
    print(f"          {pool}, refilled with as many rows as are drawn")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lanes", type=int, default=64)
    parser.add_argument("--segments", type=int, default=400)
    parser.add_argument("--path", type=Path, default=time.strftime("runs/demo-%Y%m%d-%H%M%S"))
    args = parser.parse_args()

    buffer = stitcher.EpisodeBuffer(
        capacity=1_000_000,
        autoreset="same_step",
        relabel=stitcher.Hindsight(reached, achieved="position", done_fn=reached),
        pack={"symbolic": stitcher.craftax.packing(ENV)},
        path=args.path,
    )
    with buffer:
        print(f"Compiling {ENV}, which takes about half a minute...", flush=True)
        env = stitcher.craftax.Env(ENV, observe=lambda state: {"position": state.player_position})
        # A world costs far more than a step, so each segment makes only a few new ones.
        options = {"lanes": args.lanes, "reward_fn": success, "resets": 4}
        collector = Collector(buffer, env, wander, key=jax.random.key(0), **options)
        collector.collect()

        start, batches = time.perf_counter(), []
        # The bar shows on a terminal alone.
        for _ in trange(1, args.segments, desc="Rolling out", unit="segment", disable=None):
            collector.collect()
            if buffer.can_sample(BATCH):
                batch = buffer.sample(BATCH, gamma=0.99)  # A learner would update here.
                batches.append((batch.relabeled, batch.reward))
        buffer.flush()
        elapsed, stats = time.perf_counter() - start, buffer.stats()

    print(f"\nsteps     {stats.steps:,}, of which {stats.pending_steps:,} are in running episodes")
    print(f"episodes  {stats.episodes:,}")
    print(f"bytes     {stats.raw_bytes:,} raw, {stats.stored_bytes:,} stored: {stats.ratio:.0f}x")
    timed = stats.added_steps - 8 * args.lanes  # The first segment went with the compilation.
    print(f"rates     {timed / elapsed:,.0f} steps/s with the environment, ", end="")
    print(f"and {len(batches) * BATCH / elapsed:,.0f} sampled rows/s beside them")
    if batches:
        relabeled, reward = (jnp.stack(x) for x in zip(*batches, strict=True))
        print(f"batches   {len(batches):,}, with {relabeled.mean():.0%} of rows relabeled")
        print(f"success   {reward.mean(where=~relabeled):.1%} under the agent's own goal, ", end="")
        print(f"{reward.mean(where=relabeled):.1%} in hindsight")
        show_pool(buffer)  # A closed buffer can still be read.
    print(f"store     stitcher.open({str(args.path)!r})")
    for episode in stitcher.open(args.path)[:3]:
        print(f"          {episode}")


if __name__ == "__main__":
    main()
