"""`Pool`, and the pure functions that make one and write to it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from stitcher._src.base.arrays import Array, PyTree
from stitcher._src.base.checks import check_shape
from stitcher._src.base.dtypes import move
from stitcher._src.device.placement import Placement
from stitcher._src.packing.masking import masked
from stitcher._src.packing.packed import unpack_tree
from stitcher._src.read import programs
from stitcher._src.read.assemble import AnyBatch, assemble, to_trees
from stitcher._src.read.pool.drawing import draw_rows
from stitcher._src.read.pool.layout import PoolLayout, Stretches
from stitcher._src.read.request import Size, check_gamma
from stitcher._src.relabel.relabeler import Relabeler


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Pool:
    """Rows of a buffer on the device, still packed, with their goals. It is a pytree of arrays.

    Get one from a buffer's `pool`, pass it to your jitted functions as an argument, and renew its
    rows with `refill`. Its structure never changes. Its fields are the library's own.

    Attributes:
        stretches: The rows, in a ring for each shard.
        held: `[shards]`: the stretches that each ring holds.
        head: `[shards]`: where its next one goes.
        fresh: `[shards]`: the rows that the last refill put there.
        layout: All that is static.
    """

    stretches: Stretches
    held: jax.Array
    head: jax.Array
    fresh: jax.Array
    layout: PoolLayout = field(metadata={"static": True})

    @property
    def ready(self) -> jax.Array:
        """Whether the pool holds any row, as a boolean array. If not, a batch is zeros."""
        return jnp.all(self.held > 0, axis=-1)

    @property
    def added(self) -> jax.Array:
        """The rows that the last refill put in, or the first fill, as an integer array.

        It is 0 if there was nothing to draw, or if `in_jit.refill` would have had to wait.
        """
        return self.fresh.sum(axis=-1)

    def sample(
        self, key: jax.Array, size: Size, gamma: float | Array | None = None, unpack: bool = True
    ) -> Any:
        """Draws a `Batch` or a `WindowBatch`, with replacement, as the buffer's `sample` would.

        It is pure, and works under `jit`, `scan`, `vmap` and `shard_map`.

        Args:
            key: A PRNG key.
            size: A size, or a shape. If the pool has a sharding, so has the batch, and each device
                draws from its own rows. Inside `shard_map`, it is the size for this device.
            gamma: The discount of one step, from 0 to 1. A pool with `n_step` needs it. It may be
                traced, and then one outside that range gives discounts of NaN.
            unpack: With `False`, packed leaves stay packed, for the buffer's `unpack`.
        """
        check_usable(self, "pool.sample")
        if not isinstance(gamma, jax.core.Tracer):
            known = check_gamma(gamma, self.layout.spec.n_step)
            gamma = np.asarray(known, jax.dtypes.canonicalize_dtype(float))
        elif gamma.ndim:
            raise ValueError(f"gamma must be one number from 0 to 1, not of shape {gamma.shape}.")
        check_key(key)
        arrays = _without_relabeler(self), key, gamma
        static = self.layout.relabel, check_shape("size", size), bool(unpack)
        if any(isinstance(x, jax.core.Tracer) for x in (self.held, key, gamma)):
            return _sample(arrays, *static)
        return programs.run(_sample, arrays, *static)

    def __repr__(self) -> str:
        layout = self.layout
        nbytes = layout.stretch_bytes * layout.capacity * layout.shards
        return f"<Pool with room for {layout.rows:,} rows in {nbytes:,} bytes>"


def check_key(key: object) -> None:
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"pool.sample takes a PRNG key first, and then a size. Got {key!r}.")


def check_usable(pool: Pool, call: str) -> None:
    """Raises a `ValueError` for a pool that was donated, or that stands for several."""
    held = pool.held
    if held.ndim != 1:
        raise ValueError(
            f"{call} got {held.shape[:-1]} pools in one, as from vmap. Call it under vmap too, or "
            "take one with jax.tree.map(lambda x: x[i], pool)."
        )
    if isinstance(held, jax.Array) and not isinstance(held, jax.core.Tracer) and held.is_deleted():
        raise ValueError(
            f"{call} got a pool that was donated, as by refill. Go on with the one that came back: "
            "pool = buffer.refill(pool, rows)."
        )


def empty_pool(layout: PoolLayout) -> Pool:
    """A pool of zeros, made where it belongs."""
    placement = layout.placement(1)
    zeros = partial(jnp.zeros, device=placement.sharding if placement else None)
    shapes = layout.shapes(layout.capacity * layout.shards)
    stretches = jax.tree.map(lambda x: zeros(x.shape, x.dtype), shapes)
    held, head, fresh = (zeros(layout.shards, np.int32) for _ in range(3))
    return Pool(stretches, held, head, fresh, layout)


def recounted(pool: Pool) -> Pool:
    """The pool as a refill begins: nothing is `added` yet."""
    return replace(pool, fresh=_zeros_like(pool.fresh))


_zeros_like = jax.jit(lambda x: x - x)  # Unlike a constant, it lies where `x` does.


def insert(pool: Pool, new: Stretches, count: Array) -> Pool:
    """Writes the first `count` of each shard's new stretches over its oldest, in place."""
    written: Pool = _insert(_without_relabeler(pool), new, count)
    return replace(written, layout=pool.layout)


