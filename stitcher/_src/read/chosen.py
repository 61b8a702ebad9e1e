"""Presents chosen episodes as stores that hold only those episodes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple, NoReturn

import numpy as np

from stitcher._src.base.arrays import Ints
from stitcher._src.device.deriving import check_unchanged
from stitcher._src.index.boundaries import end_all
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.index.loading import with_segment_starts
from stitcher._src.index.memo import Memo
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.packing.derived import Derive
from stitcher._src.read import rereading
from stitcher._src.read.provider import SnapshotProvider, StoreSnapshot
from stitcher._src.relabel.relabeler import Relabeler, has_own_goals
from stitcher._src.relabel.trial import check_relabeling
from stitcher_storage import Evicted


class Chosen(NamedTuple):
    """One episode. `columns` are those of `EpisodeRanges`."""

    snapshot: Snapshot
    id: int
    columns: Sequence[int]


class ChosenEpisodes(SnapshotProvider):
    """A fixed set of episodes. Lanes are numbered across stores, in order of first appearance.

    An episode that is chosen twice counts once.
    """

    has_gaps = True

    def __init__(
        self, choices: Iterable[Chosen], relabel: Relabeler | None, derive: Derive
    ) -> None:
        # Episodes of one store may come from several snapshots, each with its own arrays.
        by_snapshot: dict[int, list[Chosen]] = {}
        for choice in {(x.snapshot.writer, x.id): x for x in choices}.values():
            by_snapshot.setdefault(id(choice.snapshot), []).append(choice)
        if not by_snapshot:
            raise ValueError("No episode was chosen, so there is nothing to draw. Choose some.")
        self._stores, self._ids = list[StoreSnapshot](), list[Ints]()
        counts: dict[str, int] = {}  # Uneven lanes may have grown between those snapshots.
        for whole in (group[0].snapshot for group in by_snapshot.values()):
            counts[whole.writer] = max(counts.get(whole.writer, 0), whole.lane_count)
        first_lanes = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
        for group in by_snapshot.values():
            group.sort(key=lambda choice: choice.id)
            snapshot = _with_only(group, relabel, derive)
            self._ids.append(np.array([choice.id for choice in group]))
            store = StoreSnapshot(snapshot, len(self._stores), first_lanes[snapshot.writer])
            self._stores.append(store)
        first, *others = (rereading.shared_format(x.snapshot.schema) for x in self._stores)
        if any(other != first for other in others):
            raise ValueError(
                "These episodes come from stores that differ in their schema, packing or "
                "autoreset. Make a Sampler for each store's, and join those in a stitcher.Mixture."
            )
        derived = self._stores[0].snapshot.schema.derived  # Episodes bring their own functions.
        super().__init__({leaf.key: leaf.checked_recipe().function for leaf in derived})

    @property
    def name(self) -> str:
        return f"{sum(map(len, self._ids)):,} chosen episodes"

    def stores(self) -> Sequence[StoreSnapshot]:
        return self._stores

    def episode_id(self, store: StoreSnapshot, position: int) -> int:
        assert isinstance(store.name, int)
        return int(self._ids[store.name][position])

    def wait_for(self, condition: Callable[[], bool], timeout: float | None, what: str) -> None:
        if not condition():
            raise TimeoutError(f"Chosen episodes never change, so there will be no {what}.")

    def retry(self) -> NoReturn:
        raise Evicted(
            "A writer has evicted some of the chosen episodes from the disk. Choose again among "
            "those that are held now. To keep episodes, add them to a new buffer by add_episode."
        )


def _with_only(choices: Sequence[Chosen], relabel: Relabeler | None, derive: Derive) -> Snapshot:
    """Returns the choices' snapshot, restricted to those episodes and with no running ones."""
    whole = with_segment_starts(choices[0].snapshot)
    schema = rereading.reader_schema(whole.schema, whole.strategy, relabel, derive)
    check_relabeling(relabel, schema)
    episodes = EpisodeRanges(*np.array([choice.columns for choice in choices], np.int64).T)
    snapshot = replace(
        rereading.without_remaps(whole),
        schema=schema,
        finished=whole.finished.emptied(has_own_goals(schema, relabel)).append(episodes),
        lanes=end_all(whole.lanes)[0],
        memo=Memo(),
    )
    if derive:
        check_unchanged(snapshot, whole.schema)
    return rereading.with_goal_counts(snapshot, relabel, None, 0)[0]
