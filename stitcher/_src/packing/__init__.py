"""Packings, which store a row in fewer bytes and are applied before it leaves the device."""

# Importing a part registers it, so that `parts.from_json` knows every part that a store may name.
from stitcher._src.packing import numbers, parts, patched, reorder, sparse

__all__ = ["numbers", "parts", "patched", "reorder", "sparse"]
