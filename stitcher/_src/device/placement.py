"""Shards a batch over devices and hosts. Only flags are ever sent between hosts here."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from stitcher._src.base.arrays import Array, HostArray, PyTree
from stitcher._src.base.caller import is_tracing
from stitcher._src.base.dtypes import is_prng_key


@dataclass(frozen=True)
class Placement:
    """A batch of `shape` under a sharding, of which this process draws `local_shape`."""

    sharding: NamedSharding
    shape: tuple[int, ...]
    local_shape: tuple[int, ...]

    @staticmethod
    def of(sharding: Any, shape: tuple[int, ...]) -> "Placement":
        sharding = named(sharding)
        return Placement(sharding, shape, _local_shape(sharding, shape))

    def put(self, tree: PyTree) -> PyTree:
        """Sends each of this process's devices its own rows."""
        if self.sharding.is_fully_addressable:
            return jax.device_put(tree, self.sharding)
        return jax.tree.map(self._put_part, tree)

    def _put_part(self, x: Array) -> jax.Array:
        if isinstance(x, jax.Array) and is_prng_key(x):
            data = self._put_part(np.asarray(jax.random.key_data(x)))
            keys: jax.Array = jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
            return keys
        shape = (*self.shape, *x.shape[len(self.shape) :])
        part: jax.Array = jax.make_array_from_process_local_data(self.sharding, x, shape)
        return part


def named(sharding: Any) -> NamedSharding:
    """Returns a user's sharding as a `NamedSharding`, even if it is that of one device."""
    if isinstance(sharding, NamedSharding):
        return sharding
    if getattr(sharding, "num_devices", 0) == 1:
        return NamedSharding(Mesh(list(sharding.device_set), "device"), PartitionSpec())
    raise TypeError(
        "sharding must be a NamedSharding of the batch's axes, such as "
        f'NamedSharding(mesh, P("data")), or that of one device, not {sharding!r}.'
    )


def split_axes(sharding: NamedSharding | None) -> tuple[str, ...]:
    """The axes of the mesh over which a batch is split."""
    return tuple(jax.tree.leaves(tuple(sharding.spec))) if sharding else ()


@contextlib.contextmanager
def own_programs() -> Iterator[None]:
    """Lifts the user's transfer guard and mesh, which would bind our programs to its devices."""
    unbound: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if not jax.sharding.get_abstract_mesh().empty:  # While tracing, `jax.set_mesh` raises.
        no_mesh = AbstractMesh((), ())
        unbound = jax.sharding.use_abstract_mesh(no_mesh) if is_tracing() else jax.set_mesh(None)
    with unbound, jax.transfer_guard("allow"):
        yield


def on_cpu() -> contextlib.AbstractContextManager[object]:
    """Keeps work on NumPy arrays off an accelerator, unless `JAX_PLATFORMS` allows nothing else."""
    allowed = jax.config.values["jax_platforms"]
    return jax.default_device("cpu" if not allowed or "cpu" in allowed else None)  # type: ignore[no-any-return]


@own_programs()
def on_all_hosts(*flags: bool) -> list[bool]:
    """For each flag, whether it is true on every host. All hosts must call this together."""
    everyone = multihost_utils.process_allgather(np.array(flags))
    return [bool(column.all()) for column in np.asarray(everyone).T]


def own_rows(index: Any, values: Any) -> tuple[HostArray, HostArray]:
    """A batch's index and a value for each row, in NumPy. Of a global batch, this host's rows."""
    if getattr(index, "is_fully_addressable", True):
        return np.asarray(index), np.asarray(values)
    if np.shape(values) != index.shape[:-1]:
        raise ValueError(
            f"Expected priorities of shape {index.shape[:-1]}, not {np.shape(values)}."
        )
    indices = [np.asarray(shard.data) for shard in index.addressable_shards]
    if getattr(values, "is_fully_addressable", True) or values.is_fully_replicated:
        mine = [np.asarray(values)[shard.index[:-1]] for shard in index.addressable_shards]
    else:
        shards = jax.device_put(values, index.sharding).addressable_shards
        mine = [np.asarray(shard.data) for shard in shards]
    return np.stack(indices), np.stack(mine)


@functools.lru_cache(maxsize=256)
def _local_shape(sharding: NamedSharding, shape: tuple[int, ...]) -> tuple[int, ...]:
    try:
        shard_shape = sharding.shard_shape(shape)
    except (ValueError, IndexError, AssertionError) as error:
        raise ValueError(
            f"A batch of shape {shape} cannot be split as {sharding.spec} over the mesh "
            f"{dict(sharding.mesh.shape)}. Name the batch's axes alone, and give it a size that "
            "the devices divide."
        ) from error
    if sharding.is_fully_addressable:
        return shape
    hosts: dict[tuple[int, ...], set[int]] = {}
    indices: Mapping[Any, Any] = sharding.devices_indices_map(shape)
    for device, index in indices.items():
        hosts.setdefault(tuple(at.start or 0 for at in index), set()).add(device.process_index)
    if any(len(owners) > 1 for owners in hosts.values()):
        raise ValueError(
            f"{sharding.spec} gives the same rows to several hosts, but each host draws from its "
            "own store. Split the batch over every axis of the mesh that spans hosts."
        )
    corners = [corner for corner, owners in hosts.items() if jax.process_index() in owners]
    return tuple(size * len(set(at)) for size, *at in zip(shard_shape, *corners, strict=True))
