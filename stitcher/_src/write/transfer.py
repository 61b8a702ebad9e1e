"""Takes a segment from its caller, and starts its copy to the host. `arrival` completes it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from stitcher._src.base import trees
from stitcher._src.base.arrays import Array, HostArray, Ints
from stitcher._src.base.dtypes import is_prng_key, without_keys
from stitcher._src.device.bundle import Bundle
from stitcher._src.device.lanes import Device, is_spread
from stitcher._src.index.boundaries import RUNNING, TERMINATED, TRUNCATED
from stitcher._src.index.schema import Leaf, Schema
from stitcher._src.packing.packed import Value, is_packed, pack
from stitcher._src.packing.parts import Packing
from stitcher._src.packing.patched import Patched
from stitcher._src.write import derive_checks
from stitcher._src.write.validate import SegmentArrays, ValidSegment

_OBJECT_BYTES = 4096  # Roughly what Python adds, so that tiny segments fill the queue too.
_SMALL_BYTES = 2**20
_GIL_BYTES = 2**20  # A smaller copy takes far less time than reacquiring the GIL can.


class PendingSegment(NamedTuple):
    """A segment that the caller can no longer change, on its way to the host.

    Attributes:
        structure: The tree structure of its `SegmentArrays`.
        direct, bundled: Those arrays, by their flat position. The bundled ones were packed or
            copied on the device.
        finals_selected: Whether the final observations are already just those that end an episode.
        device: The caller's `jax.default_device`, which is thread-local.
        spares: The bundled `Patched` arrays in raw form. They are fetched only if slots run out.
        from_callback: Whether it comes from `in_jit`, so that the writer must not use JAX on it.
        lanes: The lane id of each column, if the caller gave any.
    """

    schema: Schema
    structure: jax.tree_util.PyTreeDef
    direct: dict[int, Value]
    bundled: Bundle | None
    finals_selected: bool
    nbytes: int
    device: Device
    spares: dict[int, jax.Array]
    from_callback: bool
    lanes: Ints | None


def queued_bytes(segment: ValidSegment) -> int:
    """The memory that a segment takes while it is in the queue."""
    schema, length, arrays, _ = segment
    leaves = (*schema.leaves, *schema.final_leaves)
    row = sum(map(_waiting_bytes, leaves, arrays.steps + arrays.finals))
    state = sum(leaf.raw_bytes for leaf in schema.state.leaves)
    return ((row + len(arrays.flags)) * length + state) * segment.width + _OBJECT_BYTES


def with_checks(segment: ValidSegment) -> ValidSegment:
    """The segment with its carried derived leaves `Checked`, and with probes. It is pure."""
    schema, length, arrays, _ = segment
    steps = dict(zip((leaf.name for leaf in schema.leaves), arrays.steps, strict=True))
    places = derive_checks.places(schema)
    in_obs = {x.key: rows for x, rows in zip(schema.obs.derived, arrays.derived, strict=False)}
    checked, probes = [], []
    for (name, leaf), carried in zip(places, arrays.derived, strict=True):
        sources, is_final = schema.fields[leaf.field].leaves, name == "final_obs"
        deriver = derive_checks.Deriver.of(leaf.checked_recipe(), [x.packing for x in sources])
        values = arrays.finals if is_final else [steps[x.name] for x in sources]
        if not is_final:
            probes.append(derive_checks.probe(deriver, values, (length, segment.width)))
        if carried is not None:
            carried = derive_checks.check(
                deriver,
                values,
                carried,
                in_obs=in_obs[leaf.key],
                flags=arrays.flags if is_final else (),
                any_length=schema.whole_episodes,
            )
        checked.append(carried)
    return segment._replace(arrays=arrays._replace(derived=checked, probes=probes))


def send(
    segment: ValidSegment,
    nbytes: int,
    *,
    copy: bool,
    writer_is_idle: bool,
    from_callback: bool = False,
) -> PendingSegment:
    """Takes the segment from its caller and starts the copy to the host. Waits for no device.

    On a GPU, starting one array's copy takes 0.15 ms, so an idle writer fetches small ones itself.
    A busy one would run at half its speed, waiting behind the large arrays of later segments.

    Args:
        nbytes: Its `queued_bytes`.
    """
    schema, _, arrays, lanes = segment
    selected = all(
        isinstance(x, np.ndarray) for x in jax.tree.leaves([arrays.finals, arrays.flags])
    )
    if selected and arrays.finals:
        arrays = arrays._replace(finals=ending_rows(arrays.finals, endings_of(arrays.flags)))
    if copy:
        arrays = jax.tree.map(lambda x: _copy(x) if isinstance(x, np.ndarray) else x, arrays)

    # One dispatch packs the device arrays that are raw, and copies the others.
    (values, structure), packings = trees.flatten(arrays), _packings(segment)
    direct: dict[int, Value] = {}
    to_bundle: dict[int, Value] = {}
    for i, (x, packing) in enumerate(zip(values, packings, strict=True)):
        on_device = any(isinstance(a, jax.Array) for a in jax.tree.leaves(x))
        needs_work = copy or (not is_packed(x) and (packing or is_prng_key(x)))
        (to_bundle if on_device and needs_work else direct)[i] = x
    bundled = None
    spares = {
        i: x
        for i, x in to_bundle.items()
        if isinstance(x, jax.Array) and isinstance(packings[i], Patched)
    }
    if to_bundle:
        # Joining leaves that lie on several devices would move them between those.
        bundled = _pack_and_copy(to_bundle, packings, not is_spread(to_bundle))
        spares = jax.tree.map(jnp.copy, spares) if copy else spares
    early = [x for x in jax.tree.leaves(direct) if x.nbytes >= _SMALL_BYTES or not writer_is_idle]
    for x in jax.tree.leaves([early, bundled]):
        if isinstance(x, jax.Array):
            x.copy_to_host_async()
    device = jax.default_device.value
    return PendingSegment(
        schema, structure, direct, bundled, selected, nbytes, device, spares, from_callback, lanes
    )


def pack_arrays(segment: ValidSegment) -> SegmentArrays:
    """A segment's arrays, packed, and with PRNG keys as their data. It is pure.

    `Patched` leaves stay as they are, since only the host can grow a row.
    """
    values, structure = trees.flatten(segment.arrays)
    packings = (None if isinstance(x, Patched) else x for x in _packings(segment))
    arrays: SegmentArrays = structure.unflatten(map(_to_stored, values, packings))
    return arrays


def _waiting_bytes(leaf: Leaf, x: Value) -> int:
    if isinstance(x, np.ndarray):  # NumPy arrays are queued unpacked.
        return leaf.raw_bytes
    if is_packed(x):
        return x.data.shape[-1]
    return leaf.stored_bytes + (leaf.raw_bytes if leaf.patched else 0)


def _packings(segment: ValidSegment) -> tuple[Packing | None, ...]:
    """Returns the packing of each of a segment's arrays, by its flat position."""
    schema, _, arrays, _ = segment
    leaves = (*schema.leaves, *schema.state.leaves, *schema.final_leaves)
    others = len(arrays.flags) + len(arrays.probes) + sum(x is not None for x in arrays.derived)
    return (*(leaf.packing for leaf in leaves), *[None] * others)


