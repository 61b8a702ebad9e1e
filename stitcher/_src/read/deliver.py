"""Takes drawn rows to the device, and finishes them there."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from stitcher._src.base import trees
from stitcher._src.base.arrays import Array, PyTree
from stitcher._src.device import allocator
from stitcher._src.device.bundle import Bundle, is_small
from stitcher._src.device.narrowing import narrow
from stitcher._src.device.placement import no_mesh
from stitcher._src.packing.packed import is_packed, unpack_tree
from stitcher._src.read import programs
from stitcher._src.read.assemble import AnyBatch, Drawn, assemble
from stitcher._src.read.request import BatchSpec, Request
from stitcher._src.relabel.relabeler import Relabeler

# Cutting a leaf out of a joined array is a kernel of its own, which takes 25 ms to compile. Leaves
# that come apart pass through or share their kernels: 200 compile in 0.4 s, not in 11.
_MOST_JOINED = 48


@no_mesh()
def deliver(drawn: list[Drawn], request: Request, relabel: Relabeler | None) -> list[AnyBatch]:
    """Makes several batches with one transfer and a dispatch or two. It does not wait for them."""
    with jax.transfer_guard_host_to_device("allow"):  # Small arrays travel as arguments.
        batches = _deliver(drawn, request, relabel)
    allocator.count_batch()
    return batches


def _deliver(drawn: list[Drawn], request: Request, relabel: Relabeler | None) -> list[AnyBatch]:
    spec, unpack = request.spec, request.unpack
    gamma = np.asarray(request.gamma, jax.dtypes.canonicalize_dtype(np.float64))
    if request.placement:
        return [_deliver_in_shards(rows, gamma, request, relabel) for rows in drawn]
    if relabel and not relabel.jit:
        batches: list[AnyBatch] = jax.device_put(
            [narrow(assemble(rows, gamma, relabel, spec)) for rows in drawn]
        )
        return [unpack_on_device(batch) for batch in batches] if unpack else batches
    join = is_joined(drawn[0])
    bundle = Bundle.of(([narrow(rows) for rows in drawn], gamma), join=join).to_device()
    if unpack and any(map(is_packed, trees.flatten(drawn[0].goal_source)[0])):
        # In one program, XLA would unpack again inside `reward_fn`, at ten times the cost.
        bundle = _run(_unpack_first, bundle, None, join)
    return list(_run(_finish, bundle, relabel, spec, unpack))


def is_joined(drawn: Drawn) -> bool:
    """Whether the small leaves of such rows travel together."""
    return len(jax.tree.leaves(drawn)) <= _MOST_JOINED


def unpack_on_device(tree: PyTree) -> PyTree:
    return _run(_unpack, tree, None)


def _deliver_in_shards(
    drawn: Drawn, gamma: Array, request: Request, relabel: Relabeler | None
) -> AnyBatch:
    assert request.placement
    on_host = relabel and not relabel.jit
    rows = request.placement.put(
        narrow(assemble(drawn, gamma, relabel, request.spec) if on_host else drawn)
    )
    # What decides the program, without `gamma` and `beta`.
    static = request.placement.sharding, request.spec, request.unpack, request.is_global
    scorer = None if on_host else relabel
    batch: AnyBatch = programs.run(_finish_shards, (rows, gamma), scorer, *static)
    return batch


def _finish_shards(
    inputs: tuple[Drawn | AnyBatch, Array],
    relabel: Relabeler | None,
    sharding: NamedSharding,
    spec: BatchSpec,
    unpack: bool,
    is_global: bool,
) -> PyTree:
    """Each device finishes its own rows. All that passes between them is the largest weight."""

    def finish(rows: Drawn | AnyBatch, gamma: Array) -> PyTree:
        batch = rows if isinstance(rows, AnyBatch) else assemble(rows, gamma, relabel, spec)
        if is_global:
            assert batch.weight is not None
            largest = jax.lax.pmax(batch.weight.max(), sharding.mesh.axis_names)
            batch = replace(batch, weight=batch.weight / largest)
        return unpack_tree(batch) if unpack else batch

    specs: Any = {"in_specs": (sharding.spec, PartitionSpec()), "out_specs": sharding.spec}
    return jax.shard_map(finish, mesh=sharding.mesh, check_vma=False, **specs)(*inputs)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Input:
    """Stands in a jitted function's result for its `index`-th input array."""

    index: int


def _run(
    function: Callable[..., PyTree], tree: PyTree, relabel: Relabeler | None, *static: Hashable
) -> PyTree:
    """`programs.run`, but an input that is returned as it came is not copied: it may be 100 MB."""
    inputs, marked = jax.tree.leaves(tree), programs.run(_mark, tree, relabel, function, *static)
    leaves, structure = jax.tree.flatten(marked, lambda x: type(x) is _Input)
    return jax.tree.unflatten(
        structure, [inputs[x.index] if type(x) is _Input else x for x in leaves]
    )


def _mark(
    tree: PyTree, relabel: Relabeler | None, function: Callable[..., PyTree], *static: Hashable
) -> PyTree:
    allocator.restart_count()  # This runs only while it is traced.
    leaves, from_host = enumerate(jax.tree.leaves(tree)), isinstance(tree, Bundle)
    inputs = {id(x): _Input(i) for i, x in leaves if not (from_host and is_small(x))}
    # Each is handed back once at most, or the result could not be donated.
    return jax.tree.map(lambda x: inputs.pop(id(x), x), function(tree, relabel, *static))


def _finish(bundle: Bundle, relabel: Relabeler | None, spec: BatchSpec, unpack: bool) -> PyTree:
    drawn, gamma = bundle.open()
    batches = [assemble(rows, gamma, relabel, spec) for rows in drawn]
    return unpack_tree(batches) if unpack else batches


def _unpack_first(bundle: Bundle, _: None, join: bool) -> Bundle:
    return Bundle.of(unpack_tree(bundle.open()), join=join)


def _unpack(tree: PyTree, _: None) -> PyTree:
    return unpack_tree(tree)
