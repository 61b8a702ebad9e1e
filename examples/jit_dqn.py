"""DQN on CartPole as one jitted program, in the style of PureJaxRL, with its settings.

There, each step adds a row and draws a batch. Here that would call the host twice a step. So an
iteration takes many steps, adds them as one segment, refills a pool, and makes as many updates.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import optax

import stitcher
from stitcher.rollouts import OptimisticResetVecEnvWrapper

LANES, SEGMENT, BATCH = 10, 50, 128  # There is one update for each step of all lanes.
CAPACITY, LEARNING_STARTS, ANNEALING = 10_000, 10_000, 250_000  # In steps, over all lanes.
GAMMA, TARGET_INTERVAL = 0.99, 500
OPTIMIZER = optax.adam(2.5e-4)

Tree = Any


class CartPole:
    """Barto, Sutton and Anderson 1983, for at most 500 steps."""

    def reset(self, key: jax.Array) -> tuple[jax.Array, Tree]:
        obs = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return obs, (obs, 0)

    def step(self, key: jax.Array, state: Tree, action: jax.Array) -> tuple[Any, ...]:
        (_, speed, angle, spin), time = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push = (jnp.where(action == 1, 10.0, -10.0) + 0.05 * spin**2 * sin) / 1.1
        turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        obs = state[0] + 0.02 * jnp.stack([speed, push - 0.05 * turn * cos / 1.1, spin, turn])
        fallen = (jnp.abs(obs[0]) > 2.4) | (jnp.abs(obs[2]) > 0.2095)
        return obs, (obs, time + 1), jnp.float32(1), fallen, time + 1 >= 500, {}


ENV = OptimisticResetVecEnvWrapper(CartPole(), LANES, reset_ratio=1)


def new_learner(key: jax.Array) -> Tree:
    """The weights, the target's, and the optimizer's state."""
    init, shapes = jax.nn.initializers.lecun_normal(), [(4, 120), (120, 84), (84, 2)]
    keys = jax.random.split(key, len(shapes))
    weights = [
        (init(key, shape), jnp.zeros(shape[1])) for key, shape in zip(keys, shapes, strict=True)
    ]
    return weights, weights, OPTIMIZER.init(weights)


def q_values(weights: Tree, x: jax.Array) -> jax.Array:
    for w, b in weights[:-1]:
        x = jax.nn.relu(x @ w + b)
    return x @ weights[-1][0] + weights[-1][1]


def act(weights: Tree, actor: Tree, key: jax.Array) -> tuple[Tree, stitcher.Segment]:
    """One step of all lanes, and its row."""
    (obs, state, steps), (coin, die, env_key) = actor, jax.random.split(key, 3)
    explores = jax.random.uniform(coin, (LANES,)) < jnp.maximum(1 - 0.95 * steps / ANNEALING, 0.05)
    action = jnp.where(
        explores, jax.random.randint(die, (LANES,), 0, 2), q_values(weights, obs).argmax(-1)
    )
    after, state, reward, _, info = ENV.step(env_key, state, action)
    ending = info["terminated"], info["truncated"], info["final_observation"]
    return (after, state, steps + LANES), stitcher.Segment(obs, action, reward, *ending)


def update(
    learner: Tree, obs: Tree, action: Tree, reward: Tree, discount: Tree, after: Tree
) -> Tree:
    weights, target, moments = learner
    value = reward + discount * q_values(target, after).max(-1)

    def loss(weights: Tree) -> jax.Array:
        q = jnp.take_along_axis(q_values(weights, obs), action[:, None], -1)[:, 0]
        return jnp.square(q - value).mean()

    change, moments = OPTIMIZER.update(jax.grad(loss)(weights), moments)
    return optax.apply_updates(weights, change), target, moments


def with_target(learner: Tree, steps: jax.Array) -> Tree:
    weights, target, moments = learner
    return weights, optax.periodic_update(weights, target, steps, TARGET_INTERVAL), moments


def train(buffer: stitcher.buffer.InJit, key: jax.Array, steps: int) -> jax.Array:
    """Gives the number of episodes that end in each iteration."""

    def rollout(weights: Tree, actor: Tree, key: jax.Array) -> tuple[Tree, stitcher.Segment]:
        keys = jax.random.split(key, SEGMENT)
        return jax.lax.scan(lambda actor, key: act(weights, actor, key), actor, keys)

    def learn(learner: Tree, pool: stitcher.Pool, key: jax.Array) -> Tree:
        def step(learner: Tree, x: stitcher.Batch) -> tuple[Tree, None]:
            return update(learner, x.obs, x.action, x.reward, x.discount, x.next_obs), None

        return jax.lax.scan(step, learner, pool.take(key, (SEGMENT, BATCH), GAMMA)[1])[0]

    def iterate(carry: Tree, key: jax.Array) -> tuple[Tree, jax.Array]:
        (actor, learner, pool), (act_key, learn_key) = carry, jax.random.split(key)
        actor, segment = rollout(learner[0], actor, act_key)
        buffer.add(segment)
        pool = buffer.refill(pool, SEGMENT * BATCH)
        learns = actor[2] > LEARNING_STARTS
        learner = jax.lax.cond(learns, learn, lambda *x: x[0], learner, pool, learn_key)
        ended = (segment.terminated | segment.truncated).sum()
        return (actor, with_target(learner, actor[2]), pool), ended

    init_key, env_key, key = jax.random.split(key, 3)
    actor, learner = (*ENV.reset(env_key), 0), new_learner(init_key)
    buffer.truncate()  # The environments are new, and the buffer may not be.
    pool = buffer.pool(SEGMENT * BATCH, like=jax.eval_shape(rollout, learner[0], actor, key)[1])
    keys = jax.random.split(key, steps // (SEGMENT * LANES))
    return jax.lax.scan(iterate, (actor, learner, pool), keys)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with stitcher.EpisodeBuffer(CAPACITY, autoreset="same_step", seed=args.seed) as buffer:
        ended = jax.jit(lambda key: train(buffer.in_jit, key, args.steps))(
            jax.random.key(args.seed)
        )
        for tenth, part in enumerate(jnp.array_split(ended, 10), 1):
            print(f"{tenth}0%  mean return {len(part) * SEGMENT * LANES / max(part.sum(), 1):5.0f}")


if __name__ == "__main__":
    main()
