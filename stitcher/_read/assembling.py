"""Turns what was gathered into a batch: sets the goals, sums returns, stacks frames.

These functions are pure. They are traced for the device, or with `jit=False` run on NumPy arrays.
"""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from stitcher._bits import Array, move, namespace
from stitcher._read import choosing as mark
from stitcher._read import strips as slot
from stitcher._read.request import Form
from stitcher._read.scoring import Outcome, drawn_goal, masked, own_goal, rescore, with_goal
from stitcher._schema import FIELDS, Field, Schema
from stitcher._settings import Relabel
from stitcher.segment import Batch, PyTree
from stitcher.window import WindowBatch

AnyBatch: TypeAlias = Batch | WindowBatch


class Drawn(NamedTuple):
    """The stored values behind a batch. All leaves start with the batch's shape.

    Attributes:
        obs: The rows' states or, for strips, `Strips.frames`.
        new_goal: The ids of a goal set or, of the states that become goals, the part at the key
            `achieved` or all.
        marks: See `Choice`.
        slots: See `Strips`. With it, rows have a time axis, and there is no `next_obs`.
    """

    obs: PyTree
    action: PyTree
    reward: Array
    goal: PyTree
    extras: PyTree
    next_obs: PyTree
    new_goal: PyTree
    state: PyTree
    marks: Array
    slots: Array | None
    weight: Array | None


def arrange(found: Mapping[str, Array], schema: Schema, relabel: Relabel | None) -> Drawn:
    """One batch's share of what was gathered, as the user's trees."""

    def tree(field: Field, role: str, present: Array = None) -> PyTree:
        keys = [f"{role}/{leaf.name}" for leaf in field.leaves]
        if keys and keys[0] not in found:
            return None
        pairs = zip(field.leaves, keys, strict=True)
        return field.build([leaf.to_node(found[key], present) for leaf, key in pairs])

    obs, slots = schema.fields["obs"], found.get("slots")
    rows = {name: tree(schema.fields[name], "row" if slots is None else "rows") for name in FIELDS}
    if slots is not None:
        rows["obs"] = tree(obs, "frames", found["present"])
    new_goal = relabel and tree(obs.part(relabel._achieved_key), "goal")
    if "ids" in found:
        new_goal = found["ids"].astype(own_goal(relabel, rows["obs"], rows["goal"]).dtype)
    return Drawn(
        **rows,
        next_obs=tree(obs, "next", found["present"]),
        new_goal=new_goal,
        state=tree(schema.state, "state"),
        marks=found["marks"],
        slots=slots,
        weight=found.get("weight"),
    )


def assemble(drawn: Drawn, gamma: Array, relabel: Relabel | None, form: Form) -> AnyBatch:
    """The batch, with packed leaves still packed."""
    if form.is_plain:
        return transitions(drawn, gamma, relabel)
    strips = _Strips(drawn, relabel)
    return strips.windows(gamma) if form.window else strips.returns(gamma)


def transitions(drawn: Drawn, gamma: Array, relabel: Relabel | None) -> Batch:
    has_next, terminated, truncated, relabeled = (
        drawn.marks[..., column] != 0
        for column in (mark.HAS_NEXT, mark.TERMINATED, mark.TRUNCATED, mark.RELABELED)
    )
    outcome = Outcome(drawn.reward, terminated, truncated)
    goal = own = own_goal(relabel, drawn.obs, drawn.goal)
    if relabel:
        goal = drawn_goal(relabel, drawn.new_goal, own, relabeled)
        outcome = rescore(
            relabel,
            outcome,
            next_obs=drawn.next_obs,
            has_next=has_next,
            extras=drawn.extras,
            own=own,
            goal=goal,
            changed=relabeled,
        )
    return Batch(
        obs=with_goal(relabel, drawn.obs, goal),
        action=drawn.action,
        next_obs=with_goal(relabel, drawn.next_obs, goal, has_next),
        has_next=has_next,
        discount=_discount(gamma, has_next, outcome.terminated),
        goal=goal,
        extras=drawn.extras,
        **outcome._asdict(),
        **_origin(drawn),
    )


