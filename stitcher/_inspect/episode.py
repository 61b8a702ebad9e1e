"""One finished episode. Nothing is decoded until it is asked for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from stitcher._cutting import Ints
from stitcher._inspect import html as _html
from stitcher._inspect.lazy import LazyArray
from stitcher._inspect.summary import size
from stitcher._relabeling import ids_of, offsets_of
from stitcher._schema import Leaf
from stitcher._view import REMAPS, View, final_array, steps_array
from stitcher.segment import PyTree, Segment


@dataclass(frozen=True, eq=False)
class Episode:
    """A finished episode. Its trees have `LazyArray` leaves of `length` rows, unpacked.

    Two are equal if they have the same `id` in the same store, and it was not resumed between the
    times at which they were taken: a rollback gives old ids to new episodes.

    Attributes:
        id: Its number, in the order in which episodes ended. It never changes.
        lane: The environment that it ran in.
        start: The time of its first row that is held, in steps of its lane.
        length: The rows held.
        evicted: The rows lost from its head.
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
    _view: View = field(repr=False)
    _span: Any = field(repr=False)  # A `Spans` of plain integers.
    store: str | None = field(default=None, repr=False)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Episode):
            return NotImplemented
        return (self._view.writer, self.id) == (other._view.writer, other.id)

    def __hash__(self) -> int:
        return hash((self._view.writer, self.id))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Segment:
        """One row with NumPy leaves or, for a slice or an array, rows with lazy ones.

        The segment has no lane axis, and no `final_obs`.
        """
        rows = np.arange(self.length)[index]
        if rows.ndim > 1:
            raise IndexError("An episode takes an integer, a slice, or an array of one axis.")
        trees = {name: self._tree(name) for name in self._view.schema.fields}
        trees = jax.tree.map(lambda x: x._select(rows) if rows.ndim else x[rows], trees)
        last = rows == self.length - 1
        return Segment(terminated=last & self.terminated, truncated=last & self.truncated, **trees)

    @property
    def obs(self) -> PyTree:
        return self._tree("obs")

    @property
    def action(self) -> PyTree:
        return self._tree("action")

    @property
    def reward(self) -> PyTree:
        return self._tree("reward")

    @property
    def goal(self) -> PyTree:
        return self._tree("goal")

    @property
    def extras(self) -> PyTree:
        return self._tree("extras")

    @cached_property
    def final_obs(self) -> PyTree:
        """The state after the last row, with NumPy leaves, or `None` if it is not known."""
        if not self._span.has_final:
            return None
        obs = self._view.schema.fields["obs"]
        return obs.build([self._final(leaf)[0, ...] for leaf in obs.leaves])

    @property
    def remaps(self) -> LazyArray | None:
        """`[length, k]`: each row's goals, as indices into `obs`, where `length` is `final_obs`.

        An entry is -1 if its state is evicted, or its row cannot be relabeled. For a goal set, it
        is the first later state that holds the goal, or -1 if none does. Strategies that store no
        goals give `None`.
        """

        def states(rows: Ints, stored: NDArray[Any]) -> NDArray[Any]:
            offsets = offsets_of(stored)
            goals = rows[:, None] + offsets
            known = (goals >= 0) & (rows[:, None] < self.length - 1 + self._span.has_final)
            if ids_of(stored) is not None:
                known &= offsets != 0
            return np.where(known, goals, -1)

        return self._remaps(states)

    @property
    def remap_ids(self) -> LazyArray | None:
        """`[length, k]`: the ids of a `GoalSet`'s goals, or -1 for a row with none ahead.

        Other kinds of relabeling give `None`.
        """
        array = self._view.arrays.get(REMAPS)
        if array is None or ids_of(array.tail) is None:
            return None
        return self._remaps(lambda rows, stored: ids_of(stored))

    @property
    def _return(self) -> float:
        return float(sum(np.asarray(self.reward).real.astype(float).tolist()))

    def _repr_html_(self) -> str:
        facts = {
            "steps": f"{self.length:,}, from time {self.start:,} of lane {self.lane}"
            + (f", after {self.evicted:,} evicted" if self.evicted else ""),
            "return": f"{self._return:.6g}",
            "ending": ("terminated" if self.terminated else "truncated")
            + (", with" if self._span.has_final else ", without")
            + " a final observation",
        }
        rows = [
            (x.label, str((self.length, *x.shape)), x.dtype, size(self.length * x.raw_bytes))
            for x in self._view.schema.leaves
        ]
        return _html.card(f"Episode {self.id}", facts, ("leaf", "shape", "dtype", "raw"), rows, 3)

    def _remaps(self, decode: Callable[[Ints, NDArray[Any]], Any]) -> LazyArray | None:
        if REMAPS not in self._view.arrays:
            return None
        array, first = self._view.arrays[REMAPS], self._span.remap_stop - self.length
        return LazyArray(
            (self.length, array.layout.row_shape[0]),
            np.dtype(np.int64),
            lambda rows: np.asarray(decode(rows, array.read(first + rows)), np.int64),
        )

    def _tree(self, name: str) -> PyTree:
        tree = self._view.schema.fields[name]
        return tree.build(
            [
                LazyArray((self.length, *leaf.host[0]), leaf.host[1], partial(self._rows, leaf))
                for leaf in tree.leaves
            ]
        )

    def _rows(self, leaf: Leaf, rows: Ints) -> NDArray[Any]:
        array = self._view.arrays[steps_array(leaf)]
        return leaf.to_numpy(array.read(self.start + rows, np.full_like(rows, self.lane)))

    def _final(self, leaf: Leaf) -> NDArray[Any]:
        if not self._view.schema.has_final_obs:
            return self._rows(leaf, np.array([self.length]))
        array = self._view.arrays[final_array(leaf)]
        return leaf.to_numpy(array.read(np.array([self._span.final_stop - 1])))
