"""Reads all that some chosen rows need from one store, their goals included."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stitcher._src.base.arrays import Floats, HostArray, Ints, Mask
from stitcher._src.base.random_stream import further_numbers
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.locations import Locations, locate, read_leaves, read_recurrent_state
from stitcher._src.index.schema import FIELDS
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.read import widths
from stitcher._src.read.contents import GoalPlan
from stitcher._src.read.plan import Plan
from stitcher._src.read.provider import StoreSnapshot
from stitcher._src.read.request import Pad
from stitcher._src.read.rereading import without_remaps
from stitcher._src.read.rows import GoalRows, Rows
from stitcher._src.read.selectors.selection import Selection
from stitcher._src.read.sequences import SequenceInfo, plan_sequences
from stitcher._src.relabel.relabeler import GOAL_NUMBERS, Goals
from stitcher._src.relabel.transitions import RowFlags

# The random numbers that decide a row: which it is, whether it is relabeled, and then its goal.
# Every row uses the same count, so a seed's batches do not depend on how many are drawn at once.
NUMBERS_A_ROW = 2 + GOAL_NUMBERS
_AGAIN = -1  # The salt of a second try.


def gather(
    plan: Plan, store: StoreSnapshot, rows: Selection, numbers: Floats, *, unfinished: bool
) -> Rows:
    """Draws the goals of these rows, and reads them, or the sequences that begin at them."""
    snapshot, (episode, time, _), contents = store.snapshot, rows, plan.contents
    info: RowFlags | SequenceInfo
    if plan.spec.is_plain:
        has_next, has_frame = time < episode.last_state, None
        info = RowFlags(has_next, *snapshot.endings(episode, time))
        at = dict.fromkeys(FIELDS, locate(snapshot, episode, time))
        if contents.read["next_obs"]:
            at["next_obs"] = locate(snapshot, episode, time + 1, has_next)
    else:
        sequences = plan_sequences(snapshot, rows, plan.spec, plan.length, unfinished=unfinished)
        info, has_frame = sequences.info, sequences.has_frame
        at = dict.fromkeys(FIELDS, sequences.rows) | {"obs": sequences.frames}

    goals = []
    for goal in contents.goals:
        drawn, frames = _draw_goal(goal, snapshot, episode, time, numbers[:, 1:]), None
        if goal.key in contents.fields:
            at[goal.key], frames = _locate_goal(goal, snapshot, drawn, plan.spec.pad)
        ids = None if drawn.ids is None else drawn.ids.astype(np.int32)
        goals.append(GoalRows(drawn.relabeled, _index(store, *drawn[1:3]), ids, frames))

    values = _read(snapshot, plan, at, len(time))
    if contents.read.get("state"):
        states = zip(
            contents.leaves("state"),
            read_recurrent_state(snapshot, time, episode.lane),
            strict=True,
        )
        values["state"] = [None if leaf is None else x for leaf, x in states]
    return Rows(_index(store, episode, time), info, values, tuple(goals), has_frame)


def _draw_goal(
    plan: GoalPlan, snapshot: Snapshot, episode: EpisodeRanges, time: Ints, numbers: Floats
) -> Goals:
    """`numbers` are `[N, 1 + GOAL_NUMBERS]`: whether a row is relabeled, and then its goal."""
    relabel, wanted = plan.relabel, time < episode.last_state
    may_keep = snapshot.finished.has_own_goals or snapshot.schema.stale_rewards
    if plan.name is not None:  # The stored goals are another relabeler's.
        snapshot, may_keep = snapshot.cached(without_remaps), plan.sees_own
        numbers = further_numbers(numbers, plan.salt)
    if may_keep:
        wanted &= numbers[:, 0] < relabel.relabel_chance
    goals = relabel.draw_goals(snapshot, episode, time, wanted, numbers[:, 1:])
    if plan.stack == 1:
        return goals
    first_frame = np.maximum(goals.time - (plan.stack - 1), goals.episode.start)
    if not (lost := first_frame < snapshot.oldest(goals.episode.lane)).any():
        return goals
    # Keep the first goal number, which chose the strategy, and redraw the others.
    numbers = np.concatenate([numbers[:, 1:2], further_numbers(numbers[:, 2:], _AGAIN)], axis=1)
    later = snapshot.cached(Snapshot.from_time, snapshot.first_time(plan.stack))
    again = relabel.draw_goals(later, episode, time, lost, numbers)
    source = EpisodeRanges(*np.where(lost, again.episode, goals.episode))
    return goals._replace(episode=source, time=np.where(lost, again.time, goals.time))


def _locate_goal(
    plan: GoalPlan, snapshot: Snapshot, goals: Goals, pad: Pad
) -> tuple[Locations, Mask | None]:
    """Where the goals' states are and, if they are stacked, which of their frames exist.

    A row that has neither a new goal nor one of its own gets its own state.
    """
    wanted = goals.relabeled if plan.sees_own else np.ones_like(goals.relabeled)
    if plan.stack == 1:
        return locate(snapshot, goals.episode, goals.time, wanted), None
    episode, time = goals.episode.take(np.s_[:, None]), goals.time[:, None]
    time = time + np.arange(1 - plan.stack, 1)
    has_frame = (time >= episode.start) | (pad == "first") | ~wanted[:, None]
    time = np.maximum(time, episode.start)
    return locate(snapshot, episode, time, has_frame & wanted[:, None]), has_frame


def _index(store: StoreSnapshot, episode: EpisodeRanges, time: Ints) -> HostArray:
    """`Batch.index`: the time, the lane, and the step within the episode."""
    index = np.empty((len(time), 3), np.int32)
    index[:, 0], index[:, 1] = time, episode.lane + store.first_lane
    index[:, 2] = time - episode.start
    return index


def _read(
    snapshot: Snapshot, plan: Plan, at: Mapping[str, Locations], count: int
) -> dict[str, Any]:
    """Each field's leaves at its locations, in one call that decodes each chunk once."""
    wanted, targets, joined = [], [], dict[tuple[str, ...], Locations]()
    for leaf, (target, uses) in zip(snapshot.schema.leaves, plan.uses, strict=True):
        # A row and the next mostly share a chunk, unless each has its own.
        shared = uses and snapshot.arrays[leaf.steps_array].layout.chunk_rows > 1
        for together in [uses] if shared else [[use] for use in uses]:
            names = tuple([name for name, _ in together])
            if len(names) > 1 and names not in joined:
                columns = zip(*(at[name] for name in names), strict=True)
                joined[names] = Locations(*map(np.concatenate, columns))
            wanted.append((leaf, joined.get(names) or at[names[0]]))
            targets.append((target, together))

    fields: dict[str, list[Any]] = {
        name: [None] * len(field.leaves) for name, field in plan.contents.fields.items()
    }
    results = read_leaves(snapshot, wanted)
    for (leaf, where), (target, together), values in zip(wanted, targets, results, strict=True):
        if leaf.packing and (leaf.may_vary or not target.packing):
            values = widths.convert(values, where.present, leaf, target)
        start = 0
        for name, position in together:
            part = values[start : (start := start + len(at[name].time))]
            if name in plan.time_axes:
                part = part.reshape(count, -1, *part.shape[1:])
            fields[name][position] = part
    return fields
