"""What `pool` and `refill` do on the host, for a buffer, a `Sampler` and `in_jit` alike."""

import contextlib
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from stitcher._src.api.engine import Engine
from stitcher._src.base.checks import check_int
from stitcher._src.base.errors import NotReady
from stitcher._src.base.segment import Segment, check_segment
from stitcher._src.base.units import format_bytes
from stitcher._src.device import memory
from stitcher._src.device.placement import no_mesh
from stitcher._src.index.schema import Schema
from stitcher._src.read import widths
from stitcher._src.read.pool.layout import Form, PoolLayout, check_form
from stitcher._src.read.pool.pieces import Piece, ToDevice
from stitcher._src.read.pool.pool import Pool, check_usable, empty_pool, insert, recounted
from stitcher._src.write.validate import validate


@no_mesh()
def make_pool(engine: Engine, rows: int, like: Segment | None, form: Form) -> Pool:
    engine.sampler.provider.poll()
    layout = layout_for(engine, rows, like, form)
    try:
        _check_ready(engine, layout)
    except NotReady:
        if like is None:
            raise
        note_slots(engine, layout)
        return empty_pool(layout)
    return _filled(engine, layout)


@no_mesh()
def make_empty_pool(engine: Engine, rows: int, like: Segment | None, form: Form) -> Pool:
    return empty_pool(layout_for(engine, rows, like, form, engine.feeder.slots or None))


