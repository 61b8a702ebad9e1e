"""Adapts a store that was written with other goals to a `Sampler`'s relabeler and `derive`."""

from dataclasses import replace
from typing import Any

from stitcher._src.device.deriving import check_all_given, with_functions
from stitcher._src.index.episode_index import EpisodeIndex
from stitcher._src.index.names import REMAPS
from stitcher._src.index.schema import Schema
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.packing.derived import Derive
from stitcher._src.relabel.relabeler import Relabeler, takes_whole_states


def reader_schema(
    stored: Schema, strategy: str | None, relabel: Relabeler | None, derive: Derive
) -> Schema:
    """Returns the schema of a store written with `strategy`, with the reader's `derive` functions.

    It raises if a function is missing.
    """
    schema = with_functions(stored, derive, in_goal=takes_whole_states(relabel))
    check_all_given(schema)
    new_keys = {leaf.key for leaf in schema.obs.derived} - {leaf.key for leaf in stored.obs.derived}
    stale = relabel is not None and relabel.has_other_goals(strategy, new_keys)
    return replace(schema, stale_rewards=stale)


def shared_format(schema: Schema) -> dict[str, Any]:
    """What the stores of one sampler must have in common."""
    shared = replace(schema.without_plans(), whole_episodes=False).to_json()
    return shared | {"lanes": None, "stale_rewards": schema.stale_rewards}


def without_remaps(snapshot: Snapshot) -> Snapshot:
    """The snapshot without the goals that its writer's relabeler drew and counted."""
    arrays = {name: array for name, array in snapshot.arrays.items() if name != REMAPS}
    return replace(snapshot, arrays=arrays, remap_dtype=None, goal_counts=None)


def still_held(earlier: Snapshot | None, snapshot: Snapshot, has_own_goals: bool) -> EpisodeIndex:
    """Returns the episodes of `earlier` that `snapshot` still has. The caller appends the rest."""
    index, first_id = snapshot.finished, snapshot.episode_ids.start
    if earlier is None or earlier.episode_ids.stop <= first_id:
        return index.emptied(has_own_goals, first_id)
    if (earlier.oldest_step, bool(earlier.strips)) == (index.oldest_step, bool(snapshot.strips)):
        return earlier.finished
    return earlier.finished.evict(index.oldest_step, index.oldest_times)


def with_goal_counts(
    snapshot: Snapshot, relabel: Relabeler | None, earlier: Snapshot | None, counted: int
) -> tuple[Snapshot, int]:
    """Counts the goals again once a quarter of the episodes are new.

    Args:
        counted: How many episodes had ended at the last count. The new number is returned too.
    """
    ids = snapshot.episode_ids
    if earlier and 4 * (ids.stop - counted) <= len(ids):
        return replace(snapshot, goal_counts=earlier.goal_counts), counted
    counts = relabel.count_goals(snapshot) if relabel else None
    return replace(snapshot, goal_counts=counts), ids.stop
