"""Goal-conditioned DQN on Craftax-Classic, for several seeds in one `jax.jit(jax.vmap(train))`.

The agent is told to unlock one achievement. When it does, it gets a reward of 1 and another goal.
Each seed has its own buffer on the host, and learns from its own pool of rows on the device.
The defaults take a few minutes on two cores, which is too short for the share of goals to rise.
For a longer run raise --segments, and on a GPU also --lanes, --pool, --refill and --batch.
The loss is a cross-entropy against soft targets, so it grows as the values leave zero.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import stitcher
from stitcher.rollouts import OptimisticResetVecEnvWrapper

ENV = "Craftax-Classic-Symbolic-v1"
SEGMENT = 8

Tree = Any


@dataclass(frozen=True)
class Config:
    seeds: int = 3
    segments: int = 120
    lanes: int = 32
    reset_ratio: int = 32  # The lanes for each new world that a step makes.
    episode_steps: int = 100  # The time limit.
    capacity: int = 1_000_000
    pool: int = 16_384
    refill: int = 1024  # Rows, for each segment.
    updates: int = 4  # For each segment.
    batch: int = 128
    hidden: int = 128
    learning_rate: float = 1e-3
    gamma: float = 0.95
    exploration: float = 0.2  # The share of random actions falls from 1 to this.


class Network(nn.Module):
    """The logit of each action's value, which lies in [0, 1]. Each goal has its own outputs."""

    hidden: int
    actions: int

    @nn.compact
    def __call__(self, obs: Tree, goal: jax.Array) -> jax.Array:
        rows, goals = obs["achievements"].shape
        x = jnp.concatenate([obs["symbolic"], obs["achievements"]], axis=-1)
        for _ in range(2):
            x = nn.relu(nn.LayerNorm()(nn.Dense(self.hidden)(x)))
        x = nn.Dense(goals * self.actions, kernel_init=nn.initializers.normal(0.01))(x) - 4
        return x.reshape(rows, goals, self.actions)[jnp.arange(rows), goal]


def locked_goal(key: jax.Array, obs: Tree) -> jax.Array:
    return jax.random.categorical(key, jnp.where(obs["achievements"], -jnp.inf, 0))


