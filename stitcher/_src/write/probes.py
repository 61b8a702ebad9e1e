"""Chooses *probes*: the rows of each derived leaf whose digests a store keeps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stitcher._src.index.snapshot import Snapshot
from stitcher._src.write.arrival import HostSegment
from stitcher_storage import floor_pow2

_PROBES = 32  # The most that are kept of a leaf.


def with_probes(snapshot: Snapshot, segments: Sequence[HostSegment], capacity: int) -> Snapshot:
    """Takes probes from the segments that follow a snapshot, spread over the steps that are held.

    With `max_bytes`, few steps may be held, so the last probe is always from the newest segment.
    """
    probes, start = dict(snapshot.probes), snapshot.time
    now = np.zeros_like(snapshot.lanes.start) + snapshot.now(np.arange(snapshot.lane_count))
    for segment in segments:
        ids, steps = segment.lane_ids, len(segment.endings)
        stop = start + (segment.endings.size if snapshot.strips else steps)
        for leaf, found in zip(segment.schema.derived, segment.probes, strict=True):
            lane = ids[found[:, 1]]
            new = np.column_stack([now[lane] + found[:, 0], lane, found[:, 2:]]).tolist()
            kept = probes.get(leaf.name, [])[:-1]
            if snapshot.strips:  # The times of two lanes cannot be compared.
                gap = floor_pow2(min(start, capacity) // 8)
                is_due = not kept or stop // gap > start // gap
            else:
                gap = min(start, capacity // segment.schema.lanes) // 8
                is_due = not kept or start - kept[-1][0] >= gap
            probes[leaf.name] = (kept + new[-4 if is_due else -1 :])[-_PROBES:]
        now[ids] += steps
        start = stop
    return replace(snapshot, probes=probes)
