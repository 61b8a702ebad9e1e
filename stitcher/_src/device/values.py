"""Stored rows as the leaves of a user's tree, with the derived leaves beside them."""

from collections.abc import Container, Sequence

import jax
import numpy as np

from stitcher._src.base.arrays import Array, HostArray, PyTree
from stitcher._src.device.narrowing import narrow
from stitcher._src.device.placement import own_programs
from stitcher._src.index.locations import Locations, read_leaf
from stitcher._src.index.schema import DerivedLeaf, Field, Leaf
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.packing.derived import Derived
from stitcher._src.packing.packed import Packed, Value
from stitcher_storage import floor_pow2

# Each new number of rows recompiles the user's function, so only two block sizes are used.
_FEW_ROWS, _MOST_ROWS, _BLOCK_BYTES = 8, 2**12, 2**24


def to_tree(
    field: Field,
    arrays: Sequence[Array | None],
    wanted: Container[str],
    present: Array | None,
    known: Array,
) -> PyTree:
    """Builds a field's tree from stored rows, without unpacking or computing any leaf.

    Args:
        arrays: The stored rows of each leaf. A `None` stays `None`.
        wanted: The names of the derived leaves to give. The others are `None`.
        present: The rows outside this mask are zero bytes, and must unpack to zeros.
        known: The rows of a derived leaf outside this mask are zeros.
    """

    def derive(leaf: DerivedLeaf, sources: list[Value]) -> Derived | None:
        return Derived(sources, known, leaf.checked_recipe()) if leaf.name in wanted else None

    pairs = zip(field.leaves, arrays, strict=True)
    return field.build_all([x if x is None else to_value(y, x, present) for y, x in pairs], derive)


def to_value(leaf: Leaf, rows: Array, present: Array | None = None) -> Value:
    """Stored rows as a leaf of a batch. Those outside the mask `present` are zero bytes."""
    if leaf.packing:
        present = None if present is None or leaf.zero_bytes_are_zeros else present
        return Packed(rows, None, None, leaf.packing, leaf.host_shape, leaf.host_dtype, present)
    if leaf.key_impl:
        keys: jax.Array = jax.random.wrap_key_data(jax.device_put(rows), impl=leaf.key_impl)
        return keys
    if leaf.stored_dtype == leaf.host_dtype:  # A 64-bit leaf may have been narrowed by now.
        return rows
    values = rows.view(leaf.host_dtype)
    # Each int4 is stored in a byte of its own, in which JAX sees two.
    return values if values.shape == rows.shape else values[..., :: values.size // rows.size]


def read_any_leaf(snapshot: Snapshot, leaf: Leaf, at: Locations) -> HostArray:
    """`read_leaf`, but a derived leaf is computed on the device, and given as if it were stored."""
    if not isinstance(leaf, DerivedLeaf):
        return read_leaf(snapshot, leaf, at)
    recipe, leaves = leaf.checked_recipe(), snapshot.schema.fields[leaf.field].leaves
    sources, count = [leaves[i] for i in recipe.used], len(at.time)
    size = floor_pow2(min(_BLOCK_BYTES // sum(x.raw_bytes for x in (leaf, *sources)), _MOST_ROWS))
    size = min(size, _FEW_ROWS) if count <= 4 * _FEW_ROWS else size
    result = np.empty((count, *leaf.shape), leaf.host_dtype)
    for start in range(0, count, size):
        rows = np.minimum(np.arange(start, start + size), count - 1)
        block = Locations._make(x[rows] for x in at)
        with own_programs():
            values = [narrow(_to_source(snapshot, x, block), x.label) for x in sources]
            computed = Derived(values, np.ones(size, bool), recipe).unpack()
            result[start : start + size] = np.asarray(computed)[: count - start]
    return result.view(leaf.stored_dtype)


def _to_source(snapshot: Snapshot, leaf: Leaf, at: Locations) -> Value:
    rows = read_leaf(snapshot, leaf, at)
    if rows.shape[1:] != leaf.stored_shape:  # Rows with overflow: each width would recompile.
        return leaf.to_numpy(rows)
    return to_value(leaf, rows)