def _without_relabeler(pool: Pool) -> Pool:
    """The pool as an argument of our own programs, which must not keep a relabeler alive."""
    return replace(pool, layout=pool.layout.without_relabeler)


@partial(jax.jit, donate_argnums=0)
def _insert(pool: Pool, new: Stretches, count: Array) -> Pool:
    capacity = pool.layout.capacity

    def in_shard(pool: Pool, new: Stretches, count: Array) -> Pool:
        number = jnp.arange(len(new.size), dtype=np.int32)
        places = jnp.where(number < count, (pool.head + number) % capacity, capacity + number)
        stretches = jax.tree.map(lambda *xs: move(_put, xs, places), pool.stretches, new)
        held, head = jnp.minimum(pool.held + count, capacity), (pool.head + count) % capacity
        fresh = pool.fresh + jnp.where(number < count, new.size, 0).sum(dtype=np.int32)
        return Pool(stretches, held, head, fresh, pool.layout)

    split = PartitionSpec(pool.layout.axes or None)
    written: Pool = _on_each_shard(in_shard, pool.layout, (split, split, PartitionSpec()), split)(
        pool, new, count
    )
    return written


def _put(old: Array, new: Array, places: Array) -> Array:
    return jnp.asarray(old).at[places].set(new, mode="drop", unique_indices=True)


def _sample(
    arrays: tuple[Pool, jax.Array, Array],
    relabel: Relabeler | None,
    shape: tuple[int, ...],
    unpack: bool,
) -> PyTree:
    pool, key, gamma = arrays
    layout, gamma = replace(pool.layout, relabel=relabel), jnp.asarray(gamma, float)
    gamma = jnp.where((gamma >= 0) & (gamma <= 1), gamma, jnp.nan)
    pool = replace(pool, layout=layout)
    if layout.sharding is None or jax.sharding.get_abstract_mesh().manual_axes:
        return _sample_here(pool, key, gamma, shape, unpack)
    Placement.of(layout.sharding, shape)  # Refuses a shape that the devices cannot share.
    local_shape = layout.sharding.shard_shape(shape)

    def in_shard(pool: Pool, key: jax.Array, gamma: Array) -> PyTree:
        if layout.axes:
            key = jax.random.fold_in(key, jax.lax.axis_index(layout.axes))
        return _sample_here(pool, key, gamma, local_shape, unpack)

    specs = PartitionSpec(layout.axes or None), PartitionSpec(), PartitionSpec()
    return _on_each_shard(in_shard, layout, specs, layout.sharding.spec)(pool, key, gamma)


def _sample_here(
    pool: Pool, key: jax.Array, gamma: Array, shape: tuple[int, ...], unpack: bool
) -> PyTree:
    layout = pool.layout
    stored = draw_rows(pool.stretches, pool.held, key, math.prod(shape), layout)
    stored = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), stored)
    drawn = to_trees(stored, layout.schema, layout.relabel)
    batch: AnyBatch = assemble(drawn, gamma, layout.relabel, layout.spec)
    if batch.weight is not None:  # A host that holds more rows stands for more of them.
        batch = replace(batch, weight=batch.weight / jax.lax.pmax(batch.weight.max(), layout.axes))
    return jax.tree.map(partial(masked, pool.ready), unpack_tree(batch) if unpack else batch)


def _on_each_shard(
    function: Callable[..., PyTree], layout: PoolLayout, in_specs: Any, out_specs: Any
) -> Callable[..., PyTree]:
    if layout.sharding is None:
        return function
    mesh = layout.sharding.mesh
    mapped: Callable[..., PyTree] = jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    return mapped
