"""Takes drawn rows to the device, and finishes them there."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from stitcher._bits import Array
from stitcher._bundle import Bundle
from stitcher._narrowing import narrow
from stitcher._packed import is_packed, unpack_tree
from stitcher._placement import no_mesh
from stitcher._read.assembling import AnyBatch, Drawn, assemble
from stitcher._read.request import Form, Request
from stitcher._settings import Relabel
from stitcher._trees import flatten
from stitcher.segment import PyTree


@no_mesh()
def deliver(drawn: list[Drawn], request: Request, relabel: Relabel | None) -> list[AnyBatch]:
    """Makes batches with one transfer and a dispatch or two for all, and waits for none."""
    form, unpack = request.form, request.unpack
    gamma = np.asarray(request.gamma, jax.dtypes.canonicalize_dtype(np.float64))
    if request.placement:
        return [_deliver_in_shards(rows, gamma, request, relabel) for rows in drawn]
    if relabel and not relabel.jit:
        batches: list[AnyBatch] = jax.device_put(
            [narrow(assemble(rows, gamma, relabel, form)) for rows in drawn]
        )
        return [unpack_on_device(batch) for batch in batches] if unpack else batches
    bundle = jax.device_put(Bundle.of(([narrow(rows) for rows in drawn], gamma)))
    if unpack and any(map(is_packed, flatten(drawn[0].new_goal)[0])):
        # In one program, XLA would unpack again inside `reward_fn`, at ten times the cost.
        bundle = _unpack_first(bundle)
    return list(_finish(bundle, relabel, form, unpack))


def _deliver_in_shards(
    drawn: Drawn, gamma: Array, request: Request, relabel: Relabel | None
) -> AnyBatch:
    assert request.placement
    on_host = relabel and not relabel.jit
    rows = request.placement.put(
        narrow(assemble(drawn, gamma, relabel, request.form) if on_host else drawn)
    )
    # What decides the program, without `gamma` and `beta`.
    static = request.placement.sharding, request.form, request.unpack, request.is_global
    batch: AnyBatch = _finish_shards(rows, gamma, relabel, *static)
    return batch


@functools.partial(jax.jit, static_argnums=range(2, 7))
def _finish_shards(
    rows: Drawn | AnyBatch,
    gamma: Array,
    relabel: Relabel | None,
    sharding: NamedSharding,
    form: Form,
    unpack: bool,
    is_global: bool,
) -> PyTree:
    """Each device finishes its own rows. All that passes between them is the largest weight."""

    def finish(rows: Any, gamma: Array) -> PyTree:
        batch: Any = assemble(rows, gamma, relabel, form) if isinstance(rows, Drawn) else rows
        if is_global:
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
    def marked(tree: PyTree, static: tuple[Any, ...]) -> PyTree:
        inputs = {id(x): _Input(i) for i, x in enumerate(jax.tree.leaves(tree))}
        # Each is handed back once at most, or the result could not be donated.
        return jax.tree.map(lambda x: inputs.pop(id(x), x), function(tree, *static))

    def call(tree: PyTree, *static: Any) -> PyTree:
        inputs = jax.tree.leaves(tree)
        leaves, structure = flatten(marked(tree, static), lambda x: type(x) is _Input)
        return structure.unflatten(inputs[x.index] if type(x) is _Input else x for x in leaves)

    return call


@_jit_without_copies
def _finish(bundle: Bundle, relabel: Relabel | None, form: Form, unpack: bool) -> PyTree:
    drawn, gamma = bundle.open()
    batches = [assemble(rows, gamma, relabel, form) for rows in drawn]
    return unpack_tree(batches) if unpack else batches


@_jit_without_copies
def _unpack_first(bundle: Bundle) -> Bundle:
    return Bundle.of(unpack_tree(bundle.open()))


unpack_on_device = _jit_without_copies(unpack_tree)