def _to_stored(x: Value, packing: Packing | None) -> Value:
    if is_packed(x):
        return x
    if packing:
        return pack(x, packing, 2)
    return without_keys(x)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _pack_and_copy(
    values: dict[int, Value], packings: tuple[Packing | None, ...], join: bool
) -> Bundle:
    stored = {i: _to_stored(x, packings[i]) for i, x in values.items()}
    return Bundle.of(jax.tree.map(jnp.copy, stored), join=join)


def _copy(x: HostArray) -> HostArray:
    """Copies an array. For a small one it does not release the GIL, as NumPy's copy would.

    Beside a thread of pure Python, adding packed Craftax segments `[8, 32]` from NumPy takes 1.5
    times as long with `np.array`. Alone, it makes no difference.
    """
    if x.nbytes <= _GIL_BYTES and x.flags.c_contiguous:
        return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)
    return np.array(x, order="C")


def endings_of(flags: Sequence[Array]) -> NDArray[np.int8]:
    terminated, *truncated = (np.asarray(x).astype(bool, copy=False) for x in flags)
    endings = np.zeros(terminated.shape, np.int8)
    if truncated:
        endings[truncated[0]] = TRUNCATED
    endings[terminated] = TERMINATED
    return endings


def ending_rows(values: list[Value], endings: NDArray[np.int8]) -> list[Value]:
    """The rows of leaves `[T, B, ...]` that end an episode, on the host."""
    ended = endings != RUNNING
    return list(jax.tree.map(lambda x: np.asarray(x)[ended], values))
