"""Goal-conditioned IQL on random walks in a maze, with a value goal and an actor goal a row.

It follows GCIQL as OGBench has it (Park et al. 2025, arXiv:2410.20092), with the actor trained by
advantage-weighted regression. No walk heads anywhere, so the agent must stitch them together.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import stitcher

MAZE = """
#########
#...#...#
#.#.#.#.#
#.#...#.#
#.#####.#
#...#...#
#########
"""
WALLS = np.array([[x == "#" for x in row] for row in MAZE.split()])
FREE = np.argwhere(~WALLS).astype(np.int32)
MOVES = np.int32([[0, 1], [1, 0], [0, -1], [-1, 0]])
LANES, STEPS, PATIENCE = 256, 200, 30
UPDATES, BATCH, HIDDEN = 100, 256, 128
GAMMA, EXPECTILE, ALPHA, TAU = 0.95, 0.9, 3.0, 0.3
OPTIMIZER = optax.adam(3e-3)

Tree = Any


def move(xy: np.ndarray, action: np.ndarray) -> np.ndarray:
    after = xy + MOVES[action]
    return np.where(WALLS[*after.T][:, None], xy, after)


def reached(achieved: jax.Array, goal: jax.Array, extras: None) -> jax.Array:
    return (achieved == goal).all(axis=-1)


def cost(achieved: jax.Array, goal: jax.Array, extras: None) -> jax.Array:
    return reached(achieved, goal, extras) - 1.0


def make_data(rng: np.random.Generator, seed: int) -> stitcher.EpisodeBuffer:
    value = stitcher.Hindsight(
        cost,
        done_fn=reached,
        reward_at="current",
        strategy={"current": 0.2, stitcher.geometric(GAMMA, clip=True): 0.5, "random": 0.3},
    )
    actor = stitcher.Hindsight(strategy={"future": 0.5, "random": 0.5})  # It needs no reward.
    actions, states = (
        rng.integers(4, size=(STEPS, LANES), dtype=np.int32),
        [rng.choice(FREE, LANES)],
    )
    for action in actions:
        states.append(move(states[-1], action))
    obs, zeros = np.stack(states), np.zeros((STEPS, LANES), np.float32)
    with stitcher.EpisodeBuffer(
        10**6, autoreset="same_step", relabel=value, goals={"actor": actor}, seed=seed
    ) as buffer:
        is_last = np.broadcast_to(np.arange(STEPS)[:, None] == STEPS - 1, zeros.shape)
        buffer.add(stitcher.Segment(obs[:-1], actions, zeros, zeros, is_last, final_obs=obs[1:]))
    return buffer


def new_network(key: jax.Array, outputs: int) -> Tree:
    sizes = 2 * WALLS.size, HIDDEN, HIDDEN, outputs
    return [
        (jax.random.normal(key, (a, b)) / a**0.5, jnp.zeros(b))
        for key, a, b in zip(jax.random.split(key, 3), sizes, sizes[1:], strict=False)
    ]


def apply(network: Tree, xy: jax.Array, goal: jax.Array) -> jax.Array:
    cells = [jax.nn.one_hot(x[:, 0] * WALLS.shape[1] + x[:, 1], WALLS.size) for x in (xy, goal)]
    x = WALLS.size**0.5 * jnp.concatenate(cells, axis=-1)
    for weights, bias in network[:-1]:
        x = jax.nn.gelu(x @ weights + bias)
    return x @ network[-1][0] + network[-1][1]


def loss(params: Tree, target: Tree, batch: stitcher.Batch) -> jax.Array:
    frozen, actor_goal = jax.lax.stop_gradient(params), batch.goals["actor"].goal

    def value(params: Tree, obs: jax.Array, goal: jax.Array) -> jax.Array:
        return apply(params["value"], obs, goal)[:, 0]

    def of_action(x: jax.Array) -> jax.Array:
        return jnp.take_along_axis(x, batch.action[:, None], axis=-1)[:, 0]

    gap = of_action(apply(target, batch.obs, batch.goal)) - value(params, batch.obs, batch.goal)
    value_loss = jnp.where(gap > 0, EXPECTILE, 1 - EXPECTILE) * gap**2
    backup = batch.reward + batch.discount * value(frozen, batch.next_obs, batch.goal)
    critic_loss = (of_action(apply(params["critic"], batch.obs, batch.goal)) - backup) ** 2
    advantage = of_action(apply(target, batch.obs, actor_goal)) - value(
        frozen, batch.obs, actor_goal
    )
    chances = jax.nn.log_softmax(apply(params["actor"], batch.obs, actor_goal))
    actor_loss = -jnp.minimum(jnp.exp(ALPHA * advantage), 100) * of_action(chances)
    return (value_loss + critic_loss + actor_loss).mean()


@jax.jit
def learn(state: Tree, batches: stitcher.Batch) -> Tree:
    def update(state: Tree, batch: stitcher.Batch) -> tuple[Tree, None]:
        params, target, moments = state
        change, moments = OPTIMIZER.update(jax.grad(loss)(params, target, batch), moments)
        params = optax.apply_updates(params, change)
        return (params, optax.incremental_update(params["critic"], target, TAU), moments), None

    return jax.lax.scan(update, state, batches)[0]


def success(actor: Tree) -> float:
    """The share of all pairs of a start and a goal for which the greedy actor arrives."""
    xy, goal = np.repeat(FREE, len(FREE), axis=0), np.tile(FREE, (len(FREE), 1))
    arrived, act = reached(xy, goal, None), jax.jit(apply)
    for _ in range(PATIENCE):
        xy = move(xy, np.asarray(act(actor, xy, goal)).argmax(axis=-1))
        arrived |= reached(xy, goal, None)
    return float(arrived.mean())


def train(rounds: int, seed: int) -> Iterator[tuple[int, float]]:
    """Yields the updates so far, and the success."""
    data = make_data(np.random.default_rng(seed), seed)
    outputs, keys = {"value": 1, "critic": 4, "actor": 4}, jax.random.split(jax.random.key(seed), 3)
    params = {
        name: new_network(key, n) for key, (name, n) in zip(keys, outputs.items(), strict=True)
    }
    state = params, params["critic"], OPTIMIZER.init(params)
    yield 0, success(params["actor"])
    for done in range(1, rounds + 1):
        state = learn(state, data.sample((UPDATES, BATCH), gamma=GAMMA))
        yield done * UPDATES, success(state[0]["actor"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help=f"of {UPDATES} updates")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for updates, share in train(args.rounds, args.seed):
        print(f"update {updates:5}  success {share:6.1%}", flush=True)


if __name__ == "__main__":
    main()
