"""Waits for a segment on the writer's thread, and converts its arrays to their stored form."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from stitcher._src.base.arrays import Array, HostArray, Ints, Mask
from stitcher._src.base.dtypes import fits_device
from stitcher._src.base.errors import DeriveError, PackingError
from stitcher._src.device.placement import on_cpu
from stitcher._src.index import patches
from stitcher._src.index.boundaries import RUNNING
from stitcher._src.index.patches import Outliers
from stitcher._src.index.schema import Leaf, Schema
from stitcher._src.packing.packed import Packed, Value, is_packed, pack, pack_on_device
from stitcher._src.packing.patched import Patched
from stitcher._src.write import derive_checks
from stitcher._src.write.derive_checks import Checked
from stitcher._src.write.transfer import PendingSegment, ending_rows, endings_of
from stitcher._src.write.validate import SegmentArrays


class HostSegment(NamedTuple):
    """A segment on the host, in its stored form. Each list has an array for each leaf.

    Attributes:
        steps: `[T, B, ...]`.
        state: `[1, B, ...]`: the recurrent state.
        finals: The rows of `final_obs` that end an episode, by time and then by lane.
        endings: `[T, B]`: `RUNNING`, `TERMINATED` or `TRUNCATED`.
        outliers: The outliers of each `Patched` leaf, by the name of its array of steps or finals.
        probes: `[N, 6]` for each derived leaf: the step, lane and digest of a few rows.
        lanes: `[B]`: the lane id of each column, if the caller gave any.
    """

    schema: Schema
    steps: list[HostArray]
    state: list[HostArray]
    finals: list[HostArray]
    endings: NDArray[np.int8]
    outliers: Mapping[str, Outliers] = {}
    probes: Sequence[Ints] = ()
    lanes: Ints | None = None

    @property
    def lane_ids(self) -> Ints:
        return np.arange(self.endings.shape[1]) if self.lanes is None else self.lanes


def receive(segment: PendingSegment, number: int) -> HostSegment:
    """Waits for a segment, the buffer's `number`-th, and packs what is still raw.

    Raises:
        PackingError: A value does not fit its packing, or is not what its function derives.
    """
    schema, values = segment.schema, segment.direct
    if segment.bundled:
        values = values | jax.tree.map(np.asarray, segment.bundled).open()
    positions = range(len(values))
    arrays: SegmentArrays = segment.structure.unflatten(values[i] for i in positions)
    spares: SegmentArrays = segment.structure.unflatten(map(segment.spares.get, positions))
    arrival = _Arrival(segment, number, endings := endings_of(arrays.flags))
    finals = arrays.finals if segment.finals_selected else ending_rows(arrays.finals, endings)
    final = functools.partial(arrival.stored, final=True)
    stored = HostSegment(
        schema,
        list(map(arrival.stored, schema.leaves, arrays.steps, spares.steps)),
        [x[None] for x in map(arrival.stored, schema.state.leaves, arrays.state)],
        list(map(final, schema.final_leaves, finals, spares.finals)),
        endings,
        arrival.outliers,
        list(map(arrival.probes, arrays.probes)),
        segment.lanes,
    )
    for (name, leaf), x in zip(derive_checks.places(schema), arrays.derived, strict=True):
        if x is not None:
            arrival.check(x, f"{name}[{leaf.key!r}]", final=False)
    return stored


class _Arrival:
    """Converts one segment's arrays to their stored form, and collects their `outliers`."""

    def __init__(self, segment: PendingSegment, number: int, endings: NDArray[np.int8]) -> None:
        self._segment, self._number, self._ended = segment, number, endings != RUNNING
        self.outliers: dict[str, Outliers] = {}

    def stored(
        self, leaf: Leaf, x: Value, spare: Value | None = None, *, final: bool = False
    ) -> HostArray:
        """Converts the rows `[T, B, ...]` or, if `final`, the ending rows `[N, ...]`."""
        if leaf.packing and not is_packed(x):
            x = spare = np.asarray(x, leaf.host_dtype)
            # The number of final rows varies, and each new number would cause a recompilation.
            if fits_device(leaf.host_dtype) and not (final or self._segment.from_callback):
                device = self._segment.device
                with jax.default_device(device) if device else on_cpu():
                    x = pack_on_device(x, leaf.packing, 2)
            elif not leaf.patched:
                x = pack(x, leaf.packing, 1 if final else 2)
        if is_packed(x) and not (leaf.patched and spare is not None):
            self.check(x, f"final_{leaf.label}" if final else leaf.label, final=final)
        if leaf.patched:
            return self._patched(leaf, x, spare, final)
        if is_packed(x):
            return np.ascontiguousarray(x.data)
        return np.ascontiguousarray(x, leaf.host_dtype).view(leaf.stored_dtype)

    def probes(self, digests: Array) -> Ints:
        at = np.unravel_index(derive_checks.probe_rows(self._ended.shape), self._ended.shape)
        return np.column_stack([*at, np.asarray(digests)]).astype(np.int64)

    def _patched(self, leaf: Leaf, x: Value, spare: Value | None, final: bool) -> HostArray:
        lead = x.shape[: 1 if final else 2]
        if not is_packed(x):
            rows, found = patches.pack_rows(leaf, np.reshape(x, (-1, *leaf.shape)))
        else:
            rows, found = patches.split(leaf, [np.asarray(x.data).reshape(-1, x.data.shape[-1])])
            if len(at := np.flatnonzero(np.asarray(x.misfit_column))):
                step, lane = np.argwhere(self._rows(final))[at].T
                rows, found = patches.mended(rows, found, at, np.asarray(spare)[step, lane])
        self.outliers[leaf.final_array if final else leaf.steps_array] = found
        return rows.reshape(*lead, *leaf.stored_shape)

    def check(self, x: Packed | Checked, label: str, *, final: bool) -> None:
        """Raises the error for the first value that does not fit, if there is one."""
        columns = np.ravel(np.asarray(x.misfit_column))
        if not len(wrong := np.flatnonzero(columns > 0)):
            return
        step, lane = np.argwhere(self._rows(final))[wrong[0]].tolist()
        lane = lane if self._segment.lanes is None else int(self._segment.lanes[lane])
        value = np.ravel(np.asarray(x.misfit_value))[wrong[0]].item()
        facts = self._number, label, int(columns[wrong[0]]) - 1, value, step, lane
        if isinstance(x, Checked):
            raise DeriveError(*facts)
        raise PackingError(*facts, x.packing.slots if isinstance(x.packing, Patched) else None)

    def _rows(self, final: bool) -> Mask:
        return np.asarray(self._ended | (not final))
