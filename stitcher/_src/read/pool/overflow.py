"""Gives a ring an `Overflow` while it has rows with more exceptions than slots.

So one odd row takes room for itself alone, and not in every row of the pool.
"""

from dataclasses import replace

import jax
import numpy as np

from stitcher._src.base.arrays import HostArray
from stitcher._src.read import widths
from stitcher._src.read.plan import Plan
from stitcher._src.read.pool.ring import NO_LINK, Overflow, Ring
from stitcher._src.read.population import Stores
from stitcher._src.read.rows import Rows

_FEWEST_SPARE = 16


def plan_for(ring: Ring, stores: Stores) -> Plan:
    """The form in which to draw new rows. It is narrow again once no odd row is left anywhere."""
    layout = ring.layout
    needed = layout.widened(stores)
    if ring.overflow and (np.asarray(ring.overflow.link) != NO_LINK).any():
        return layout.with_slots(widths.of(needed.schema), widths.of(layout.wide.schema))
    return needed


def make_room(ring: Ring, plan: Plan, rows: Rows) -> tuple[Ring, HostArray | None]:
    """The ring with room for these flat rows of the form `plan`, and their links."""
    layout = ring.layout
    if plan == layout.plan:
        return (
            replace(ring, overflow=None, layout=replace(layout, wide=plan))
            if ring.overflow
            else ring
        ), None
    is_odd = np.zeros(len(rows.origin.relabeled), bool)
    for x, old in zip(jax.tree.leaves(rows), jax.tree.leaves(ring.rows), strict=True):
        if x.shape[1:] != old.shape[1:]:
            is_odd |= x[..., old.shape[-1] :].reshape(len(x), -1).any(axis=1)
    is_odd = is_odd.reshape(layout.shards, -1)
    in_use = np.reshape(jax.device_get(_link(ring)), (layout.shards, -1))
    needed = int(((in_use != NO_LINK).sum(axis=1) + is_odd.sum(axis=1)).max())
    if needed > spare(ring) or plan != layout.wide:
        ring = resized(ring, plan, max(1 << (needed - 1).bit_length(), spare(ring), _FEWEST_SPARE))
    link = np.full(is_odd.shape, NO_LINK)
    for own, odd, used in zip(link, is_odd, in_use, strict=True):
        own[odd] = np.setdiff1d(np.arange(spare(ring)), used)[: odd.sum()]
    return ring, link.ravel()


def spare(ring: Ring) -> int:
    """The odd rows that each shard has room for."""
    return (
        len(jax.tree.leaves(ring.overflow.tails)[0]) // ring.layout.shards if ring.overflow else 0
    )


def resized(ring: Ring, plan: Plan, count: int) -> Ring:
    """The ring with an overflow for `count` rows of the form `plan` in each shard."""
    shards, tails = ring.layout.shards, {}
    pairs = zip(jax.tree.leaves(plan.shapes(1)), jax.tree.leaves(ring.rows), strict=True)
    for i, (wide, held) in enumerate(pairs):
        if wide.shape[1:] != held.shape[1:]:
            row = (*wide.shape[1:-1], wide.shape[-1] - held.shape[-1])
            table = np.zeros((shards, count, *row), wide.dtype)
            if ring.overflow and i in ring.overflow.tails:
                old = np.reshape(
                    jax.device_get(ring.overflow.tails[i]), (shards, spare(ring), *row[:-1], -1)
                )
                table[:, : spare(ring), ..., : old.shape[-1]] = old[..., : row[-1]]
            tails[i] = table.reshape(-1, *row)
    overflow, placement = Overflow(_link(ring), tails), ring.layout.placement(1)
    overflow = jax.device_put(overflow, placement and placement.sharding)
    return replace(ring, overflow=overflow, layout=replace(ring.layout, wide=plan))


def _link(ring: Ring) -> HostArray | jax.Array:
    return (
        ring.overflow.link if ring.overflow else np.full(len(ring.rows.origin.relabeled), NO_LINK)
    )
