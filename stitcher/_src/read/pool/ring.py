"""`Ring`: one member's rows on the device, and the pure functions that write and read them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from stitcher._src.base.arrays import Array, PyTree
from stitcher._src.base.dtypes import move
from stitcher._src.packing.masking import masked
from stitcher._src.packing.packed import unpack_tree
from stitcher._src.read.pool.layout import Layout
from stitcher._src.read.rows import Rows
from stitcher._src.relabel.relabelers import Relabelers

NO_LINK = np.int32(2**31 - 1)  # It lies outside any table, so it reads zeros and writes nothing.


class Overflow(NamedTuple):
    """The extra bytes of the few rows that have more outliers than a ring has slots.

    Attributes:
        link: `[rows]`: each row's place in its shard's part of `tails`, or `NO_LINK`.
        tails: `[spare, ..., bytes]` for some arrays of `Rows`, by their flat position.
    """

    link: Array
    tails: dict[int, Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Ring:
    """A circular buffer of rows. Each array has one part per shard, which is a ring of its own.

    Attributes:
        rows: The rows. Their `weight`, if any, is the log of the importance weight at `beta=1`.
        head: `[shards]`: where the next row goes.
        held: `[shards]`: how many rows before that can be drawn.
        added: `[shards]`: how many the last refill put there.
        surplus: `[shards]`: by how many rows the first fill exceeded the size of its source. That
            many are dropped at the next refill, so that early data does not dominate the pool.
    """

    rows: Rows
    overflow: Overflow | None
    head: jax.Array
    held: jax.Array
    added: jax.Array
    surplus: jax.Array
    layout: Layout = field(metadata={"static": True})

    @property
    def bare(self) -> "Ring":
        """This ring without its relabelers, which our compiled programs must not keep alive."""
        return replace(self, layout=self.layout.bare)


def empty_ring(layout: Layout) -> Ring:
    """Returns a ring of zeros, allocated on the layout's devices."""
    placement = layout.placement(1)
    zeros = partial(jnp.zeros, device=placement.sharding if placement else None)
    shapes = layout.plan.shapes(layout.capacity * layout.shards)
    head, held, added, surplus = (zeros(layout.shards, np.int32) for _ in range(4))
    rows = jax.tree.map(lambda x: zeros(x.shape, x.dtype), shapes)
    return Ring(rows, None, head, held, added, surplus, layout)


def recounted(ring: Ring) -> Ring:
    """Returns the ring with `added` reset to 0, for the start of a refill."""
    return replace(ring, added=_less(ring.added, ring.added))


def with_surplus(ring: Ring, source_rows: Array) -> Ring:
    """Sets `surplus` after the first fill, from a source with `source_rows` rows per shard."""
    return replace(ring, surplus=_less(ring.held, source_rows))


def without_newest(ring: Ring, count: int, ready: Array) -> Ring:
    """Returns the ring without its newest `count` rows, in the shards that are `ready`."""
    gone = jnp.where(ready, count, 0).astype(np.int32)
    head, surplus = (ring.head - gone) % ring.layout.capacity, _less(ring.surplus, gone)
    return replace(ring, head=head, held=ring.held - gone, surplus=surplus)


_less = jax.jit(lambda x, y: jnp.maximum(x - y, 0))  # Unlike a constant, it stays on `x`'s device.


def insert(ring: Ring, new: Rows, count: Array, link: Array | None = None) -> Ring:
    """Writes the first `count` of each shard's new rows over its oldest, in place.

    Args:
        link: If the rows are of the `wide` form, their places in the overflow.
    """
    written: Ring = _insert(ring.bare, new, count, link)
    return replace(written, layout=ring.layout)


