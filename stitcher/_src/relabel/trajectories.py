"""Relabeling as a pure function of trajectories, with no buffer."""

import math
from dataclasses import replace
from functools import partial
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np

from stitcher._src.base.checks import check_choice, check_share
from stitcher._src.base.dtypes import move
from stitcher._src.base.segment import Autoreset, Batch, Segment, check_segment
from stitcher._src.base.tensors import without_tensors
from stitcher._src.device.narrowing import narrow
from stitcher._src.packing.masking import masked, select
from stitcher._src.packing.packed import unpack_tree
from stitcher._src.relabel.relabeler import Relabeler, Trajectories
from stitcher._src.relabel.transitions import Origin, RowFlags, Transitions, own_goal, to_batch


def relabel(
    key: jax.Array,
    trajectories: Segment,
    hindsight: Relabeler,
    *,
    autoreset: Autoreset,
    gamma: float | jax.Array = 1.0,
) -> Batch:
    """Relabels every row of some trajectories, as a buffer would. It works in `jit` and `vmap`.

    A trajectory may hold several episodes, and may begin and end in the middle of one. Goals come
    from its own states or, for `"random"`, from the next states of all the trajectories.

    Args:
        key: A PRNG key.
        trajectories: Leaves `[..., T, ...]`, with any batch axes, or none, *before* time, as
            flashbax and TorchRL have them. `terminated` is `[..., T]`.
        hindsight: A `Hindsight` or a `GoalSet`. Its `k` only sets the default `fraction`.
        autoreset: `"same_step"`: the row after an ending begins the next episode. `"next_step"`:
            that row holds the final observation.
        gamma: The discount of one step, from 0 to 1. A traced value outside that range cannot
            raise, and gives discounts of NaN.

    Returns:
        Leaves `[..., T, ...]`. `weight` is 1 for the rows that a buffer would draw, and 0 for the
        others, such as a last row with no next state: multiply your loss by it. `index` counts
        time from a trajectory's start, and has the trajectory's flat number as its lane.

    Raises:
        ValueError: A shape or `gamma` is wrong, or a NumPy integer does not fit JAX's 32 bits.
    """
    check_choice("autoreset", autoreset, get_args(Autoreset))
    if not isinstance(hindsight, Relabeler) or not hindsight.jit:
        raise TypeError(f"Expected a GoalSet, or a Hindsight with jit=True, not {hindsight!r}.")
    gamma = _checked_gamma(gamma)
    shape, data = _flattened(without_tensors(trajectories), autoreset)
    rows, flags = _find_episodes(data, hindsight, autoreset)

    uniform = jax.random.uniform(key, (3, *rows.time.shape))
    goals = hindsight.draw_in_trajectories(rows, uniform[1:])
    relabeled, drawable = rows.has_next & goals.found, rows.has_next
    if jax.tree.leaves(rows.own_goal):
        relabeled &= uniform[0] < hindsight.relabel_chance
        drawable |= flags.terminated

    index = jnp.stack([rows.time, rows.lane, rows.time - rows.start], axis=-1)
    goal_index = jnp.stack([goals.time, goals.lane, goals.time - goals.start], axis=-1)
    goal_index = select(relabeled, goal_index, index)
    origin = Origin(relabeled, index, goal_index, weight=drawable.astype(np.float32))
    stored = data.obs, data.action, data.reward, data.goal, data.extras
    batch = to_batch(
        Transitions(*stored, rows.next_obs, goals.source, flags, origin), gamma, hindsight
    )
    result: Batch = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[2:]), batch)
    return result


def _find_episodes(
    data: Segment, relabeler: Relabeler, autoreset: Autoreset
) -> tuple[Trajectories, RowFlags]:
    """Each row's episode, next state and ending, for trajectories `[B, T, ...]`."""
    ended = jnp.logical_or(data.terminated, jnp.asarray(data.truncated))
    is_row = ~_resets(ended) if autoreset == "next_step" else jnp.ones_like(ended)
    ended, terminated = ended & is_row, is_row & data.terminated

    steps, (lane, time) = ended.shape[1], jnp.indices(ended.shape, np.int32)
    has_next = is_row & (time + 1 < steps)
    next_obs = jax.tree.map(lambda x: move(partial(jnp.roll, shift=-1, axis=1), (x,)), data.obs)
    if data.final_obs is not None:
        has_next, next_obs = has_next | ended, select(ended, data.final_obs, next_obs)
    elif autoreset == "same_step":
        has_next &= ~ended

    begins = jnp.roll(ended if autoreset == "same_step" else ~is_row, 1, axis=1)
    start = jax.lax.cummax(jnp.where(begins, time, 0), axis=1)
    stops = jnp.where(has_next, time + 1, time)
    last = jax.lax.cummin(jnp.where(ended | ~has_next, stops, steps), axis=1, reverse=True)
    own = own_goal(relabeler, data.obs, data.goal)
    rows = Trajectories(
        data.obs, masked(has_next, next_obs), own, has_next, time, lane, start, last
    )
    return rows, RowFlags(has_next, terminated, ended & ~terminated)


def _checked_gamma(gamma: float | jax.Array) -> jax.Array:
    if isinstance(gamma, jax.core.Tracer):
        gamma = gamma.astype(float)
        return jnp.where((gamma >= 0) & (gamma <= 1), gamma, jnp.nan)
    for extreme in (np.min, np.max):
        check_share("gamma", extreme(np.asarray(gamma, float)).item())
    return jnp.asarray(gamma, float)


def _flattened(data: Segment, autoreset: Autoreset) -> tuple[tuple[int, ...], Segment]:
    """The leading axes, and the trajectories as `[B, T, ...]` with flags that are bool."""
    check_segment(data)
    if autoreset == "next_step" and data.final_obs is not None:
        raise ValueError('Leave final_obs out with autoreset="next_step", or use "same_step".')
    if not jax.tree.leaves(data.reward):
        raise ValueError("reward holds no array. If there are no rewards, give zeros [..., T].")
    data, shape = unpack_tree(replace(data, state=None)), np.shape(data.terminated)
    shapes = {path: np.shape(x) for path, x in jax.tree_util.tree_leaves_with_path(data)}
    if shape[1:] and shape[-1] == 1 and any(s[: len(shape)] != shape for s in shapes.values()):
        shape = shape[:-1]  # Flags shaped [..., T, 1].
    for path, found in shapes.items():
        per_row = path[0].name in ("terminated", "truncated")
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
    truncated = np.zeros(flat, bool) if data.truncated is None else data.truncated
    truncated = truncated.reshape(flat).astype(bool)
    is_column = getattr(data.reward, "shape", None) == (*flat, 1)
    reward = data.reward.reshape(flat) if is_column else data.reward
    return shape, replace(data, reward=reward, terminated=terminated, truncated=truncated)


def _resets(ended: jax.Array) -> jax.Array:
    """With next-step resets, the rows that hold a final observation. Their flags mean nothing."""
    before = jnp.zeros(len(ended), bool)
    return jax.lax.scan(lambda reset, flag: (flag & ~reset, reset), before, ended.T)[1].T
