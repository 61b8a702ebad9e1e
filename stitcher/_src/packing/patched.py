"""`Patched`: a packing, and beside it the values that do not fit."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from stitcher._src.base.arrays import Array, DType, HostArray, Ints, namespace
from stitcher._src.base.bits import from_bytes, from_words, to_bytes, to_words, word_dtype
from stitcher._src.base.checks import check_int
from stitcher._src.packing import positions
from stitcher._src.packing.parts import Packing, _Nested, register

LINK_BYTES = 12  # They begin a row, and are zeros outside a store. See `index/patches.py`.


@register
@dataclass(frozen=True)
class Patched(_Nested):
    """A packing that accepts every value. One that does not fit is kept exactly, as an *outlier*.

    An outlier is stored as its column and value, in one of the row's slots. The store keeps any
    further outliers in a separate list, which is slower. `Patched` must be the outermost part.

    Args:
        packing: The packing for the values that fit.
        slots: How many outliers a row has room for. Empty slots compress to almost nothing.
    """

    packing: Packing
    slots: int

    def __post_init__(self) -> None:
        if not isinstance(self.packing, Packing) or isinstance(self.packing, Patched):
            raise ValueError(f"Patched takes one packing, such as Bits(), not {self.packing!r}.")
        object.__setattr__(self, "slots", check_int("slots", self.slots, 1))
        object.__setattr__(self, "width", self.packing.width)

    def nbytes(self, width: int, dtype: DType) -> int:
        return self._first_slot(width, dtype) + min(self.slots, width) * slot_bytes(width, dtype)

    def encode(self, words: Array, dtype: DType) -> Array:
        return self.pack(words, dtype)[0]

    def pack(self, words: Array, dtype: DType) -> tuple[Array, Array]:
        """Like `Packing.pack`, but the column reported is the first outlier left without a slot."""
        return _with_slots(words, *self._try(words, dtype), self.slots)

    def decode(self, data: Array, width: int, dtype: DType) -> Array:
        first, size = self._first_slot(width, dtype), slot_bytes(width, dtype)
        words = self.packing.decode(data[..., LINK_BYTES:first], width, dtype)
        slots = data[..., first:].reshape(*data.shape[:-1], (data.shape[-1] - first) // size, size)
        at = from_bytes(slots[..., : -dtype.itemsize], np.min_scalar_type(width))
        values = from_bytes(slots[..., -dtype.itemsize :], word_dtype(dtype))
        if dtype != np.float32:
            return positions.put(words, at[..., 0], values[..., 0])
        # Scatter as floats. As words, XLA would copy each row into floats: 1.5 times the time.
        floats = from_words(words, dtype), at[..., 0], from_words(values[..., 0], dtype)
        return to_words(positions.put(*floats))

    def _cells(self, data: Array, width: int, dtype: DType) -> NoReturn:
        raise TypeError("Patched must be the outermost part.")

    def _first_slot(self, width: int, dtype: DType) -> int:
        """The byte at which the slots begin. They go on to the end of the row, however long."""
        return LINK_BYTES + self.packing.nbytes(width, dtype)

    def _try(self, words: Array, dtype: DType) -> tuple[Array, Array]:
        """The bytes of the inner packing, and the mask `[..., width]` of the outliers."""
        data = self.packing.encode(words, dtype)
        restored = self.packing.decode(data, words.shape[-1], dtype)
        return data, self.packing.misfits(words, restored, dtype)


def encode_whole(packing: Patched, words: HostArray, dtype: DType) -> HostArray:
    """`encode` for rows `[N, width]`, with more slots if they need them."""
    data, misfits = packing._try(words, dtype)
    slots = max(int(np.count_nonzero(misfits, axis=-1).max()), packing.slots)
    return np.asarray(_with_slots(words, data, misfits, slots)[0])


def count_outliers(packing: Patched, data: HostArray, width: int, dtype: DType) -> Ints:
    """Returns `[...]`: the number of outliers in each row of `data` `[..., nbytes]`."""
    first, size = packing._first_slot(width, dtype), slot_bytes(width, dtype)
    used = data[..., first::size] != 0
    for byte in range(1, size - dtype.itemsize):
        used |= data[..., first + byte :: size] != 0
    counts: Ints = used.sum(axis=-1, dtype=np.int64)
    return counts


def slot_bytes(width: int, dtype: DType) -> int:
    """Returns the size of one slot: a position and a value."""
    return np.min_scalar_type(width).itemsize + dtype.itemsize


def _with_slots(words: Array, data: Array, misfits: Array, count: int) -> tuple[Array, Array]:
    """Returns complete rows, and the position of each row's first outlier left without a slot."""
    xp, width = namespace(words), words.shape[-1]
    found = positions.find(misfits, min(count, width) + 1)
    at = found[..., :-1]
    values = xp.where(at > 0, xp.take_along_axis(words, xp.maximum(at - 1, 0), axis=-1), 0)
    pairs = at.astype(np.min_scalar_type(width)), values.astype(words.dtype)
    slots = xp.concatenate([to_bytes(x[..., None]) for x in pairs], axis=-1)
    slots = slots.reshape(*at.shape[:-1], at.shape[-1] * slots.shape[-1])
    link = xp.zeros_like(data, shape=(*data.shape[:-1], LINK_BYTES))
    return xp.concatenate([link, data, slots], axis=-1), found[..., -1]
