"""Brings a segment to the host: `send` starts on the caller's thread, `receive` ends on ours."""

import functools
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from stitcher._bits import fits_device
from stitcher._bundle import Bundle
from stitcher._cutting import RUNNING, TERMINATED, TRUNCATED
from stitcher._packed import Packed, is_packed, pack, pack_on_device
from stitcher._placement import no_mesh
from stitcher._schema import Leaf, Schema
from stitcher._write.admit import Admitted
from stitcher._write.lanes import is_spread
from stitcher.errors import PackingError
from stitcher.packing import Packing

_OBJECT_BYTES = 4096  # Roughly what Python adds, so that tiny segments fill the queue too.
_SMALL_BYTES = 2**20
_GIL_BYTES = 2**20  # Copying less than this takes far less time than winning the GIL back can.


class Parcel(NamedTuple):
    """A segment that the caller can no longer change, on its way to the host.

    Attributes:
        values: The leaves, the state, the final observations, then the flags. `None` if it is
            in `bundle`.
        bundle: The values that were packed or copied on the device, by their position.
        selected: Whether the final observations are already just those that end an episode.
        device: The caller's `jax.default_device`, which holds for one thread alone.
    """

    schema: Schema
    values: list[Any]
    bundle: Bundle | None
    selected: bool
    nbytes: int
    device: Any


class Rows(NamedTuple):
    """A segment on the host, in its stored form.

    Attributes:
        finals: The rows of `final_obs` that end an episode, by time and then by lane.
        endings: `[T, B]`: `RUNNING`, `TERMINATED` or `TRUNCATED`.
    """

    schema: Schema
    leaves: list[NDArray[Any]]
    state: list[NDArray[Any]]
    finals: list[NDArray[Any]]
    endings: NDArray[np.int8]


def queued_bytes(segment: Admitted) -> int:
    """The memory that a segment takes while it is in the queue."""
    schema, leaves = segment.schema, (*segment.schema.leaves, *segment.schema.final_leaves)
    row = sum(
        leaf.raw_bytes if isinstance(x, np.ndarray) else leaf.stored_bytes  # NumPy waits unpacked.
        for leaf, x in zip(leaves, segment.leaves + segment.finals, strict=True)
    )
    state = sum(leaf.raw_bytes for leaf in schema.state.leaves)
    return ((row + len(segment.flags)) * segment.steps + state) * schema.lanes + _OBJECT_BYTES


def send(segment: Admitted, *, copy: bool, writer_is_idle: bool) -> Parcel:
    """Takes the segment from its caller and starts the copy to the host. Waits for no device.

    Starting one array's copy takes a GPU's host 0.15 ms, so small ones are left to an idle writer.
    A busy one would fetch them at half its speed, behind the large ones of later segments.
    """
    schema, nbytes, finals = segment.schema, queued_bytes(segment), segment.finals
    selected = all(isinstance(x, np.ndarray) for x in jax.tree.leaves([finals, segment.flags]))
    if selected and finals:
        ended = _endings(segment.flags) != RUNNING
        finals = jax.tree.map(lambda x: x[ended], finals)
    values = [*segment.leaves, *segment.state, *finals, *segment.flags]
    if copy:
        values = jax.tree.map(lambda x: _copy(x) if isinstance(x, np.ndarray) else x, values)

    # One dispatch packs the device arrays that are raw, and copies the others.
    packings = [
        leaf.packing for leaf in (*schema.leaves, *schema.state.leaves, *schema.final_leaves)
    ]
    packings += [None] * len(segment.flags)
    taken = {}
    for i, x in enumerate(values):
        on_device = any(isinstance(a, jax.Array) for a in jax.tree.leaves(x))
        if on_device and (copy or _is_key(x) or (packings[i] and not is_packed(x))):
            taken[i], values[i] = x, None
    bundle = None
    if taken:
        with no_mesh():  # Joining leaves that lie on several devices would move them between those.
            bundle = _take(taken, tuple(packings), not is_spread(taken))
    early = [x for x in jax.tree.leaves(values) if x.nbytes >= _SMALL_BYTES or not writer_is_idle]
    for x in jax.tree.leaves([early, bundle]):
        if isinstance(x, jax.Array):
            x.copy_to_host_async()
    return Parcel(schema, values, bundle, selected, nbytes, jax.default_device.value)