@no_mesh()
def refill(orders: Sequence[tuple[Engine, Pool, int]], timeout: float | None) -> list[Pool]:
    """Each pool with so many new rows. All checks and waits come first, since pools are donated."""
    orders = [(engine, pool, _rows_to_replace(engine, pool, rows)) for engine, pool, rows in orders]
    with contextlib.ExitStack() as turns:
        for engine, pool, rows in orders:
            if rows:
                own_rows = max(rows * pool.layout.local_shards // pool.layout.shards, 1)
                turns.enter_context(engine.turn(own_rows, timeout))
        orders = [(engine, recounted(pool), rows) for engine, pool, rows in orders]
        return [_refilled(engine, pool, rows) if rows else pool for engine, pool, rows in orders]


def layout_for(
    engine: Engine, rows: int, like: Segment | None, form: Form, slots: widths.Slots | None = None
) -> PoolLayout:
    """The layout of a new pool. It raises `NotReady` if neither `like` nor a store gives one.

    Args:
        slots: By default, what the stores need now.
    """
    sampler = engine.sampler
    _refuse_priorities(engine)
    spec, sharding = check_form(rows, form, sampler.relabel)
    schema = engine.known_schema() if like is None else _schema_of(like, engine)
    if schema is None:
        raise sampler.not_ready(spec)
    spec.check_schema(schema)
    sampler.provider.check_spec(spec)
    PoolLayout.of(rows, form, schema, sampler.relabel).check_source(
        engine.known_schema(), sampler.relabel
    )
    if sharding and not sharding.is_fully_addressable:  # All hosts must arrive at the same shapes.
        slots = {x.name: max(x.slots, sampler.patch_slots) * (not x.auto) for x in schema.varying}
    schema = widths.with_slots(schema, engine.needed_slots(schema) if slots is None else slots)
    return _checked_size(PoolLayout.of(rows, form, schema, sampler.relabel))


def note_slots(engine: Engine, layout: PoolLayout) -> None:
    schema, slots = engine.known_schema() or layout.schema, widths.of(layout.schema)
    engine.feeder.slots = {leaf.name: slots[leaf.name] for leaf in schema.varying}


def _rows_to_replace(engine: Engine, pool: Pool, rows: int) -> int:
    rows = check_refill(engine, pool, rows, "refill")
    engine.sampler.provider.poll()
    try:
        _check_ready(engine, pool.layout)
    except NotReady:
        return 0
    return rows


def _refilled(engine: Engine, pool: Pool, rows: int) -> Pool:
    layout, send = pool.layout, ToDevice.of(pool)
    note_slots(engine, layout)
    try:
        return _insert_all(pool, engine.feeder.refill(layout, layout.stretches_for(rows), send))
    except widths.Outgrown:
        if layout.is_global:
            raise
        wider = _widened(engine, layout)
    for x in jax.tree.leaves(pool):  # Or both pools would have to fit.
        if isinstance(x, jax.Array) and not x.is_deleted():
            x.delete()
    return _filled(engine, wider, send)


def _filled(engine: Engine, layout: PoolLayout, send: ToDevice | None = None) -> Pool:
    """A new, full pool, where `send` leads. It is wider if the stores outgrow it meanwhile."""
    while True:
        note_slots(engine, layout)
        pool = send.empty_pool(layout) if send else empty_pool(layout)
        try:
            return _insert_all(pool, engine.feeder.fill(layout, layout.capacity, ToDevice.of(pool)))
        except widths.Outgrown:
            if layout.is_global:
                raise
        del pool
        layout = _widened(engine, layout)


def _widened(engine: Engine, layout: PoolLayout) -> PoolLayout:
    """The layout with room for what the stores hold now, and never with less than it had."""
    known, had = engine.known_schema(), widths.of(layout.schema)
    assert known
    needed = engine.needed_slots(known).items()
    wide = widths.with_slots(known, {x: n and had[x] and max(n, had[x]) for x, n in needed})
    schema = layout.schema.with_plans({x.name: x.packing for x in wide.leaves})
    return _checked_size(layout.with_schema(schema))


def _checked_size(layout: PoolLayout) -> PoolLayout:
    needed = layout.stretch_bytes * layout.capacity * layout.local_shards
    if jax.default_backend() == "cpu" and needed > (room := memory.room()):
        unplanned = any(leaf.auto and not leaf.packing for leaf in layout.schema.leaves)
        raise ValueError(
            f"A pool of {layout.rows:,} such rows needs {format_bytes(needed)}, and this process "
            f"has room for {format_bytes(room)}. Ask for fewer rows, or pack the observations."
            + ' It holds "auto" leaves packed only once they have a plan that all its stores share.'
            * unplanned
        )
    return layout


def check_refill(engine: Engine, pool: object, rows: int, call: str) -> int:
    """Checks the arguments of a refill, and gives the rows that it replaces."""
    if not isinstance(pool, Pool):
        raise TypeError(f"{call} takes a pool and then the rows, not a {type(pool).__name__}.")
    check_usable(pool, call)
    _refuse_priorities(engine)
    pool.layout.check_source(engine.known_schema(), engine.sampler.relabel)
    return min(check_int("rows", rows, 0), pool.layout.rows)


def _insert_all(pool: Pool, groups: Iterable[list[Piece]]) -> Pool:
    for number, pieces in enumerate(groups):
        if number:  # Or groups could pile up in front of the device.
            jax.block_until_ready(pool.held)
        for piece in pieces:
            pool = insert(pool, piece.stretches, np.array(piece.size, np.int32))
    return pool


def _check_ready(engine: Engine, layout: PoolLayout) -> None:
    if layout.is_global:
        engine.agree_with_other_hosts(layout.spec)
    elif not engine.sampler.can_draw(layout.spec):
        raise engine.sampler.not_ready(layout.spec)


def _refuse_priorities(engine: Engine) -> None:
    if engine.sampler.selector.weighted:
        raise ValueError(
            "A pool cannot follow priorities: its rows arrive with their neighbours, and stay "
            "while the priorities change. Use sample or batches, or leave out `prioritize`."
        )


def _schema_of(like: Segment, engine: Engine) -> Schema:
    """The schema that a store of such segments has. The example may be from `jax.eval_shape`."""
    check_segment(like)
    schemas = []

    def infer(segment: Segment) -> None:
        settings = engine.settings_for(segment)
        schemas.append(validate(segment, None, settings, engine.known_schema()).schema)

    is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(like))
    jax.eval_shape(infer, like) if is_abstract else infer(like)
    return engine.as_drawn(schemas[0])
