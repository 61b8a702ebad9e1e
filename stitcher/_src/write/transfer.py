"""Brings a segment to the host: `send` starts on the caller's thread, `receive` ends on ours."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from stitcher._src.base import trees
from stitcher._src.base.arrays import Array, HostArray, Mask
from stitcher._src.base.dtypes import fits_device, is_prng_key
from stitcher._src.base.errors import PackingError
from stitcher._src.device.bundle import Bundle
from stitcher._src.device.lanes import Device, is_spread
from stitcher._src.device.placement import no_mesh
from stitcher._src.index.boundaries import RUNNING, TERMINATED, TRUNCATED
from stitcher._src.index.schema import Leaf, Schema
from stitcher._src.packing.packed import Packed, Value, is_packed, pack, pack_on_device
from stitcher._src.packing.parts import Packing
from stitcher._src.write.validate import SegmentArrays, ValidSegment

_OBJECT_BYTES = 4096  # Roughly what Python adds, so that tiny segments fill the queue too.
_SMALL_BYTES = 2**20
_GIL_BYTES = 2**20  # Copying less than this takes far less time than winning the GIL back can.


class PendingSegment(NamedTuple):
    """A segment that the caller can no longer change, on its way to the host.

    Attributes:
        structure: Of its `SegmentArrays`.
        direct, bundled: Those arrays, by their flat position. The bundled ones were packed or
            copied on the device.
        finals_selected: Whether the final observations are already just those that end an episode.
        device: The caller's `jax.default_device`, which holds for one thread alone.
    """

    schema: Schema
    structure: jax.tree_util.PyTreeDef
    direct: dict[int, Value]
    bundled: Bundle | None
    finals_selected: bool
    nbytes: int
    device: Device


class HostSegment(NamedTuple):
    """A segment on the host, in its stored form. Each list has an array for each leaf.

    Attributes:
        steps: `[T, B, ...]`.
        state: `[1, B, ...]`: the recurrent state.
        finals: The rows of `final_obs` that end an episode, by time and then by lane.
        endings: `[T, B]`: `RUNNING`, `TERMINATED` or `TRUNCATED`.
    """

    schema: Schema
    steps: list[HostArray]
    state: list[HostArray]
    finals: list[HostArray]
    endings: NDArray[np.int8]


def queued_bytes(segment: ValidSegment) -> int:
    """The memory that a segment takes while it is in the queue."""
    schema, length, arrays = segment
    leaves = (*schema.leaves, *schema.final_leaves)
    row = sum(
        leaf.raw_bytes if isinstance(x, np.ndarray) else leaf.stored_bytes  # NumPy waits unpacked.
        for leaf, x in zip(leaves, arrays.steps + arrays.finals, strict=True)
    )
    state = sum(leaf.raw_bytes for leaf in schema.state.leaves)
    return ((row + len(arrays.flags)) * length + state) * schema.lanes + _OBJECT_BYTES


def send(segment: ValidSegment, nbytes: int, *, copy: bool, writer_is_idle: bool) -> PendingSegment:
    """Takes the segment from its caller and starts the copy to the host. Waits for no device.

    Starting one array's copy takes a GPU's host 0.15 ms, so small ones are left to an idle writer.
    A busy one would fetch them at half its speed, behind the large ones of later segments.

    Args:
        nbytes: Its `queued_bytes`.
    """
    schema, _, arrays = segment
    selected = all(
        isinstance(x, np.ndarray) for x in jax.tree.leaves([arrays.finals, arrays.flags])
    )
    if selected and arrays.finals:
        arrays = arrays._replace(finals=_ending_rows(arrays.finals, _endings(arrays.flags)))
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
    if to_bundle:
        with no_mesh():  # Joining leaves that lie on several devices would move them between those.
            bundled = _pack_and_copy(to_bundle, packings, not is_spread(to_bundle))
    early = [x for x in jax.tree.leaves(direct) if x.nbytes >= _SMALL_BYTES or not writer_is_idle]
    for x in jax.tree.leaves([early, bundled]):
        if isinstance(x, jax.Array):
            x.copy_to_host_async()
    device = jax.default_device.value
    return PendingSegment(schema, structure, direct, bundled, selected, nbytes, device)


def receive(segment: PendingSegment, number: int) -> HostSegment:
    """Waits for a segment, the buffer's `number`-th, and packs what is still raw.

    Raises:
        PackingError: A value does not fit its packing.
    """
    schema, values = segment.schema, segment.direct
    if segment.bundled:
        values = values | jax.tree.map(np.asarray, segment.bundled).open()
    arrays: SegmentArrays = segment.structure.unflatten(values[i] for i in range(len(values)))
    endings = _endings(arrays.flags)
    finals = arrays.finals if segment.finals_selected else _ending_rows(arrays.finals, endings)

    def stored(leaf: Leaf, x: Value, *, final: bool = False) -> HostArray:
        if leaf.packing and not is_packed(x):
            # The number of final rows varies, and each new number would compile again.
            on_device = fits_device(leaf.host_dtype) and not final
            x = np.asarray(x, leaf.host_dtype)
            with jax.default_device(segment.device):
                x = (pack_on_device if on_device else pack)(x, leaf.packing, 1 if final else 2)
        if not is_packed(x):
            return np.ascontiguousarray(x, leaf.host_dtype).view(leaf.stored_dtype)
        if np.count_nonzero(np.asarray(x.misfit_column)):
            rows = endings != RUNNING if final else np.ones(endings.shape, bool)
            raise _packing_error(x, number, f"final_{leaf.label}" if final else leaf.label, rows)
        return np.ascontiguousarray(x.data)

    return HostSegment(
        schema,
        [stored(*pair) for pair in zip(schema.leaves, arrays.steps, strict=True)],
        [stored(*pair)[None] for pair in zip(schema.state.leaves, arrays.state, strict=True)],
        [stored(*pair, final=True) for pair in zip(schema.final_leaves, finals, strict=True)],
        endings,
    )


def pack_arrays(segment: ValidSegment) -> SegmentArrays:
    """A segment's arrays, packed, and with PRNG keys as their data. It is pure."""
    values, structure = trees.flatten(segment.arrays)
    arrays: SegmentArrays = structure.unflatten(map(_to_stored, values, _packings(segment)))
    return arrays