class _Strips:
    """Strips of L rows, each scored under the goal that its first row is drawn with."""

    def __init__(self, drawn: Drawn, relabel: Relabel | None) -> None:
        assert drawn.slots is not None
        self.drawn, self.relabel, self.slots = drawn, relabel, drawn.slots
        self.shape, self.length = drawn.marks.shape[:-1], drawn.slots.shape[-2] - 1
        self.stacks = self.slots[..., slot.STACK]
        self.has_next = self.flag(slot.HAS_NEXT)
        relabeled, before = drawn.marks[..., mark.RELABELED] != 0, self.stacks.shape[-1] - 1

        states = self.take(drawn.obs, slice(before, before + self.length))
        self.own = own = own_goal(relabel, states, drawn.goal)
        self.goal = self.take(own, 0)
        # Rows that are scored under another goal than their own, which may change at any row.
        self.changed = relabeled[..., None] | self._differs_from_first(own)
        self.outcome = Outcome(drawn.reward, self.flag(slot.TERMINATED), self.flag(slot.TRUNCATED))
        if relabel:
            self.goal = drawn_goal(relabel, drawn.new_goal, self.goal, relabeled)
            self.outcome = rescore(
                relabel,
                self.outcome,
                next_obs=self.take(drawn.obs, slice(before + 1, before + 1 + self.length)),
                has_next=self.has_next,
                extras=drawn.extras,
                own=own,
                goal=self._repeat(self.goal, self.length),
                changed=self.changed,
            )

    def returns(self, gamma: Array) -> Batch:
        """Each strip as one transition, over as many steps as stay under one goal and episode."""
        xp, (reward, terminated, truncated) = namespace(self.slots), self.outcome
        relabeled = self.drawn.marks[..., mark.RELABELED, None] != 0
        usable = self.flag(slot.VALID) & xp.where(relabeled, self.has_next, ~self.changed)
        ends = terminated | truncated
        taken = xp.cumsum(xp.cumsum(~usable | ends, axis=-1), axis=-1) <= ends.astype(np.int32)
        steps = (taken & usable).sum(axis=-1)
        if self.length > 1:
            delay = np.arange(self.length).reshape(*[1] * len(self.shape), -1)
            terms = reward.astype(gamma.dtype) * gamma ** delay.astype(gamma.dtype)
            reward = xp.where(taken & usable, terms, 0).sum(axis=-1, keepdims=True)
        has_next, terminated, truncated = self.take(
            (self.has_next, terminated, truncated), steps - 1
        )
        obs, next_obs = (self.observe(self.take(self.stacks, at)) for at in (0, steps))
        return Batch(
            obs=with_goal(self.relabel, obs, self.goal),
            action=self.take(self.drawn.action, 0),
            reward=reward[..., 0],
            next_obs=with_goal(self.relabel, next_obs, self.goal, has_next),
            has_next=has_next,
            terminated=terminated,
            truncated=truncated,
            discount=_discount(gamma ** steps.astype(gamma.dtype), has_next, terminated),
            goal=self.goal,
            extras=self.take(self.drawn.extras, 0),
            **_origin(self.drawn),
        )

    def windows(self, gamma: Array) -> WindowBatch:
        drawn, valid, goal = self.drawn, self.flag(slot.VALID), None
        obs = drawn.obs if self.stacks.shape[-1] == 1 else self.observe(self.stacks)
        if self.relabel:
            valid &= self.has_next | ~self.changed  # Nothing says what such a row is worth.
            goal, known = self.goal, self.slots[..., slot.KNOWN] != 0
            obs = with_goal(self.relabel, obs, self._repeat(goal, self.length + 1), known)
        rows = {"action": drawn.action, "extras": drawn.extras, **self.outcome._asdict()}
        rows |= {"own_goal": self.own, "own_reward": drawn.reward}
        rows |= {"first": self.flag(slot.FIRST), "last": self.flag(slot.LAST)}
        return WindowBatch(
            obs=obs,
            valid=valid,
            has_next=self.has_next,
            discount=_discount(gamma, self.has_next, self.outcome.terminated),
            goal=goal,
            state=drawn.state,
            **masked(valid, rows),
            **_origin(drawn),
        )

    def flag(self, column: int) -> Array:
        """A column of the slots, for the L rows."""
        return self.slots[..., :-1, column] != 0

    def observe(self, stacks: Array) -> PyTree:
        """The observations that are made of these frames. A lone frame gets no axis of its own."""
        return self.take(self.drawn.obs, stacks[..., 0] if stacks.shape[-1] == 1 else stacks)

    def take(self, tree: PyTree, at: Any) -> PyTree:
        """Indexes the time axis: by a number, a slice, or an array with an entry for each strip."""
        axis = len(self.shape)
        if isinstance(at, int | slice):
            index = (*[slice(None)] * axis, at)
            return jax.tree.map(lambda x: move(lambda x: x[index], (x,)), tree)
        strips = np.indices((*self.shape, *[1] * (at.ndim - axis)), sparse=True)[:axis]
        return jax.tree.map(lambda x: move(operator.getitem, (x,), (*strips, at)), tree)

    def _repeat(self, tree: PyTree, times: int) -> PyTree:
        axis = len(self.shape)

        def repeat(x: Array) -> Array:
            shape = (*self.shape, times, *x.shape[axis:])
            return namespace(x).broadcast_to(x[*[slice(None)] * axis, None], shape)

        return jax.tree.map(lambda x: move(repeat, (x,)), tree)

    def _differs_from_first(self, tree: PyTree) -> Array:
        differs = namespace(self.slots).zeros((*self.shape, self.length), bool)
        for x in jax.tree.leaves(tree):
            first = self.take(x, slice(1))
            unequal = (x != first) & ((x == x) | (first == first))  # NaN equals NaN here.
            differs = differs | unequal.reshape(*differs.shape, -1).any(axis=-1)
        return differs


def _discount(gamma: Array, has_next: Array, terminated: Array) -> Array:
    return (has_next & ~terminated).astype(gamma.dtype) * gamma


def _origin(drawn: Drawn) -> dict[str, Any]:
    """The fields that say where a batch's rows and goals came from."""
    return {
        "relabeled": drawn.marks[..., mark.RELABELED] != 0,
        "index": drawn.marks[..., mark.INDEX],
        "goal_index": drawn.marks[..., mark.GOAL_INDEX],
        "weight": drawn.weight,
    }
