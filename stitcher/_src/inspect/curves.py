"""Learning curves: the step at which each episode ended, and means over bins of steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stitcher._src.base.arrays import Floats, HostArray, Ints
from stitcher._src.index.names import ARRIVALS
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.inspect.columns import Source, Table
from stitcher._src.inspect.episode import Episode
from stitcher._src.inspect.episode_list import EpisodeList
from stitcher._src.inspect.tabular import Tabular

_ARRIVALS_AT_ONCE = 2**22


class Run(NamedTuple):
    """Episodes in the order in which they ended.

    Attributes:
        table: The episodes' table, with `running`, and `ended`: the store's step count at each
            episode's last row.
        places: Each episode's position among the episodes of all the `sources`.
    """

    table: Table
    sources: Sequence[Source]
    places: HostArray

    def take(self, rows: HostArray) -> "Run":
        return Run({k: x[rows] for k, x in self.table.items()}, self.sources, self.places[rows])

    def stores(self) -> dict[str, "Run"]:
        """Splits the run by store name. A run that is not from a collection has the name ""."""
        if not len(names := self.table.get("store", ())):
            return {"": self}
        return {str(name): self.take(names == name) for name in np.unique(names)}


def episodes_of(run: Any) -> Tabular:
    """Returns a buffer's episodes, or a sequence of episodes, as a `Tabular`."""
    run = getattr(run, "episodes", run)
    if isinstance(run, Tabular):
        return run
    if isinstance(run, Sequence) and all(isinstance(x, Episode) for x in run):
        return EpisodeList(run)
    raise TypeError(
        "Give buffer.episodes, stitcher.open(path) or a list of episodes, not a "
        f"{type(run).__name__}."
    )


def read_run(run: Any, *, progress: bool = True) -> Run:
    episodes = episodes_of(run)
    sources, places = episodes._sources()  # noqa: SLF001
    table = episodes._table(sources, places, {}, progress)  # noqa: SLF001
    ended = [_steps_by(x.snapshot, x.ranges.stop, x.ranges.lane) for x in sources]
    table["ended"] = np.concatenate([np.zeros(0, np.int64), *ended])[places]
    table.setdefault("running", np.zeros(len(places), bool))
    return Run(table, sources, places).take(np.argsort(table["ended"], kind="stable"))


def borders(ended: HostArray, bins: int) -> Floats:
    """Returns the edges of equal bins that cover `ended`. A bin includes its upper edge."""
    low, high = (ended.min() - 1, ended.max()) if len(ended) else (0, 1)
    return np.linspace(low, high, bins + 1)


def means(ended: HostArray, values: HostArray, edges: Floats) -> Floats:
    """Returns `[bins, ...]`: the mean over the episodes that ended in each bin, or NaN if none."""
    stops = np.searchsorted(ended, edges, "right")
    found = np.full((len(edges) - 1, *values.shape[1:]), np.nan)
    with np.errstate(invalid="ignore", over="ignore"):
        for i in np.flatnonzero(np.diff(stops)):
            found[i] = values[stops[i] : stops[i + 1]].mean(axis=0)
    return found


def _steps_by(snapshot: Snapshot, time: Ints, lane: Ints) -> Ints:
    """Returns the total steps of all lanes at the moment when each `lane` had `time` steps.

    The last of those steps must still be held.
    """
    steps = time.astype(np.int64) * snapshot.schema.lanes
    if not snapshot.strips:
        return steps
    even, lanes = snapshot.strips.even_steps, np.arange(snapshot.lane_count)
    since = max(snapshot.oldest_step, even)
    had = snapshot.oldest(lanes) + (since - snapshot.oldest_step) * (lanes < snapshot.schema.lanes)
    for tick in range(since, snapshot.time, _ARRIVALS_AT_ONCE):
        stop = min(tick + _ARRIVALS_AT_ONCE, snapshot.time)
        arrivals = snapshot.arrays[ARRIVALS].read_range(tick - even, stop - even).ravel()
        counts, nth = np.bincount(arrivals, minlength=len(lanes)), time - 1 - had[lane]
        here = (nth >= 0) & (nth < counts[lane])
        at = np.argsort(arrivals, kind="stable")[((np.cumsum(counts) - counts)[lane] + nth)[here]]
        steps[here] = snapshot.rows_before(tick) + at + 1
        had = had + counts
    return steps
