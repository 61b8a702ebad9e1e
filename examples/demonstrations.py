"""Imports demonstrations from a file, then trains on half of those and half online data.

The task is a lock of 12 digits. A wrong digit ends the episode, and only the last right one is
rewarded, so chance opens it once in 10^12 tries. Drawing every batch half from each source is the
symmetric sampling of RLPD (Ball et al. 2023, arXiv:2302.02948).
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import stitcher
from stitcher.rollouts import Collector

CODE, DIGITS = np.array([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]), 10
LANES, SEGMENT, POOL = 64, 8, 8192
UPDATES, BATCH, GAMMA, EXPLORATION = 8, 256, 0.9, 0.05
OPTIMIZER = optax.adam(1e-2)

Tree = Any


class Lock:
    """The state is how many digits are right so far. The observation has it one-hot."""

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.nn.one_hot(0, len(CODE) + 1), jnp.int32(0)

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[Any, ...]:
        right = action == jnp.asarray(CODE)[state]
        state += right
        opened, obs = state == len(CODE), jax.nn.one_hot(state, len(CODE) + 1)
        return obs, state, opened.astype(jnp.float32), opened | ~right, False, {}


def write_demonstrations(file: Path, episodes: int = 20) -> None:
    """Stands in for a file that you were given: flat arrays, in the layout of D4RL."""
    states = np.tile(np.arange(len(CODE)), episodes)
    one_hot, last = np.eye(len(CODE) + 1), states == len(CODE) - 1
    np.savez_compressed(
        file,
        observations=one_hot[states],
        next_observations=one_hot[states + 1],
        actions=CODE[states],
        rewards=last.astype(float),
        terminals=last,
        timeouts=np.zeros_like(last),
    )


def import_demonstrations(file: Path) -> stitcher.EpisodeBuffer:
    demos = stitcher.EpisodeBuffer(10**6, autoreset="same_step", pack="auto")
    for episode in stitcher.datasets.read(file):
        demos.add_episode(episode)
    return demos


def greedy(q: jax.Array, obs: jax.Array, state: None, key: jax.Array) -> jax.Array:
    return (obs @ q).argmax(axis=-1)


def explore(q: jax.Array, obs: jax.Array, state: None, key: jax.Array) -> jax.Array:
    coin, die = jax.random.split(key)
    random = jax.random.uniform(coin, (LANES,)) < EXPLORATION
    return jnp.where(
        random, jax.random.randint(die, (LANES,), 0, DIGITS), greedy(q, obs, state, key)
    )


@jax.jit
def learn(q: jax.Array, moments: Tree, pool: Tree, key: jax.Array) -> tuple[jax.Array, Tree]:
    def loss(q: jax.Array, batch: stitcher.Batch) -> jax.Array:
        target = batch.reward + batch.discount * (batch.next_obs @ q).max(axis=-1)
        value = jnp.take_along_axis(batch.obs @ q, batch.action[:, None], axis=-1)[:, 0]
        return jnp.square(value - jax.lax.stop_gradient(target)).mean()

    def update(carry: Tree, key: jax.Array) -> tuple[Tree, None]:
        q, moments = carry
        batch = pool.sample(key, BATCH, gamma=GAMMA)  # batch.source says where each row is from.
        change, moments = OPTIMIZER.update(jax.grad(loss)(q, batch), moments)
        return (optax.apply_updates(q, change), moments), None

    return jax.lax.scan(update, (q, moments), jax.random.split(key, UPDATES))[0]


def train(
    demos: stitcher.EpisodeBuffer, share: float, iterations: int, seed: int
) -> Iterator[tuple[int, float]]:
    """Yields the iteration, and the share of the newest online episodes that opened the lock."""
    q_key, env_key, learn_key = jax.random.split(jax.random.key(seed), 3)
    q = jax.random.normal(q_key, (len(CODE) + 1, DIGITS)) / 10
    moments = OPTIMIZER.init(q)
    with stitcher.EpisodeBuffer(100_000, autoreset="same_step") as online:
        collector = Collector(online, Lock(), explore, lanes=LANES, steps=SEGMENT, key=env_key)
        mixed = stitcher.Mixture([(demos, share), (online, 1 - share)], seed=seed)
        collector.collect(q)
        online.wait()
        pool = mixed.pool(POOL)
        for iteration in range(1, iterations + 1):
            collector.collect(q)
            online.wait()  # So that a seed always gives the same run.
            pool = mixed.refill(pool, UPDATES * BATCH)
            q, moments = learn(q, moments, pool, jax.random.fold_in(learn_key, iteration))
            if iteration % 10 == 0 or iteration == iterations:
                yield iteration, float(online.episodes[-256:].table()["return"].mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=0.5, help="of demonstrations in a batch")
    parser.add_argument("--iterations", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_demonstrations(file := Path(folder, "demonstrations.npz"))
        demos = import_demonstrations(file)
    print(f"Imported {len(demos.episodes)} episodes of {len(demos)} steps.")
    perfect = (1 - EXPLORATION + EXPLORATION / DIGITS) ** len(CODE)
    print(f"As it explores, a perfect agent opens the lock in {perfect:.0%} of its episodes.")
    for iteration, success in train(demos, args.share, args.iterations, args.seed):
        print(f"iteration {iteration:3}  success {success:6.1%}", flush=True)


if __name__ == "__main__":
    main()
