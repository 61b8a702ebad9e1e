"""Reads all that some chosen rows need from one store, their goals included."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stitcher._src.base.arrays import Floats, HostArray, Ints
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.locations import Locations, locate, read_leaves, read_recurrent_state
from stitcher._src.index.schema import FIELDS
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.read import widths
from stitcher._src.read.plan import Plan
from stitcher._src.read.provider import StoreSnapshot
from stitcher._src.read.rows import Rows
from stitcher._src.read.selectors.selection import Selection
from stitcher._src.read.sequences import SequenceInfo, plan_sequences
from stitcher._src.relabel.relabeler import GOAL_NUMBERS, Goals
from stitcher._src.relabel.transitions import Origin, RowFlags

# The random numbers that decide a row: which it is, whether it is relabeled, and then its goal.
# Every row takes as many, so the batches of a seed do not depend on how many are drawn at once.
NUMBERS_A_ROW = 2 + GOAL_NUMBERS


def gather(
    plan: Plan, store: StoreSnapshot, rows: Selection, numbers: Floats, *, unfinished: bool
) -> Rows:
    """Draws the goals of these rows, and reads them, or the sequences that begin at them."""
    snapshot, (episode, time, _), relabel = store.snapshot, rows, plan.relabel
    has_next, others = time < episode.last_state, dict[str, Any]()
    goals = Goals(np.zeros_like(has_next), episode, time)
    if relabel:
        may_keep = snapshot.finished.has_own_goals or snapshot.schema.stale_rewards
        wanted = has_next & (numbers[:, 1] < relabel.relabel_chance) if may_keep else has_next
        goals = relabel.draw_goals(snapshot, episode, time, wanted, numbers[:, 2:])

    info: RowFlags | SequenceInfo
    if plan.spec.is_plain:
        info = RowFlags(has_next, *snapshot.endings(episode, time))
        at = dict.fromkeys(FIELDS, locate(snapshot, episode, time))
        at["next_obs"] = locate(snapshot, episode, time + 1, has_next)
    else:
        sequences = plan_sequences(snapshot, rows, plan.spec, plan.length, unfinished=unfinished)
        info, others["has_frame"] = sequences.info, sequences.has_frame
        at = dict.fromkeys(FIELDS, sequences.rows) | {"obs": sequences.frames}
    if "goal_state" in plan.fields:
        at["goal_state"] = locate(snapshot, goals.episode, goals.time, goals.relabeled)
    if goals.ids is not None:
        others["goal_ids"] = goals.ids.astype(np.int32)
    if "state" in plan.fields:
        others["state"] = read_recurrent_state(snapshot, time, episode.lane)
    indices = _index(store, episode, time), _index(store, goals.episode, goals.time)
    leaves = _read(snapshot, plan, at, len(time))
    return Rows(Origin(goals.relabeled, *indices), info, **leaves, **others)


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
        shared = snapshot.arrays[leaf.steps_array].layout.chunk_rows > 1
        for together in [uses] if shared else [[use] for use in uses]:
            names = tuple([name for name, _ in together])
            if len(names) > 1 and names not in joined:
                columns = zip(*(at[name] for name in names), strict=True)
                joined[names] = Locations(*map(np.concatenate, columns))
            wanted.append((leaf, joined.get(names) or at[names[0]]))
            targets.append((target, together))

    fields: dict[str, list[Any]] = {name: [None] * len(plan.fields[name].leaves) for name in at}
    results = read_leaves(snapshot, wanted)
    for (leaf, where), (target, together), values in zip(wanted, targets, results, strict=True):
        if leaf.packing and (leaf.may_vary or not target.packing):
            values = widths.convert(values, where.present, leaf, target)
        start = 0
        for name, position in together:
            part = values[start : (start := start + len(at[name].time))]
            if not (plan.spec.is_plain or name == "goal_state"):
                part = part.reshape(count, -1, *part.shape[1:])
            fields[name][position] = part
    return fields
