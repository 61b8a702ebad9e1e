"""Works out the shapes of a new pool, for a reader and for `in_jit` alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from stitcher._src.api.own_store import OwnStore
from stitcher._src.base import trees
from stitcher._src.base.checks import check_int
from stitcher._src.base.segment import Segment, check_segment
from stitcher._src.base.tensors import without_tensors
from stitcher._src.device.placement import named
from stitcher._src.index.schema import Schema
from stitcher._src.read import widths
from stitcher._src.read.live import LiveStore
from stitcher._src.read.plan import Plan
from stitcher._src.read.pool import filling, overflow
from stitcher._src.read.pool.layout import OLD_POOL, Layout, check_size
from stitcher._src.read.pool.pool import Pool
from stitcher._src.read.pool.ring import empty_ring
from stitcher._src.read.population import Population
from stitcher._src.read.request import Form
from stitcher._src.read.source import Source
from stitcher._src.write.settings import AUTO, Settings
from stitcher._src.write.validate import validate

MAX_ROWS = 2**30


def new_pool(source: Source, rows: int, like: Segment | None, form: Form) -> Pool:
    """Returns a full pool. With `like`, members that have nothing to draw get empty rings."""
    source.poll()
    layouts = layouts_for([source], rows, like, form, can_grow=True)
    if like is None:
        layout = next(iter(layouts.values()))
        source.check_ready(layout.plan.spec, is_global=layout.is_global)
    return filling.fill(source, Pool({i: empty_ring(x) for i, x in layouts.items()}, source.shares))


def template(source: Source, rows: int, like: Segment | None, form: Form) -> Pool:
    """Returns an empty pool shaped like the latest pool of this form, also after a resume."""
    if source.state.had_old_pool:
        raise ValueError(OLD_POOL)
    rings = {}
    for i, layout in layouts_for([source], rows, like, form, can_grow=True, as_last=True).items():
        rings[i], last = empty_ring(layout), filling.noted_shapes(source, i, layout.plan.spec)
        if last and last["spare"]:
            rings[i] = overflow.resized(rings[i], layout.with_slots(last["wide"]), last["spare"])
    return Pool(rings, source.shares)


def layouts_for(
    runs: Sequence[Source],
    rows: int,
    like: Segment | None,
    form: Form,
    *,
    can_grow: bool,
    as_last: bool = False,
) -> dict[int, Layout]:
    """Returns each member's layout, for a pool that any of these sources can fill.

    Args:
        can_grow: Whether its rings may get an overflow.
        as_last: Whether to use the slot counts of the latest such pool, not those needed now.

    Raises:
        NotReady: Neither `like` nor a store gives the shapes.
    """
    if unknown := [name for name in form if name not in Form.__annotations__]:
        raise TypeError(
            f"pool takes {', '.join(Form.__annotations__)}, not {unknown[0]}. Give gamma and "
            "unpack to pool.sample, and beta too. Its batches are JAX arrays."
        )
    options: dict[str, Any] = dict(form)
    sharding = (given := options.pop("sharding", None)) and named(given)
    source, spec = runs[0], runs[0].request(1, gamma=1, **options).spec
    is_global = bool(sharding and not sharding.is_fully_addressable)
    if spec.length is None:
        raise ValueError(
            "A pool's shapes never change, so its window needs a length. For whole episodes, pass "
            'Window(length, start="episode").'
        )
    source.check_alike()
    layouts = {}
    for i, share in source.split_rows(check_int("rows", rows, 1, MAX_ROWS)).items():
        members = [run.members[i] for run in runs]
        member = min(members, key=lambda member: member.provider.known_schema() is None)
        if not member.relabelers.jit:
            raise ValueError(
                "pool.sample scores rows inside your program, so Hindsight needs jit=True. With "
                "jit=False, use sample or batches."
            )
        schema = known = member.provider.known_schema()
        if like is not None and not (known and source.shares):  # In a mixture, others may differ.
            schema = _schema_of(like, member)
        if schema is None:
            raise source.named(i, member.not_ready(spec))
        spec.check_schema(schema)
        plan = Plan(schema, member.relabelers, spec, member.selector.weighted or is_global)
        Layout(share, sharding, plan, plan).check_source(known, member.relabelers)
        last = as_last and filling.noted_shapes(source, i, spec)
        own = last["slots"] if last else _slots(members, schema, is_global, can_grow)
        plan = replace(plan, schema=widths.with_slots(schema, own))
        layouts[i] = Layout(share, sharding, plan, plan)
    check_size(list(layouts.values()))
    return layouts


def _slots(
    members: Sequence[Population], schema: Schema, is_global: bool, can_grow: bool
) -> widths.Slots:
    """Returns the slot counts of a ring that any of these populations can fill."""
    least = max(member.patch_slots for member in members)
    snapshots = [store.snapshot for member in members for store in member.provider.stores()]
    # All hosts must arrive at the same shapes, whatever they hold.
    needed = widths.needed(snapshots, least) if snapshots and not is_global else {}
    slots = {}
    for leaf in schema.varying:
        fewest = max(leaf.slots, least)
        slots[leaf.name] = needed.get(leaf.name, fewest)
        if leaf.auto and (is_global or len(members) > 1):  # Each buffer plans its own packing.
            slots[leaf.name] = widths.UNPACKED
        elif can_grow and (slots[leaf.name] - fewest) * leaf.slot_bytes > leaf.stored_bytes:
            slots[leaf.name] = fewest  # Use the overflow rather than double every row.
    return slots


def _schema_of(like: Segment, member: Population) -> Schema:
    """The schema that a store of such segments has. The example may be from `jax.eval_shape`."""
    check_segment(like := without_tensors(like))
    provider, schemas = member.provider, []
    store = provider.published if isinstance(provider, LiveStore) else provider

    def infer(segment: Segment) -> None:
        own = store.stitcher.settings if isinstance(store, OwnStore) else None
        settings = own or _settings_like(segment, member)
        schemas.append(validate(segment, None, settings, provider.known_schema()).schema)

    is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(like))
    jax.eval_shape(infer, like) if is_abstract else infer(like)
    return provider.schema_for(schemas[0]) if isinstance(provider, LiveStore) else schemas[0]


def _settings_like(example: Segment, member: Population) -> Settings:
    """Reconstructs, for a store that is not ours, the settings that decide its schema."""
    settings, schema = Settings(1, "same_step", member.relabel), member.provider.known_schema()
    settings.functions = member.provider.derive
    obs = schema.obs.build(schema.obs.leaves) if schema else example.obs
    for (keys, _), leaf in zip(trees.paths(obs), trees.flatten(obs)[0], strict=True):
        if getattr(leaf, "auto", False):
            settings.packings[keys] = AUTO
        elif packing := getattr(leaf, "packing", None):
            settings.packings[keys] = packing
    return settings
