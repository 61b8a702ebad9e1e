"""Reversible maps from a row's columns to fewer bytes, built from small parts.

A row is flattened, and each part takes its columns in order:

    tile = Concat(OneHot(17), Bits(4))
    packing = Concat(Repeat(63, tile), Raw(22))

Every part but `Uint8` restores its input bit for bit. A value that does not fit is refused,
unless the whole packing is inside `Patched`.
"""

from stitcher._src.packing.numbers import Grid, Integers
from stitcher._src.packing.parts import Bits, Concat, OneHot, Packing, Raw, Repeat, Uint8
from stitcher._src.packing.parts import from_json as from_json
from stitcher._src.packing.patched import Patched
from stitcher._src.packing.reorder import Reorder
from stitcher._src.packing.sparse import Sparse

__all__ = [
    "Bits",
    "Concat",
    "Grid",
    "Integers",
    "OneHot",
    "Packing",
    "Patched",
    "Raw",
    "Reorder",
    "Repeat",
    "Sparse",
    "Uint8",
]
