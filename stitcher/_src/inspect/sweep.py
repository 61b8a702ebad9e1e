"""Visits many episodes of one store in turn, and reads each leaf for many of them at once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from stitcher._src.base import trees
from stitcher._src.base.arrays import HostArray, Ints, PyTree
from stitcher._src.base.ranges import expand
from stitcher._src.device.values import read_any_leaf
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.locations import locate
from stitcher._src.index.schema import Leaf
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.inspect.episode import Episode, make_episode
from stitcher._src.inspect.lazy import LazyArray

_BLOCK_BYTES = 2**24  # Per leaf, as stored, and as much again once unpacked.
_BLOCK_ROWS = 2**18  # Finding a row takes some 100 bytes of indices.
_LARGEST_EPISODE = 2**28  # Bytes. If an episode's leaf is larger, only the indexed rows are read.
_LANES = 32  # No chunk spans more.


class LeafBlocks:
    """Reads one leaf at times `first:stop` of each episode in a sweep, caching one block."""

    def __init__(self, sweep: "Sweep", leaf: Leaf, first: Ints, stop: Ints) -> None:
        self.leaf, self._first, self._stop = leaf, first, stop
        self._snapshot, self._ranges = sweep.snapshot, sweep.ranges
        self.edges = np.append(0, np.cumsum(stop - first))  # Each episode's offset in the rows.
        self._decoded = self._unpacked = range(0)
        self._stored = self._values = np.zeros(0)

    def reach(self, position: int) -> int:
        """Loads the block that has this episode, and returns the position just after the block."""
        if position not in self._unpacked:
            leaf = self.leaf
            if position not in self._decoded:
                self._decode(range(position, self._fitting(position, leaf.stored_bytes)))
            stop = min(self._fitting(position, leaf.raw_bytes), self._decoded.stop)
            low, high = self.edges[[position, stop]] - self.edges[self._decoded.start]
            self._values = leaf.to_numpy(self._stored[low:high])
            self._unpacked = range(position, stop)
        return self._unpacked.stop

    def rows(self, start: int, stop: int) -> HostArray:
        """Returns the rows of episodes `start:stop`, joined. `stop` is at most `reach(start)`."""
        self.reach(start)
        base = self.edges[self._unpacked.start]
        return self._values[self.edges[start] - base : self.edges[stop] - base]

    def _fitting(self, position: int, row_bytes: int) -> int:
        """Where a block that begins at `position` ends. It has one episode at least."""
        end = self.edges[position] + min(_BLOCK_BYTES // row_bytes, _BLOCK_ROWS)
        return max(int(np.searchsorted(self.edges, end, "right")) - 1, position + 1)

    def _decode(self, positions: range) -> None:
        part = slice(positions.start, positions.stop)
        which, time = expand(self._first[part], self._stop[part])
        at = locate(self._snapshot, self._ranges.take(part).take(which), time)
        self._stored, self._decoded = read_any_leaf(self._snapshot, self.leaf, at), positions


class Sweep:
    """Some episodes of a snapshot, in an order in which those that share chunks come together.

    Attributes:
        order: For each position in the sweep, the episode's position in the input.
    """

    def __init__(self, snapshot: Snapshot, ids: Ints, ranges: EpisodeRanges) -> None:
        self.order = np.lexsort((ids, ranges.lane // _LANES))
        self.snapshot, self.ids, self.ranges = snapshot, ids[self.order], ranges.take(self.order)
        self._first = snapshot.finished.first_held(self.ranges)
        self._blocks: dict[tuple[str, bool], LeafBlocks] = {}
        self.outlines = {k: trees.flatten(x.outline()) for k, x in snapshot.schema.fields.items()}
        self._in_obs = {leaf.name for leaf in self.outlines["obs"][0]}

    def blocks(self, leaf: Leaf, *, final: bool = False) -> LeafBlocks:
        """Returns the block reader for a leaf's steps or, with `final`, its final observations."""
        if (key := (leaf.name, final)) not in self._blocks:
            first, stop, after = self._first, self.ranges.stop, self.ranges.last_state + 1
            if final:
                first, stop = stop, after
            elif leaf.name in self._in_obs and not self.snapshot.schema.has_final_obs:
                stop = after  # With next-step resets, the final state is the row after the last.
            self._blocks[key] = LeafBlocks(self, leaf, first, stop)
        return self._blocks[key]

    def episode(self, position: int, store: str | None) -> Episode:
        """Returns the episode at this position. Its leaves are read from the blocks."""
        swept, id = partial(_SweptEpisode, sweep=self, at=position), self.ids.item(position)
        return make_episode(self.snapshot, id, self.ranges, position, store, swept)


@dataclass(frozen=True, eq=False)
class _BlockArray(LazyArray):
    """A leaf that is cut from a block. It may be a single row, and so have no axis."""

    _whole: Callable[[], HostArray] = field(repr=False)

    def __getitem__(self, index: Any) -> Any:
        values = self._whole()[index]
        return values.copy() if isinstance(values, np.ndarray) else values

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return np.array(self._whole(), dtype)

    def __bool__(self) -> bool:
        return bool(self._whole())

    def __float__(self) -> float:
        return float(self._whole())

    def __int__(self) -> int:
        return int(self._whole())

    def __index__(self) -> int:
        return self._whole().__index__()


@dataclass(frozen=True, eq=False, kw_only=True)
class _SweptEpisode(Episode):
    """An episode in a sweep. Even `final_obs` and single rows are lazy, to skip unused leaves."""

    sweep: Sweep = field(repr=False)
    at: int = field(repr=False)

    def _tree(self, name: str, count: int | None = None) -> PyTree:
        count = self.length if count is None else count
        leaves, structure = self.sweep.outlines[name]
        return structure.unflatten([self._leaf(x, count) for x in leaves])

    def _leaf(self, leaf: Leaf, count: int) -> LazyArray:
        return self._lazy(leaf, (count,), slice(count))

    def _row(self, name: str, step: int) -> PyTree:
        leaves, structure = self.sweep.outlines[name]
        return structure.unflatten([self._lazy(x, (), step) for x in leaves])

    def _lazy(self, leaf: Leaf, leading: tuple[int, ...], steps: int | slice) -> LazyArray:
        array = (*leading, *leaf.host_shape), leaf.host_dtype, partial(self._rows, leaf)
        if self.length * leaf.raw_bytes <= _LARGEST_EPISODE:
            return _BlockArray(*array, partial(self._cut, leaf, steps))
        if leading:
            return LazyArray(*array)
        return _BlockArray(*array, lambda: self._rows(leaf, np.array([steps]))[0, ...])

    def _cut(self, leaf: Leaf, steps: int | slice) -> HostArray:
        """Reads a leaf at one step, or at the first few. The step `length` is the final state."""
        at, apart = self.at, self._snapshot.schema.has_final_obs
        if apart and steps == self.length:
            return self.sweep.blocks(leaf, final=True).rows(at, at + 1)[0, ...]
        rows = self.sweep.blocks(leaf).rows(at, at + 1)
        if isinstance(steps, slice) and steps.stop > len(rows):
            return np.concatenate([rows, self.sweep.blocks(leaf, final=True).rows(at, at + 1)])
        return rows[steps, ...]
