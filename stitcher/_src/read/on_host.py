"""`to="numpy"` and `to="torch"`: batches that are finished in NumPy, and touch no accelerator."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stitcher._src.base.arrays import Array, DType, HostArray, PyTree
from stitcher._src.base.dtypes import without_keys
from stitcher._src.base.tensors import to_tensors
from stitcher._src.device.narrowing import narrow
from stitcher._src.index.schema import Field
from stitcher._src.packing.derived import Derived
from stitcher._src.packing.packed import is_deferred, unpack_tree
from stitcher._src.read.assemble import AnyBatch
from stitcher._src.read.request import Request

_unpack = jax.jit(unpack_tree)


def sum_dtype(reward: Field) -> DType:
    """That of discounts, and of sums of such rewards."""
    return np.dtype(np.float64 if any(x.dtype == "float64" for x in reward.leaves) else np.float32)


def with_narrow_sources(trees: PyTree) -> PyTree:
    """Narrows derived leaves' 64-bit sources with a check, since JAX would wrap them silently."""
    return jax.tree.map(
        lambda x: narrow(x, "A derived leaf") if isinstance(x, Derived) else x,
        trees,
        is_leaf=is_deferred,
    )


def with_stored_dtypes(batch: AnyBatch, reward: Field) -> AnyBatch:
    """Undoes what NumPy's promotion did to the rewards: `mask - 1.0` is a float64 there."""

    def cast(x: Array | None, stored: Any) -> Array | None:
        if x is None or x.dtype == stored.host_dtype or x.dtype.kind != "f":
            return x
        is_float = jnp.issubdtype(stored.host_dtype, jnp.floating)
        return x.astype(stored.host_dtype if is_float else sum_dtype(reward))

    def fixed(record: Any) -> Any:
        if record.reward is None:
            return record
        rewards = jax.tree.map(cast, record.reward, reward.outline(), is_leaf=lambda x: x is None)
        return replace(record, reward=rewards)

    goals = batch.goals and {name: fixed(x) for name, x in batch.goals.items()}
    return replace(fixed(batch), goals=goals)  # type: ignore[no-any-return]


def hand_over(batch: PyTree, request: Request) -> PyTree:
    """The batch as NumPy arrays or tensors, each contiguous, writable and unshared."""
    to, seen = request.to, set()

    def own(x: Any) -> HostArray:
        if is_deferred(x):  # For Craftax, XLA is three times as fast as NumPy, with the copy.
            x = _unpack(x)
        array = x if type(x) is np.ndarray else np.asarray(without_keys(x))
        is_own = array.flags.c_contiguous and array.flags.writeable and id(x) not in seen
        seen.add(id(x))
        return array if is_own else array.copy()

    batch = jax.tree.map(own, batch, is_leaf=is_deferred if request.unpack else None)
    return batch if to == "numpy" else to_tensors(batch, "cpu" if to == "torch" else to)
