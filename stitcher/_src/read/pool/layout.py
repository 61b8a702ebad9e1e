"""The shapes of a pool. They follow from its arguments and the schema, never from the data."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, TypedDict

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from stitcher._src.base.arrays import Array
from stitcher._src.base.checks import check_int
from stitcher._src.base.window import Window
from stitcher._src.device.placement import Placement, named, split_axes
from stitcher._src.index.schema import Field, Leaf, Schema
from stitcher._src.read.request import BatchSpec, Pad, Request
from stitcher._src.read.sequences import StepFlags
from stitcher._src.read.stored_batch import Leaves, narrow_fields
from stitcher._src.relabel.relabeler import Relabeler
from stitcher_storage import floor_pow2

MAX_ROWS = 2**30

_STRETCH_ROWS = 128  # Its two ends waste a chunk between them, and chunks have up to 64 steps.
_FEWEST_STRETCHES = 256  # A small pool has shorter ones, so that its rows still vary.
# The allocator reuses so much. With half as much a refill takes 10% longer, and with twice 30%.
_PIECE_BYTES = 20 * 2**20
_PLANNING_BYTES = 500  # Of indices, for each state.


class Form(TypedDict, total=False):
    """The options of `sample` that a pool fixes when it is made."""

    n_step: int
    window: int | Literal["episode"] | Window | None
    stack: int
    pad: Pad
    sharding: Sharding | None


class Stretches(NamedTuple):
    """N stretches of S positions, as they are stored. A row may start at R of the positions.

    A position holds a state, and the row that leaves that state if there is one.

    Attributes:
        size: `[N]`: how many rows can be drawn from each. It is 0 for an empty one.
        starts: `[N, R]`: which of the R those rows are, in its first `size` entries.
        index: `[N, S, 3]`: each position's time, lane and step within its episode.
        flags: `[N, S, 6]`: the `StepFlags`.
        known: `[N, S]`: whether there is a state.
        obs, action, reward, goal, extras: `[N, S, ...]`.
        relabeled, goal_index, goal_state, goal_ids: `[N, R, ...]`, as in a `StoredBatch`.
        state: `[N, ...]`: the recurrent state, for windows that start at a segment.
        host_rows: `[N]`: in a pool that spans hosts, the rows that each was drawn among.
    """

    size: Array
    starts: Array
    index: Array  # type: ignore[assignment]  # It hides `tuple.index`.
    flags: Array
    known: Array
    obs: Leaves
    action: Leaves
    reward: Leaves
    goal: Leaves
    extras: Leaves
    relabeled: Array
    goal_index: Array
    goal_state: Leaves | None = None
    goal_ids: Array | None = None
    state: Leaves | None = None
    host_rows: Array | None = None


@dataclass(frozen=True)
class PoolLayout:
    """All of a pool but its arrays. Equal layouts share their compiled programs.

    Attributes:
        rows: As many as were asked for.
        sharding: Of a batch's axes. The stretches are split over all the devices that it names.
        leaves: What the layout takes from `schema`, to be compared and hashed.
    """

    rows: int
    spec: BatchSpec
    sharding: NamedSharding | None
    relabel: Relabeler | None
    leaves: Hashable = field(repr=False)
    schema: Schema = field(compare=False, repr=False)

    @classmethod
    def of(cls, rows: int, form: Form, schema: Schema, relabel: Relabeler | None) -> Self:
        spec, sharding = check_form(rows, form, relabel)
        return cls(int(rows), spec, sharding, relabel, _describe(schema), schema)

    def with_schema(self, schema: Schema) -> Self:
        return replace(self, leaves=_describe(schema), schema=schema)

    @cached_property
    def without_relabeler(self) -> "PoolLayout":
        return replace(self, relabel=None)

    @property
    def before(self) -> int:
        """The positions that a row needs before its own."""
        return self.spec.stack - 1

    @property
    def after(self) -> int:
        """The positions that a row needs after its own."""
        assert self.spec.length is not None
        return self.spec.length

    @cached_property
    def stretch_rows(self) -> int:
        """R. Where the pool is large enough, `before` and `after` add a fifth to it at most."""
        if self.spec.start != "any":  # Few rows start such a window, so each is kept alone.
            return 1
        usual = min(max(self.rows // _FEWEST_STRETCHES, 16), _STRETCH_ROWS)
        return min(max(usual, 5 * (self.before + self.after)), -(-self.rows // self.shards))

    @property
    def positions(self) -> int:
        """S."""
        return self.before + self.stretch_rows + self.after

    @cached_property
    def axes(self) -> tuple[str, ...]:
        """Those of the mesh that the stretches are split over."""
        return split_axes(self.sharding)

    @cached_property
    def shards(self) -> int:
        return math.prod(self.sharding.mesh.shape[x] for x in self.axes) if self.sharding else 1

    @cached_property
    def local_shards(self) -> int:
        """Those that this process fills."""
        placement = self.placement(1)
        return placement.local_shape[0] if placement else 1

    @property
    def is_global(self) -> bool:
        return self.sharding is not None and not self.sharding.is_fully_addressable

    @property
    def capacity(self) -> int:
        """The stretches in each shard."""
        return self.stretches_for(self.rows)

    @cached_property
    def stretch_bytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.shapes(1)))

    @cached_property
    def piece(self) -> int:
        """The stretches for each shard that are read, sent and written together."""
        nbytes = max(self.stretch_bytes, self.positions * _PLANNING_BYTES) * self.shards
        return min(floor_pow2(_PIECE_BYTES // nbytes), self.capacity)

    def stretches_for(self, rows: int) -> int:
        """How many stretches each shard needs, for about so many rows in all."""
        return -(-min(rows, self.rows) // (self.stretch_rows * self.shards))

    def placement(self, count: int) -> Placement | None:
        """Where arrays with `count` stretches for each shard go."""
        if self.sharding is None:
            return None
        split = NamedSharding(self.sharding.mesh, PartitionSpec(self.axes or None))
        return Placement.of(split, (count * self.shards,))

    def shapes(self, count: int) -> Any:
        """`Stretches` of `jax.ShapeDtypeStruct`, for so many stretches."""
        schema, rows, positions = self.schema, self.stretch_rows, self.positions

        def array(dtype: Any, *shape: int) -> Any:
            return jax.ShapeDtypeStruct((count, *shape), jax.dtypes.canonicalize_dtype(dtype))

        def leaves(field: Field, *axes: int) -> Leaves:
            return [array(x.stored_dtype, *axes, *x.stored_shape) for x in field.leaves]

        goal_field = self.relabel.goal_field(schema) if self.relabel else None
        return Stretches(
            size=array(np.int32),
            starts=array(np.min_scalar_type(rows - 1), rows),
            index=array(np.int32, positions, 3),
            flags=array(bool, positions, len(StepFlags._fields)),
            known=array(bool, positions),
            relabeled=array(bool, rows),
            goal_index=array(np.int32, rows, 3),
            goal_state=leaves(goal_field, rows) if goal_field else None,
            goal_ids=array(np.int32, rows) if self.relabel and not goal_field else None,
            state=leaves(schema.state) if self.spec.start == "segment" else None,
            host_rows=array(np.float32) if self.is_global else None,
            **{name: leaves(field, positions) for name, field in schema.fields.items()},
        )

    def narrowed(self, stretches: Stretches) -> Stretches:
        """Stretches from the store in the dtypes of `shapes`. An error names the user's leaf."""
        return stretches._replace(**narrow_fields(stretches, self.schema, self.relabel))

    def check_source(self, schema: Schema | None, relabel: Relabeler | None) -> None:
        """Raises a `ValueError` unless such a buffer's rows can go into such a pool."""
        if relabel != self.relabel:
            raise ValueError(
                "This pool was made by a buffer with another `relabel`, which would score the new "
                "rows. Make a pool from this buffer."
            )
        if schema is None or schema is self.schema:
            return
        # Whether the rows of these fit is for `widths.check_fit` to say.
        varying = dict.fromkeys(leaf.name for leaf in schema.varying)
        ours, theirs = (
            [
                replace(x, packing=None, auto=False) if x.name in varying else x
                for x in (*each.leaves, *each.state.leaves, *each.derived)
            ]
            for each in (self.schema, schema)
        )
        if any(x.packing and not x.patched for x in self.schema.leaves if x.name in varying):
            ours = list(self.schema.leaves)
        if ours != theirs:
            raise ValueError(
                f"This pool is for other segments: it has {_unmatched(ours, theirs)} where the "
                f"store has {_unmatched(theirs, ours)}. Give a `like` that is as they are stored, "
                "or none."
            )


