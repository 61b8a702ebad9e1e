"""`Plan`: what one form of batch consists of, and how its rows become a batch on the device."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from stitcher._src.base.arrays import Array, PyTree
from stitcher._src.device.bundle import Bundle
from stitcher._src.device.narrowing import narrow
from stitcher._src.device.placement import on_cpu
from stitcher._src.index.schema import FIELDS, Leaf, Schema
from stitcher._src.packing.packed import unpack_tree
from stitcher._src.read import on_host, programs
from stitcher._src.read.assemble import AnyBatch, assemble, to_trees
from stitcher._src.read.contents import Contents, contents_of
from stitcher._src.read.footprint import bytes_a_row
from stitcher._src.read.request import BatchSpec, Request
from stitcher._src.read.rows import GoalRows, Rows
from stitcher._src.read.sequences import SequenceInfo, StepFlags, frame_count
from stitcher._src.relabel.relabelers import Relabelers
from stitcher._src.relabel.transitions import RowFlags

# Slicing a leaf out of a joined array is a separate XLA kernel, which takes 25 ms to compile.
# Leaves sent separately pass through or share their kernels: 200 compile in 0.4 s, not in 11.
_MOST_JOINED = 48


@dataclass(frozen=True, eq=False)
class Plan:
    """All that is fixed for batches of one form, whatever their size. Equal plans share programs.

    Attributes:
        schema: The form in which rows are sent to the device, from `widths`.
        spec: The batch's options. A window always has a length here, even for whole episodes.
        weighted: Whether rows have importance weights.
    """

    schema: Schema
    relabel: Relabelers
    spec: BatchSpec
    weighted: bool

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Plan, (self.schema, self.relabel, self.spec, self.weighted)

    @cached_property
    def bare(self) -> "Plan":
        """This plan without its relabelers, which a program's static arguments would keep alive."""
        return replace(self, relabel=Relabelers())

    @cached_property
    def length(self) -> int:
        """The steps that a row spans."""
        assert self.spec.length is not None
        return self.spec.length

    @cached_property
    def contents(self) -> Contents:
        return contents_of(self.schema, self.relabel, self.spec)

    @cached_property
    def uses(self) -> list[tuple[Leaf, list[tuple[str, int]]]]:
        """Each leaf of the schema, with the fields that read it, and its position in each."""
        uses: dict[str, list[tuple[str, int]]] = {leaf.name: [] for leaf in self.schema.leaves}
        for name in self.contents.fields:
            for position, leaf in enumerate(self.contents.leaves(name) if name != "state" else ()):
                if leaf:
                    uses[leaf.name].append((name, position))
        return [(leaf, uses[leaf.name]) for leaf in self.schema.leaves]

    @cached_property
    def time_axes(self) -> dict[str, tuple[int]]:
        """For the fields that have several steps for each row, how many."""
        axes = {goal.key: (goal.stack,) for goal in self.contents.goals if goal.stack > 1}
        if not self.spec.is_plain:
            axes |= dict.fromkeys(FIELDS, (self.length,))
            axes["obs"] = (frame_count(self.length, self.spec.stack),)
        return axes

    @cached_property
    def row_bytes(self) -> int:
        """The bytes of one row, still packed."""
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.shapes(1)))

    def footprint(self, request: Request) -> int:
        """The host memory that each row of such a batch takes at its peak."""
        if (key := (request.unpack, request.on_host)) not in self._footprints:
            options = {"unpack": request.unpack, "on_host": request.on_host}
            self._footprints[key] = bytes_a_row(self.contents, self.spec, **options)
        return self._footprints[key]

    def shapes(self, *shape: int, narrow: bool = True) -> Any:
        """Returns `Rows` of `jax.ShapeDtypeStruct` for a batch of this shape, once `narrowed`."""

        def array(dtype: Any, *row: int) -> Any:
            dtype = jax.dtypes.canonicalize_dtype(dtype) if narrow else dtype
            return jax.ShapeDtypeStruct((*shape, *row), dtype)

        def frames(name: str) -> Any:
            is_stacked = name in self.time_axes and name in contents.fields
            return array(bool, *self.time_axes[name]) if is_stacked else None

        mask, index, length, contents = array(bool), array(np.int32, 3), self.length, self.contents
        info: RowFlags | SequenceInfo = RowFlags(mask, mask, mask)
        if not self.spec.is_plain:
            flags = StepFlags._make(array(bool, length) for _ in StepFlags._fields)
            stacks = array(np.int32, length + 1, self.spec.stack)
            info = SequenceInfo(flags, array(bool, length + 1), stacks)
        values = {
            name: [
                x and array(x.stored_dtype, *self.time_axes.get(name, ()), *x.stored_shape)
                for x in contents.leaves(name)
            ]
            for name in contents.fields
        }
        goals = []
        for goal in contents.goals:
            ids = None if goal.relabel.goal_field(self.schema) else array(np.int32)
            goals.append(GoalRows(mask, index, ids, frames(goal.key)))
        weight = array(np.float32) if self.weighted else None
        valid = mask if self.spec.by_index else None
        return Rows(index, info, values, tuple(goals), frames("obs"), weight, valid)

    def narrowed(self, rows: Rows) -> Rows:
        """The rows in the dtypes that JAX would give them. An error names the user's leaf."""
        if not self._wide:
            return rows
        wide = {x: list(map(narrow, rows.values[x], labels)) for x, labels in self._wide.items()}
        return rows._replace(values=rows.values | wide)

    def trees(self, rows: Rows) -> Rows:
        return to_trees(rows, self.contents)

    def finish(self, rows: Rows, gamma: Array) -> AnyBatch:
        """The batch, with packed leaves still packed. It is pure."""
        return self.score(self.trees(rows), gamma)

    def score(self, trees: Rows, gamma: Array) -> AnyBatch:
        goals, stale = self.contents.goals, self.schema.stale_rewards
        return assemble(trees, gamma, goals, self.spec, stale=stale)

    def deliver(self, rows: Rows, request: Request) -> Any:
        """Sends rows to the device, and has it finish them. It does not wait for the batch."""
        if request.on_host:
            return self._deliver_on_host(rows, request)
        gamma = np.asarray(request.gamma, jax.dtypes.canonicalize_dtype(np.float64))
        relabel, unpack, placement = self.relabel, request.unpack, request.placement
        tree = self.narrowed(rows) if relabel.jit else narrow(self.finish(rows, gamma))
        if placement:
            static = relabel if relabel.jit else None, self.bare, placement.sharding, unpack
            return programs.run(_finish_shards, (placement.put(tree), gamma), *static)
        if not relabel.jit:
            return unpack_on_device(jax.device_put(tree)) if unpack else jax.device_put(tree)
        bundle = Bundle.of((tree, gamma), join=self._is_joined).to_device()
        # In one program, XLA would unpack again inside `reward_fn`, at ten times the cost.
        if first := unpack and self._has_packed_goals:
            bundle = programs.run(_unpack_first, bundle, relabel, self.bare, self._is_joined)
        if (key := (rows.index.shape, unpack)) not in self._programs:
            self._programs[key] = programs.find(_finish, bundle, relabel, self.bare, unpack, first)
        return self._programs[key](bundle)

    def _deliver_on_host(self, rows: Rows, request: Request) -> Any:
        with on_cpu():
            gamma = np.asarray(request.gamma, on_host.sum_dtype(self.schema.reward))
            trees = self.trees(rows)
            trees = on_host.with_narrow_sources(trees) if self.schema.derived else trees
            batch = on_host.with_stored_dtypes(self.score(trees, gamma), self.schema.reward)
            return on_host.hand_over(batch, request)

    @cached_property
    def _footprints(self) -> dict[tuple[bool, bool], int]:
        return {}

    @cached_property
    def _programs(self) -> dict[Hashable, programs.Program]:
        """A cache of the programs that finish a batch, by shape and `unpack`."""
        return {}

    @cached_property
    def _key(self) -> Hashable:
        """What equality compares. It ignores the schema's lane count."""
        fields = (*self.schema.fields.values(), self.schema.state)
        leaves = tuple((x.leaves, x.derived, x.structure) for x in fields)
        return leaves, self.schema.stale_rewards, self.relabel, self.spec, self.weighted

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    @cached_property
    def _wide(self) -> dict[str, list[str]]:
        """The labels of the fields that have a leaf of 64 bits."""
        return {
            name: [leaf.label for leaf in field.leaves]
            for name, field in self.contents.fields.items()
            if any(leaf.stored_dtype.itemsize >= 8 for leaf in field.leaves)
        }

    @cached_property
    def _is_joined(self) -> bool:
        """Whether the small leaves are sent to the device as one array."""
        return len(jax.tree.leaves(self.shapes(1))) <= _MOST_JOINED

    @cached_property
    def _has_packed_goals(self) -> bool:
        fields = (self.contents.fields.get(goal.key) for goal in self.contents.goals)
        return any(leaf.packing for field in fields if field for leaf in field.leaves)


