"""One episode. Nothing is decoded until it is asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from stitcher._src.base.arrays import Floats, HostArray, Ints, PyTree
from stitcher._src.base.segment import Segment
from stitcher._src.base.units import format_bytes
from stitcher._src.device.values import read_any_leaf
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.locations import locate
from stitcher._src.index.names import REMAPS
from stitcher._src.index.remaps import read_remaps
from stitcher._src.index.schema import DerivedLeaf, Leaf, Schema
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.inspect import html
from stitcher._src.inspect.lazy import LazyArray, select_rows
from stitcher._src.relabel.relabeler import has_one_reward

_MOST_PARTS = 64  # A reward with more parts gets no separate return for each.


@dataclass(frozen=True, eq=False)
class Episode:
    """An episode. Its trees have `LazyArray` leaves of `length` rows, unpacked.

    A derived leaf is computed when it is read. Without its function, reading it raises.

    Two episodes are equal if they have the same `id` in the same store, unless the store was
    resumed in between: a rollback gives old ids to new episodes.

    Attributes:
        id: Its number, in the order in which episodes ended. It never changes once it has ended.
        lane: The environment that it ran in.
        start: The time of its first row that is held, in steps of its lane.
        length: The number of rows held.
        evicted: The number of rows evicted from its start, here or in the store it was copied from.
        terminated: Whether it reached a terminal state.
        truncated: Whether it was cut off instead.
        store: In a collection, the name of its store's folder.
    """

    id: int
    lane: int
    start: int
    length: int
    evicted: int
    terminated: bool
    truncated: bool
    _snapshot: Snapshot = field(repr=False)
    _range: Any = field(repr=False)  # An `EpisodeRanges` of plain integers.
    store: str | None = field(default=None, repr=False)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Episode):
            return NotImplemented
        if self.running or other.running:
            return (self._snapshot.writer, self._range) == (other._snapshot.writer, other._range)
        return (self._snapshot.writer, self.id) == (other._snapshot.writer, other.id)

    def __hash__(self) -> int:
        return hash((self._snapshot.writer, self.lane, self._range.stop))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Segment:
        """Returns one row with NumPy leaves or, for a slice or an array, rows with lazy leaves.

        The segment has no lane axis, and no `final_obs`.
        """
        rows = np.arange(self.length)[index]
        if rows.ndim > 1:
            raise IndexError("An episode takes an integer, a slice, or an array of one axis.")
        fields = self._snapshot.schema.fields
        if rows.ndim:
            trees = {name: self._tree(name) for name in fields}
            trees = jax.tree.map(lambda x: select_rows(x, rows), trees)
        else:
            trees = {name: self._row(name, int(rows)) for name in fields}
        last = rows == self.length - 1
        return Segment(terminated=last & self.terminated, truncated=last & self.truncated, **trees)

    @property
    def running(self) -> bool:
        """Whether it has not ended. `Episodes.running` shows such episodes as truncated."""
        return self.id >= self._snapshot.episode_ids.stop

    @property
    def obs(self) -> PyTree:
        """`[length, ...]`: s_t."""
        return self._tree("obs")

    @property
    def states(self) -> PyTree:
        """`[length + 1, ...]`: `obs` and then `final_obs`. Where that is not known, just `obs`."""
        return self._tree("obs", state_count(self))

    @property
    def action(self) -> PyTree:
        """`[length, ...]`: a_t."""
        return self._tree("action")

    @property
    def reward(self) -> PyTree:
        """`[length]`, or with the tree and shapes that it was added in: the reward for a_t."""
        return self._tree("reward")

    @property
    def goal(self) -> PyTree:
        """`[length, ...]`: the goal that the agent had at s_t, or `None`."""
        return self._tree("goal")

    @property
    def extras(self) -> PyTree:
        """`[length, ...]`: each row's extras, or `None`."""
        return self._tree("extras")

    @cached_property
    def final_obs(self) -> PyTree:
        """The state after the last row, with NumPy leaves, or `None` if it is not known."""
        if not self._range.has_final:
            return None
        final = self._row("obs", self.length)
        return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, np.generic) else x, final)

    @property
    def remaps(self) -> LazyArray | None:
        """`[length, k]`: each row's goals, as indices into `obs`, where `length` is `final_obs`.

        An entry is -1 if its state is evicted, or its row cannot be relabeled. For a goal set, it
        is the first later state that holds the goal, or -1 if none does. Strategies that store no
        goals give `None`, and so does a running episode.
        """

        def states(rows: Ints, remaps: HostArray) -> HostArray:
            goals = rows[:, None] + remaps["offset"]
            known = (goals >= 0) & (rows[:, None] < self.length - 1 + self._range.has_final)
            if self._has_goal_ids:
                known &= remaps["offset"] != 0
            return np.where(known, goals, -1)

        return self._remaps(states)

    @property
    def remap_ids(self) -> LazyArray | None:
        """`[length, k]`: the ids of a `GoalSet`'s goals, or -1 for a row with none ahead.

        Other kinds of relabeling give `None`.
        """
        return self._remaps(lambda rows, remaps: remaps["id"]) if self._has_goal_ids else None

    @property
    def _has_goal_ids(self) -> bool:
        dtype = self._snapshot.remap_dtype
        return dtype is not None and "id" in (dtype.names or ())

    def _repr_html_(self) -> str:
        parts = part_names(self._snapshot.schema)
        facts = {
            "steps": f"{self.length:,}, from time {self.start:,} of lane {self.lane}"
            + (f", after {self.evicted:,} evicted" if self.evicted else ""),
            "return": return_text(self, 6),
            **{name: f"{x:.6g}" for name, x in zip(parts, part_returns(self), strict=False)},
            "ending": ending(self)
            + (", with" if self._range.has_final else ", without")
            + " a final observation",
        }
        rows = [
            (
                x.label,
                str((self.length, *x.shape)),
                x.dtype,
                format_bytes(self.length * x.raw_bytes),
            )
            for x in (*self._snapshot.schema.leaves, *self._snapshot.schema.derived)
        ]
        return html.card(f"Episode {self.id}", facts, ("leaf", "shape", "dtype", "raw"), rows, 3)

    def _remaps(self, decode: Callable[[Ints, HostArray], HostArray]) -> LazyArray | None:
        if REMAPS not in self._snapshot.arrays or self.running:
            return None
        array, first = self._snapshot.arrays[REMAPS], self._range.remap_stop - self.length
        return LazyArray(
            (self.length, array.layout.row_shape[0]),
            np.dtype(np.int64),
            lambda rows: np.asarray(
                decode(rows, read_remaps(self._snapshot, first + rows)), np.int64
            ),
        )

    def _tree(self, name: str, count: int | None = None) -> PyTree:
        lazy = partial(self._leaf, count=self.length if count is None else count)
        return jax.tree.map(lazy, self._snapshot.schema.fields[name].outline())

    def _leaf(self, leaf: Leaf, count: int) -> LazyArray:
        return LazyArray((count, *leaf.host_shape), leaf.host_dtype, partial(self._rows, leaf))

    def _row(self, name: str, step: int) -> PyTree:
        """Reads a field at one step. A derived leaf with no function raises only when used."""

        def read(leaf: Leaf) -> HostArray | LazyArray:
            if isinstance(leaf, DerivedLeaf) and leaf.recipe is None:
                return LazyArray(leaf.shape or (1,), leaf.host_dtype, partial(self._rows, leaf))
            row: HostArray = self._rows(leaf, np.array([step]))[0]
            return row

        return jax.tree.map(read, self._snapshot.schema.fields[name].outline())

    def _rows(self, leaf: Leaf, rows: Ints) -> HostArray:
        """Reads a leaf at these steps. The step `length` means the final observation."""
        episode = self._range._replace(lane=np.full_like(rows, self.lane))
        at = locate(self._snapshot, episode, self.start + rows)
        return leaf.to_numpy(read_any_leaf(self._snapshot, leaf, at))