@partial(jax.jit, donate_argnums=0)
def _insert(ring: Ring, new: Rows, count: Array, link: Array | None) -> Ring:
    capacity = ring.layout.capacity

    def in_shard(ring: Ring, new: Rows, count: Array, link: Array | None) -> Ring:
        number = jnp.arange(len(new.index), dtype=np.int32)
        places = jnp.where(number < count, (ring.head + number) % capacity, capacity + number)
        (old, structure), arrays = jax.tree.flatten(ring.rows), jax.tree.leaves(new)
        if overflow := ring.overflow:
            tails = dict(overflow.tails)
            for i in tails if link is not None else ():
                arrays[i], tail = jnp.split(arrays[i], [old[i].shape[-1]], axis=-1)
                tails[i] = jnp.asarray(tails[i]).at[link].set(tail, mode="drop")
            link = jnp.full_like(number, NO_LINK) if link is None else link
            overflow = Overflow(_put(overflow.link, link, places), tails)
        written = (move(_put, pair, places) for pair in zip(old, arrays, strict=True))
        rows = jax.tree.unflatten(structure, written)
        gone = jnp.where(count > 0, ring.surplus, 0)
        held = jnp.minimum(ring.held - gone + count, capacity)
        head = (ring.head + count) % capacity
        added, surplus = ring.added + count, ring.surplus - gone
        return Ring(rows, overflow, head, held, added, surplus, ring.layout)

    split = PartitionSpec(ring.layout.axes or None)
    specs = split, split, PartitionSpec(), split
    write = _on_each_shard(in_shard, ring.layout.sharding, specs, split)
    written: Ring = write(ring, new, count, link)
    return written


def _put(old: Array, new: Array, places: Array) -> Array:
    return jnp.asarray(old).at[places].set(new, mode="drop", unique_indices=True)


def draw(
    arrays: tuple[Ring, Array | None, Array, Array, Array],
    relabel: Relabelers,
    shape: tuple[int, ...],
    sharding: NamedSharding | None,
    unpack: bool,
) -> PyTree:
    """A batch, of which each device draws its part from its own shard.

    Args:
        arrays: The bare ring; a key, or `None` for the newest rows in their order; gamma; beta; and
            the `[shards]` ready flags. Where a flag is false, the batch is zeros.
    """
    layout = arrays[0].layout
    plan = replace(layout.wide, relabel=relabel)
    local = sharding.shard_shape(shape) if sharding else shape

    def in_shard(ring: Ring, key: Array | None, gamma: Array, beta: Array, ready: Array) -> PyTree:
        if sharding and layout.axes and key is not None:
            key = jax.random.fold_in(key, jax.lax.axis_index(layout.axes))
        rows = _pick(ring, key, math.prod(local))
        rows = jax.tree.map(lambda x: x.reshape(*local, *x.shape[1:]), rows)
        if (weight := rows.weight) is not None:
            axes = [x for x in layout.axes if x in jax.sharding.get_abstract_mesh().manual_axes]
            weight -= jax.lax.pmax(weight.max(), tuple(axes))
            rows = rows._replace(weight=jnp.exp(weight * beta.astype(weight.dtype)))
        batch = plan.finish(rows, gamma)
        batch = unpack_tree(batch) if unpack else batch
        return jax.tree.map(partial(masked, jnp.all(ready)), batch)

    split, whole = PartitionSpec(layout.axes or None), PartitionSpec()
    specs = split, whole, whole, whole, split
    return _on_each_shard(in_shard, sharding, specs, sharding and sharding.spec)(*arrays)


def _pick(ring: Ring, key: Array | None, size: int) -> Rows:
    """Flat rows of the `wide` form. It sees one shard, unless a user's `shard_map` gives more."""
    capacity, shards = ring.layout.capacity, len(ring.held)
    age, shard = jnp.divmod(jnp.arange(size, dtype=np.int32), shards)
    if key is not None:  # On a CPU, `randint` takes 35 us a batch, and this 10.
        bits = jax.random.bits(key, (2, size), np.uint32)
        shard = (bits[0] % shards).astype(np.int32) if shards > 1 else shard
        age = (bits[1] % jnp.maximum(ring.held[shard], 1).astype(np.uint32)).astype(np.int32)
    at = shard * capacity + (ring.head[shard] - 1 - age) % capacity
    arrays, structure = jax.tree.flatten(ring.rows)
    arrays = [move(lambda x: jnp.asarray(x).at[at].get(mode="clip"), (x,)) for x in arrays]
    link, tails = ring.overflow or (at, {})
    for i, table in tails.items():
        by_shard = jnp.reshape(table, (shards, -1, *table.shape[1:]))
        tail = by_shard.at[shard, jnp.asarray(link)[at]].get(mode="fill", fill_value=0)
        arrays[i] = jnp.concatenate([arrays[i], tail], axis=-1)
    rows: Rows = jax.tree.unflatten(structure, arrays)
    return rows


def _on_each_shard(
    function: Callable[..., PyTree], sharding: NamedSharding | None, in_specs: Any, out_specs: Any
) -> Callable[..., PyTree]:
    if sharding is None:
        return function
    mapped: Callable[..., PyTree] = jax.shard_map(
        function, mesh=sharding.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    return mapped