def unpack_on_device(tree: PyTree) -> PyTree:
    return programs.run(_unpack, tree, None)


def _unpack(tree: PyTree, _: None) -> PyTree:
    return unpack_tree(tree)


def _unpack_first(bundle: Bundle, relabel: Relabelers, plan: Plan, join: bool) -> Bundle:
    rows, gamma = bundle.open()
    return Bundle.of((unpack_tree(replace(plan, relabel=relabel).trees(rows)), gamma), join=join)


def _finish(
    bundle: Bundle, relabel: Relabelers, plan: Plan, unpack: bool, has_trees: bool
) -> PyTree:
    plan = replace(plan, relabel=relabel)
    batch = (plan.score if has_trees else plan.finish)(*bundle.open())
    return unpack_tree(batch) if unpack else batch


def _finish_shards(
    inputs: tuple[Rows | AnyBatch, Array],
    relabel: Relabelers,
    plan: Plan,
    sharding: NamedSharding,
    unpack: bool,
) -> PyTree:
    """Finishes each device's rows on that device. Devices exchange only the largest weight."""

    def finish(rows: Rows | AnyBatch, gamma: Array) -> PyTree:
        batch = replace(plan, relabel=relabel).finish(rows, gamma) if type(rows) is Rows else rows
        assert not isinstance(batch, Rows)
        if not sharding.is_fully_addressable:
            assert batch.weight is not None
            largest = jax.lax.pmax(batch.weight.max(), sharding.mesh.axis_names)
            batch = replace(batch, weight=batch.weight / largest)
        return unpack_tree(batch) if unpack else batch

    specs: Any = {"in_specs": (sharding.spec, PartitionSpec()), "out_specs": sharding.spec}
    return jax.shard_map(finish, mesh=sharding.mesh, check_vma=False, **specs)(*inputs)
