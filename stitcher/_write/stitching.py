"""Appends segments to a store, records the episodes that end, and evicts. It has no thread."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitcher import _record
from stitcher._cutting import Ended, Ints, Lanes, cut, cut_all
from stitcher._dice import Dice
from stitcher._goal_sets import draw_set_remaps
from stitcher._relabeling import draw_remaps
from stitcher._schema import Schema
from stitcher._settings import Settings
from stitcher._table import Spans, Table
from stitcher._view import EPISODES, REMAPS, SEGMENTS, View, final_array, state_array, steps_array
from stitcher._write.layouts import choose_layouts
from stitcher._write.transfer import Rows
from stitcher.goal_set import GoalSet
from stitcher.hindsight import Hindsight
from stitcher_storage import Mark, Store, floor_pow2
from stitcher_storage.pieces import join

MAX_TIME = 2**31 - 2  # Batches and remaps index time with `int32`.


class Stitcher:
    """The state of a buffer. One thread calls its methods; any thread may read `view`.

    What it holds after some segments does not depend on how they were grouped into calls, with
    one exception: `max_bytes` is enforced once a call.

    Attributes:
        view: What is held now, or `None` before the first segment.
        dice: The sampler's, whose state goes into each commit.
        dirty: Whether anything was stitched since the last commit.
    """

    def __init__(self, store: Store, settings: Settings, dice: Dice, view: View | None) -> None:
        self.store, self.settings, self.dice, self.view = store, settings, dice, view
        self.dirty = False

    def append(self, segments: Sequence[Rows]) -> None:
        """Stitches consecutive segments in one pass."""
        schema = segments[-1].schema
        view = self.view or self._create(schema)
        next_step = self.settings.autoreset == "next_step"
        lanes, ended = cut(view.lanes, join([s.endings for s in segments]), next_step=next_step)
        if lanes.time > MAX_TIME:
            raise OverflowError(f"A store takes {MAX_TIME:,} steps a lane. Start a new one.")
        rows = {}
        for i, leaf in enumerate(schema.leaves):
            rows[steps_array(leaf)] = [segment.leaves[i] for segment in segments]
        for i, leaf in enumerate(schema.final_leaves):
            rows[final_array(leaf)] = [segment.finals[i] for segment in segments]
        for i, leaf in enumerate(schema.state.leaves):
            rows[state_array(leaf)] = [segment.state[i] for segment in segments]
        if schema.state.leaves:
            times = np.cumsum([view.lanes.time, *(len(s.endings) for s in segments[:-1])])
            rows[SEGMENTS] = [times]
            view = replace(view, segments=join([view.segments, times]))
        view = replace(view, schema=schema, lanes=lanes)
        self._publish(self._write(view, rows, ended, has_final=next_step or schema.has_final_obs))

    def truncate(self) -> None:
        """Finishes every running episode where it stands."""
        if view := self.view:
            lanes, ended = cut_all(view.lanes)
            self._publish(self._write(replace(view, lanes=lanes), {}, ended, has_final=False))

    def enforce_limits(self) -> None:
        """Evicts what a smaller capacity no longer has room for."""
        if self.view:
            self._publish(self.view)

    def commit(self) -> Mark:
        mark = self.store.commit(self.attributes())
        self.view = self.view and replace(self.view, arrays=self.store.arrays)
        self.dirty = False
        return mark

    def attributes(self) -> dict[str, Any]:
        return _record.attributes(self.settings, self.dice, self.view)

    def _create(self, schema: Schema) -> View:
        table = Table.empty(dead_ends=_record.draws_dead_ends(schema, self.settings))
        view = View(schema, {}, table, Lanes.fresh(schema.lanes), writer=self.store.writer)
        attributes = _record.attributes(self.settings, self.dice, view)
        self.store.create(choose_layouts(schema, self.settings), attributes)
        return view

    def _write(
        self, view: View, rows: dict[str, list[NDArray[Any]]], ended: Ended, *, has_final: bool
    ) -> View:
        """Stores rows with the episodes that they finish, which it relabels."""
        if not len(ended.lane):
            self.store.append(rows)
            return view
        floor = np.maximum(self._capacity_floor(view, ended.stop), view.table.floor)
        first_row = np.maximum(ended.start, floor)
        spans = self._spans(view.schema, ended, first_row, has_final)
        rows[EPISODES] = [np.array(spans).T.copy()]
        relabel, seed = self.settings.relabel, self.dice.seed
        remaps: Iterator[NDArray[Any]] = iter(())
        if isinstance(relabel, Hindsight) and self.settings.stores_remaps:
            remaps = draw_remaps(relabel.strategy, relabel.k, spans, first_row, seed)
            rows[REMAPS] = list(islice(remaps, 1))  # Mostly all of them.
        self.store.append(rows)
        if isinstance(relabel, GoalSet):  # It reads the masks that were just stored.
            stored = replace(view, arrays=self.store.arrays)
            for goals, counts in draw_set_remaps(stored, relabel, spans, first_row, seed):
                self.store.append({REMAPS: [goals]})
                view = replace(view, goal_counts=counts)
        for more in remaps:
            self.store.append({REMAPS: [more]})
        evicted_early = view.evicted_early + int((first_row - ended.start).sum())
        return replace(view, table=view.table.append(spans), evicted_early=evicted_early)

    def _spans(self, schema: Schema, ended: Ended, first_row: Ints, has_final: bool) -> Spans:
        """The table's rows for episodes whose final observations and remaps are stored next."""
        arrays, zeros = self.store.arrays, np.zeros_like(ended.lane)
        final_stop = remap_stop = zeros
        if schema.has_final_obs:
            finals = arrays[final_array(schema.final_leaves[0])]
            final_stop = finals.stop + np.cumsum(zeros + has_final)
        if self.settings.stores_remaps:
            remap_stop = arrays[REMAPS].stop + np.cumsum(ended.stop - first_row)
        flags = zeros + ended.terminated, zeros + has_final
        return Spans(ended.lane, ended.start, ended.stop, *flags, final_stop, remap_stop)

    def _publish(self, view: View) -> None:
        time = view.lanes.time
        table = self._evict(view, view.table, int(self._capacity_floor(view, np.array(time))))
        while self._over_budget(table) and table.floor < time - 2:
            block = floor_pow2((time - table.floor) // 16)
            table = self._evict(view, table, (table.floor // block + 1) * block)
        segments = view.segments[np.searchsorted(view.segments, table.floor) :]
        self.view = replace(view, table=table, arrays=self.store.arrays, segments=segments)
        self.dirty = True
        if self.store.litter():
            self.commit()

    def _capacity_floor(self, view: View, time: Ints) -> Ints:
        """The first step that the capacity keeps at `time`. It moves a block at a time."""
        steps = -(-self.settings.capacity // view.schema.lanes)
        block = floor_pow2(steps // 8)
        return (time - steps) // block * block

    def _over_budget(self, table: Table) -> bool:
        if self.settings.max_bytes is None:
            return False
        held = sum(array.nbytes for array in self.store.arrays.values())
        return held + (0 if self.store.directory else table.memory.nbytes) > self.settings.max_bytes

    def _evict(self, view: View, table: Table, floor: int) -> Table:
        floor = max(floor, table.floor)
        gone = table.gone_at(floor)
        if floor == table.floor and not gone:
            return table
        starts = {steps_array(leaf): floor for leaf in view.schema.leaves}
        if state := view.schema.state.leaves:
            start = self.store.arrays[SEGMENTS].stop - int((view.segments >= floor).sum())
            starts |= dict.fromkeys([SEGMENTS, *map(state_array, state)], start)
        if gone:
            spans = table.spans
            starts[EPISODES] = table.first_id + gone
            starts[REMAPS] = int(spans.remap_stop[gone - 1])
            for leaf in view.schema.final_leaves:
                starts[final_array(leaf)] = int(spans.final_stop[gone - 1])
        self.store.evict(starts)
        return table.evict(floor)
