"""Records other environments than Craftax under a uniform policy, for the packing benchmark.

    python -m benchmarks.environments [NAME ...]

This module does not import `stitcher`, so it also runs in a virtual environment of their own, for
libraries that need another version of JAX.
"""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

CACHE = Path(".cache")
Rows = dict[str, np.ndarray]  # obs, action, reward, done and final_obs, each [steps, lanes, ...].


def play(
    reset: Callable[..., Any], step: Callable[..., Any], actions: int, lanes: int, steps: int
) -> Rows:
    """Plays a JAX environment, with a new world for each episode.

    Args:
        reset: From a key to an observation and a state.
        step: From a key, a state and an action to an observation, a state, a reward and `done`.
    """

    def one_step(carry: Any, key: jax.Array) -> tuple[Any, dict[str, Any]]:
        obs, state = carry
        policy_key, step_key, reset_key = jax.random.split(key, 3)
        action = jax.random.randint(policy_key, (), 0, actions)
        *after, reward, done = step(step_key, state, action)
        row = {"obs": obs, "action": action, "reward": jnp.float32(reward), "done": done}
        row["final_obs"] = jnp.where(done, after[0], jnp.zeros_like(obs))
        return jax.tree.map(partial(jnp.where, done), reset(reset_key), tuple(after)), row

    def one_lane(key: jax.Array) -> dict[str, Any]:
        reset_key, play_key = jax.random.split(key)
        return jax.lax.scan(one_step, reset(reset_key), jax.random.split(play_key, steps))[1]

    keys = jax.random.split(jax.random.key(0), lanes)
    return jax.device_get(jax.jit(jax.vmap(one_lane, out_axes=1))(keys))


def minatar(name: str, lanes: int, steps: int) -> Rows:
    import gymnax

    env, params = gymnax.make(name)

    def step(key: jax.Array, state: Any, action: jax.Array) -> Any:
        return env.step_env(key, state, action, params)[:4]

    return play(lambda key: env.reset_env(key, params), step, env.num_actions, lanes, steps)


def minigrid(name: str, lanes: int, steps: int) -> Rows:
    import xminigrid

    env, params = xminigrid.make(name)

    def reset(key: jax.Array) -> Any:
        state = env.reset(params, key)
        return state.observation, state

    def step(key: jax.Array, state: Any, action: jax.Array) -> Any:
        state = env.step(params, state, action)
        return state.observation, state, state.reward, state.last()

    return play(reset, step, env.num_actions(params), lanes, steps)


def overcooked(lanes: int, steps: int) -> Rows:
    """What the first of two cooks sees. An action is that of both."""
    import jaxmarl

    env = jaxmarl.make("overcooked")
    first, second = env.agents
    moves = env.action_space(first).n

    def reset(key: jax.Array) -> Any:
        obs, state = env.reset(key)
        return obs[first], state

    def step(key: jax.Array, state: Any, action: jax.Array) -> Any:
        actions = {first: action // moves, second: action % moves}
        obs, state, reward, done, _ = env.step_env(key, state, actions)
        return obs[first], state, reward[first], done["__all__"]

    return play(reset, step, moves**2, lanes, steps)


def atari(game: str, lanes: int, steps: int) -> Rows:
    """Single gray frames of 84 x 84, with ALE's usual skipping, pooling and random starts."""
    from ale_py.vector_env import AtariVectorEnv

    env = AtariVectorEnv(game, lanes, stack_num=1, num_threads=1, autoreset_mode="SameStep")
    actions = np.random.default_rng(0).integers(0, env.single_action_space.n, (steps, lanes))
    obs, rows = env.reset(seed=0)[0], []
    for action in actions.astype(np.int32):
        row = {"obs": obs[:, 0].copy(), "action": action}
        obs, reward, terminated, truncated, info = env.step(action)
        done = terminated | truncated
        final = np.where(done[:, None, None], info.get("final_obs", obs)[:, 0], 0)
        rows.append(row | {"reward": reward.astype(np.float32), "done": done, "final_obs": final})
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


class Environment(NamedTuple):
    module: str
    record: Callable[[int, int], Rows]
    lanes: int = 64
    steps: int = 2048


ENVIRONMENTS = {
    "Breakout": Environment("gymnax", partial(minatar, "Breakout-MinAtar")),
    "Asterix": Environment("gymnax", partial(minatar, "Asterix-MinAtar")),
    "DoorKey": Environment("xminigrid", partial(minigrid, "MiniGrid-DoorKey-8x8")),
    "Overcooked": Environment("jaxmarl", overcooked),
    "Pong": Environment("ale_py", partial(atari, "pong"), 8),
    "MsPacman": Environment("ale_py", partial(atari, "ms_pacman"), 8),
}


def recorded(name: str) -> Rows | None:
    """The recording, which is made on the first call. `None` if its library is then missing."""
    module, record, lanes, steps = ENVIRONMENTS[name]
    path = CACHE / f"{name}-{lanes}x{steps}.npz"
    if not path.exists():
        if importlib.util.find_spec(module) is None:
            return None
        CACHE.mkdir(exist_ok=True)
        np.savez_compressed(path.with_suffix(".partial.npz"), **record(lanes, steps))
        path.with_suffix(".partial.npz").rename(path)
    with np.load(path) as file:
        return dict(file)


if __name__ == "__main__":
    for name in sys.argv[1:] or ENVIRONMENTS:
        rows = recorded(name)
        print(name, f"needs {ENVIRONMENTS[name].module}" if rows is None else rows["obs"].shape)
