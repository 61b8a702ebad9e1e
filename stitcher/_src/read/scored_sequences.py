"""Scores sequences under one goal, and makes n-step returns, windows and stacks of them.

All of it is pure. It is traced for the device, or runs on NumPy arrays.
"""

import operator

import jax
import numpy as np

from stitcher._src.base.arrays import Array, PyTree, namespace
from stitcher._src.base.dtypes import move
from stitcher._src.base.segment import Batch
from stitcher._src.base.selecting import or_zeros
from stitcher._src.base.window import WindowBatch
from stitcher._src.packing.derived import Derived
from stitcher._src.packing.masking import masked
from stitcher._src.read.sequences import SequenceInfo
from stitcher._src.relabel.relabeler import Relabeler
from stitcher._src.relabel.scoring import Outcome, ScoredRows
from stitcher._src.relabel.transitions import (
    Transitions,
    discount,
    drawn_goal,
    own_goal,
    scored,
    with_goal,
)


def _discounted_sum(reward: Array, taken: Array, gamma: Array) -> Array:
    """Sums the steps of `reward[..., L, ...]` that are `taken[..., L]`. Their axis stays, as 1."""
    axis = taken.ndim - 1
    delay = np.arange(taken.shape[-1]).reshape(*[1] * axis, -1, *[1] * (reward.ndim - taken.ndim))
    terms = reward.astype(gamma.dtype) * gamma ** delay.astype(gamma.dtype)
    return or_zeros(taken, terms).sum(axis=axis, keepdims=True)


