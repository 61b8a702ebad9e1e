"""A store's statistics, worded for people. Nothing here imports JAX, so `stitcher info` is fast."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from stitcher._src.base.units import format_bytes
from stitcher._src.index.loading import with_episodes_if_sound
from stitcher._src.index.record import Record
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.inspect.stats import ArrayStats, Stats, array_stats, store_stats
from stitcher_storage import Folder, Retention, open_arrays

COLUMNS = ("leaf", "shape", "dtype", "packing", "rows", "raw", "stored", "ratio")
TEXT_COLUMNS = 4  # The others hold numbers.


@dataclass(frozen=True, kw_only=True)
class Summary:
    """A buffer, a store, or the sum of the `stores` under a root."""

    path: str | None
    settings: Mapping[str, Any]
    stores: tuple[str, ...] = ()
    lanes: int = 0
    running_episodes: int = 0
    stats: Stats = field(default_factory=Stats)
    arrays: tuple[ArrayStats, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """Flattens `stats` into the other fields, leaving out counts that only a buffer reports."""
        facts = asdict(self)
        facts |= facts.pop("stats") | {"ratio": self.stats.ratio}
        of_buffers = ("transitions", "queued_bytes", "evicted_unfinished_steps")
        return {name: value for name, value in facts.items() if name not in of_buffers}

    def facts(self) -> dict[str, str]:
        """The counts and the settings."""
        stats, running = self.stats, self.running_episodes
        evicted = stats.added_steps - stats.steps
        facts = {
            "steps": f"{stats.steps:,} in {self.lanes:,} lanes"
            + (f", and {evicted:,} evicted" if evicted else ""),
            "episodes": f"{stats.episodes:,} finished",
            "waiting": f"{stats.pending_steps:,} steps in {running:,} running episodes",
        }
        if stats.checkpoint_bytes:
            facts["checkpoints"] = f"{format_bytes(stats.checkpoint_bytes)} besides the total"
        if stats.exceptions:
            facts["outliers"] = f"{stats.exceptions:,} values were kept beside their packing"
        if stats.derived_bytes:
            facts["re-rendered"] = f"{format_bytes(stats.derived_bytes)} of the raw total"
        if self.stores:
            facts["stores"] = ", ".join(self.stores)
        if settings := [f"{k}={v}" for k, v in self.settings.items() if v is not None]:
            facts["settings"] = ", ".join(settings)
        return facts

    def rows(self) -> list[tuple[str, ...]]:
        """A row of `COLUMNS` for each array, and one for their total."""
        rows = [
            (a.label, str(a.shape), a.dtype, a.packing or "", f"{a.rows:,}", *_sizes(a))
            for a in self.arrays
        ]
        return [*rows, ("total", "", "", "", "", *_sizes(self.stats))] if rows else []


def summarize(
    snapshot: Snapshot | None,
    folder: Folder | None,
    settings: Mapping[str, Any],
    evicted: Retention | None = None,
) -> Summary:
    """Summarizes a snapshot, given its store's settings as JSON and what its checkpoints keep."""
    path = str(folder.path) if folder else None
    settings = {name: value for name, value in settings.items() if name != "pack"}
    if snapshot is None:
        return Summary(path=path, settings=settings)
    arrays = array_stats(snapshot)
    return Summary(
        path=path,
        settings=settings,
        lanes=snapshot.used_lanes,
        running_episodes=snapshot.running.count,
        stats=store_stats(snapshot, arrays, evicted),
        arrays=tuple(arrays),
    )


def read_summary(folder: Folder) -> Summary:
    """Summarizes the last commit of a store, or of all stores under a root. It decodes no row."""
    if folder.is_root():
        return _total(folder, {store.name: read_summary(store) for store in folder.stores()})
    record = Record.current(folder)
    if not record.commit.arrays:
        return summarize(None, folder, record.settings())
    snapshot = record.snapshot(record.schema(check=False), open_arrays(folder, record.commit))
    if snapshot.strips:  # The episode records are needed to tell which episodes are still held.
        snapshot = with_episodes_if_sound(snapshot)
    evicted = Retention.on_disk(folder, record.commit)
    with record.parsing():  # The schema was not checked, and so may still prove to be wrong.
        return summarize(snapshot, folder, record.settings(), evicted)


def _total(root: Folder, stores: Mapping[str, Summary]) -> Summary:
    alike: dict[object, list[ArrayStats]] = {}
    for array in (array for store in stores.values() for array in store.arrays):
        alike.setdefault((array.label, array.shape, array.dtype, array.packing), []).append(array)
    first, *others = (store.settings for store in stores.values())
    stats = [store.stats for store in stores.values()]
    return Summary(
        path=str(root.path),
        settings={k: v for k, v in first.items() if all(s.get(k) == v for s in others)},
        stores=tuple(stores),
        stats=Stats(**_sums(stats, *(field.name for field in fields(Stats)))),
        arrays=tuple(
            replace(same[0], **_sums(same, "rows", "raw_bytes", "stored_bytes"))
            for same in alike.values()
        ),
        **_sums(stores.values(), "lanes", "running_episodes"),
    )


def _sums(parts: Iterable[object], *names: str) -> dict[str, Any]:
    return {name: sum(getattr(part, name) for part in parts) for name in names}


def _sizes(x: Stats | ArrayStats) -> tuple[str, str, str]:
    """The columns `raw`, `stored` and `ratio`."""
    if not x.raw_bytes:
        return "", format_bytes(x.stored_bytes), ""
    if not x.stored_bytes:
        return format_bytes(x.raw_bytes), "", ""
    ratio = x.raw_bytes / x.stored_bytes
    return (
        format_bytes(x.raw_bytes),
        format_bytes(x.stored_bytes),
        f"{ratio:,.{int(ratio < 100)}f}x",
    )
