"""`read`: the rows that an index and some offsets name, in place of rows that are drawn."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from stitcher._src.base import trees
from stitcher._src.base.arrays import Array, HostArray, Ints, namespace
from stitcher._src.device.placement import on_cpu
from stitcher._src.packing.masking import select
from stitcher._src.packing.packed import unpack_tree
from stitcher._src.read import mixing, on_host
from stitcher._src.read.gather import gather, has_stack
from stitcher._src.read.plan import Plan
from stitcher._src.read.provider import StoreSnapshot
from stitcher._src.read.request import ReadOptions, Request
from stitcher._src.read.rows import Rows
from stitcher._src.read.selectors.selection import Selection
from stitcher._src.read.source import Source

_FAR = 2**40  # Further than any episode reaches, and too near to overflow.


def request_for(
    source: Source, index: Array, offsets: Array, options: Mapping[str, Any]
) -> Request:
    """The arguments of `read`, checked. It reads no values, so they may be traced."""
    if unknown := [name for name in options if name not in ReadOptions.__annotations__]:
        raise TypeError(f"read takes {', '.join(ReadOptions.__annotations__)}, not {unknown[0]}.")
    if index.shape[-1:] != (3,) or index.dtype.kind not in "iu" or not index.size:
        raise ValueError(
            f"index is {index.dtype} of shape {index.shape}; expected integers [..., 3], such as "
            "the index of a batch."
        )
    lead = index.shape[:-1]
    if offsets.dtype.kind not in "iu" or not offsets.size or offsets.shape[:-1] not in ((), lead):
        raise ValueError(
            f"offsets are {offsets.dtype} of shape {offsets.shape}; expected integers: one, [K] "
            f"for all rows, such as range(8), or [{''.join(f'{x}, ' for x in lead)}K] for each."
        )
    request = source.request(1, **options)
    spec = replace(request.spec, by_index=True)
    return replace(request, shape=(*lead, *offsets.shape[-1:]), spec=spec)


def deliver(
    source: Source, index: HostArray, offsets: HostArray, options: Mapping[str, Any]
) -> Any:
    """The `Batch` of `read`."""
    request = request_for(source, index, offsets, options)
    part, batches = request.packed(request.shape) if source.shares else request, {}
    source.poll()
    for i, member in source.members.items():
        if not member.provider.stores():
            raise source.named(i, member.not_ready(request.spec))
        plan, rows = read(source, i, part, index, offsets)
        batches[i] = plan.deliver(rows, part)
    if not source.shares:
        return batches[0]
    if not request.on_host:
        return _join_on_device(batches, request.unpack)
    with on_cpu():
        return on_host.hand_over(join(batches, request.unpack), request.to)


def read(
    source: Source,
    i: int,
    request: Request,
    index: HostArray,
    offsets: HostArray,
    fixed: Plan | None = None,
) -> tuple[Plan, Rows]:
    """The rows of one member, in the shape of the batch. Those of others are not valid.

    Args:
        fixed: A plan that fits any row. By default, that for the rows held.
    """
    member = source.members[i]
    own = index.reshape(-1, 3).astype(np.int64) - np.array([0, i * mixing.LANES_A_SOURCE, 0])
    steps = np.clip(offsets.astype(float), -_FAR, _FAR).astype(np.int64)
    steps = steps.reshape(-1, offsets.shape[-1] if offsets.ndim else 1)

    def attempt(_: object) -> tuple[Plan, Rows]:
        stores, valid, parts = member.provider.stores(), np.zeros(request.size, bool), []
        plan = fixed or member.plan(request, stores)
        for store in stores:
            places, rows = _find(store, own, steps, plan.spec.stack)
            if len(places):
                no_numbers = np.zeros((len(places), 0))
                parts.append((places, gather(plan, store, rows, no_numbers, unfinished=True)))
                valid[places] = True
        if len(parts) == 1 and valid.all():
            return plan, parts[0][1]._replace(valid=valid)
        like = parts[0][1] if parts else plan.shapes(1, narrow=False)._replace(valid=None)
        merged: Rows = jax.tree.map(lambda x: np.zeros((len(valid), *x.shape[1:]), x.dtype), like)
        for places, part in parts:
            for into, x in zip(jax.tree.leaves(merged), jax.tree.leaves(part), strict=True):
                into[places] = x
        return plan, merged._replace(valid=valid)

    plan, rows = member.retrying(attempt)
    return plan, jax.tree.map(lambda x: x.reshape((*request.shape, *x.shape[1:])), rows)


def join(batches: Mapping[int, Any], unpack: bool) -> Any:
    """One batch of those of a mixture's sources, each of which has some of the rows. It is pure."""
    joined, leaves = None, {}
    for i, batch in batches.items():
        xp, valid = namespace(batch.valid), batch.valid
        lanes = xp.where(valid, np.int32(i * mixing.LANES_A_SOURCE), np.int32(0))
        index = batch.index + xp.stack([0 * lanes, lanes, 0 * lanes], axis=-1)
        source = xp.where(valid, np.int32(i), np.int32(-1))
        batch = replace(batch, index=index, goal_index=index, source=source)
        leaves[i] = mixing.by_label(batch)
        mixing.check_alike(leaves, valid.ndim)
        if joined:
            ours, structure = trees.flatten(joined)
            pairs = zip(leaves[i].values(), ours, strict=True)
            batch = structure.unflatten(_either(valid, *pair) for pair in pairs)
        joined = batch
    return unpack_tree(joined) if unpack else joined


_join_on_device = jax.jit(join, static_argnums=1)


def _either(mask: Array, yes: Any, no: Any) -> Any:
    if len({jax.tree.structure(yes), jax.tree.structure(no)}) > 1:
        yes, no = unpack_tree((yes, no))
    return jax.tree.map(lambda a, b: select(mask, a, b), yes, no)


def _find(store: StoreSnapshot, index: Ints, steps: Ints, stack: int) -> tuple[Ints, Selection]:
    """The flat places in the batch whose rows this store holds, and those rows."""
    snapshot, (time, lane, step) = store.snapshot, index.T
    lane = lane - store.first_lane
    # An index may name a final state, which is no row. The row before it is in its episode.
    probe = np.where((step > 0) & snapshot.holds(time - 1, lane), time - 1, time)
    known = np.flatnonzero((step >= 0) & snapshot.holds(probe, lane))
    episode = snapshot.episode_at(probe[known], lane[known])
    is_own = (episode.start == (time - step)[known]) & (time[known] <= episode.stop)

    times = time[known, None] + (steps if len(steps) == 1 else steps[known])
    columns = episode.take(np.s_[:, None])
    valid = is_own[:, None] & (times >= columns.start) & (times < columns.stop)
    row, column = np.nonzero(valid & has_stack(snapshot, columns, times, stack))
    return known[row] * steps.shape[1] + column, Selection(episode.take(row), times[row, column])
