"""What a row is worth under a goal: calls the user's functions, and checks what they give.

These functions are pure. They are traced for the device, or with `jit=False` run on NumPy arrays.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from stitcher import _trees
from stitcher._bits import Array, move, namespace
from stitcher._packed import is_packed, unpack_tree
from stitcher._settings import Relabel
from stitcher.hindsight import GoalFunction
from stitcher.segment import PyTree


class Outcome(NamedTuple):
    reward: Array
    terminated: Array
    truncated: Array


def own_goal(relabel: Relabel | None, obs: PyTree, goal: PyTree) -> PyTree:
    """The goal that rows were stored with."""
    return (
        goal if relabel is None or relabel.desired is None else _trees.child(obs, relabel.desired)
    )


def drawn_goal(relabel: Relabel, source: PyTree, own: PyTree, relabeled: Array) -> PyTree:
    """The new goal where a row is relabeled, and otherwise its own.

    Args:
        source: The new goals or, if `achieved` is a function, the states to make them from.
    """
    shape, goal = relabeled.shape, source
    if callable(relabel.achieved):
        goal = _call("achieved", relabel.achieved, shape, source)
    if not jax.tree.leaves(own):
        return goal
    _check_goals(own, goal, len(shape))
    return select(relabeled, goal, own)


def rescore(
    relabel: Relabel,
    stored: Outcome,
    *,
    next_obs: PyTree,
    has_next: Array,
    extras: PyTree,
    own: PyTree,
    goal: PyTree,
    changed: Array,
) -> Outcome:
    """The outcome of rows under `goal`, which is not their own where they are `changed`."""
    shape, achieved = has_next.shape, next_obs
    if callable(relabel.achieved):
        achieved = _call("achieved", relabel.achieved, shape, next_obs)
    elif relabel.achieved is not None:
        achieved = _trees.child(next_obs, relabel.achieved)

    def score(name: str, function: GoalFunction, goal: PyTree) -> Array:
        return _one_a_row(name, _call(name, function, shape, achieved, goal, extras), shape)

    reward, terminated, truncated = stored
    reward = where(changed, score("reward_fn", relabel.reward_fn, goal), reward)
    if relabel.done_fn:
        reached = has_next & score("done_fn", relabel.done_fn, goal).astype(bool)
        if relabel.goal_ends_episode and jax.tree.leaves(own):
            undone = terminated & changed & score("done_fn", relabel.done_fn, own).astype(bool)
            terminated, truncated = terminated & ~undone, truncated | undone
        terminated, truncated = terminated | reached, truncated & ~reached
    return Outcome(reward, terminated, truncated)


def with_goal(relabel: Relabel | None, obs: PyTree, goal: PyTree, known: Array = None) -> PyTree:
    """Observations with `goal` at the key `desired`. Those that are not `known` stay zeros."""
    if relabel is None or relabel.desired is None:
        return obs
    return _trees.with_child(obs, relabel.desired, goal if known is None else masked(known, goal))


def masked(mask: Array, tree: PyTree) -> PyTree:
    """The rows of a tree, with zeros outside the mask."""

    def mask_leaf(x: Any) -> Any:
        if is_packed(x):
            return replace(x, present=mask if x.present is None else mask & x.present)
        return move(_or_zeros, (x,), mask)

    return jax.tree.map(mask_leaf, tree, is_leaf=is_packed)


def select(mask: Array, yes: PyTree, no: PyTree) -> PyTree:
    """Rows from one tree or the other. Leaves that are packed alike stay packed."""

    def select_leaf(a: Any, b: Any) -> Any:
        if is_packed(a) and is_packed(b) and (a.packing, a.dtype) == (b.packing, b.dtype):
            return replace(a, data=where(mask, a.data, b.data))
        return where(mask, *unpack_tree((a, b)))

    return jax.tree.map(select_leaf, yes, no, is_leaf=is_packed)


def where(mask: Array, a: Array, b: Array) -> Array:
    xp = namespace(mask)
    if a.dtype != b.dtype:
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.promote_types(a.dtype, b.dtype)
        dtype = jax.dtypes.canonicalize_dtype(dtype) if xp is jnp else dtype
        a, b = xp.asarray(a).astype(dtype), xp.asarray(b).astype(dtype)
    return move(_either, (a, b), mask)


def _either(a: Array, b: Array, mask: Array) -> Array:
    return namespace(mask).where(_spread(mask, a), a, b)


def _or_zeros(x: Array, mask: Array) -> Array:
    xp = jnp if isinstance(x, jax.Array) else namespace(mask)
    return xp.where(_spread(mask, x), x, xp.zeros_like(x))


def _spread(mask: Array, x: Array) -> Array:
    return mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim))


def _call(
    name: str, function: Callable[..., PyTree], shape: tuple[int, ...], *args: PyTree
) -> PyTree:
    """Calls a user's function on unpacked rows with one batch axis, and restores the shape."""
    rows = math.prod(shape)
    flat = jax.tree.map(lambda x: x.reshape(rows, *x.shape[len(shape) :]), unpack_tree(args))
    try:
        result = function(*flat)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            f"{name} cannot be traced by JAX ({type(error).__name__}). Write it with jax.numpy and "
            "no Python branch on its values, or pass jit=False to Hindsight to run it on NumPy."
        ) from error

    def restore(x: Any) -> Array:
        if getattr(x, "shape", ())[:1] != (rows,):
            raise ValueError(
                f"{name} returned shape {getattr(x, 'shape', ())} for a batch of {rows} rows; "
                f"expected ({rows},{' ...' * (name == 'achieved')}). It gets whole batches: reduce "
                "over the other axes only, as with axis=-1."
            )
        return x.reshape(*shape, *x.shape[1:])

    return jax.tree.map(restore, result)


def _one_a_row(name: str, result: Any, shape: tuple[int, ...]) -> Array:
    found = getattr(result, "shape", None)
    if found not in (shape, (*shape, 1)):
        rows = math.prod(shape)
        what = f"shape {(rows, *found[len(shape) :])}" if found else f"a {type(result).__name__}"
        raise ValueError(
            f"{name} returned {what} for a batch of {rows} rows; expected ({rows},). Reduce over "
            "the goal's axes, as with .all(axis=-1)."
        )
    return result.reshape(shape)


def _check_goals(own: PyTree, new: PyTree, leading: int) -> None:
    ours, theirs = (
        jax.tree.map(lambda x: str(x.shape[leading:]), tree, is_leaf=is_packed)
        for tree in (own, new)
    )
    if _trees.flatten(ours) != _trees.flatten(theirs):
        raise ValueError(
            f"A row's own goal has the shape {ours}, but Hindsight's `achieved` gives {theirs}. "
            "Set `achieved` to the key or function of obs that gives goals like the stored ones."
        )
