"""Chooses a leaf's packing from some of its rows."""

from stitcher._src.base.arrays import HostArray
from stitcher._src.packing.parts import Bits
from stitcher._src.packing.patched import Patched


def plan(rows: HostArray, chunk_steps: int | None = None) -> Patched | None:
    """The packing for a leaf whose first rows are these `[T, B, ...]`, or `None` if none pays."""
    binary = rows.dtype.kind != "c" and ((rows == 0) | (rows == 1)).mean() > 0.9
    return Patched(Bits(), 4) if binary and rows[0, 0].size >= 32 else None
