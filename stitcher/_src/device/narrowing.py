"""Narrows 64-bit values for JAX, which with x64 off would silently wrap large integers."""

import jax
import numpy as np

from stitcher._src.base.arrays import KeyPath, PyTree
from stitcher._src.base.dtypes import fits_device
from stitcher._src.packing.packed import Value, is_packed


def is_wide(x: object) -> bool:
    """Whether this is an array, packed or not, of a dtype that JAX would narrow."""
    dtype = getattr(x, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.itemsize >= 8 and not fits_device(dtype)


def narrow(tree: PyTree, name: str = "") -> PyTree:
    """The tree in the dtypes that JAX would give it. Floats are rounded, and integers never change.

    Args:
        name: What an error calls the tree.

    Raises:
        ValueError: An integer does not fit.
    """

    def narrow_leaf(path: KeyPath, x: Value) -> Value:
        if not is_wide(x):
            return x
        x = np.asarray(x.unpack() if is_packed(x) else x)
        narrowed = x.astype(jax.dtypes.canonicalize_dtype(x.dtype))
        if x.dtype.kind in "iu" and (wrapped := x[narrowed != x]).size:
            raise ValueError(
                f"{(name + jax.tree_util.keystr(path)).lstrip('.')} holds {wrapped[0]}, which does "
                f"not fit the {narrowed.dtype} that JAX would make of this {x.dtype}. To use it in "
                'JAX, call jax.config.update("jax_enable_x64", True). A store keeps it either way.'
            )
        return narrowed

    if not any(map(is_wide, jax.tree.leaves(tree, is_leaf=is_packed))):
        return tree
    return jax.tree_util.tree_map_with_path(narrow_leaf, tree, is_leaf=is_packed)
