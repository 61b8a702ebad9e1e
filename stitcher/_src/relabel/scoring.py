"""Computes rewards and endings under a goal: calls the user's functions and checks the results.

These functions are pure. They are traced for the device, or with `jit=False` run on NumPy arrays.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import jax

from stitcher._src.base import trees
from stitcher._src.base.arrays import Array, PyTree
from stitcher._src.base.selecting import where
from stitcher._src.packing.packed import unpack_tree

GoalFunction: TypeAlias = Callable[[PyTree, PyTree, PyTree], PyTree]


class Outcome(NamedTuple):
    reward: PyTree
    terminated: Array
    truncated: Array


class ScoredRows(NamedTuple):
    """The rows to score. Every leaf starts with the same axes.

    Attributes:
        stored: Their outcome under their own goals.
        achieved: The goal that s_{t+1} achieves or, by `reward_at`, that s_t does.
        known: Whether that state is known.
        goal: The goal to score under.
        changed: Whether `goal` differs from the goal that `stored` was computed for.
    """

    stored: Outcome
    achieved: PyTree
    known: Array
    extras: PyTree
    own_goal: PyTree
    goal: PyTree
    changed: Array


def score_with(
    rows: ScoredRows,
    reward_fn: GoalFunction | None,
    done_fn: GoalFunction | None,
    *,
    goal_ends_episode: bool,
) -> Outcome:
    """Scores rows by functions of `(achieved, goal, extras)`. `Hindsight` says what each means."""
    shape = rows.known.shape

    def call(name: str, function: GoalFunction, goal: PyTree) -> PyTree:
        return call_on_rows(name, function, shape, rows.achieved, goal, rows.extras)

    def reaches(done_fn: GoalFunction, goal: PyTree) -> Array:
        return _one_for_each_row("done_fn", call("done_fn", done_fn, goal), shape).astype(bool)

    reward, terminated, truncated = rows.stored
    if reward_fn and reward is not None:
        new = _like_stored(call("reward_fn", reward_fn, rows.goal), reward, shape)
        reward = jax.tree.map(partial(where, rows.changed), new, reward)
    if done_fn:
        reached = rows.known & reaches(done_fn, rows.goal)
        if goal_ends_episode and jax.tree.leaves(rows.own_goal):
            # The environment ended for the old goal. Under the new one, that only cut it off.
            cut = terminated & rows.changed & reaches(done_fn, rows.own_goal)
            terminated, truncated = terminated & ~cut, truncated | cut
        terminated, truncated = terminated | reached, truncated & ~reached
    return Outcome(reward, terminated, truncated)


def call_on_rows(
    name: str, function: Callable[..., PyTree], shape: tuple[int, ...], *args: PyTree
) -> PyTree:
    """Calls a user's function on unpacked rows with one batch axis, and restores `shape`."""
    rows = math.prod(shape)
    flat = jax.tree.map(lambda x: x.reshape(rows, *x.shape[len(shape) :]), unpack_tree(args))
    try:
        result = function(*flat)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            f"{name} cannot be traced by JAX ({type(error).__name__}). Write it with jax.numpy and "
            "no Python branch on its values, or pass jit=False to Hindsight to run it on NumPy."
        ) from error

    def restore(x: Array) -> Array:
        if getattr(x, "shape", ())[:1] != (rows,):
            raise ValueError(
                f"{name} returned shape {getattr(x, 'shape', ())} for a batch of {rows} rows; "
                f"expected ({rows},{' ...' * (name != 'done_fn')}). It gets whole batches: reduce "
                "or stack over the other axes only, as with axis=-1."
            )
        return x.reshape((*shape, *x.shape[1:]))

    return jax.tree.map(restore, result)


def _like_stored(new: PyTree, stored: PyTree, shape: tuple[int, ...]) -> PyTree:
    """Returns the result of `reward_fn` in the stored rewards' tree. Nothing is broadcast.

    Leaves are matched by their keys, since a store that is read back lacks the user's classes.
    """
    if getattr(stored, "shape", None) == shape:
        return _one_for_each_row("reward_fn", new, shape)
    ours, theirs = (
        {keys: x for (keys, _), x in zip(trees.paths(tree), jax.tree.leaves(tree), strict=True)}
        for tree in (stored, new)
    )
    if ours.keys() != theirs.keys() or any(x.shape != theirs[k].shape for k, x in ours.items()):
        rows = math.prod(shape)
        found, expected = (
            jax.tree.map(lambda x: str((rows, *x.shape[len(shape) :])), tree)
            for tree in (new, stored)
        )
        raise ValueError(
            f"reward_fn returned the shapes {found} for a batch of {rows} rows; expected "
            f"{expected}. It must give the tree and the shapes of the stored reward, with a value "
            "for each agent or objective. It can read those that no goal changes from extras."
        )
    return jax.tree.unflatten(jax.tree.structure(stored), [theirs[keys] for keys in ours])


def _one_for_each_row(name: str, result: Array, shape: tuple[int, ...]) -> Array:
    found = getattr(result, "shape", None)
    if found not in (shape, (*shape, 1)):
        rows = math.prod(shape)
        what = f"shape {(rows, *found[len(shape) :])}" if found else f"a {type(result).__name__}"
        raise ValueError(
            f"{name} returned {what} for a batch of {rows} rows; expected ({rows},). Reduce over "
            "the goal's axes, as with .all(axis=-1)."
        )
    return result.reshape(shape)
