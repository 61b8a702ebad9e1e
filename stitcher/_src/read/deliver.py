"""Takes drawn rows to the device, and finishes them there."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from stitcher._src.base import trees
from stitcher._src.base.arrays import Array, PyTree
from stitcher._src.device.bundle import Bundle
from stitcher._src.device.narrowing import narrow
from stitcher._src.device.placement import no_mesh
from stitcher._src.packing.packed import is_packed, unpack_tree
from stitcher._src.read.assemble import AnyBatch, Drawn, assemble
from stitcher._src.read.request import BatchSpec, Request
from stitcher._src.relabel.relabeler import Relabeler


@no_mesh()
def deliver(drawn: list[Drawn], request: Request, relabel: Relabeler | None) -> list[AnyBatch]:
    """Makes several batches with one transfer and a dispatch or two. It does not wait for them."""
    spec, unpack = request.spec, request.unpack
    gamma = np.asarray(request.gamma, jax.dtypes.canonicalize_dtype(np.float64))
    if request.placement:
        return [_deliver_in_shards(rows, gamma, request, relabel) for rows in drawn]
    if relabel and not relabel.jit:
        batches: list[AnyBatch] = jax.device_put(
            [narrow(assemble(rows, gamma, relabel, spec)) for rows in drawn]
        )
        return [unpack_on_device(batch) for batch in batches] if unpack else batches
    bundle = jax.device_put(Bundle.of(([narrow(rows) for rows in drawn], gamma)))
    if unpack and any(map(is_packed, trees.flatten(drawn[0].goal_source)[0])):
        # In one program, XLA would unpack again inside `reward_fn`, at ten times the cost.
        bundle = _unpack_first(bundle)
    return list(_finish(bundle, relabel, spec, unpack))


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
    batch: AnyBatch = _finish_shards(rows, gamma, relabel, *static)
    return batch


@functools.partial(jax.jit, static_argnums=range(2, 7))
def _finish_shards(
    rows: Drawn | AnyBatch,
    gamma: Array,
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
    return jax.shard_map(finish, mesh=sharding.mesh, check_vma=False, **specs)(rows, gamma)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Input:
    """Stands in a jitted function's result for its `index`-th input array."""

    index: int


def _jit_without_copies(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`jax.jit`, but an input that is returned as it came is not copied: it may be 100 MB.

    Arguments after the first are static.
    """

    @functools.partial(jax.jit, static_argnums=1)
    def marked(tree: PyTree, static: tuple[Hashable, ...]) -> PyTree:
        inputs = {id(x): _Input(i) for i, x in enumerate(jax.tree.leaves(tree))}
        # Each is handed back once at most, or the result could not be donated.
        return jax.tree.map(lambda x: inputs.pop(id(x), x), function(tree, *static))

    def call(tree: PyTree, *static: Hashable) -> PyTree:
        inputs = jax.tree.leaves(tree)
        leaves, structure = jax.tree.flatten(marked(tree, static), lambda x: type(x) is _Input)
        return jax.tree.unflatten(
            structure, [inputs[x.index] if type(x) is _Input else x for x in leaves]
        )

    return call


@_jit_without_copies
def _finish(bundle: Bundle, relabel: Relabeler | None, spec: BatchSpec, unpack: bool) -> PyTree:
    drawn, gamma = bundle.open()
    batches = [assemble(rows, gamma, relabel, spec) for rows in drawn]
    return unpack_tree(batches) if unpack else batches


@_jit_without_copies
def _unpack_first(bundle: Bundle) -> Bundle:
    return Bundle.of(unpack_tree(bundle.open()))


unpack_on_device = _jit_without_copies(unpack_tree)
