"""Turns what was read into a batch: sets the goals, sums returns, stacks frames.

`assemble` is pure. It is traced for the device, or with `jit=False` runs on NumPy arrays.
"""

import operator
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from stitcher._src.base.arrays import Array, PyTree, namespace
from stitcher._src.base.dtypes import move
from stitcher._src.base.segment import Batch
from stitcher._src.base.selecting import or_zeros
from stitcher._src.base.window import WindowBatch
from stitcher._src.device.values import to_tree
from stitcher._src.index.schema import Field, Schema
from stitcher._src.packing.derived import Derived
from stitcher._src.packing.masking import masked
from stitcher._src.read.request import BatchSpec
from stitcher._src.read.sequences import SequenceInfo
from stitcher._src.read.stored_batch import Leaves, StoredBatch
from stitcher._src.relabel.relabeler import Relabeler
from stitcher._src.relabel.scoring import Outcome, ScoredRows
from stitcher._src.relabel.transitions import (
    Origin,
    RowFlags,
    Transitions,
    discount,
    drawn_goal,
    own_goal,
    to_batch,
    with_goal,
)


class Sequences(NamedTuple):
    """Sequences of L rows as they were stored, in the user's trees. See `StoredBatch`."""

    frames: PyTree
    action: PyTree
    reward: PyTree
    goal: PyTree
    extras: PyTree
    state: PyTree
    goal_source: PyTree
    info: SequenceInfo
    origin: Origin
    stale: Array | None = None


Drawn: TypeAlias = Transitions | Sequences
AnyBatch: TypeAlias = Batch | WindowBatch


def to_trees(stored: StoredBatch, schema: Schema, relabel: Relabeler | None) -> Drawn:
    """Gives the stored leaves their dtypes and the user's trees. Packed ones stay packed."""
    info, origin = stored.info, stored.origin
    is_row = origin.relabeled | True if isinstance(info, RowFlags) else info.flags.valid

    def tree(
        field: Field | None,
        arrays: Leaves | None,
        present: Array | None = None,
        known: Array = is_row,
    ) -> PyTree:
        if field is None or arrays is None:
            return None
        return to_tree(field, arrays, present, known if present is None else present)

    obs = tree(schema.obs, stored.obs, stored.has_frame)
    action = tree(schema.action, stored.action)
    reward = tree(schema.reward, stored.reward)
    goal = tree(schema.goal, stored.goal)
    extras = tree(schema.extras, stored.extras)
    if stored.goal_ids is None:
        field = relabel.goal_field(schema) if relabel else None
        source = tree(field, stored.goal_state, known=origin.relabeled)
    else:
        source = stored.goal_ids.astype(own_goal(relabel, obs, goal).dtype)
    rest = origin, is_row if schema.stale_rewards else None
    if isinstance(info, RowFlags):
        next_obs = tree(schema.obs, stored.next_obs, info.has_next)
        return Transitions(obs, action, reward, goal, extras, next_obs, source, info, *rest)
    state = tree(schema.state, stored.state)
    return Sequences(obs, action, reward, goal, extras, state, source, info, *rest)


def assemble(drawn: Drawn, gamma: Array, relabel: Relabeler | None, spec: BatchSpec) -> AnyBatch:
    """The batch, with packed leaves still packed."""
    if isinstance(drawn, Transitions):
        return to_batch(drawn, gamma, relabel)
    scored = _ScoredSequences(drawn, relabel)
    return scored.windows(gamma) if spec.window else scored.returns(gamma)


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

    def __init__(self, drawn: Sequences, relabel: Relabeler | None) -> None:
        self.drawn, self.relabel = drawn, relabel
        self.flags, self.stacks = drawn.info.flags, drawn.info.stacks
        self.shape, self.length = self.flags.valid.shape[:-1], self.flags.valid.shape[-1]
        relabeled, first_frame = drawn.origin.relabeled, self.stacks.shape[-1] - 1

        states = self._take(drawn.frames, slice(first_frame, first_frame + self.length))
        self.own = own_goal(relabel, states, drawn.goal)
        if isinstance(self.own, Derived):  # Its sources may change while it does not.
            self.own = self.own.unpack()
        self.goal = self._take(self.own, 0)
        self.changed = relabeled[..., None] | self._differs_from_first(self.own)
        self.outcome = Outcome(drawn.reward, self.flags.terminated, self.flags.truncated)
        if relabel:
            self.goal = drawn_goal(relabel, drawn.goal_source, self.goal, relabeled)
            after = self._take(drawn.frames, slice(first_frame + 1, first_frame + 1 + self.length))
            rows = ScoredRows(
                stored=self.outcome,
                achieved=relabel.make_goal(relabel.achieved_part(after), self.changed.shape),
                has_next=self.flags.has_next,
                extras=drawn.extras,
                own_goal=self.own,
                goal=self._repeat(self.goal, self.length),
                changed=self.changed if drawn.stale is None else drawn.stale,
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
        obs = drawn.frames if self.stacks.shape[-1] == 1 else self._observe(self.stacks)
        if self.relabel:
            # A row cannot be scored under a new goal without its next state.
            valid, goal = valid & (flags.has_next | ~self.changed), self.goal
            goals = self._repeat(goal, self.length + 1)
            obs = with_goal(self.relabel, obs, goals, drawn.info.known)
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
        return self._take(self.drawn.frames, stacks[..., 0] if stacks.shape[-1] == 1 else stacks)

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