def _packings(segment: ValidSegment) -> tuple[Packing | None, ...]:
    """That of each of a segment's arrays, by its flat position."""
    schema = segment.schema
    leaves = (*schema.leaves, *schema.state.leaves, *schema.final_leaves)
    return (*(leaf.packing for leaf in leaves), *[None] * len(segment.arrays.flags))


def _to_stored(x: Value, packing: Packing | None) -> Value:
    if is_packed(x):
        return x
    if packing:
        return pack(x, packing, 2)
    return jax.random.key_data(x) if is_prng_key(x) else x


@functools.partial(jax.jit, static_argnums=(1, 2))
def _pack_and_copy(
    values: dict[int, Value], packings: tuple[Packing | None, ...], join: bool
) -> Bundle:
    stored = {i: _to_stored(x, packings[i]) for i, x in values.items()}
    return Bundle.of(jax.tree.map(jnp.copy, stored), join=join)


def _copy(x: HostArray) -> HostArray:
    """A copy that, unlike NumPy's, keeps the GIL.

    Beside a thread of pure Python, adding packed Craftax segments `[8, 32]` from NumPy takes 1.9
    times as long with `np.array`. Alone, it makes no difference.
    """
    if x.nbytes <= _GIL_BYTES and x.flags.c_contiguous:
        return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)
    return np.array(x, order="C")


def _endings(flags: Sequence[Array]) -> NDArray[np.int8]:
    terminated, *truncated = (np.asarray(x).astype(bool, copy=False) for x in flags)
    endings = np.zeros(terminated.shape, np.int8)
    if truncated:
        endings[truncated[0]] = TRUNCATED
    endings[terminated] = TERMINATED
    return endings


def _ending_rows(values: list[Value], endings: NDArray[np.int8]) -> list[Value]:
    """The rows of leaves `[T, B, ...]` that end an episode, on the host."""
    ended = endings != RUNNING
    return list(jax.tree.map(lambda x: np.asarray(x)[ended], values))


def _packing_error(x: Packed, number: int, label: str, rows: Mask) -> PackingError:
    """The error for the first value that does not fit. `x` holds the `rows` `[T, B]`."""
    columns, values = np.ravel(np.asarray(x.misfit_column)), np.ravel(np.asarray(x.misfit_value))
    row = np.flatnonzero(columns)[0]
    step, lane = np.argwhere(rows)[row].tolist()
    return PackingError(number, label, int(columns[row]) - 1, values[row].item(), step, lane)
