"""Plans the packings of a new store's `"auto"` leaves."""

from collections.abc import Sequence

import numpy as np

from stitcher._src.index.schema import Schema
from stitcher._src.packing import planning
from stitcher._src.packing.packed import Value


def planned(schema: Schema, steps: Sequence[Value], chunk_steps: int | None) -> Schema:
    """Returns the schema with `"auto"` packings planned from a segment. Blocks on its arrays."""
    pairs = zip(schema.leaves, steps, strict=True)
    return schema.with_plans(
        {x.name: planning.plan(np.asarray(rows), chunk_steps) for x, rows in pairs if x.auto}
    )
