"""The host side of a pool: draws rows as `sample` does, and writes them into the rings."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import numpy as np

from stitcher._src.base.arrays import HostArray
from stitcher._src.base.checks import check_int
from stitcher._src.base.errors import NotReady
from stitcher._src.read import widths
from stitcher._src.read.gather import NUMBERS_A_ROW
from stitcher._src.read.plan import Plan
from stitcher._src.read.pool import overflow
from stitcher._src.read.pool.layout import OLD_POOL, Layout, check_size
from stitcher._src.read.pool.pool import Pool, check_usable
from stitcher._src.read.pool.ring import NO_LINK, Ring, empty_ring, insert, recounted, with_surplus
from stitcher._src.read.population import Planner
from stitcher._src.read.request import BatchSpec
from stitcher._src.read.rows import Rows
from stitcher._src.read.source import Source

_GROUP_BYTES = 2**28  # The most bytes to draw before writing them to a ring.
_INDEX_BYTES = 500  # The extra memory for choosing one row.


def check_refill(source: Source, pool: object, rows: int, call: str) -> dict[int, int]:
    """Checks the arguments of a refill, and returns the row count for each shard of each ring."""
    if not isinstance(pool, Pool):
        is_old = isinstance(pool, Mapping) and {"stretches", "pools"} & pool.keys()
        wrong = f"{call} takes a pool and then the rows, not a {type(pool).__name__}."
        raise TypeError(OLD_POOL if is_old else wrong)
    if pool.shares != source.shares:
        whose = f"a mixture with the shares {pool.shares}" if pool.shares else "no mixture"
        raise TypeError(f"{call} takes a pool that this reader made, and this one is from {whose}.")
    check_usable(pool, call)
    for i, member in source.members.items():
        layout = pool.rings[i].layout
        layout.check_source(member.provider.known_schema(), member.relabelers)
        if layout.plan.weighted != (member.selector.weighted or layout.is_global):
            raise ValueError(
                "This pool and this buffer differ in `prioritize`. Make a pool from it."
            )
    shares = source.split_rows(check_int("rows", rows, 0))
    return {i: pool.rings[i].layout.per_shard(share) for i, share in shares.items()}


def fill(source: Source, pool: Pool) -> Pool:
    """Fills the rings of an empty pool, skipping members that have nothing to draw."""
    counts = _possible(source, pool, {i: ring.layout.capacity for i, ring in pool.rings.items()})
    rings = _written(source, pool, counts).rings
    for i in counts:
        rings[i] = with_surplus(rings[i], source_rows(source, i, rings[i].layout))
    return Pool(rings, pool.shares)


def refill(source: Source, pool: Pool, counts: Mapping[int, int], timeout: float | None) -> Pool:
    counts, rings = _possible(source, pool, counts), dict(pool.rings)
    own_rows = {i: count * rings[i].layout.local_shards for i, count in counts.items()}
    with source.turns(own_rows, timeout):
        for i, ring in pool.rings.items():
            # A store with another plan for an "auto" leaf may have appeared.
            layout = ring.layout.shared(source.members[i].provider.stores())
            with _where(ring):
                if i in counts and layout is not ring.layout and not layout.is_global:
                    check_size([layout])
                    rings |= fill(source, Pool({i: empty_ring(layout)}, ())).rings
                rings[i] = recounted(rings[i])
        return _written(source, Pool(rings, pool.shares), counts)


def source_rows(source: Source, i: int, layout: Layout) -> HostArray:
    """Returns a member's rows per shard, or 1 if the pool spans hosts, since hosts must agree."""
    rows = 1 if layout.is_global else -(-len(source.members[i]) // layout.shards)
    return np.array(min(rows, layout.capacity), np.int32)


def draw(source: Source, i: int, layout: Layout, count: int, planner: Planner) -> tuple[Plan, Rows]:
    """Flat rows of a member, `count` for each of this host's shards, as a ring holds them."""
    member = source.members[i]
    numbers = source.state.random.uniform(count * layout.local_shards, NUMBERS_A_ROW)
    plan, rows = member.draw(layout.plan.spec, numbers, planner)
    if (chance := rows.weight) is not None:
        # Weights are relative to a uniform draw, so that rows of different refills are comparable.
        # Across hosts, a host that holds more rows per shard gives each of them more weight.
        among = layout.local_shards if layout.is_global else len(member)
        rows = rows._replace(weight=-np.log(chance * max(among, 1)).astype(np.float32))
    return plan, plan.narrowed(rows)


def note_shapes(source: Source, i: int, layout: Layout, spare: int = 0) -> None:
    """Records a ring's data-dependent shapes, for the template that restores a saved pool."""
    source.state.had_old_pool = False
    shapes = {"slots": widths.of(layout.plan.schema), "wide": widths.of(layout.wide.schema)}
    source.state.pools[_name(i, layout.plan.spec)] = shapes | {"spare": spare}


def noted_shapes(source: Source, i: int, spec: BatchSpec) -> Any:
    """Returns the recorded shapes of the member's latest ring of this form, or `None`."""
    return source.state.pools.get(_name(i, spec))


def _name(i: int, spec: BatchSpec) -> str:
    return f"{i}: {spec.describe()}"


def _possible(source: Source, pool: Pool, counts: Mapping[int, int]) -> dict[int, int]:
    """The counts of those members that have something to draw."""
    source.poll()
    possible = {}
    for i, count in counts.items():
        layout = pool.rings[i].layout
        with contextlib.suppress(NotReady):
            source.members[i].check_ready(layout.plan.spec, is_global=layout.is_global)
            possible[i] = count
    return {i: count for i, count in possible.items() if count}


def _written(source: Source, pool: Pool, counts: Mapping[int, int]) -> Pool:
    """Draws and writes new rows. All members draw before donation, so an error keeps the pool."""
    rings = dict(pool.rings)

    def groups(i: int) -> Iterator[tuple[Plan, Rows]]:
        left = counts[i]
        while left:
            layout = rings[i].layout
            planner = layout.unwidened if layout.is_global else partial(overflow.plan_for, rings[i])
            nbytes = planner(source.members[i].provider.stores()).row_bytes + _INDEX_BYTES
            count = min(max(_GROUP_BYTES // (nbytes * layout.local_shards), 1), left)
            left -= count
            yield draw(source, i, layout, count, planner)

    drawing = {i: groups(i) for i in counts}
    for i, first in [(i, next(each)) for i, each in drawing.items()]:
        for plan, rows in itertools.chain([first], drawing[i]):
            rings[i] = _with_rows(rings[i], plan, rows)
    for i, ring in rings.items():
        note_shapes(source, i, ring.layout, overflow.spare(ring))
    return Pool(rings, pool.shares)


def _with_rows(ring: Ring, plan: Plan, rows: Rows) -> Ring:
    """Writes the rows a piece at a time."""
    with _where(ring):
        ring, link = overflow.make_room(ring, plan, rows)
        shards, piece = ring.layout.local_shards, ring.layout.piece
        count, placement = len(rows.index) // shards, ring.layout.placement(piece)
        for start in range(0, count, piece):
            size = min(piece, count - start)
            cut = partial(piece_of, shards, slice(start, start + size), piece)
            new = jax.tree.map(partial(cut, 0), rows)
            links = None if link is None else cut(NO_LINK, link)
            new, links = placement.put((new, links)) if placement else (new, links)
            ring = insert(ring, new, np.array(size, np.int32), links)
    return ring


def _where(ring: Ring) -> AbstractContextManager[object]:
    """A context in which new arrays go to the ring's device, if it has just one."""
    rows = ring.rows.index
    devices = list(rows.devices()) if isinstance(rows, jax.Array) else []
    return jax.default_device(devices[0]) if len(devices) == 1 else contextlib.nullcontext()


def piece_of(shards: int, rows: slice, room: int, padding: object, x: HostArray) -> HostArray:
    """Some of each shard's rows, padded to `room`."""
    x = x.reshape(shards, len(x) // shards, *x.shape[1:])[:, rows]
    if x.shape[1] < room:
        rest = np.full((shards, room - x.shape[1], *x.shape[2:]), padding, x.dtype)
        x = np.concatenate([x, rest], axis=1)
    return x.reshape(shards * room, *x.shape[2:])
