"""The shapes of one member's ring in a pool."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn

import jax
from jax.sharding import NamedSharding, PartitionSpec

from stitcher._src.base.units import format_bytes
from stitcher._src.device import memory
from stitcher._src.device.placement import Placement, split_axes
from stitcher._src.index.schema import Leaf, Schema
from stitcher._src.read import widths
from stitcher._src.read.plan import Plan
from stitcher._src.read.population import Stores
from stitcher._src.relabel.relabelers import Relabelers
from stitcher_storage import floor_pow2

OLD_POOL = (
    "This pool was saved by an earlier release, which held neighbouring rows, and it cannot be "
    "restored. No step is lost: leave it out of what you restore, and make a new one with "
    "buffer.pool(rows)."
)

_PIECE_BYTES, _PIECE_ROWS = 2**22, 2**12  # The most that one program writes into a ring.


@dataclass(frozen=True)
class Layout:
    """A ring's static description. Equal layouts share their compiled programs.

    Attributes:
        rows: The number of rows that was asked for.
        sharding: The sharding of a batch's axes. The ring is split over all devices that it names.
        plan: The form of the ring's rows.
        wide: The form of its batches. It differs from `plan` only while there is an `overflow`.
    """

    rows: int
    sharding: NamedSharding | None
    plan: Plan
    wide: Plan

    @cached_property
    def bare(self) -> "Layout":
        """Without its relabeler: see `Plan.bare`."""
        return replace(self, plan=self.plan.bare, wide=self.wide.bare)

    @cached_property
    def axes(self) -> tuple[str, ...]:
        """The mesh axes that the ring is split over."""
        return split_axes(self.sharding)

    @cached_property
    def shards(self) -> int:
        return math.prod(self.sharding.mesh.shape[x] for x in self.axes) if self.sharding else 1

    @cached_property
    def local_shards(self) -> int:
        """The number of shards that this process fills."""
        placement = self.placement(1)
        return placement.local_shape[0] if placement else 1

    @property
    def is_global(self) -> bool:
        return self.sharding is not None and not self.sharding.is_fully_addressable

    @property
    def capacity(self) -> int:
        """The rows in each shard."""
        return self.per_shard(self.rows)

    @property
    def piece(self) -> int:
        """The rows for each shard that are written together. One program serves every refill."""
        return min(floor_pow2(_PIECE_BYTES // self.wide.row_bytes), _PIECE_ROWS, self.capacity)

    def per_shard(self, rows: int) -> int:
        return -(-min(rows, self.rows) // self.shards)

    def placement(self, count: int) -> Placement | None:
        """Where arrays with `count` rows for each shard go."""
        if self.sharding is None:
            return None
        split = NamedSharding(self.sharding.mesh, PartitionSpec(self.axes or None))
        return Placement.of(split, (count * self.shards,))

    def shared(self, stores: Stores) -> "Layout":
        """This layout, with those leaves unpacked that some of these stores pack in another way."""
        slots = own = widths.of(self.plan.schema)
        for snapshot, _, _ in stores if own else ():
            theirs = {x.name: x.patched and x.patched.packing for x in snapshot.schema.leaves}
            for leaf in self.plan.schema.leaves:
                if leaf.patched and leaf.patched.packing != theirs[leaf.name]:
                    slots = slots | {leaf.name: widths.UNPACKED}
        if slots == own:
            return self
        plan = replace(self.plan, schema=widths.with_slots(self.plan.schema, slots))
        return replace(self, plan=plan, wide=plan)

    def widened(self, stores: Stores) -> Plan:
        """Returns `plan` with enough slots for every row of these stores.

        Raises:
            ValueError: The stores' schema or packing differs from the ring's.
        """
        self.check_source(stores[0].snapshot.schema, self.plan.relabel)
        if self.shared(stores) is not self:
            raise ValueError(
                "This pool has its rows packed by another buffer's plan. Make a pool from this "
                "buffer, or give both one packing, such as that from stitcher.advise."
            )
        leaves = [leaf for leaf in self.plan.schema.leaves if leaf.patched]
        return self.with_slots(*({x.name: y.snapshot.slots(x) for x in leaves} for y in stores))

    def with_slots(self, *choices: widths.Slots) -> Plan:
        """Returns `plan` with each leaf's slots raised to the largest count in `choices`."""
        own = widths.of(self.plan.schema)
        slots = {
            leaf.name: min(max(x.get(leaf.name, 0) for x in (own, *choices)), math.prod(leaf.shape))
            for leaf in self.plan.schema.varying
        }
        if slots == own:
            return self.plan
        schema = widths.with_slots(self.plan.schema, slots, at_any_cost=True)
        return replace(self.plan, schema=schema)

    def unwidened(self, stores: Stores) -> Plan:
        """`plan`, for a ring whose shapes cannot grow. It raises unless all rows fit."""
        wide = self.widened(stores).schema.leaves
        for leaf, own in zip(wide, self.plan.schema.leaves, strict=True):
            if leaf.slots > own.slots:
                raise ValueError(
                    f"A row of {leaf.label} has more outliers than the {own.slots:,} slots of "
                    "this pool, whose shapes cannot grow here. The store has lost nothing. Make "
                    f"room with patch_slots={leaf.slots} or more, and make the pool again."
                )
        return self.plan

    def check_source(self, schema: Schema | None, relabel: Relabelers) -> None:
        """Raises a `ValueError` unless such a buffer's rows can go into such a ring."""
        if relabel != self.plan.relabel:
            raise ValueError(
                "This pool was made by a buffer with another `relabel` or other `goals`, which "
                "would score the new rows. Make a pool from this buffer."
            )
        if schema is None or schema is self.plan.schema:
            return
        ours, theirs = _leaves(self.plan.schema), _leaves(schema)
        if ours != theirs:
            raise ValueError(
                f"This pool is for other segments: it has {_unmatched(ours, theirs)} where the "
                f"store has {_unmatched(theirs, ours)}. Give a `like` that is as they are stored, "
                "or none."
            )


def check_size(layouts: Sequence[Layout]) -> None:
    """Raises a `ValueError` if such rings would not fit in memory. A GPU says so itself."""
    needed = sum(x.plan.row_bytes * x.capacity * x.local_shards for x in layouts)
    if jax.default_backend() == "cpu" and needed > (room := memory.room()):
        leaves = [leaf for layout in layouts for leaf in layout.plan.schema.leaves]
        raise ValueError(
            f"A pool of {sum(x.rows for x in layouts):,} such rows needs {format_bytes(needed)}, "
            f"and this process has room for {format_bytes(room)}. Ask for fewer rows, or pack "
            "the observations."
            + ' It holds "auto" leaves packed only once they have a plan that all its stores share.'
            * any(leaf.auto and not leaf.packing for leaf in leaves)
        )


def _leaves(schema: Schema) -> list[Leaf]:
    """Returns all the schema's leaves, without the packing details that depend on the data."""
    schema = widths.unpacked(schema)
    return [replace(x, auto=False) for x in (*schema.leaves, *schema.state.leaves, *schema.derived)]


def _unmatched(leaves: list[Leaf], others: list[Leaf]) -> str:
    odd = [x for x in leaves if x not in others]
    names = [f"{x.label} {x.dtype}{list(x.shape)}{' packed' * bool(x.packing)}" for x in odd]
    return ", ".join(names) or "nothing"


def __getattr__(name: str) -> NoReturn:
    """Raises a clear error when a pickled pool in the old format asks for one of its classes."""
    raise ValueError(OLD_POOL) if name in ("Stretches", "MixedPool") else AttributeError(name)