def receive(parcel: Parcel, number: int) -> Rows:
    """Waits for a parcel, the buffer's `number`-th, and packs what is still raw.

    Raises:
        PackingError: A value does not fit its packing.
    """
    schema, values = parcel.schema, list(parcel.values)
    for i, x in (jax.tree.map(np.asarray, parcel.bundle).open() if parcel.bundle else {}).items():
        values[i] = x
    a, b, c = accumulate(map(len, (schema.leaves, schema.state.leaves, schema.final_leaves)))
    endings = _endings([np.asarray(x) for x in values[c:]])

    def stored(leaf: Leaf, x: Any, final: bool) -> NDArray[Any]:
        if final and not parcel.selected:
            x = jax.tree.map(lambda a: np.asarray(a)[endings != RUNNING], x)
        if leaf.packing and not is_packed(x):
            # The number of final rows varies, and each new number would compile again.
            on_device = fits_device(leaf.host[1]) and not final
            x = np.asarray(x, leaf.host[1])
            with jax.default_device(parcel.device):
                x = (pack_on_device if on_device else pack)(x, leaf.packing, 1 if final else 2)
        if not is_packed(x):
            return np.ascontiguousarray(x, leaf.host[1]).view(leaf.stored[1])
        if np.count_nonzero(np.asarray(x.misfit_column)):
            cells = np.argwhere(endings != RUNNING if final else np.ones(endings.shape))
            raise _refusal(x, number, "final_" + leaf.label if final else leaf.label, cells)
        return np.ascontiguousarray(x.data)

    return Rows(
        schema,
        [stored(*pair, False) for pair in zip(schema.leaves, values[:a], strict=True)],
        [stored(*pair, False)[None] for pair in zip(schema.state.leaves, values[a:b], strict=True)],
        [stored(*pair, True) for pair in zip(schema.final_leaves, values[b:c], strict=True)],
        endings,
    )


def to_stored(x: Any, packing: Packing | None) -> Any:
    """A leaf `[T, B, ...]` on a device, in the form in which it travels."""
    if packing and not is_packed(x):
        return pack(x, packing, 2)
    return jax.random.key_data(x) if _is_key(x) else x


@functools.partial(jax.jit, static_argnums=(1, 2))
def _take(values: dict[int, Any], packings: tuple[Packing | None, ...], join: bool) -> Bundle:
    taken = {i: to_stored(x, packings[i]) for i, x in values.items()}
    return Bundle.of(jax.tree.map(jnp.copy, taken), join=join)


def _is_key(x: Any) -> bool:
    return not isinstance(x.dtype, np.dtype)


def _copy(x: NDArray[Any]) -> NDArray[Any]:
    if x.nbytes <= _GIL_BYTES and x.flags.c_contiguous:
        return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)
    return np.array(x, order="C")


def _endings(flags: list[NDArray[Any]]) -> NDArray[np.int8]:
    endings = np.zeros(flags[0].shape, np.int8)
    if len(flags) > 1:
        endings[flags[1].astype(bool, copy=False)] = TRUNCATED
    endings[flags[0].astype(bool, copy=False)] = TERMINATED
    return endings


def _refusal(x: Packed, number: int, label: str, cells: NDArray[Any]) -> PackingError:
    columns, values = np.ravel(np.asarray(x.misfit_column)), np.ravel(np.asarray(x.misfit_value))
    row = np.flatnonzero(columns)[0]
    return PackingError(
        number, label, int(columns[row]) - 1, values[row].item(), *cells[row].tolist()
    )
