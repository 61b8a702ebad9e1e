"""Relabeling as a pure function, for trajectories that are already in hand."""

import math
import operator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from stitcher import _trees
from stitcher._bits import move
from stitcher._checks import check_choice, check_share
from stitcher._narrowing import narrow
from stitcher._packed import unpack_tree
from stitcher._read.assembling import Drawn, transitions
from stitcher._read.scoring import masked, own_goal, select
from stitcher._relabeling import draw_goals, mixture_parts
from stitcher._settings import Autoreset, Relabel
from stitcher.goal_set import GoalSet
from stitcher.hindsight import Hindsight
from stitcher.segment import Batch, PyTree, Segment


class _Rows(NamedTuple):
    """For `[B, T]` rows: where each lies, its episode's first row, and its last state's time."""

    time: jax.Array
    lane: jax.Array
    start: jax.Array
    last: jax.Array
    has_next: jax.Array


def relabel(
    key: jax.Array,
    trajectories: Segment,
    hindsight: Relabel,
    *,
    autoreset: Autoreset,
    gamma: float | jax.Array = 1.0,
) -> Batch:
    """Gives every row of some trajectories a goal, as a buffer would. It works in `jit` and `vmap`.

    A trajectory may hold several episodes, and may begin and end in the middle of one. Goals come
    from the states that it holds; for `"random"`, from the next states of all the trajectories.

    Args:
        trajectories: Leaves `[..., T, ...]`, with any batch axes, or none, *before* time, as
            flashbax and TorchRL have them. `terminated` is `[..., T]`.
        hindsight: A `Hindsight` or a `GoalSet`. Its `k` only sets the default `fraction`.
        autoreset: As for `EpisodeBuffer`.
        gamma: The discount of one step, from 0 to 1. A traced one outside that range cannot raise,
            and gives discounts of NaN.

    Returns:
        Leaves `[..., T, ...]`. `weight` is 1 for the rows that a buffer would draw, and 0 for the
        others, such as a last row with no next state: multiply your loss by it. `index` counts
        time from a trajectory's start, and has the trajectory's flat number as its lane.

    Raises:
        ValueError: A shape or `gamma` is wrong, or a NumPy integer does not fit JAX's 32 bits.
    """
    check_choice("autoreset", autoreset, get_args(Autoreset))
    if not isinstance(hindsight, Relabel) or not hindsight.jit:
        raise TypeError(f"Expected a GoalSet, or a Hindsight with jit=True, not {hindsight!r}.")
    gamma = _checked_gamma(gamma)
    shape, data = _flattened(trajectories, autoreset)
    terminated = data.terminated
    ended = terminated | data.truncated
    is_row = ~_resets(ended) if autoreset == "next_step" else jnp.ones_like(ended)
    ended, terminated = ended & is_row, terminated & is_row

    lane, time = jnp.indices(ended.shape, np.int32)
    has_next = is_row & (time + 1 < shape[-1])
    next_obs = jax.tree.map(lambda x: move(partial(jnp.roll, shift=-1, axis=1), (x,)), data.obs)
    if data.final_obs is not None:
        has_next, next_obs = has_next | ended, select(ended, data.final_obs, next_obs)
    elif autoreset == "same_step":
        has_next &= ~ended
    begins = jnp.roll(ended if autoreset == "same_step" else ~is_row, 1, axis=1)
    start = jax.lax.cummax(jnp.where(begins, time, 0), axis=1)
    stops = jnp.where(has_next, time + 1, time)
    last = jax.lax.cummin(jnp.where(ended | ~has_next, stops, shape[-1]), axis=1, reverse=True)
    rows, next_obs = _Rows(time, lane, start, last, has_next), masked(has_next, next_obs)

    own, uniform = (
        own_goal(hindsight, data.obs, data.goal),
        jax.random.uniform(key, (3, *time.shape)),
    )
    has_own = bool(jax.tree.leaves(own))
    relabeled = has_next & (uniform[0] < hindsight._fraction) if has_own else has_next
    if isinstance(hindsight, GoalSet):
        now, then = (_trees.child(x, hindsight.achieved).astype(bool) for x in (data.obs, next_obs))
        new_goal, goal_time, found = _set_goals(hindsight, rows, now, then, uniform[1:])
        new_goal, goal_lane, goal_start = _as_ids(new_goal, own), lane, start
        relabeled &= found
    else:
        goal_time, goal_lane, goal_start, is_next = _state_goals(hindsight, rows, uniform[1:])
        key_of = hindsight._achieved_key
        now, then = (x if key_of is None else _trees.child(x, key_of) for x in (data.obs, next_obs))
        new_goal = select(is_next, _at(then, goal_lane, goal_time - 1), _at(now, lane, goal_time))

    index = jnp.stack([time, lane, time - start], axis=-1)
    goal_index = jnp.stack([goal_time, goal_lane, goal_time - goal_start], axis=-1)
    flags = jnp.stack([has_next, terminated, ended & ~terminated, relabeled], axis=-1)
    marks = [flags.astype(np.int32), index, select(relabeled, goal_index, index)]
    weight = (has_next | (terminated & has_own)).astype(np.float32)
    stored = data.obs, data.action, data.reward, data.goal, data.extras
    drawn = Drawn(*stored, next_obs, new_goal, None, jnp.concatenate(marks, axis=-1), None, weight)
    batch = transitions(drawn, gamma, hindsight)
    result: Batch = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[2:]), batch)
    return result


def _checked_gamma(gamma: float | jax.Array) -> jax.Array:
    if isinstance(gamma, jax.core.Tracer):
        gamma = gamma.astype(float)
        return jnp.where((gamma >= 0) & (gamma <= 1), gamma, jnp.nan)
    for extreme in (np.min, np.max):
        check_share("gamma", extreme(np.asarray(gamma, float)).item())
    return jnp.asarray(gamma, float)


