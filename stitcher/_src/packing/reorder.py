"""`Reorder`: brings scattered columns together, so that one part can take them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from stitcher._src.base.arrays import Array, DType, Ints
from stitcher._src.base.checks import check_int
from stitcher._src.packing.columns import take_columns
from stitcher._src.packing.parts import Packing, _Lookup, _Nested, _stated_width, register

_MAX_MOVED = 2**24  # A description also comes from files, and checking it takes memory.


@register
@dataclass(frozen=True, init=False)
class Reorder(_Nested):
    """Moves some columns to the front of the row, and then packs it.

    `Reorder([3, range(10, 20)], Concat(Raw(11), Bits(89)))` keeps those 11 columns raw.

    Args:
        first: The columns to move, as numbers and rising ranges. The others follow, in order.
        part: The packing of the row in that order. It must state its width.
    """

    first: tuple[int | range, ...]
    part: Packing

    def __init__(self, first: Iterable[int | range], part: Packing) -> None:
        width = _stated_width(part)
        entries = tuple(_checked(x, width) for x in ([first] if type(first) is range else first))
        object.__setattr__(self, "first", entries)
        object.__setattr__(self, "part", part)
        object.__setattr__(self, "width", width)
        count = sum(len(x) if isinstance(x, range) else 1 for x in entries)
        if not 0 < count <= _MAX_MOVED or len(np.unique(self._moved())) < count:
            raise ValueError(f"Reorder moves 1 to {_MAX_MOVED:,} columns, and each of them once.")

    def nbytes(self, width: int, dtype: DType) -> int:
        return self.part.nbytes(width, dtype)

    def encode(self, words: Array, dtype: DType) -> Array:
        return self.part.encode(take_columns(words, self._order()), dtype)

    def misfits(self, words: Array, restored: Array, dtype: DType) -> Array:
        if self.lossless:
            return super().misfits(words, restored, dtype)
        order = self._order()
        misfits = self.part.misfits(
            take_columns(words, order), take_columns(restored, order), dtype
        )
        return take_columns(misfits, np.argsort(order))

    def _cells(self, data: Array, width: int, dtype: DType) -> Array:
        return self.part._cells(data, width, dtype)

    def _plan(self, width: int) -> _Lookup:
        places = np.argsort(self._order(), kind="stable")
        return _Lookup(*(x[places] for x in self.part._plan(width)))

    def _moved(self) -> Ints:
        runs = [
            np.arange(x.start, x.stop, x.step) if isinstance(x, range) else [x] for x in self.first
        ]
        return np.concatenate(runs)

    def _order(self) -> Ints:
        moved = self._moved()
        return np.concatenate([moved, np.delete(np.arange(_stated_width(self.part)), moved)])


def _checked(entry: int | range, width: int) -> int | range:
    if not isinstance(entry, range):
        return check_int("A column of Reorder", entry, 0, width - 1)
    if not entry or not 0 < entry.step <= width or entry[0] < 0 or entry[-1] >= width:
        raise ValueError(f"Reorder needs rising ranges within its {width} columns, not {entry}.")
    return entry
