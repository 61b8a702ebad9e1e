"""Joins the batches of several sources into one, with exact shares. It is pure.

Picture the batch's N rows in a line, source after source. Where N times a share is not an integer,
one random shift rounds all the borders together: each count is then off by less than a row, and
right on average. The rows are assigned round-robin to the batch's *slices*, which are the runs
along its last axis that lie on one device. So every minibatch and every device has the shares too.

Shapes must not depend on chance, so each source draws the most rows that a slice can need.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from stitcher._src.base import trees
from stitcher._src.base.arrays import Array, PyTree, namespace
from stitcher._src.base.dtypes import move
from stitcher._src.base.window import WindowBatch
from stitcher._src.device.placement import split_axes
from stitcher._src.index.schema import Schema
from stitcher._src.packing.masking import masked
from stitcher._src.packing.packed import unpack_tree
from stitcher._src.read.assemble import AnyBatch
from stitcher._src.read.plan import Plan
from stitcher._src.read.request import Request

LANES_A_SOURCE = 2**24  # A mixed batch numbers the lanes of source i from i times this.
MAX_SOURCES = 2**31 // LANES_A_SOURCE
SHIFTS = 2**24  # The steps into which the random shift divides one row.

_WITHOUT_TIME = ("goal", "relabeled", "state", "index", "goal_index", "weight", "source")


@dataclass(frozen=True)
class Split:
    """How a mixed batch of `shape` is made. Each distinct `Split` compiles its own program.

    Attributes:
        trees_from: The source whose classes the batch's trees have.
        axes: The mesh's axes over which the batch is split, also inside a user's `shard_map`.
    """

    shares: tuple[float, ...]
    shape: tuple[int, ...]
    sharding: NamedSharding | None
    trees_from: int
    unpack: bool
    axes: tuple[str, ...]

    @classmethod
    def of(cls, shares: tuple[float, ...], request: Request, plans: Mapping[int, Plan]) -> "Split":
        """Returns a request's split. Its trees have the user's classes, if any plan knows them."""
        trees_from = next((i for i, plan in plans.items() if not plan.schema.from_store), 0)
        at = request.placement
        shape, sharding = (at.shape, at.sharding) if at else (request.shape, None)
        return cls(shares, shape, sharding, trees_from, request.unpack, split_axes(sharding))

    @cached_property
    def slice_rows(self) -> int:
        """The rows of one slice."""
        return (self.sharding.shard_shape(self.shape) if self.sharding else self.shape)[-1]

    @cached_property
    def slices(self) -> int:
        return math.prod(self.shape) // self.slice_rows

    @cached_property
    def borders(self) -> list[int]:
        """Where each source begins in the line, and where the last ends, in `SHIFTS` of a row."""
        totals = list(itertools.accumulate(self.shares, initial=0.0))
        return [round(x / totals[-1] * math.prod(self.shape) * SHIFTS) for x in totals]

    @cached_property
    def shapes(self) -> dict[int, tuple[int, ...]]:
        """The shape of the batch that each source must draw. Sources with no share are omitted."""
        *lead, last = self.shape
        most = (-((a - b) // (SHIFTS * self.slices)) for a, b in itertools.pairwise(self.borders))
        return {i: (*lead, rows * last // self.slice_rows) for i, rows in enumerate(most) if rows}


@lru_cache(256)
def split(shares: tuple[float, ...], request: Request) -> Mapping[int, Request]:
    """What each source must draw for a mixed batch."""
    shapes = Split.of(shares, request, {}).shapes
    return {i: request.packed(shape) for i, shape in shapes.items()}


@partial(jax.jit, static_argnums=0)
def mix(
    how: Split, batches: Mapping[int, AnyBatch], shifts: Array, ready: Array | None = None
) -> AnyBatch:
    """Joins the sources' batches into one. A leaf stays packed if all sources pack it alike.

    Args:
        shifts: `int32[2]`, uniform from 0 to `SHIFTS`.
        ready: `[shards]`. Where it is false, a shard's rows are zeros.

    Raises:
        ValueError: The batches differ in a leaf.
    """
    here: Callable[..., AnyBatch] = partial(mix_here, how)
    if how.sharding:
        rows, shards = how.sharding.spec, PartitionSpec(how.axes or None)
        specs: Any = {"in_specs": (rows, PartitionSpec(), shards), "out_specs": rows}
        here = jax.shard_map(here, mesh=how.sharding.mesh, check_vma=False, **specs)
    return here(batches, shifts, ready)


def check_schemas(schemas: Mapping[int, Schema], *, relabels: bool) -> None:
    """`check_alike`, before any row is drawn. A PRNG key counts as its data."""
    names = ["obs", "action", "extras"] + ["reward", "goal"] * (not relabels)

    def rows(schema: Schema) -> dict[str, Any]:
        leaves = jax.tree.leaves([schema.fields[name].outline() for name in names])
        dtype = jax.dtypes.canonicalize_dtype
        return {x.label: jax.ShapeDtypeStruct(x.host_shape, dtype(x.host_dtype)) for x in leaves}

    check_alike({i: rows(schema) for i, schema in schemas.items()})


def check_alike(sources: Mapping[int, Mapping[str, Any]], leading: int = 0) -> None:
    """Raises a `ValueError` that names the first leaf in which two sources differ.

    Args:
        sources: Each one's leaves by their labels. Their first `leading` axes may differ.
    """

    def describe(x: Any) -> str:
        return "missing" if x is None else f"{x.dtype}{list(x.shape[leading:])}"

    (first, ours), *others = sources.items()
    for other, theirs in others:
        for label in {**ours, **theirs}:
            if (a := describe(ours.get(label))) != (b := describe(theirs.get(label))):
                fix = (
                    "Give every source the same kind of goal, as by the same `relabel`."
                    if label.startswith(("goal", "own_goal"))
                    else "Make them alike: change the segments or episodes before you add them."
                )
                raise ValueError(
                    f"These sources cannot mix: {label} is {a} in source {first}, and {b} in "
                    f"source {other}. {fix}"
                )


def mix_here(
    how: Split, batches: Mapping[int, AnyBatch], shifts: Array, ready: Array | None = None
) -> AnyBatch:
    """`mix` for the rows of one device, or for NumPy arrays."""
    batches, axis = _of_one_length(batches, len(how.shape)), len(how.shape) - 1
    if weighted := any(batch.weight is not None for batch in batches.values()):
        batches = {i: _with_weight(batch) for i, batch in batches.items()}
    leaves = {i: by_label(batch) for i, batch in batches.items()}
    check_alike(leaves, axis + 1)

    model = batches.get(how.trees_from) or next(iter(batches.values()))
    source, row = _places(how, (*model.relabeled.shape[:-1], how.slice_rows), shifts)
    sizes = [x.relabeled.shape[-1] if (x := batches.get(i)) else 0 for i in range(len(how.shares))]
    row += namespace(source).asarray(np.cumsum([0, *sizes], dtype=np.int32))[source]
    index = (*np.indices(source.shape, np.int32, sparse=True)[:axis], row)

    def join(label: str) -> PyTree:
        parts = [each[label] for each in leaves.values()]
        if len({jax.tree.structure(x) for x in parts}) > 1:
            parts = unpack_tree(parts)
        return jax.tree.map(lambda *xs: move(_join_and_take, xs, index), *parts)

    batch: AnyBatch = trees.flatten(model)[1].unflatten(map(join, by_label(model)))
    offset = namespace(source).stack([0 * source, source * LANES_A_SOURCE, 0 * source], axis=-1)
    goals = batch.goals and {
        name: replace(x, goal_index=x.goal_index + offset) for name, x in batch.goals.items()
    }
    batch = replace(
        batch,
        index=batch.index + offset,
        goal_index=batch.goal_index + offset,
        weight=_balanced(how, batch.weight, source) if weighted else None,
        source=source,
        goals=goals,
    )
    batch = unpack_tree(batch) if how.unpack else batch
    return batch if ready is None else jax.tree.map(partial(masked, jnp.all(ready)), batch)


def _places(how: Split, shape: tuple[int, ...], shifts: Array) -> tuple[Any, Any]:
    """Returns each local row's source, and its position among that source's rows in its slice."""
    whole, rest = np.array([divmod(x, SHIFTS) for x in how.borders[:-1]], np.int32).T
    starts = whole + (rest + shifts[0]) // SHIFTS
    *positions, in_slice = np.indices(shape, np.int32, sparse=True)
    number = _device_along(how, len(positions))
    for axis, position in enumerate(positions):
        number = number * how.shape[axis] + _device_along(how, axis) * shape[axis] + position
    # Golden-ratio order spreads the sources evenly, so any part of a slice has about the shares.
    golden = np.arange(how.slice_rows) * (5**0.5 - 1) / 2 % 1
    order = np.argsort(np.argsort(golden)).astype(np.int32)
    place = order[in_slice] * how.slices + (number + shifts[1]) % how.slices
    place = namespace(shifts).broadcast_to(place, shape)
    source = (place[..., None] >= starts.reshape(*[1] * len(shape), -1)).sum(-1, np.int32) - 1
    return source, (place - starts[source]) // how.slices


def _device_along(how: Split, axis: int) -> Any:
    names = tuple(how.sharding.spec)[axis : axis + 1] if how.sharding else ()
    return jax.lax.axis_index(names[0]) if jax.tree.leaves(names) else 0


def _join_and_take(*arguments: Any) -> Array:
    *parts, index = arguments
    return namespace(index[-1]).concatenate(parts, axis=len(index) - 1)[index]


def by_label(batch: AnyBatch) -> dict[str, Any]:
    return {path[1:]: x for path, x in trees.by_path(batch).items()}


def _of_one_length(batches: Mapping[int, AnyBatch], axis: int) -> Mapping[int, AnyBatch]:
    """Pads windows of whole episodes to the longest. Time is at `axis`."""
    lengths = {i: x.valid.shape[axis] for i, x in batches.items() if isinstance(x, WindowBatch)}

    def padded(batch: Any, more: int) -> Any:
        def pad(x: Array) -> Array:
            zeros = namespace(x).zeros_like(x, shape=(*x.shape[:axis], more, *x.shape[axis + 1 :]))
            return namespace(x).concatenate([x, zeros], axis)

        timed = {x.name: getattr(batch, x.name) for x in fields(batch)}
        goals = timed.pop("goals", None)
        timed = unpack_tree({name: x for name, x in timed.items() if name not in _WITHOUT_TIME})
        timed = jax.tree.map(lambda x: move(pad, (x,)), timed)
        timed |= {"goals": {name: padded(x, more) for name, x in goals.items()}} if goals else {}
        return replace(batch, **timed)

    missing = {i: max(lengths.values()) - length for i, length in lengths.items()}
    return {i: padded(x, missing[i]) if missing.get(i) else x for i, x in batches.items()}


def _with_weight(batch: AnyBatch) -> AnyBatch:
    ones: Any = namespace(batch.relabeled).ones(batch.relabeled.shape, np.float32)
    return replace(batch, weight=ones) if batch.weight is None else batch


def _balanced(how: Split, weight: Any, source: Array) -> Any:
    """Weights whose mean is the same in every source, so that a weighted loss keeps the shares."""
    xp = namespace(source)
    is_from = (source.reshape(-1, 1) == np.arange(len(how.shares), dtype=np.int32)[None]).astype(
        weight.dtype
    )
    totals = is_from.sum(axis=0), (is_from * weight.reshape(-1, 1)).sum(axis=0)
    rows, mass = jax.lax.psum(totals, how.axes) if how.axes else totals
    weight = weight * (rows / xp.where(mass > 0, mass, 1))[source]
    return weight / (jax.lax.pmax(weight.max(), how.axes) if how.axes else weight.max())
