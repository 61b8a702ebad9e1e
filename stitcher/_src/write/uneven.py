"""Lays the rows of uneven lanes out in tails and strips, and evicts them. See `index/strips`."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from stitcher._src.base.arrays import HostArray, Ints
from stitcher._src.base.ranges import expand
from stitcher._src.index.lane_order import by_lane
from stitcher._src.index.lane_times import LaneTimes
from stitcher._src.index.names import ARRIVALS, STRIPS
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.index.strips import Strips
from stitcher._src.write.layouts import uneven_layouts
from stitcher._src.write.settings import Settings
from stitcher_storage import Store


def begin(snapshot: Snapshot, store: Store, settings: Settings) -> Snapshot:
    """Converts a snapshot to uneven lanes, and adds the arrays that those need to the store."""
    schema, now = snapshot.schema, np.full(snapshot.schema.lanes, snapshot.time)
    even = [store.arrays[leaf.steps_array].layout for leaf in schema.leaves]
    steps, layouts = uneven_layouts(schema, settings, even)
    for name, layout in layouts.items():
        if name not in store.arrays:  # A rollback may have left it, empty.
            store.add_array(name, layout)
    tails = {leaf.name: leaf.stored_zeros(0) for leaf in schema.leaves}
    oldest = LaneTimes(np.full(schema.lanes, snapshot.oldest_step))
    return replace(
        snapshot,
        finished=snapshot.finished.evict(snapshot.oldest_step, oldest),
        lanes=snapshot.lanes._replace(times=now),
        strips=Strips(steps, snapshot.time, schema.lanes, now, now, tails=tails),
    )


def with_lanes(snapshot: Snapshot, count: int) -> Snapshot:
    """Returns the snapshot with at least `count` lanes. The new ones have no steps."""
    if (more := count - snapshot.lane_count) <= 0:
        return snapshot
    lanes, strips = snapshot.lanes, _strips(snapshot)
    start, tail, now = (
        np.pad(x, (0, more)) for x in (lanes.start, strips.tail_start, strips.tail_stop)
    )
    ending = np.pad(lanes.ending, (0, more))
    strips = replace(strips, tail_start=tail, tail_stop=now)
    return replace(
        snapshot, lanes=lanes._replace(start=start, ending=ending, times=now), strips=strips
    )


def place(
    snapshot: Snapshot, lane: Ints, values: Mapping[str, HostArray]
) -> tuple[Strips, dict[str, list[HostArray]]]:
    """The strips after some new rows `[N]`, and what to append to the store's arrays.

    Strips are appended in the order in which they filled, so eviction always takes the first.

    Args:
        values: Each leaf's rows, by its name.
    """
    strips = _strips(snapshot)
    assert strips.tails
    owner, _ = expand(strips.tail_start, strips.tail_stop)
    lanes = np.append(owner, lane)  # Of the old tails, and then of the new rows.
    order, counts = by_lane(lanes), np.bincount(lanes, minlength=snapshot.lane_count)
    filled, sorted_lanes = counts - counts % strips.steps, lanes[order]
    step = np.arange(len(order)) - (np.cumsum(counts) - counts)[sorted_lanes]
    is_full = step < filled[sorted_lanes]
    full, last = order[is_full].reshape(-1, strips.steps), np.s_[strips.steps - 1 :: strips.steps]
    by_arrival = np.argsort(full[:, -1])
    stored, whose = full[by_arrival].ravel(), sorted_lanes[is_full][last]
    table = np.array([whose, strips.tail_start[whose] + step[is_full][last] + 1], np.int32)
    table, rest = table[:, by_arrival], order[~is_full]

    rows, tails = {ARRIVALS: [lane.astype(np.int32)], STRIPS: [table.T.copy()]}, {}
    for leaf in snapshot.schema.leaves:
        old, new = strips.tails[leaf.name], values[leaf.name]
        rows[leaf.strips_array], tails[leaf.name] = [_take(old, new, stored)], _take(old, new, rest)
    start, stop = strips.tail_start + filled, strips.tail_start + counts
    strips = replace(strips, tail_start=start, tail_stop=stop, tails=tails, is_saved=False)
    return strips.append(table), rows


def evict(snapshot: Snapshot, tick: int, times: LaneTimes) -> tuple[Strips, dict[str, int]]:
    """Evicts rows before `tick` and `times`. Returns the strips, and each array's new start."""
    strips = _strips(snapshot)
    lane, stop = strips.table
    strips = strips.from_strip(strips.first + int(np.argmax(np.append(stop > times[lane], True))))
    start = np.maximum(strips.tail_start, times[np.arange(snapshot.lane_count)])
    if strips.tails and (start > strips.tail_start).any():
        owner, time = expand(strips.tail_start, strips.tail_stop)
        tails = {name: rows[time >= start[owner]] for name, rows in strips.tails.items()}
        strips = replace(strips, tail_start=start, tails=tails, is_saved=False)
    starts = {ARRIVALS: max(tick - strips.even_steps, 0), STRIPS: strips.first}
    for leaf in snapshot.schema.leaves:
        starts[leaf.steps_array] = min(tick, strips.even_steps)
        starts[leaf.strips_array] = strips.first * strips.steps
    return strips, starts


def save_tails(snapshot: Snapshot, store: Store) -> Snapshot:
    """Puts the tails in the store's arrays, in place of the last ones. A commit must follow."""
    if not (strips := snapshot.strips) or strips.is_saved:
        return snapshot
    assert strips.tails
    rows = {leaf.tails_array: [strips.tails[leaf.name]] for leaf in snapshot.schema.leaves}
    starts = {name: store.arrays[name].stop for name in rows}
    store.append(rows)
    store.evict(starts)
    return replace(snapshot, strips=replace(strips, is_saved=True))


def _strips(snapshot: Snapshot) -> Strips:
    assert snapshot.strips
    return snapshot.strips


def _take(old: HostArray, new: HostArray, at: Ints) -> HostArray:
    """`concatenate([old, new])[at]`, which copies the many old rows only once."""
    if not len(old):
        return new[at]
    rows, is_new = old.take(at, axis=0, mode="clip"), at >= len(old)
    rows[is_new] = new[at[is_new] - len(old)]
    return rows
