"""Turns what was read into a batch: sets the goals, sums returns, stacks frames.

`assemble` is pure. It is traced for the device, or with `jit=False` runs on NumPy arrays.
"""

import operator
from collections.abc import Mapping
from typing import TypeAlias

import jax
import numpy as np

from stitcher._src.base.arrays import Array, PyTree, namespace
from stitcher._src.base.dtypes import move
from stitcher._src.base.segment import Batch
from stitcher._src.base.selecting import or_zeros
from stitcher._src.base.window import WindowBatch
from stitcher._src.device.values import to_tree
from stitcher._src.index.schema import Field
from stitcher._src.packing.derived import Derived
from stitcher._src.packing.masking import masked
from stitcher._src.read.request import BatchSpec
from stitcher._src.read.rows import Rows
from stitcher._src.read.sequences import SequenceInfo
from stitcher._src.relabel.relabeler import Relabeler
from stitcher._src.relabel.scoring import Outcome, ScoredRows
from stitcher._src.relabel.transitions import (
    RowFlags,
    Transitions,
    discount,
    drawn_goal,
    own_goal,
    to_batch,
    with_goal,
)

AnyBatch: TypeAlias = Batch | WindowBatch


def to_trees(rows: Rows, fields: Mapping[str, Field], relabel: Relabeler | None) -> Rows:
    """Gives the stored leaves their dtypes and the user's trees. Packed ones stay packed.

    `goal_state` is then what new goals are made from, even if those are ids.
    """
    present = {"obs": rows.has_frame}
    if isinstance(rows.info, RowFlags):
        present["next_obs"] = rows.info.has_next
    known = {"goal_state": rows.origin.relabeled} | {
        x: y for x, y in present.items() if y is not None
    }
    trees = {
        name: to_tree(field, getattr(rows, name), present.get(name), known.get(name, _is_row(rows)))
        for name, field in fields.items()
    }
    if rows.goal_ids is not None:
        own = own_goal(relabel, trees["obs"], trees["goal"])
        trees["goal_state"] = rows.goal_ids.astype(own.dtype)
    return rows._replace(**trees)


def assemble(
    rows: Rows, gamma: Array, relabel: Relabeler | None, spec: BatchSpec, *, stale: bool
) -> AnyBatch:
    """The batch, of rows that are in trees. Packed leaves stay packed.

    Args:
        stale: Whether stored rewards do not hold, even for the rows' own goals.
    """
    rescored = _is_row(rows) if stale else None
    if isinstance(rows.info, RowFlags):
        fields = rows.obs, rows.action, rows.reward, rows.goal, rows.extras, rows.next_obs
        transitions = Transitions(*fields, rows.goal_state, rows.info, rows.origin, rescored)
        return to_batch(transitions, gamma, relabel)
    scored = _ScoredSequences(rows, rows.info, relabel, rescored)
    return scored.windows(gamma) if spec.window else scored.returns(gamma)


def _is_row(rows: Rows) -> Array:
    return (
        rows.origin.relabeled | True if isinstance(rows.info, RowFlags) else rows.info.flags.valid
    )


def _discounted_sum(reward: Array, taken: Array, gamma: Array) -> Array:
    """Sums the steps of `reward[..., L, ...]` that are `taken[..., L]`. Their axis stays, as 1."""
    axis = taken.ndim - 1
    delay = np.arange(taken.shape[-1]).reshape(*[1] * axis, -1, *[1] * (reward.ndim - taken.ndim))
    terms = reward.astype(gamma.dtype) * gamma ** delay.astype(gamma.dtype)
    return or_zeros(taken, terms).sum(axis=axis, keepdims=True)


class _ScoredSequences:
    """Sequences, each scored under the goal that its first row is drawn with.

    Attributes:
        own: `[..., L]`: each row's own goal.
        goal: `[...]`: each sequence's goal.
        changed: `[..., L]`: whether that differs from the row's own, which may change at any row.
    """

    def __init__(
        self, drawn: Rows, info: SequenceInfo, relabel: Relabeler | None, rescored: Array | None
    ) -> None:
        self.drawn, self.relabel = drawn, relabel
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
            self.goal = drawn_goal(relabel, drawn.goal_state, self.goal, relabeled)
            after = self._take(drawn.obs, slice(first_frame + 1, first_frame + 1 + self.length))
            rows = ScoredRows(
                stored=self.outcome,
                achieved=relabel.make_goal(relabel.achieved_part(after), self.changed.shape),
                has_next=self.flags.has_next,
                extras=drawn.extras,
                own_goal=self.own,
                goal=self._repeat(self.goal, self.length),
                changed=self.changed if rescored is None else rescored,
            )
            self.outcome = relabel.score(rows)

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

    def windows(self, gamma: Array) -> WindowBatch:
        drawn, flags, valid, goal = self.drawn, self.flags, self.flags.valid, None
        obs = drawn.obs if self.stacks.shape[-1] == 1 else self._observe(self.stacks)
        if self.relabel:
            # A row cannot be scored under a new goal without its next state.
            valid, goal = valid & (flags.has_next | ~self.changed), self.goal
            goals = self._repeat(goal, self.length + 1)
            obs = with_goal(self.relabel, obs, goals, self.known)
        zero_unless_valid = self.outcome._asdict() | {
            "action": drawn.action,
            "extras": drawn.extras,
            "own_goal": self.own,
            "own_reward": drawn.reward,
            "first": flags.first,
            "last": flags.last,
        }
        fields: dict[str, PyTree] = {
            "obs": obs,
            "valid": valid,
            "has_next": flags.has_next,
            "discount": discount(gamma, flags.has_next, self.outcome.terminated),
            "goal": goal,
            "state": drawn.state,
        }
        return WindowBatch(**fields, **masked(valid, zero_unless_valid), **drawn.origin._asdict())

    def _observe(self, stacks: Array) -> PyTree:
        """The observations that are made of these frames. A lone frame gets no axis of its own."""
        return self._take(self.drawn.obs, stacks[..., 0] if stacks.shape[-1] == 1 else stacks)

    def _take(self, tree: PyTree, at: int | slice | Array) -> PyTree:
        """Indexes the time axis: by a number, a slice, or an array with a row for each sequence."""
        axis = len(self.shape)
        if isinstance(at, int | slice):
            index = (*[slice(None)] * axis, at)
            return jax.tree.map(lambda x: move(lambda x: x[index], (x,)), tree)
        sequences = np.indices((*self.shape, *[1] * (at.ndim - axis)), sparse=True)[:axis]
        return jax.tree.map(lambda x: move(operator.getitem, (x,), (*sequences, at)), tree)

    def _repeat(self, tree: PyTree, times: int) -> PyTree:
        """Gives each leaf a time axis."""
        axis = len(self.shape)

        def repeat(x: Array) -> Array:
            shape = (*self.shape, times, *x.shape[axis:])
            return namespace(x).broadcast_to(x[*[slice(None)] * axis, None], shape)

        return jax.tree.map(lambda x: move(repeat, (x,)), tree)

    def _differs_from_first(self, tree: PyTree) -> Array:
        differs = namespace(self.flags.valid).zeros((*self.shape, self.length), bool)
        for x in jax.tree.leaves(tree):
            first = self._take(x, slice(1))
            unequal = (x != first) & ((x == x) | (first == first))  # NaN equals NaN here.
            differs = differs | unequal.reshape(*differs.shape, -1).any(axis=-1)
        return differs
