"""A batch as it comes out of the store: flags, indices, and each leaf's rows as they are stored."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from stitcher._src.base.arrays import Array
from stitcher._src.device.narrowing import narrow
from stitcher._src.index.schema import Field, Schema
from stitcher._src.read.request import BatchSpec
from stitcher._src.read.sequences import SequenceInfo, frame_count
from stitcher._src.relabel.relabeler import Relabeler
from stitcher._src.relabel.transitions import Origin, RowFlags

Leaves: TypeAlias = Sequence[Array]  # An array for each leaf of a field, in the schema's order.


class StoredBatch(NamedTuple):
    """Every array starts with the batch's shape. In a batch of sequences, time comes next.

    Attributes:
        info: `RowFlags` for single transitions, and `SequenceInfo` for sequences.
        obs: s_t or, for sequences, all their frames.
        has_frame: For sequences, which of those frames exist.
        next_obs: For single transitions, s_{t+1}.
        goal_state: The relabeler's `goal_field` in the states that become goals.
        goal_ids: The new goals, if those are ids.
        state: The recurrent state, for windows that start at a segment.
    """

    origin: Origin
    info: RowFlags | SequenceInfo
    obs: Leaves
    action: Leaves
    reward: Leaves
    goal: Leaves
    extras: Leaves
    has_frame: Array | None = None
    next_obs: Leaves | None = None
    goal_state: Leaves | None = None
    goal_ids: Array | None = None
    state: Leaves | None = None

    @classmethod
    def zeros(
        cls,
        schema: Schema,
        relabel: Relabeler | None,
        shape: tuple[int, ...],
        spec: BatchSpec,
        *,
        weighted: bool,
    ) -> Self:
        """Zeros like what `gather` gives, for a program that is traced before any row is read."""

        def leaves(field: Field, *time: int) -> Leaves:
            return [leaf.stored_zeros(*shape, *time) for leaf in field.leaves]

        mask, index = np.zeros(shape, bool), np.zeros((*shape, 3), np.int32)
        origin = Origin(mask, index, index, np.zeros(shape, np.float32) if weighted else None)
        if spec.is_plain:
            batch = cls(
                origin,
                RowFlags(mask, mask, mask),
                obs=leaves(schema.obs),
                action=leaves(schema.action),
                reward=leaves(schema.reward),
                goal=leaves(schema.goal),
                extras=leaves(schema.extras),
                next_obs=leaves(schema.obs),
            )
        else:
            assert spec.length is not None
            frames = frame_count(spec.length, spec.stack)
            batch = cls(
                origin,
                SequenceInfo.zeros(shape, spec.length, spec.stack),
                obs=leaves(schema.obs, frames),
                action=leaves(schema.action, spec.length),
                reward=leaves(schema.reward, spec.length),
                goal=leaves(schema.goal, spec.length),
                extras=leaves(schema.extras, spec.length),
                has_frame=np.zeros((*shape, frames), bool),
                state=leaves(schema.state) if spec.start == "segment" else None,
            )
        if relabel is None:
            return batch
        if field := relabel.goal_field(schema):
            return batch._replace(goal_state=leaves(field))
        return batch._replace(goal_ids=np.zeros(shape, np.int32))

    def narrowed(self, schema: Schema, relabel: Relabeler | None) -> Self:
        """This batch in the dtypes that JAX would give it. An error names the user's leaf."""
        return self._replace(info=narrow(self.info), **narrow_fields(self, schema, relabel))


def narrow_fields(stored: object, schema: Schema, relabel: Relabeler | None) -> dict[str, Any]:
    """Those attributes of `stored` that hold the user's leaves, in the dtypes of JAX."""
    fields: dict[str, Field | None] = {**schema.fields, "next_obs": schema.obs}
    fields["state"] = schema.state
    fields["goal_state"] = relabel.goal_field(schema) if relabel else None
    return {
        name: [narrow(x, leaf.label) for leaf, x in zip(field.leaves, arrays, strict=True)]
        for name, field in fields.items()
        if field and (arrays := getattr(stored, name, None))
    }
