"""Says why there is nothing to draw, and what to do about it."""

from collections.abc import Sequence

from stitcher._src.base.errors import NotReady
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.read.provider import SnapshotProvider
from stitcher._src.read.request import BatchSpec
from stitcher._src.read.selectors.full_windows import WHOLE_EPISODES, Full
from stitcher._src.read.selectors.selector import Selector


def explain(
    provider: SnapshotProvider, selector: Selector, spec: BatchSpec, full: Full | None
) -> NotReady:
    stores = provider.stores()
    snapshots, rows = [store.snapshot for store in stores], selector.drawable(stores)
    if rows and full is WHOLE_EPISODES:
        return NotReady(
            "No episode that is held from its first row has ended, so there is no whole one to "
            "draw. Wait for one: with unfinished=False, can_sample() counts no running "
            "episodes. Or pass unfinished=True, to draw them as far as they have come."
        )
    if rows and full:
        return _none_is_full(spec, full, snapshots, unfinished=selector.unfinished)
    steps = sum(snapshot.running.states for snapshot in snapshots)
    episodes = sum(snapshot.running.count for snapshot in snapshots)
    message = f"There is nothing to draw: {steps} steps wait in {episodes} unfinished episodes."
    if rows:
        need = f"begins its {spec.start}" if spec.start != "any" else "has its whole stack"
        message += f" Of the {rows} rows that could be drawn, none {need}."
    elif not snapshots:
        message += f" {provider.why_empty()}"
    elif finished := sum(snapshot.finished.count for snapshot in snapshots):
        message += (
            f" The {finished} finished episodes have no row with a known next state. "
            "Pass Segment(final_obs=...)."
        )
    if steps and not selector.unfinished:
        message += " Pass unfinished=True to draw from running episodes too."
    return NotReady(
        f"{message} Check can_sample() first; a buffer's wait() takes in what is still queued."
    )


def _none_is_full(
    spec: BatchSpec, full: Full, snapshots: Sequence[Snapshot], *, unfinished: bool
) -> NotReady:
    longest = max(
        full.longest(x, x.first_time(spec.stack), unfinished=unfinished) for x in snapshots
    )
    what = "lane" if full.across else "episode"
    after = f" from the start of any {spec.start} that is held" * (spec.start != "any")
    fixes = ["a shorter window", "full=False"] + ["across=True"] * (not full.across)
    if not unfinished and any(x.running.count for x in snapshots):
        fixes.append("unfinished=True")
    return NotReady(
        f"No {what} is long enough for a full window of {full.length:,} rows{after}: the "
        f"longest {what} has {longest:,} that such a window can use. Wait for more steps, or "
        f"pass {', '.join(fixes[:-1])} or {fixes[-1]}."
    )