def check_form(
    rows: int, form: Form, relabel: Relabeler | None
) -> tuple[BatchSpec, NamedSharding | None]:
    """The spec and the sharding of a pool's batches, if there can be such a pool."""
    check_int("rows", rows, 1, MAX_ROWS)
    if unknown := [name for name in form if name not in Form.__annotations__]:
        raise TypeError(
            f"pool takes {', '.join(Form.__annotations__)}, not {unknown[0]}. Give gamma and "
            "unpack to pool.sample."
        )
    options: dict[str, Any] = dict(form)
    sharding = options.pop("sharding", None)
    spec = Request.of(1, gamma=1, **options).spec
    if spec.length is None:
        raise ValueError(
            "A pool's shapes never change, so its window needs a length. For whole episodes, pass "
            'Window(length, start="episode").'
        )
    if relabel and not relabel.jit:
        raise ValueError(
            "pool.sample scores rows inside your program, so Hindsight needs jit=True. With "
            "jit=False, use sample or batches."
        )
    return spec, None if sharding is None else named(sharding)


def _unmatched(leaves: Sequence[Leaf], others: Sequence[Leaf]) -> str:
    odd = [x for x in leaves if x not in others]
    names = [f"{x.label} {x.dtype}{list(x.shape)}{' packed' * bool(x.packing)}" for x in odd]
    return ", ".join(names) or "nothing"


def _describe(schema: Schema) -> Hashable:
    """A schema's leaves and trees. Its lanes play no part in a pool."""
    fields = (*schema.fields.values(), schema.state)
    return tuple((x.leaves, x.derived, x.structure) for x in fields)
