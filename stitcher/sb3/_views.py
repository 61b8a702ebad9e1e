"""`ReplayBuffer.observations`: an array in SB3's shape whose rows are decoded when indexed."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from stitcher._src.base.arrays import DType, HostArray, Ints

READ_ONLY = (
    "This buffer's observations are compressed, and cannot be assigned to. Store transitions with "
    "add or extend."
)


class ObservationView:
    """A read-only `[buffer_size, n_envs, ...]`. `np.asarray` decodes all of it."""

    def __init__(
        self, shape: tuple[int, ...], dtype: DType, read: Callable[[Ints, Ints], HostArray]
    ) -> None:
        self.shape, self.dtype, self._read = shape, dtype, read
        self.ndim, self.size = len(shape), math.prod(shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[HostArray]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        index = index if isinstance(index, tuple) else (index,)
        lead, rest = _split(index)
        if all(map(_is_all, rest)):  # Whole observations need no index for each value.
            steps, lanes = (np.asarray(x[lead]) for x in _positions(self.shape[:2]))
            rows = self._read(steps.ravel(), lanes.ravel())
            result = rows.reshape(steps.shape + self.shape[2:])
        else:
            steps, lanes, *inner = (np.asarray(x[index]) for x in _positions(self.shape))
            cells, which = np.unique(steps * self.shape[1] + lanes, return_inverse=True)
            rows = self._read(*np.divmod(cells, self.shape[1]))
            result = np.asarray(rows[(which.reshape(steps.shape), *inner)])
        # Where NumPy would return a view, a write would be silently lost, so forbid it.
        result.flags.writeable = any(map(np.ndim, index))
        return result if result.ndim else result[()]

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError(READ_ONLY)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        array = np.asarray(self[:], dtype)
        return array.copy() if copy else array

    def __eq__(self, other: object) -> Any:
        return self[:] == other

    def __ne__(self, other: object) -> Any:
        return self[:] != other

    def __repr__(self) -> str:
        return f"<compressed observations {self.shape} of {self.dtype}: index them to decode>"


def _positions(shape: tuple[int, ...]) -> list[Ints]:
    """For each axis, every element's position on it. They are views that take little memory."""
    return [np.broadcast_to(x, shape) for x in np.indices(shape, sparse=True)]


def _split(index: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The first parts of an index, which apply to the steps and the lanes alone, and the rest."""
    axes = 0
    for i, part in enumerate(index):
        axes += np.ndim(part) if np.asarray(part).dtype == bool else 1
        if axes > 2 or part is None or part is Ellipsis:
            return index[:i], index[i:]
    return index, ()


def _is_all(part: Any) -> bool:
    return part is Ellipsis or (isinstance(part, slice) and part == slice(None))