class ScoredSequences:
    """Sequences, each scored under the goal that its first row is drawn with.

    Args:
        drawn: Their `flags` are a `SequenceInfo`, and their `obs` are all their frames.
        observed: Whether the batch needs its observations.

    Attributes:
        own: `[..., L]`: each row's own goal.
        goal: `[...]`: each sequence's goal.
        changed: `[..., L]`: whether that differs from the row's own, which may change at any row.
    """

    def __init__(self, drawn: Transitions, relabel: Relabeler | None, *, observed: bool) -> None:
        self.drawn, self.relabel, self.frames = drawn, relabel, drawn.obs if observed else None
        info: SequenceInfo = drawn.flags
        self.flags, self.known, self.stacks = info
        self.shape, self.length = self.flags.valid.shape[:-1], self.flags.valid.shape[-1]
        relabeled, first_frame = drawn.origin.relabeled, self.stacks.shape[-1] - 1

        states = self._take(drawn.obs, slice(first_frame, first_frame + self.length))
        self.own = own_goal(relabel, states, drawn.goal)
        if isinstance(self.own, Derived):  # Its sources may change while it does not.
            self.own = self.own.unpack()
        self.goal = self._take(self.own, 0)
        self.changed = relabeled[..., None] | self._differs_from_first(self.own)
        self.outcome = Outcome(drawn.reward, self.flags.terminated, self.flags.truncated)
        if relabel:
            self.goal = drawn_goal(relabel, drawn.goal_source, self.goal, relabeled)
            at_next = relabel.reward_at == "next"
            first_frame += at_next
            rows = ScoredRows(
                stored=self.outcome,
                achieved=self._take(drawn.obs, slice(first_frame, first_frame + self.length)),
                known=self.flags.has_next if at_next else self.flags.valid,
                extras=drawn.extras,
                own_goal=self.own,
                goal=repeat(self.goal, len(self.shape), self.length),
                changed=self.changed if drawn.stale is None else drawn.stale,
            )
            self.outcome = scored(relabel, rows)

    def returns(self, gamma: Array) -> Batch:
        """Each sequence as one transition, over the steps that stay under one goal and episode."""
        drawn, flags, (reward, terminated, truncated) = self.drawn, self.flags, self.outcome
        xp, relabeled = namespace(flags.valid), drawn.origin.relabeled[..., None]
        usable = flags.valid & xp.where(relabeled, flags.has_next, ~self.changed)
        ends = terminated | truncated
        # The rows before the first that is unusable, up to and including the first that ends.
        stops_before = xp.cumsum(xp.cumsum(~usable | ends, axis=-1), axis=-1)
        taken = usable & (stops_before <= ends.astype(stops_before.dtype))
        steps = taken.sum(axis=-1)
        if self.length > 1:
            reward = jax.tree.map(lambda x: _discounted_sum(x, taken, gamma), reward)
        has_next, terminated, truncated = self._take(
            (flags.has_next, terminated, truncated), steps - 1
        )
        obs, next_obs = (self._observe(self._take(self.stacks, at)) for at in (0, steps))
        fields: dict[str, PyTree] = {
            "obs": with_goal(self.relabel, obs, self.goal),
            "action": self._take(drawn.action, 0),
            "reward": self._take(reward, 0),
            "next_obs": with_goal(self.relabel, next_obs, self.goal, has_next),
            "has_next": has_next,
            "terminated": terminated,
            "truncated": truncated,
            "discount": discount(gamma ** steps.astype(gamma.dtype), has_next, terminated),
            "goal": self.goal,
            "extras": self._take(drawn.extras, 0),
        }
        return Batch(**fields, **drawn.origin._asdict())

    def windows(self, gamma: Array, own_reward: PyTree, state: PyTree) -> WindowBatch:
        drawn, flags, valid, goal = self.drawn, self.flags, self.flags.valid, None
        obs = self.frames if self.stacks.shape[-1] == 1 else self._observe(self.stacks)
        if self.relabel:
            # A row cannot be scored under a new goal without its next state.
            valid, goal = valid & (flags.has_next | ~self.changed), self.goal
            goals = repeat(goal, len(self.shape), self.length + 1)
            obs = with_goal(self.relabel, obs, goals, self.known)
        zero_unless_valid = self.outcome._asdict() | {
            "action": drawn.action,
            "extras": drawn.extras,
            "own_goal": self.own,
            "own_reward": own_reward,
            "first": flags.first,
            "last": flags.last,
        }
        fields: dict[str, PyTree] = {
            "obs": obs,
            "valid": valid,
            "has_next": flags.has_next,
            "discount": discount(gamma, flags.has_next, self.outcome.terminated),
            "goal": goal,
            "state": state,
        }
        return WindowBatch(**fields, **masked(valid, zero_unless_valid), **drawn.origin._asdict())

    def _observe(self, stacks: Array) -> PyTree:
        """The observations that are made of these frames. A lone frame gets no axis of its own."""
        return self._take(self.frames, stacks[..., 0] if stacks.shape[-1] == 1 else stacks)

    def _take(self, tree: PyTree, at: int | slice | Array) -> PyTree:
        return take(tree, len(self.shape), at)

    def _differs_from_first(self, tree: PyTree) -> Array:
        differs = namespace(self.flags.valid).zeros((*self.shape, self.length), bool)
        for x in jax.tree.leaves(tree):
            first = self._take(x, slice(1))
            unequal = (x != first) & ((x == x) | (first == first))  # NaN equals NaN here.
            differs = differs | unequal.reshape(*differs.shape, -1).any(axis=-1)
        return differs


def take(tree: PyTree, axis: int, at: int | slice | Array) -> PyTree:
    """Indexes the time axis: by a number, a slice, or an array with a row for each sequence."""
    if isinstance(at, int | slice):
        index = (*[slice(None)] * axis, at)
        return jax.tree.map(lambda x: move(lambda x: x[index], (x,)), tree)
    sequences = np.indices((*at.shape[:axis], *[1] * (at.ndim - axis)), sparse=True)[:axis]
    return jax.tree.map(lambda x: move(operator.getitem, (x,), (*sequences, at)), tree)


def repeat(tree: PyTree, axis: int, times: int) -> PyTree:
    """Gives each leaf a time axis."""

    def repeated(x: Array) -> Array:
        shape = (*x.shape[:axis], times, *x.shape[axis:])
        return namespace(x).broadcast_to(x[*[slice(None)] * axis, None], shape)

    return jax.tree.map(lambda x: move(repeated, (x,)), tree)
