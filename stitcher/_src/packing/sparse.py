"""`Sparse`: stores a row of zeros with a few ones as the gaps between the ones."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from stitcher._src.base.arrays import Array, DType, namespace
from stitcher._src.base.bits import from_bytes, to_bytes, to_words
from stitcher._src.base.checks import check_int
from stitcher._src.packing import positions
from stitcher._src.packing.parts import _Lookup, _merge, _Simple, _widen, register


@register
@dataclass(frozen=True)
class Sparse(_Simple):
    """Columns that are each 0 or 1, of which few are 1, as the gaps between the ones.

    Args:
        width: The number of columns. `None` is the whole row.
        ones: The most ones that a row may have.
    """

    _: KW_ONLY
    ones: int

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "ones", check_int("ones", self.ones, 1))

    def nbytes(self, width: int, dtype: DType) -> int:
        return min(self.ones, width) * np.min_scalar_type(width).itemsize

    def encode(self, words: Array, dtype: DType) -> Array:
        xp, width = namespace(words), words.shape[-1]
        at = positions.find(words == to_words(np.ones(1, dtype))[0], min(self.ones, width))
        gaps = xp.maximum(xp.diff(at, axis=-1, prepend=xp.zeros_like(at[..., :1])), 0)
        return _merge(to_bytes(gaps.astype(np.min_scalar_type(width))[..., None]).swapaxes(-1, -2))

    def _cells(self, data: Array, width: int, dtype: DType) -> Array:
        """The columns as bits, 32 to a cell, which is far less to write than a cell for each."""
        xp, gap, lead = namespace(data), np.min_scalar_type(width), data.shape[:-1]
        planes = data.reshape(*lead, gap.itemsize, min(self.ones, width))
        gaps = from_bytes(planes.swapaxes(-1, -2), gap)[..., 0].astype(np.int32)
        at = xp.where(gaps > 0, xp.cumsum(gaps, axis=-1, dtype=np.int32), 0)
        return _widen(positions.to_bits(at, width), dtype)

    def _plan(self, width: int) -> _Lookup:
        cell, bit = np.divmod(np.arange(width), positions.BLOCK)
        return _Lookup.of(cell, 1 << bit, 1 << bit)
