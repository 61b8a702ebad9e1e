"""What goes into a buffer, and what comes out."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

import jax

from stitcher._src.base.arrays import Array, PyTree

Autoreset: TypeAlias = Literal["same_step", "next_step"]


class Record:
    """A frozen dataclass that is a pytree."""

    def replace(self, **changes: Any) -> Self:
        """A copy with other values for some fields, as in `batch.replace(obs=augmented)`.

        Args:
            changes: The new values, by field.
        """
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Segment(Record):
    """A few steps of a rollout. Every leaf is a JAX, NumPy or PyTorch array `[T, B, ...]`.

    Time comes first, and there is one lane for each environment: the layout that `lax.scan`
    gives. Row `t` holds s_t, a_t, the reward for that action, and whether the environment ended
    at s_{t+1}. Flags may be bool, integer or float. With both set, the row is terminated.

    Attributes:
        obs: s_t, as any pytree.
        action: a_t, as any pytree.
        reward: `[T, B]` or, for several agents or objectives, any pytree of real numbers
            `[T, B, ...]`. A lone array `[T, B, 1]` is taken as `[T, B]`.
        terminated: `[T, B]`: the episode reached a terminal state.
        truncated: `[T, B]`: the episode was cut off, as by a time limit.
        final_obs: s_{t+1} before the reset, shaped like `obs`, for `autoreset="same_step"`. Only
            rows that end an episode are read.
        goal: The goal that the agent was given at this row, as any pytree.
        extras: Anything else, as any pytree. It comes back in batches and goes to `reward_fn`.
        state: A recurrent state before the first row, as any pytree. Its leaves are `[B, ...]`,
            with no time axis. It comes back in windows that start at a segment.
    """

    obs: PyTree
    action: PyTree
    reward: PyTree
    terminated: Array
    truncated: Array | None = None
    final_obs: PyTree = None
    goal: PyTree = None
    extras: PyTree = None
    state: PyTree = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class GoalBatch(Record):
    """One entry of `batch.goals`: an extra goal for each row, with its reward and ending.

    Without a `reward_fn`, `reward` is `None`. If there is no `done_fn` either, so are all the
    fields after it. For windows, `reward` and the fields after it have a time axis.

    Attributes:
        goal: The new goal, or the row's own. A row that has no next state and no goal of its own
            gets its own state.
        relabeled: Whether `goal` is a new one.
        goal_index: `[..., 3]`: the index of the state that became the goal.
        reward: The result of `reward_fn` for `goal`.
        terminated: Whether the episode ends here, under `goal`.
        truncated: Whether it is cut off here.
        discount: `gamma` to the power of the steps taken, or 0 where `terminated`.
        next_obs: With `n_step`, the state to bootstrap from, since the return stops where this goal
            is reached. Otherwise `None`: use `batch.next_obs`.
        valid: For windows, the rows that can be scored under `goal`. Otherwise `None`.
    """

    goal: PyTree
    relabeled: jax.Array
    goal_index: jax.Array
    reward: PyTree = None
    terminated: jax.Array | None = None
    truncated: jax.Array | None = None
    discount: jax.Array | None = None
    next_obs: PyTree = None
    valid: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Batch(Record):
    """Transitions. The target is always `reward + discount * V(next_obs)`.

    Every leaf starts with the shape that was asked for, and the structure is the same on every
    call. What `only` leaves out is `None`.

    Attributes:
        obs: s_t.
        action: a_t.
        reward: The stored reward or, for a relabeled row, the result of `reward_fn`. It has the
            stored tree and shapes, while `discount` and the flags have one value per row. It is
            `None` if `relabel` has no `reward_fn`.
        next_obs: s_{t+1}, or zeros where it is not known.
        has_next: Whether s_{t+1} is known. It is false only for terminated rows, except in batches
            from `passes` and `read`.
        terminated: Whether the episode ends here, under the row's goal.
        truncated: Whether the episode is cut off here. Such a row bootstraps.
        discount: `gamma` to the power of the steps taken, or 0 if `terminated` or not `has_next`.
        goal: The row's own goal or its new one. `None` if there are no goals.
        relabeled: Whether `goal` is a new one.
        extras: The row's extras.
        index: `[..., 3]`: the row's time, its lane, and its step within its episode.
        goal_index: The same for the state that became the goal; `index` for a row's own goal.
        weight: With priorities or several hosts, the importance weight. Otherwise `None`.
        source: From a `Mixture`, the position of each row's source in its list. Otherwise `None`.
        goals: With `goals=`, a `GoalBatch` for each name. Otherwise `None`.
        valid: From `read`, whether there is such a row. If not, its values are zeros and its
            `index` is -1. Otherwise `None`.
    """

    obs: PyTree
    action: PyTree
    reward: PyTree
    next_obs: PyTree
    has_next: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    discount: jax.Array
    goal: PyTree
    relabeled: jax.Array
    extras: PyTree
    index: jax.Array
    goal_index: jax.Array
    weight: jax.Array | None = None
    source: jax.Array | None = None
    goals: dict[str, GoalBatch] | None = None
    valid: jax.Array | None = None


def check_segment(segment: object) -> None:
    if not isinstance(segment, Segment):
        raise ValueError(f"Expected a stitcher.Segment, not a {type(segment).__name__}.")
