"""A sum tree: it sets a weight, or finds a position in the running total, in logarithmic time."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stitcher._src.base.arrays import Floats, Ints

_FAN = 32  # NumPy's cost is in its calls, so the tree is wide and shallow.


class SumTree:
    """Weights, under levels of sums of `_FAN` children each, up to one total."""

    def __init__(self, size: int, first: ArrayLike = ()) -> None:
        self.weights = np.zeros(-(-size // _FAN) * _FAN, np.float32)
        self.weights[: np.size(first)] = first
        self._levels: list[NDArray[np.floating]] = [self.weights]
        while len(self._levels[-1]) > 1:
            sums = self._levels[-1].reshape(-1, _FAN).sum(axis=1, dtype=np.float64)
            self._levels.append(np.pad(sums, (0, -len(sums) % _FAN * (len(sums) > 1))))

    @property
    def total(self) -> float:
        return float(self._levels[-1][0])

    def set(self, at: Ints, weights: ArrayLike) -> None:
        """Sets weights. Sums are made afresh from their parts, so that no error builds up."""
        self.weights[at] = weights
        at = np.sort(at)
        for below, level in zip(self._levels, self._levels[1:], strict=False):
            at = at // _FAN
            at = at[np.diff(at, prepend=-1) != 0]
            level[at] = below.reshape(-1, _FAN)[at].sum(axis=1, dtype=np.float64)

    def total_from(self, first: int) -> float:
        """The sum of the weights from `first` on."""
        if first >= len(self.weights):
            return 0.0
        return float(self._edge(first)[-1][1].sum()) if first else self.total

    def find(self, positions: Floats, first: int = 0) -> Ints:
        """The index at each position from 0 to `total_from(first)`. Its weight is never 0."""
        node, each = np.zeros(len(positions), np.int64), np.arange(len(positions))
        sums, edge = np.zeros((len(positions), _FAN + 1)), self._edge(first) if first else []
        for level in self._levels[-2::-1]:
            children = level.reshape(-1, _FAN)[node]
            if edge:
                cut, kept = edge.pop()
                children[node == cut] = kept
            np.cumsum(children, axis=1, dtype=np.float64, out=sums[:, 1:])
            positions = np.minimum(positions, np.nextafter(sums[:, -1], 0))
            child = (sums > positions[:, None]).argmax(axis=1) - 1
            node, positions = node * _FAN + child, positions - sums[each, child]
        return node

    def _edge(self, first: int) -> list[tuple[int, Floats]]:
        """The nodes above `first`, bottom up, each with its children's sums from `first` on.

        Subtracting the earlier weights from the total would lose small weights beside large ones.
        """
        edge: list[tuple[int, Floats]] = []
        for level in self._levels[:-1]:
            first, child = divmod(first, _FAN)
            children = level.reshape(-1, _FAN)[first].astype(np.float64)
            children[:child] = 0
            if edge:
                children[child] = edge[-1][1].sum()
            edge.append((first, children))
        return edge
