"""Gives a ring an `Overflow` while it has rows with more outliers than slots.

So such an *odd* row takes extra room only for itself, instead of widening every row of the pool.
"""

from dataclasses import replace

import jax
import numpy as np

from stitcher._src.base.arrays import Array, HostArray
from stitcher._src.read import widths
from stitcher._src.read.plan import Plan
from stitcher._src.read.pool.ring import NO_LINK, Overflow, Ring
from stitcher._src.read.population import Stores
from stitcher._src.read.rows import Rows

_FEWEST_SPARE = 16


def plan_for(ring: Ring, stores: Stores) -> Plan:
    """Returns the plan for new rows. It narrows again once ring and stores have no odd rows."""
    layout = ring.layout
    needed = layout.widened(stores)
    if ring.overflow and (_links(ring) != NO_LINK).any():
        return layout.with_slots(widths.of(needed.schema), widths.of(layout.wide.schema))
    return needed


def make_room(ring: Ring, plan: Plan, rows: Rows) -> tuple[Ring, HostArray | None]:
    """The ring with room for these flat rows of the form `plan`, and their links."""
    layout = ring.layout
    if plan is layout.wide is layout.plan:
        return ring, None
    if plan == layout.plan:
        return replace(ring, overflow=None, layout=replace(layout, wide=layout.plan)), None
    arrays = jax.tree.leaves(rows)
    tails = [arrays[i][..., -row[-1] :] for i, row in _tails(ring, plan).items()]
    is_odd = np.any([x.reshape(len(x), -1).any(axis=1) for x in tails], axis=0)
    is_odd = is_odd.reshape(layout.shards, -1)
    in_use = _links(ring, coming=is_odd.shape[1])
    needed = int(((in_use != NO_LINK).sum(axis=1) + is_odd.sum(axis=1)).max())
    if needed > spare(ring) or plan != layout.wide:
        room = max(1 << (needed - 1).bit_length(), spare(ring), _FEWEST_SPARE)
        ring = resized(ring, plan, min(room, layout.capacity))
    link = np.full(is_odd.shape, NO_LINK)
    for shard, odd in enumerate(is_odd):
        link[shard, odd] = np.setdiff1d(np.arange(spare(ring)), in_use[shard])[: odd.sum()]
    return ring, link.ravel()


def spare(ring: Ring) -> int:
    """The odd rows that each shard has room for."""
    tables = ring.overflow.tails.values() if ring.overflow else ()
    return max(map(len, tables), default=0) // ring.layout.shards


def resized(ring: Ring, plan: Plan, count: int) -> Ring:
    """The ring with an overflow for `count` rows of the form `plan` in each shard."""
    shards, tails = ring.layout.shards, dict[int, Array]()
    for i, row in _tails(ring, plan).items():
        table = np.zeros((shards, count, *row), np.uint8)
        if ring.overflow and i in ring.overflow.tails:
            old = np.asarray(ring.overflow.tails[i])[..., : row[-1]]
            table[:, : spare(ring), ..., : old.shape[-1]] = old.reshape(shards, -1, *old.shape[1:])
        tails[i] = table.reshape(-1, *row)
    overflow, placement = Overflow(_links(ring).ravel(), tails), ring.layout.placement(1)
    overflow = jax.device_put(overflow, placement and placement.sharding)
    return replace(ring, overflow=overflow, layout=replace(ring.layout, wide=plan))


def _tails(ring: Ring, plan: Plan) -> dict[int, tuple[int, ...]]:
    """For each array that is wider in `plan`, returns the shape of a row's extra part."""
    pairs = zip(jax.tree.leaves(plan.shapes(1)), jax.tree.leaves(ring.rows), strict=True)
    return {
        i: (*wide.shape[1:-1], wide.shape[-1] - held.shape[-1])
        for i, (wide, held) in enumerate(pairs)
        if wide.shape[1:] != held.shape[1:]
    }


def _links(ring: Ring, coming: int = 0) -> HostArray:
    """Returns the links `[shards, capacity]` of the rows that will survive `coming` new rows."""
    shards, capacity = ring.layout.shards, ring.layout.capacity
    if ring.overflow is None:
        return np.full((shards, capacity), NO_LINK)
    head, held, link = jax.device_get((ring.head, ring.held, ring.overflow.link))
    age = (head[:, None] - 1 - np.arange(capacity)) % capacity
    stays = age < np.minimum(held, capacity - coming)[:, None]
    return np.where(stays, link.reshape(shards, capacity), NO_LINK)
