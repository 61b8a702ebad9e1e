"""Vectorizes one lane's functions over many lanes, and resets the lanes that ended."""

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
    """Returns the `(obs, state)` of `count` resets, `[count, ...]`."""

    def reset(*arguments: PyTree) -> PyTree:
        result = env.reset(*arguments)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"env.reset must give the pair (obs, state), not {describe_result(result)}. If "
                "the state holds the observation, wrap the environment: reset gives (state.obs, "
                "state), and step(key, state, action) gives (state.obs, state, reward, terminated, "
                "truncated, info). For Brax, stitcher.rollouts.BraxEnv(env) does that."
            )
        return result

    return in_lanes(reset, params, key, count)


def describe_result(result: Any) -> str:
    several = isinstance(result, tuple | list)
    return f"{len(result)} values" if several else f"one {type(result).__name__}"


def hand_out(
    pool: PyTree, used: jax.Array, done: jax.Array, lanes: PyTree
) -> tuple[PyTree, jax.Array]:
    """Optimistic resets: the lanes that are `done` take the initial states in `pool` in order.

    No initial state is reused before all have been used once.

    Args:
        pool: The `(obs, state)` of some new episodes, `[N, ...]`.
        used: How many have been taken from `pool` so far.
        done: `[B]`.
        lanes: The `(obs, state)` after the step, `[B, ...]`.

    Returns:
        The new `lanes` and `used`.
    """
    turn = used + jnp.cumsum(done, dtype=jnp.int32)
    return restart(done, map_lanes(lambda x: x[(turn - 1) % len(x)], pool), lanes), turn[-1]


def restart(done: jax.Array, new: PyTree, lanes: PyTree) -> PyTree:
    """The `(obs, state)` of `lanes`, with those of `new` where `done`."""
    return map_lanes(lambda old, x: by_lane(done, x, old), lanes, new)


def map_lanes(function: Callable[..., jax.Array], tree: PyTree, *others: PyTree) -> PyTree:
    """Like `jax.tree.map`, but skips the leaves of `tree` to which `vmap` gives no lane axis.

    MuJoCo Warp keeps the contacts of all lanes in such leaves, and recomputes them in each step.
    """
    mapped = jax.eval_shape(jax.vmap(lambda: tree, axis_size=1))
    return jax.tree.map(
        lambda y, x, *rest: x if y.ndim == x.ndim else function(x, *rest), mapped, tree, *others
    )


def own_copy(tree: PyTree) -> PyTree:
    """Copies a tree so that it can be donated, and drops weak types, which would compile twice."""
    return jax.tree.map(lambda x: jnp.array(x, jnp.asarray(x).dtype), tree)
