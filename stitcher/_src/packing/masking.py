"""Selects and zeroes the rows of trees, bit for bit, without unpacking or deriving leaves."""

from dataclasses import replace

import jax
import numpy as np

from stitcher._src.base.arrays import Array, PyTree
from stitcher._src.base.selecting import or_zeros, where
from stitcher._src.packing.derived import Derived
from stitcher._src.packing.packed import Packed, Value, is_deferred, is_packed, unpack_tree


def masked(mask: Array, tree: PyTree) -> PyTree:
    """The tree with zeros in the rows outside `mask`. Every leaf starts with the mask's axes."""

    def mask_leaf(x: Value | Derived) -> Value | Derived:
        if not isinstance(x, Packed | Derived):
            return or_zeros(mask, x)
        if x.present is not None:
            return replace(x, present=or_zeros(mask, x.present))
        assert isinstance(x, Packed)
        return replace(x, present=or_zeros(mask, np.ones(x.data.shape[:-1], bool)))

    return jax.tree.map(mask_leaf, tree, is_leaf=is_deferred)


def select(mask: Array, yes: PyTree, no: PyTree) -> PyTree:
    """The rows of `yes` inside the mask, and of `no` outside it."""

    def select_leaf(a: Value | Derived, b: Value | Derived) -> Value | Derived:
        if isinstance(a, Derived) and isinstance(b, Derived) and a.recipe == b.recipe:
            sources, present = select(mask, (a.sources, a.present), (b.sources, b.present))
            return Derived(sources, present, a.recipe)
        if is_packed(a) and is_packed(b) and (a.packing, a.dtype) == (b.packing, b.dtype):
            return replace(a, data=where(mask, a.data, b.data))
        return where(mask, *unpack_tree((a, b)))

    return jax.tree.map(select_leaf, yes, no, is_leaf=is_deferred)
