"""`read`: fetches rows by index and offsets, instead of drawing them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from stitcher._src.base import trees
from stitcher._src.base.arrays import Array, HostArray, Ints, Mask, namespace
from stitcher._src.device.placement import on_cpu
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.packing.masking import select
from stitcher._src.packing.packed import unpack_tree
from stitcher._src.read import mixing, on_host
from stitcher._src.read.gather import gather
from stitcher._src.read.plan import Plan
from stitcher._src.read.provider import StoreSnapshot
from stitcher._src.read.request import ReadOptions, Request
from stitcher._src.read.rows import Rows
from stitcher._src.read.selectors.selection import Selection
from stitcher._src.read.source import Source

_FAR = 2**40  # Longer than any episode, and small enough not to overflow.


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
        return on_host.hand_over(join(batches, unpack=False), request)


def read(
    source: Source,
    i: int,
    request: Request,
    index: HostArray,
    offsets: HostArray,
    fixed: Plan | None = None,
) -> tuple[Plan, Rows]:
    """Reads member `i`'s rows, in the batch's shape. Rows of other members are marked not valid.

    Args:
        fixed: A plan that fits any row. The default is a plan that fits the rows stored now.
    """
    member = source.members[i]
    own = index.reshape(-1, 3).astype(np.int64) - np.array([0, i * mixing.LANES_A_SOURCE, 0])
    steps = np.clip(offsets.astype(float), -_FAR, _FAR).astype(np.int64)
    steps = steps.reshape(-1, offsets.shape[-1] if offsets.ndim else 1)

    def attempt(_: object) -> tuple[Plan, Rows]:
        stores, parts = member.provider.stores(), []
        plan = fixed or member.plan(request, stores)
        for store in stores:
            places, rows, valid = _find(store, own, steps, plan.spec.stack)
            if len(places):
                part = gather(plan, store, rows, np.zeros((valid.size, 0)), unfinished=True)
                parts.append((places, part._replace(valid=valid.ravel())))
        if len(parts) == 1 and len(parts[0][0]) == len(own):
            return plan, parts[0][1]
        like = plan.shapes(len(own), steps.shape[1], narrow=False)
        merged = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)
        for places, part in parts:
            for into, x in zip(jax.tree.leaves(merged), jax.tree.leaves(part), strict=True):
                into[places] = x.reshape(len(places), *into.shape[1:])
        return plan, jax.tree.map(lambda x: x.reshape(request.size, *x.shape[2:]), merged)

    plan, rows = member.retrying(attempt)
    return plan, jax.tree.map(lambda x: x.reshape((*request.shape, *x.shape[1:])), rows)


def join(batches: Mapping[int, Any], unpack: bool) -> Any:
    """Merges the batches of a mixture's sources, each valid for some of the rows. It is pure."""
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


def _find(
    store: StoreSnapshot, index: Ints, steps: Ints, stack: int
) -> tuple[Ints, Selection, Mask]:
    """Returns the N indices with a row in this store, their `N * K` rows, and a mask `[N, K]`.

    A row that does not exist is false in the mask. An existing row is read in its place.
    """
    snapshot, (time, lane, step) = store.snapshot, index.T
    lane = lane - store.first_lane
    # An index may name a final state, which is no row. The row before it is in its episode.
    probe = time - ((step > 0) & ~snapshot.holds(time, lane))
    at = np.flatnonzero((step >= 0) & snapshot.holds(probe, lane))
    start = (time - step)[at]
    first = np.maximum(start, snapshot.oldest(lane[at]))
    episode = snapshot.episode_at(first, lane[at])
    is_own = (episode.start == start) & (time[at] <= episode.stop)

    lowest = np.where(first > start, first + stack - 1, start)  # With no frame of a stack evicted.
    times = time[at, None] + (steps if len(steps) == 1 else steps[at])
    valid = (times >= lowest[:, None]) & (times < episode.stop[:, None])
    if not (has_any := is_own & valid.any(axis=1)).all():
        at, times, valid, lowest = at[has_any], times[has_any], valid[has_any], lowest[has_any]
        episode = episode.take(has_any)
    columns = np.repeat(episode, steps.shape[1], axis=1)
    times = np.where(valid, times, lowest[:, None])
    return at, Selection(EpisodeRanges(*columns), times.ravel()), valid
