"""What a store notes of new segments besides their rows: exceptions, and probes of functions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from stitcher._src.base.arrays import HostArray, Ints
from stitcher._src.index.names import final_array, patches_array, steps_array
from stitcher._src.index.patches import Tally, to_pages
from stitcher._src.index.schema import Leaf
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.write.arrival import HostSegment
from stitcher_storage import Array

_POOR_SHARE = 0.25  # Of a segment's rows.
_PROBES = 32  # The most that are kept of a derived leaf.


def with_exceptions(
    snapshot: Snapshot,
    segments: Sequence[HostSegment],
    rows: dict[str, list[HostArray]],
    arrays: Mapping[str, Array],
) -> Snapshot:
    """Counts the exceptions of the segments that follow a snapshot.

    Args:
        rows: What is about to be appended to the `arrays`, with a piece for each segment. It gains
            the pages of exceptions that overflow, and its rows their links.
    """
    tallies, last_step = dict(snapshot.tallies), snapshot.time - 1
    for i, segment in enumerate(segments):
        last_step += len(segment.endings)
        for leaf in segment.schema.varying:
            for name in (steps_array(leaf), final_array(leaf)):
                if not (found := segment.exceptions.get(name)) or not found.counts.any():
                    continue
                tally = tallies.get(leaf.name, Tally())
                tallies[leaf.name] = tally.after(leaf, found.counts, last_step)
                if len(found.overflow):
                    pages = rows.setdefault(patches_array(leaf), [])
                    first = arrays[patches_array(leaf)].stop + sum(map(len, pages))
                    rows[name][i], new = to_pages(leaf, rows[name][i], found, first, last_step)
                    pages.append(new)
    return replace(snapshot, tallies=tallies)


def complaints(segments: Sequence[HostSegment]) -> dict[str, str]:
    """A warning for each leaf, by its label, whose packing did not pay in one of the segments."""
    return {
        leaf.label: text
        for segment in segments
        for leaf in segment.schema.varying
        if leaf.patched and (text := _complaint(leaf, segment.exceptions[steps_array(leaf)].counts))
    }


def with_probes(snapshot: Snapshot, segments: Sequence[HostSegment], capacity: int) -> Snapshot:
    """Takes probes from the segments that follow a snapshot, spread over the steps that are held.

    With `max_bytes` those may be few, so the last probe is always from the newest segment.
    """
    probes, start = dict(snapshot.probes), snapshot.time
    for segment in segments:
        gap = min(start, capacity // segment.schema.lanes) // 8
        for leaf, found in zip(segment.schema.derived, segment.probes, strict=True):
            new = [[start + step, *rest] for step, *rest in found.tolist()]
            kept = probes.get(leaf.name, [])[:-1]
            is_due = not kept or start - kept[-1][0] >= gap
            probes[leaf.name] = (kept + new[-4 if is_due else -1 :])[-_PROBES:]
        start += len(segment.endings)
    return replace(snapshot, probes=probes)


def _complaint(leaf: Leaf, counts: Ints) -> str | None:
    """A row is poor if it overflows, or if its exceptions take half the bytes of a raw one."""
    poor = counts > min(leaf.slots, max(leaf.raw_bytes // 2 // leaf.slot_bytes, 1))
    if np.count_nonzero(poor) <= _POOR_SHARE * len(counts):
        return None
    return (
        f"The {'plan' if leaf.auto else 'packing'} of {leaf.label} has stopped paying: "
        f"{poor.mean():.0%} of a segment's rows had {counts[poor].mean():,.0f} exceptions on "
        f"average, and a row has {leaf.slots:,} slots. Nothing is lost, but it costs bytes and "
        "time. For the next run, take a packing from stitcher.advise(buffer.episodes)."
    )
