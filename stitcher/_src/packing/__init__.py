"""Fewer bytes for a row, before it leaves the device."""

# Importing a part registers it, so that `parts.from_json` knows all that a store may name.
from stitcher._src.packing import numbers, parts, patched, reorder, sparse

__all__ = ["numbers", "parts", "patched", "reorder", "sparse"]
