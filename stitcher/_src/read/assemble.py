"""Turns what was read into a batch, with each of its goals.

`assemble` is pure. It is traced for the device, or runs on NumPy arrays.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from stitcher._src.base.arrays import Array, namespace
from stitcher._src.base.segment import Batch, GoalBatch
from stitcher._src.base.window import WindowBatch
from stitcher._src.device.values import to_tree
from stitcher._src.packing.masking import masked, select
from stitcher._src.read import only
from stitcher._src.read.contents import Contents, GoalPlan
from stitcher._src.read.request import BatchSpec
from stitcher._src.read.rows import GoalRows, Rows
from stitcher._src.read.scored_sequences import ScoredSequences, repeat, take
from stitcher._src.relabel.transitions import Origin, RowFlags, Transitions, own_goal, to_batch

AnyBatch: TypeAlias = Batch | WindowBatch


def to_trees(rows: Rows, contents: Contents) -> Rows:
    """Gives the stored leaves their dtypes and the user's trees. Packed ones stay packed.

    Each goal's source is then in `values`, even if it is an id.
    """
    present = {"obs": rows.has_frame}
    if isinstance(rows.info, RowFlags):
        present["next_obs"] = rows.info.has_next
    known = {name: mask for name, mask in present.items() if mask is not None}
    for plan, goal in zip(contents.goals, rows.goals, strict=True):
        present[plan.key] = goal.has_frame
        is_read = goal.relabeled | (not plan.sees_own)
        known[plan.key] = is_read if goal.has_frame is None else goal.has_frame
    values, is_row = dict.fromkeys(contents.fields), _is_row(rows)
    for name, field in contents.fields.items():
        if contents.read[name] or not field.leaves:
            masks = present.get(name), known.get(name, is_row)
            values[name] = to_tree(field, rows.values[name], contents.read[name], *masks)
    for plan, goal in zip(contents.goals, rows.goals, strict=True):
        if goal.ids is not None and plan.is_read:
            own = own_goal(plan.relabel, values["obs"], values["goal"])
            values[plan.key] = goal.ids.astype(own.dtype)
    return rows._replace(values=values)


def assemble(
    rows: Rows, gamma: Array, goals: Sequence[GoalPlan], spec: BatchSpec, *, stale: bool
) -> AnyBatch:
    """Builds the batch from rows that `to_trees` returned. Packed leaves stay packed.

    Args:
        stale: Whether the stored rewards are invalid even for the rows' own goals.
    """
    drawn = {plan.name: (plan, goal) for plan, goal in zip(goals, rows.goals, strict=True)}
    unchanged = GoalRows(namespace(rows.index).zeros(rows.index.shape[:-1], bool), rows.index)
    plan, goal = drawn.pop(None, (None, unchanged))
    batch = _under_goal(rows, gamma, plan, goal, spec, _is_row(rows) if stale else None)
    if drawn:
        named: Any = {name: _further(rows, gamma, *pair, spec) for name, pair in drawn.items()}
        batch = replace(batch, goals=named)
    batch = only.restrict(spec.only, batch)
    if rows.valid is None:
        return batch
    assert isinstance(batch, Batch)
    index: Any = namespace(rows.index).where(rows.valid[..., None], rows.index, -1)
    batch = replace(batch, valid=rows.valid, index=None, goal_index=None)  # type: ignore[arg-type]
    return replace(masked(rows.valid, batch), index=index, goal_index=index)  # type: ignore[no-any-return]


def _under_goal(
    rows: Rows,
    gamma: Array,
    plan: GoalPlan | None,
    goal: GoalRows,
    spec: BatchSpec,
    rescored: Array | None,
    *,
    observed: bool = True,
) -> AnyBatch:
    """The rows under one of their goals or, with no plan, as they are stored."""
    values, axis = rows.values, goal.relabeled.ndim
    relabel = plan.relabel if plan and plan.is_read else None
    source = values.get(plan.key) if plan else None
    drawn = Transitions(
        obs=values["obs"],
        action=values["action"],
        reward=values["reward"] if plan is None or plan.is_rewarded else None,
        goal=values["goal"] if plan is None or plan.sees_own else None,
        extras=values["extras"],
        next_obs=values.get("next_obs"),
        goal_source=source if goal.has_frame is None else take(source, axis, -1),
        flags=rows.info,
        origin=Origin(goal.relabeled, rows.index, goal.goal_index, rows.weight),
        stale=rescored,
    )
    batch: AnyBatch
    if isinstance(rows.info, RowFlags):
        batch = to_batch(drawn, gamma, relabel)
    else:
        scored = ScoredSequences(drawn, relabel, observed=observed)
        stored = values["reward"], values.get("state")
        batch = scored.windows(gamma, *stored) if spec.window else scored.returns(gamma)
    if goal.has_frame is None or not (plan and relabel):
        return batch
    stacked = masked(goal.has_frame, relabel.make_goal(source, goal.has_frame.shape))
    if plan.sees_own:  # A row's own goal has no earlier frames, so it is repeated.
        stacked = select(goal.relabeled, stacked, repeat(batch.goal, axis, plan.stack))
    return replace(batch, goal=stacked)


def _further(
    rows: Rows, gamma: Array, plan: GoalPlan, goal: GoalRows, spec: BatchSpec
) -> GoalBatch:
    """Builds one entry of `batch.goals`. No stored reward applies, so all rows are rescored."""
    flags = rows.info if isinstance(rows.info, RowFlags) else rows.info.flags
    rescored = flags.has_next if plan.relabel.reward_at == "next" else _is_row(rows)
    observed = plan.is_scored and spec.n_step > 1
    batch = _under_goal(rows, gamma, plan, goal, spec, rescored, observed=observed)
    names = ["goal", "relabeled", "goal_index"]
    if plan.is_scored:
        names += ["reward", "terminated", "truncated", "discount", "valid"]
    fields = {name: getattr(batch, name) for name in names}
    if isinstance(batch, Batch) and observed:
        fields["next_obs"] = only.part(spec.only, "next_obs", batch.next_obs)
    return GoalBatch(**fields)


def _is_row(rows: Rows) -> Array:
    return rows.info.has_next | True if isinstance(rows.info, RowFlags) else rows.info.flags.valid
