"""Finds this process's lanes in a segment that lies on several devices or hosts."""

from dataclasses import replace
from typing import Any, TypeAlias, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from stitcher._src.base.arrays import Array, KeyPath, PyTree
from stitcher._src.base.segment import Segment

Device: TypeAlias = Any  # JAX has no types for its devices.


def is_spread(tree: PyTree) -> bool:
    """Whether any array is on several devices, or is sharded over the axes of a mesh."""
    return any(map(_is_spread, jax.tree.leaves(tree)))


def own_lanes(segment: Segment, *, device_axis: bool) -> Segment:
    """Returns this process's lanes as `[T, B, ...]`, with all arrays sharded the same way.

    The arrays share the segment's memory. Only one that is laid out unlike `obs` is moved.
    """
    if not isinstance(segment, Segment) or not (device_axis or is_spread(segment)):
        return segment
    lanes = _Lanes(segment, device_axis)
    local: Segment = jax.tree_util.tree_map_with_path(lanes.take, segment)
    return local


class _Lanes:
    """The part of each array to take from each device: a range of lanes, or of `pmap`'s axis."""

    def __init__(self, segment: Segment, device_axis: bool) -> None:
        self._device_axis = device_axis
        self._parts: dict[tuple[int, int], Device] = {}
        axis = 0 if device_axis else 1
        # Follow the most finely sharded array, since XLA may replicate the others.
        for x in filter(_is_spread, jax.tree.leaves(replace(segment, state=None))):
            if x.ndim < 2 or (
                not device_axis and _box(x, x.addressable_shards[0])[0] != (0, len(x))
            ):
                raise ValueError(
                    f"An array of shape {x.shape} is not [T, B, ...] with all of T on each device. "
                    "Shard it over lanes, on axis 1. For the output of pmap, pass device_axis=True."
                )
            parts = {_box(x, shard)[axis]: shard.device for shard in x.addressable_shards[::-1]}
            if not self._parts or _width(parts) < _width(self._parts):
                self._parts, self._size = dict(sorted(parts.items())), x.shape[axis]
        if not self._parts and not device_axis:  # Only the state is spread, and follows the rest.
            self._size = np.shape(segment.terminated)[1]
            self._parts = {(0, self._size): jax.local_devices()[0]}
        self._mesh = Mesh(list(self._parts.values()) or jax.local_devices()[:1], "lanes")

    def take(self, path: KeyPath, x: Array) -> Array:
        lane_axis, label = int(path[0].name != "state"), jax.tree_util.keystr(path)[1:]
        axis = 0 if self._device_axis else lane_axis
        if np.ndim(x) <= lane_axis + self._device_axis:
            raise ValueError(f"{label} has shape {np.shape(x)}, which has no axis of lanes.")
        if not self._parts:
            return self._merged(x, lane_axis)
        if x.shape[axis] != self._size:
            raise ValueError(f"{label} has shape {x.shape}; expected {self._size} on axis {axis}.")
        pieces = [
            self._merged(_piece(x, label, axis, part, device), lane_axis)
            for part, device in self._parts.items()
        ]
        if not isinstance(x, jax.Array):
            return np.concatenate(pieces, axis=lane_axis)
        shape = list(pieces[0].shape)
        shape[lane_axis] *= len(pieces)
        sharding = NamedSharding(self._mesh, PartitionSpec(*[None] * lane_axis, "lanes"))
        on_devices = cast(list[jax.Array], pieces)
        return jax.make_array_from_single_device_arrays(tuple(shape), sharding, on_devices)

    def _merged(self, x: Array, lane_axis: int) -> Array:
        """Makes `pmap`'s axis part of the lanes."""
        if not self._device_axis:
            return x
        x = x.transpose(1, 0, *range(2, x.ndim)) if lane_axis else x
        lanes = x.shape[lane_axis] * x.shape[lane_axis + 1]
        return x.reshape(*x.shape[:lane_axis], lanes, *x.shape[lane_axis + 2 :])


def _piece(x: Array, label: str, axis: int, part: tuple[int, int], device: Device) -> Array:
    """The range `part` of an axis, whole in all other axes, on that device."""
    if not isinstance(x, jax.Array):
        return x[*[slice(None)] * axis, slice(*part)]
    for shard in sorted(x.addressable_shards, key=lambda shard: shard.device != device):
        box = _box(x, shard)
        start, stop = box.pop(axis)
        if (
            start <= part[0]
            and part[1] <= stop
            and box == [(0, n) for n in np.delete(x.shape, axis)]
        ):
            data = shard.data.reshape(*x.shape[:axis], stop - start, *x.shape[axis + 1 :])
            if part != (start, stop):
                data = jax.lax.slice_in_dim(data, part[0] - start, part[1] - start, axis=axis)
            piece: Array = data if shard.device == device else jax.device_put(data, device)
            return piece
    raise ValueError(
        f"{label} is split as {x.sharding}, so that no device of this process holds whole rows of "
        "the lanes that the other arrays have here. Shard all of a segment over its lanes alone."
    )


def _is_spread(x: object) -> bool:
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer):
        return False
    # Even on one device, a mesh's axes limit what can be done with an array.
    return x.sharding.num_devices > 1 or any(getattr(x.sharding, "spec", ()))


def _box(x: jax.Array, shard: jax.Shard) -> list[tuple[int, int]]:
    """The range of each axis that a shard holds."""
    return [
        (at, at + 1) if isinstance(at, int) else at.indices(size)[:2]
        for at, size in zip(shard.index, x.shape, strict=False)
    ]


def _width(parts: dict[tuple[int, int], Device]) -> int:
    start, stop = next(iter(parts))
    return stop - start
