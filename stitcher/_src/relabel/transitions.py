"""Makes a `Batch` of single transitions: sets their goals, and scores them under those.

These functions are pure. They are traced for the device, or with `jit=False` run on NumPy arrays.
"""

from typing import Any, NamedTuple

import jax

from stitcher._src.base import trees
from stitcher._src.base.arrays import Array, PyTree
from stitcher._src.base.segment import Batch
from stitcher._src.packing.masking import masked, select
from stitcher._src.packing.packed import is_deferred
from stitcher._src.relabel.relabeler import Relabeler
from stitcher._src.relabel.scoring import Outcome, ScoredRows


class Origin(NamedTuple):
    """Where a batch's rows and goals came from. `Batch` has the same fields."""

    relabeled: Array
    index: Array  # type: ignore[assignment]  # It hides `tuple.index`.
    goal_index: Array
    weight: Array | None = None


class RowFlags(NamedTuple):
    """What follows each row in its episode, under its own goal."""

    has_next: Array
    terminated: Array
    truncated: Array


class Transitions(NamedTuple):
    """Rows as they were stored, in the user's trees. All leaves start with the batch's shape.

    Attributes:
        goal_source: What new goals are made from: ids, or the relabeler's `goal_field`.
        flags: `RowFlags`, for single transitions.
        stale: If the stored rewards are invalid even for the rows' own goals, the rows to rescore.
    """

    obs: PyTree
    action: PyTree
    reward: PyTree
    goal: PyTree
    extras: PyTree
    next_obs: PyTree
    goal_source: PyTree
    flags: Any
    origin: Origin
    stale: Array | None = None


def to_batch(rows: Transitions, gamma: Array, relabel: Relabeler | None) -> Batch:
    """The batch, with packed leaves still packed."""
    has_next, relabeled = rows.flags.has_next, rows.origin.relabeled
    outcome = Outcome(rows.reward, rows.flags.terminated, rows.flags.truncated)
    goal = own = own_goal(relabel, rows.obs, rows.goal)
    if relabel:
        goal = drawn_goal(relabel, rows.goal_source, own, relabeled)
        changed = relabeled if rows.stale is None else rows.stale
        at_next = relabel.reward_at == "next"
        state, known = (rows.next_obs, has_next) if at_next else (rows.obs, has_next | True)
        outcome = scored(
            relabel, ScoredRows(outcome, state, known, rows.extras, own, goal, changed)
        )
    fields: dict[str, PyTree] = {
        "obs": with_goal(relabel, rows.obs, goal),
        "action": rows.action,
        "next_obs": with_goal(relabel, rows.next_obs, goal, has_next),
        "has_next": has_next,
        "discount": discount(gamma, has_next, outcome.terminated),
        "goal": goal,
        "extras": rows.extras,
    }
    return Batch(**fields, **outcome._asdict(), **rows.origin._asdict())


def scored(relabel: Relabeler, rows: ScoredRows) -> Outcome:
    """Calls `relabel.score` if needed. Here `rows.achieved` holds whole observations."""
    stored = rows.stored if relabel.gives_reward else rows.stored._replace(reward=None)
    if stored.reward is None and not relabel.ends_at_goal:
        return stored
    achieved = relabel.make_goal(relabel.achieved_part(rows.achieved), rows.known.shape)
    return relabel.score(rows._replace(stored=stored, achieved=achieved))


def own_goal(relabel: Relabeler | None, obs: PyTree, goal: PyTree) -> PyTree:
    """The goal that rows were stored with: `Segment.goal`, or the key `desired` of `obs`."""
    if relabel is None or relabel.desired is None:
        return goal
    return trees.child(obs, relabel.desired)


def drawn_goal(relabel: Relabeler, source: PyTree, own: PyTree, relabeled: Array) -> PyTree:
    """The goal made from `source` where a row is relabeled, and otherwise its own."""
    goal = relabel.make_goal(source, relabeled.shape)
    if not jax.tree.leaves(own):
        return goal
    _check_alike(own, goal, relabeled.ndim)
    return select(relabeled, goal, own)


def with_goal(
    relabel: Relabeler | None, obs: PyTree, goal: PyTree, known: Array | None = None
) -> PyTree:
    """Observations with `goal` at the key `desired`. Those that are not `known` stay zeros."""
    if relabel is None or relabel.desired is None or obs is None:
        return obs
    return trees.with_child(obs, relabel.desired, goal if known is None else masked(known, goal))


def discount(gamma: Array, has_next: Array, terminated: Array) -> Array:
    """`gamma` where there is a next state to bootstrap from, and otherwise 0."""
    return (has_next & ~terminated).astype(gamma.dtype) * gamma


def _check_alike(own: PyTree, new: PyTree, leading: int) -> None:
    ours, theirs = (
        jax.tree.map(lambda x: str(x.shape[leading:]), tree, is_leaf=is_deferred)
        for tree in (own, new)
    )
    if trees.flatten(ours) != trees.flatten(theirs):
        raise ValueError(
            f"A row's own goal has the shape {ours}, but Hindsight's `achieved` gives {theirs}. "
            "Set `achieved` to the key or function of obs that gives goals like the stored ones."
        )