def make_train(config: Config, runs: stitcher.Runs) -> Callable[[jax.Array, jax.Array], Tree]:
    """`train(run, key)` gives one seed's last weights, and its figures for each segment."""
    craftax = stitcher.craftax.Env(ENV, max_timesteps=config.episode_steps)
    env = OptimisticResetVecEnvWrapper(craftax, config.lanes, config.reset_ratio)
    network, optimizer = Network(config.hidden, env.num_actions), optax.adam(config.learning_rate)

    def rollout(actor: Tree, weights: Tree, exploration: jax.Array, key: jax.Array) -> Tree:
        def step(actor: Tree, key: jax.Array) -> tuple[Tree, stitcher.Segment]:
            obs, state, goal = actor
            coin, die, step_key, goal_key = jax.random.split(key, 4)
            action = jnp.where(
                jax.random.uniform(coin, goal.shape) < exploration,
                jax.random.randint(die, goal.shape, 0, env.num_actions),
                network.apply(weights, obs, goal).argmax(axis=-1),
            )
            after, state, _, done, info = env.step(step_key, state, action)
            final_obs = info["final_observation"]
            reached = final_obs["achievements"][jnp.arange(config.lanes), goal]
            ending = info["terminated"], info["truncated"], final_obs
            row = stitcher.Segment(obs, action, reached.astype(float), *ending, goal=goal)
            return (
                after,
                state,
                jnp.where(done | reached, locked_goal(goal_key, after), goal),
            ), row

        return jax.lax.scan(step, actor, jax.random.split(key, SEGMENT))

    def td_loss(weights: Tree, target: Tree, batch: stitcher.Batch) -> jax.Array:
        ahead = nn.sigmoid(network.apply(target, batch.next_obs, batch.goal).max(axis=-1))
        taken = network.apply(weights, batch.obs, batch.goal)[
            jnp.arange(config.batch), batch.action
        ]
        value = batch.reward + batch.discount * ahead
        return optax.sigmoid_binary_cross_entropy(taken, value).mean()

    def learn(learner: Tree, pool: stitcher.Pool, key: jax.Array) -> tuple[Tree, jax.Array]:
        def update(learner: Tree, key: jax.Array) -> tuple[Tree, jax.Array]:
            weights, target, moments = learner
            batch = pool.sample(key, config.batch, gamma=config.gamma)  # No call to the host.
            loss, gradient = jax.value_and_grad(td_loss)(weights, target, batch)
            change, moments = optimizer.update(gradient, moments)
            weights = optax.apply_updates(weights, change)
            return (weights, optax.incremental_update(weights, target, 0.025), moments), loss

        learned, losses = jax.lax.scan(update, learner, jax.random.split(key, config.updates))
        # Until an episode has ended, the pool is empty and its batches are zeros.
        return jax.lax.cond(pool.ready, lambda: (learned, losses.mean()), lambda: (learner, 0.0))

    def train(run: jax.Array, key: jax.Array) -> Tree:
        buffer = runs.in_jit(run)

        def iterate(carry: Tree, number: jax.Array) -> tuple[Tree, dict[str, jax.Array]]:
            actor, learner, pool = carry
            act_key, learn_key = jax.random.split(jax.random.fold_in(loop_key, number))
            exploration = jnp.maximum(1 - 2 * number / config.segments, config.exploration)
            actor, segment = rollout(actor, learner[0], exploration, act_key)
            buffer.add(segment)
            pool = buffer.refill(pool, config.refill)
            learner, loss = learn(learner, pool, learn_key)
            reached, ended = segment.reward > 0, segment.terminated | segment.truncated
            counts = {"episodes": ended, "reached": reached, "goals": reached | ended}
            figures = {"ready": pool.ready, "loss": loss, **jax.tree.map(jnp.sum, counts)}
            return (actor, learner, pool), figures

        reset_key, goal_key, init_key, loop_key = jax.random.split(key, 4)
        obs, state = env.reset(reset_key)
        buffer.truncate()  # Or a second call would go on with the episodes of the first.
        goal = locked_goal(goal_key, obs)
        weights = network.init(init_key, obs, goal)
        actor, learner = (obs, state, goal), (weights, weights, optimizer.init(weights))
        # The buffer is empty, so the pool takes its shapes from those of a segment.
        _, like = jax.eval_shape(rollout, actor, weights, 1.0, key)
        carry = actor, learner, buffer.pool(config.pool, like=like)
        (_, learner, _), figures = jax.lax.scan(iterate, carry, jnp.arange(config.segments))
        return learner[0], figures

    return train


def train_seeds(config: Config) -> tuple[stitcher.Runs, Tree, dict[str, np.ndarray]]:
    """Gives the closed buffers, the weights `[seeds, ...]` and the figures `[seeds, segments]`."""
    options = {
        "autoreset": "same_step",
        "relabel": stitcher.GoalSet(achieved="achievements", unreached=0.25),
        "pack": {"symbolic": stitcher.craftax.packing(ENV)},
    }
    seeds = range(config.seeds)
    buffers = [stitcher.EpisodeBuffer(config.capacity, seed=seed, **options) for seed in seeds]
    keys = jax.vmap(jax.random.key)(jnp.array(seeds))
    with stitcher.Runs(buffers) as runs:
        train = jax.jit(jax.vmap(make_train(config, runs)))
        weights, figures = jax.device_get(train(jnp.array(seeds), keys))
    return runs, weights, figures


def report(runs: stitcher.Runs, figures: dict[str, np.ndarray]) -> None:
    """Prints each quarter of each seed's run, and what its buffer holds."""
    for seed, buffer in enumerate(runs):
        stats = buffer.stats()
        print(f"seed {seed}: {stats.steps:,} steps and {stats.episodes:,} episodes in its buffer")
        for quarter in range(4):
            part = {name: np.array_split(x[seed], 4)[quarter].sum() for name, x in figures.items()}
            loss = f"{part['loss'] / part['ready']:.4f}" if part["ready"] else "  none"
            print(f"  quarter {quarter + 1}  episodes {part['episodes']:5,}  loss {loss}", end="")
            print(f"  goals reached {part['reached'] / max(part['goals'], 1):5.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for field in fields(Config):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(
            flag, type=field.type, default=field.default, help="default: %(default)s"
        )
    config = Config(**vars(parser.parse_args()))
    print(f"Compiling and training {config.seeds} seeds, which takes a few minutes...", flush=True)
    runs, _, figures = train_seeds(config)
    report(runs, figures)


if __name__ == "__main__":
    main()