def _flattened(data: Segment, autoreset: Autoreset) -> tuple[tuple[int, ...], Segment]:
    """The leading axes, and the trajectories as `[B, T, ...]` with flags that are bool."""
    if not isinstance(data, Segment):
        raise ValueError(f"Expected a stitcher.Segment, not a {type(data).__name__}.")
    if autoreset == "next_step" and data.final_obs is not None:
        raise ValueError('Leave final_obs out with autoreset="next_step", or use "same_step".')
    data, shape = unpack_tree(replace(data, state=None)), np.shape(data.terminated)
    shapes = {path: np.shape(x) for path, x in jax.tree_util.tree_leaves_with_path(data)}
    if shape[1:] and shape[-1] == 1 and any(s[: len(shape)] != shape for s in shapes.values()):
        shape = shape[:-1]  # Flags shaped [..., T, 1].
    for path, found in shapes.items():
        per_row = path[0].name in ("reward", "terminated", "truncated")
        wrong = found not in (shape, (*shape, 1)) if per_row else found[: len(shape)] != shape
        if wrong or 0 in shape or not shape:
            raise ValueError(
                f"{jax.tree_util.keystr(path)[1:]} has shape {found}, and terminated has {shape}. "
                "All leaves must begin with the same [..., T]: any batch axes, then time."
            )
    flat = math.prod(shape[:-1]), shape[-1]
    data = jax.tree.map(
        lambda x: jnp.asarray(x).reshape(*flat, *x.shape[len(shape) :]), narrow(data)
    )
    terminated = data.terminated.reshape(flat).astype(bool)
    truncated = terminated if data.truncated is None else data.truncated.reshape(flat).astype(bool)
    reward = data.reward.reshape(flat)
    return shape, replace(data, reward=reward, terminated=terminated, truncated=truncated)


def _resets(ended: jax.Array) -> jax.Array:
    """With next-step resets, the rows that hold a final observation. Their flags mean nothing."""
    before = jnp.zeros(len(ended), bool)
    return jax.lax.scan(lambda reset, flag: (flag & ~reset, reset), before, ended.T)[1].T


def _state_goals(
    hindsight: Hindsight, rows: _Rows, uniform: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Each goal's time, lane and episode start, and whether it is the state after some row."""
    goal = jnp.stack([rows.time, rows.lane, rows.start])
    for strategy, chosen in mixture_parts(hindsight, uniform[0]):
        if strategy == "random":
            totals = jnp.cumsum(rows.has_next.ravel())
            number = (uniform[1] * totals[-1].astype(uniform.dtype)).astype(totals.dtype)
            row = jnp.searchsorted(totals, jnp.minimum(number, totals[-1] - 1), side="right")
            drawn = jnp.stack([x.ravel()[row] for x in (rows.time + 1, rows.lane, rows.start)])
        else:
            last = jnp.maximum(rows.last, rows.time + 1)
            arguments = rows.time, rows.start, rows.start, last, uniform[1]
            time = draw_goals(strategy, *(x.ravel() for x in arguments)).reshape(last.shape)
            drawn = jnp.stack([jnp.clip(time, rows.start, last), rows.lane, rows.start])
        goal = jnp.where(chosen[None], drawn, goal)
    return goal[0], goal[1], goal[2], goal[0] > goal[2]


def _set_goals(
    goals: GoalSet, rows: _Rows, now: jax.Array, then: jax.Array, uniform: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each goal's id and the time at which it first holds, and whether the row has one ahead."""
    time, start, last = (x[..., None] for x in (rows.time, rows.start, rows.last))
    arrivals = jax.lax.cummin(jnp.where(then, time + 1, now.shape[1] + 1), axis=1, reverse=True)
    ahead = ~now & (arrivals <= last)
    # An episode that reaches a goal is counted at its first row that has it ahead.
    seen = jnp.roll(jax.lax.cummax(jnp.where(ahead, time, -1), axis=1), 1, axis=1)
    counts = (ahead & ((time == 0) | (seen < start))).sum(axis=(0, 1), keepdims=True)
    weights = jnp.where(ahead, jnp.maximum(counts, 1).astype(uniform.dtype) ** -goals.rarity, 0)
    never = ~now & ~ahead
    swap = (uniform[0] < goals.unreached) & never.any(axis=-1)
    sums = jnp.cumsum(jnp.where(swap[..., None], never.astype(weights.dtype), weights), axis=-1)
    # The first goal whose sum reaches a number in (0, total], which never has a weight of 0.
    possible = jnp.where(swap[..., None], never, ahead)
    total = jnp.where(possible, sums, 0).max(axis=-1, keepdims=True)
    ids = (possible & (sums >= (1 - uniform[1])[..., None] * total)).argmax(axis=-1)
    arrival = jnp.take_along_axis(arrivals, ids[..., None], axis=-1)[..., 0]
    return ids, jnp.where(swap, rows.time, arrival), ahead.any(axis=-1)


def _as_ids(ids: jax.Array, own: Any) -> jax.Array:
    if getattr(own, "shape", None) != ids.shape or own.dtype.kind not in "iu":
        raise ValueError(
            "GoalSet needs each row's own goal as one integer id [..., T], in Segment.goal or at "
            "the key `desired` of obs."
        )
    return ids.astype(own.dtype)


def _at(tree: PyTree, lane: jax.Array, time: jax.Array) -> PyTree:
    return jax.tree.map(lambda x: move(operator.getitem, (x,), (lane, time)), tree)
