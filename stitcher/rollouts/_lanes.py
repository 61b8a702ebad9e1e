"""One lane's functions in many lanes, and new episodes for the lanes that ended."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from stitcher._src.base.arrays import PyTree
from stitcher._src.device.narrowing import narrow
from stitcher.rollouts._rows import by_lane


def in_lanes(
    method: Callable[..., PyTree],
    params: tuple[PyTree, ...],
    key: jax.Array,
    lanes: int,
    *arguments: PyTree,
) -> PyTree:
    """Calls `method(key, *arguments, *params)` in each lane, with a key of its own."""

    def call(*arguments: PyTree) -> PyTree:
        return narrow(tuple(method(*arguments, *params)), "The environment's result")

    return jax.vmap(call)(jax.random.split(key, lanes), *arguments)


def new_episodes(env: Any, params: tuple[PyTree, ...], key: jax.Array, count: int) -> PyTree:
    """The `(obs, state)` of so many resets, `[count, ...]`."""

    def reset(*arguments: PyTree) -> PyTree:
        result = env.reset(*arguments)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"env.reset must give the pair (obs, state), not {describe_result(result)}. If "
                "the state holds the observation, as in Brax, wrap the environment: reset gives "
                "(state.obs, state), and step(key, state, action) gives (state.obs, state, "
                "reward, terminated, truncated, info)."
            )
        return result

    return in_lanes(reset, params, key, count)


def describe_result(result: Any) -> str:
    several = isinstance(result, tuple | list)
    return f"{len(result)} values" if several else f"one {type(result).__name__}"


def hand_out(
    pool: PyTree, used: jax.Array, done: jax.Array, lanes: PyTree
) -> tuple[PyTree, jax.Array]:
    """Optimistic resets: the lanes that are `done` take the pool's episodes in turn.

    No episode is given twice before all have been given once.

    Args:
        pool: The `(obs, state)` of some new episodes, `[N, ...]`.
        used: How many the pool has handed out so far.
        done: `[B]`.
        lanes: The `(obs, state)` after the step, `[B, ...]`.

    Returns:
        The new `lanes` and `used`.
    """
    turn = used + jnp.cumsum(done, dtype=jnp.int32)
    return by_lane(done, jax.tree.map(lambda x: x[(turn - 1) % len(x)], pool), lanes), turn[-1]


def own_copy(tree: PyTree) -> PyTree:
    """Arrays of their own, to donate, and without weak types, which would compile twice."""
    return jax.tree.map(lambda x: jnp.array(x, jnp.asarray(x).dtype), tree)