def total_reward(episode: Episode) -> float:
    """Returns the episode's return, summed over all parts of the reward."""
    return float(sum(part_returns(episode).tolist()))


def return_text(episode: Episode, digits: int) -> str:
    """Formats the episode's return or, while it is running, its return so far."""
    total = sum(part_returns(episode, so_far=True).tolist())
    return f"{total:.{digits}g}" + " so far" * (episode.running and not episode.evicted)


def part_returns(episode: Episode, *, so_far: bool = False) -> Floats:
    """The return in each part of a reward, or NaN unless all of the episode is held."""
    leaves = (np.asarray(x).real.astype(np.float64) for x in jax.tree.leaves(episode.reward))
    with np.errstate(invalid="ignore", over="ignore"):
        sums = np.concatenate([x.sum(axis=0).ravel() for x in leaves])
    is_partial = episode.evicted or (episode.running and not so_far)
    return np.full_like(sums, np.nan) if is_partial else sums


def part_names(schema: Schema) -> tuple[str, ...]:
    """Returns the column names for `part_returns`: none for a scalar or a very large reward."""
    leaves = schema.reward.leaves
    if has_one_reward(schema) or sum(math.prod(leaf.shape) for leaf in leaves) > _MOST_PARTS:
        return ()
    return tuple(
        "return" + leaf.name.removeprefix("reward") + (str(list(index)) if index else "")
        for leaf in leaves
        for index in np.ndindex(leaf.shape)
    )


def ending(episode: Episode) -> str:
    return "terminated" if episode.terminated else "running" if episode.running else "truncated"


def state_count(episode: Episode) -> int:
    """The states that are known: one for each row, and the final one if there is one."""
    return episode.length + bool(episode._range.has_final)  # noqa: SLF001


def make_episode(
    snapshot: Snapshot,
    id: int,
    episodes: EpisodeRanges,
    position: int,
    store: str | None = None,
    kind: Callable[..., Episode] = Episode,
) -> Episode:
    """The episode with this id, which is at `position` in `episodes`."""
    own: Any = EpisodeRanges._make(column.item(position) for column in episodes)
    start, ended = max(own.start, int(snapshot.oldest(own.lane))), bool(own.terminated)
    length, evicted = own.stop - start, start - own.start + snapshot.lost_heads.get(id, 0)
    return kind(id, own.lane, start, length, evicted, ended, not ended, snapshot, own, store)
