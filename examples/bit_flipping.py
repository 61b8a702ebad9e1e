"""DQN on bit flipping, with and without hindsight (Andrychowicz et al. 2017, arXiv:1707.01495).

The state and the goal are n random bits, and action i flips bit i. Each step costs 1 until the two
are equal, and an episode has n steps at most. For large n, chance never finds the goal.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

import stitcher
from stitcher.rollouts import Collector

LANES, SEGMENT = 64, 8
UPDATES, BATCH = 40, 256  # After each cycle, which is n steps of every lane.
HIDDEN, GAMMA, EXPLORATION, POLYAK = 256, 0.98, 0.2, 0.95
CAPACITY = 1_000_000
OPTIMIZER = optax.adam(1e-3)

Tree = Any


def reached(achieved: jax.Array, goal: jax.Array, extras: None = None) -> jax.Array:
    return (achieved == goal).all(axis=-1)


def reward(achieved: jax.Array, goal: jax.Array, extras: None = None) -> jax.Array:
    return reached(achieved, goal).astype(jnp.float32) - 1


@dataclass(frozen=True)
class BitFlipping:
    n: int

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        bits, goal = jax.random.bernoulli(key, shape=(2, self.n))
        return {"bits": bits, "goal": goal}, (bits, goal, 0)

    def step(self, key: jax.Array, state: Tree, action: jax.Array) -> tuple[Any, ...]:
        bits, goal, time = state
        bits, time = bits ^ (jnp.arange(self.n) == action), time + 1
        obs, state = {"bits": bits, "goal": goal}, (bits, goal, time)
        return obs, state, reward(bits, goal), reached(bits, goal), time >= self.n, {}


def make_buffer(n: int, relabel: bool, seed: int) -> stitcher.EpisodeBuffer:
    hindsight = stitcher.Hindsight(
        reward, achieved="bits", desired="goal", k=4, done_fn=reached, goal_ends_episode=True
    )
    return stitcher.EpisodeBuffer(
        CAPACITY,
        autoreset="same_step",
        relabel=hindsight if relabel else None,
        pack={"bits": stitcher.packing.Bits(n), "goal": stitcher.packing.Bits(n)},
        chunk_steps=256,  # Rows are tiny and batches large, so fewer, longer chunks read faster.
        seed=seed,
    )


def q_values(params: Tree, obs: Tree) -> jax.Array:
    w1, b1, w2, b2 = params
    x = jnp.concatenate([obs["bits"], obs["goal"]], axis=-1).astype(jnp.float32) * 2 - 1
    return jax.nn.relu(x @ w1 + b1) @ w2 + b2


def greedy(params: Tree, obs: Tree, state: None, key: jax.Array) -> jax.Array:
    return q_values(params, obs).argmax(axis=-1)


def explore(params: Tree, obs: Tree, state: None, key: jax.Array) -> jax.Array:
    coin, die = jax.random.split(key)
    lanes, n = obs["bits"].shape
    random = jax.random.uniform(coin, (lanes,)) < EXPLORATION
    return jnp.where(
        random, jax.random.randint(die, (lanes,), 0, n), greedy(params, obs, state, key)
    )


@jax.jit
def learn(params: Tree, target: Tree, moments: Tree, batches: stitcher.Batch) -> tuple[Tree, ...]:
    """One update for each of `batches`, then one step of the target network."""

    def loss(params: Tree, batch: stitcher.Batch) -> jax.Array:
        value = batch.reward + batch.discount * q_values(target, batch.next_obs).max(axis=-1)
        q = jnp.take_along_axis(q_values(params, batch.obs), batch.action[:, None], axis=-1)
        return jnp.square(q[:, 0] - value.clip(-1 / (1 - GAMMA), 0)).mean()

    def update(carry: Tree, batch: stitcher.Batch) -> tuple[Tree, None]:
        params, moments = carry
        change, moments = OPTIMIZER.update(jax.grad(loss)(params, batch), moments)
        return (optax.apply_updates(params, change), moments), None

    (params, moments), _ = jax.lax.scan(update, (params, moments), batches)
    return params, optax.incremental_update(params, target, 1 - POLYAK), moments


@jax.jit
def draw(pool: stitcher.Pool, key: jax.Array) -> stitcher.Batch:
    return pool.sample(key, (UPDATES, BATCH), gamma=GAMMA)


def train(
    buffer: stitcher.EpisodeBuffer,
    n: int,
    cycles: int,
    seed: int,
    every: int = 50,
    pool_rows: int = 0,
    reuse: float = 1,
    once: bool = False,
) -> Iterator[tuple[int, float]]:
    """Yields the cycle and the greedy policy's share of successes in 1,024 new episodes.

    With `pool_rows`, batches come from a pool, which gets one new row for each `reuse` drawn. With
    `once`, it gives each row out once.
    """
    key1, key2, train_key, test_key, pool_key = jax.random.split(jax.random.key(seed), 5)
    init = jax.nn.initializers.glorot_uniform()
    params = init(key1, (2 * n, HIDDEN)), jnp.zeros(HIDDEN), init(key2, (HIDDEN, n)), jnp.zeros(n)
    target, moments = params, OPTIMIZER.init(params)
    collector = Collector(
        buffer, BitFlipping(n), explore, lanes=LANES, steps=SEGMENT, key=train_key
    )
    tester = Collector(None, BitFlipping(n), greedy, lanes=1024, steps=n, key=test_key)
    _, like = jax.eval_shape(collector.rollout, collector.carry, params)
    steps, pool = 0, buffer.pool(pool_rows, like) if pool_rows else None
    for cycle in range(1, cycles + 1):
        while steps < cycle * n:
            collector.collect(params)
            steps += SEGMENT
        buffer.wait()  # So that a seed always gives the same run.
        if pool is None:
            batches = buffer.sample((UPDATES, BATCH), gamma=GAMMA)
        elif once:
            pool = buffer.refill(pool, UPDATES * BATCH)
            pool, batches, _ = pool.take(pool_key, (UPDATES, BATCH), gamma=GAMMA)
        else:
            pool = buffer.refill(pool, round(UPDATES * BATCH / reuse))
            batches = draw(pool, jax.random.fold_in(pool_key, cycle))
        params, target, moments = learn(params, target, moments, batches)
        if cycle % every == 0 or cycle == cycles:
            tester.reset(jax.random.fold_in(test_key, cycle))
            yield cycle, float(tester.collect(params).terminated.any(axis=0).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=50)
    parser.add_argument("--cycles", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--relabel", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--pool", type=int, default=0, help="rows on the device; 0 uses sample")
    parser.add_argument("--reuse", type=float, default=1, help="rows drawn for each one refilled")
    parser.add_argument("--once", action="store_true", help="take each row of the pool once")
    args = parser.parse_args()
    with make_buffer(args.bits, args.relabel, args.seed) as buffer:
        pooling = {"pool_rows": args.pool, "reuse": args.reuse, "once": args.once}
        for cycle, success in train(buffer, args.bits, args.cycles, args.seed, **pooling):
            print(f"cycle {cycle:5}  success {success:6.1%}", flush=True)


if __name__ == "__main__":
    main()
