"""A buffer's own store, as a `Sampler` with other goals sees it."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NoReturn

from stitcher._src.device.deriving import check_unchanged
from stitcher._src.index.memo import Memo
from stitcher._src.index.schema import Schema
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.packing.derived import Derive
from stitcher._src.read import rereading
from stitcher._src.read.provider import SnapshotProvider, StoreSnapshot
from stitcher._src.relabel.relabeler import Relabeler, has_own_goals
from stitcher._src.relabel.trial import check_relabeling
from stitcher_storage import Evicted


class LiveStore(SnapshotProvider):
    """Each snapshot that a buffer publishes, with no stored goals. It shares the buffer's arrays.

    Args:
        published: The buffer's own provider. Holding it keeps the buffer from being closed.
        strategy: The `strategy_name` of the buffer's relabeler.
        derive: The sampler's own `derive` functions, added to the buffer's.
    """

    def __init__(
        self,
        published: SnapshotProvider,
        strategy: str | None,
        relabel: Relabeler | None,
        derive: Derive,
    ) -> None:
        super().__init__({**published.derive, **derive}, published.owner)
        self.published, self._strategy = published, strategy
        self._relabel, self._derive = relabel, derive
        self._lock, self._memo, self._counted = threading.Lock(), Memo(), 0
        # Each pair is the buffer's latest schema or snapshot, and this sampler's version of it.
        self._schemas: tuple[Schema, Schema] | None = None
        self._snapshots: tuple[Snapshot, Snapshot] | None = None
        if stored := published.known_schema():
            self.schema_for(stored)  # Raises if the relabeler does not fit the schema.
            for store in self.stores() if derive else ():
                check_unchanged(store.snapshot, stored)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Sampler over a buffer cannot be pickled or copied. Another process can draw from "
            "the buffer's store with stitcher.Sampler(path), which pickles."
        )

    def known_schema(self) -> Schema | None:
        stored = self.published.known_schema()
        return self.schema_for(stored) if stored else None

    def schema_for(self, stored: Schema) -> Schema:
        if (schemas := self._schemas) is None or schemas[0] is not stored:
            ours = rereading.reader_schema(stored, self._strategy, self._relabel, self._derive)
            check_relabeling(self._relabel, ours)
            schemas = self._schemas = stored, ours
        return schemas[1]

    def stores(self) -> Sequence[StoreSnapshot]:
        with self._lock:
            for snapshot, _, _ in self.published.stores():
                seen, earlier = self._snapshots or (None, None)
                if seen is not snapshot:
                    self._snapshots = snapshot, self._reread(snapshot, earlier)
            return [StoreSnapshot(self._snapshots[1])] if self._snapshots else []

    def poll(self) -> None:
        self.published.poll()

    def refresh(self) -> None:
        self.published.refresh()

    def expect_callbacks(self) -> None:
        self.published.expect_callbacks()

    def refresh_in_callback(self, *, wait: bool, timeout: float | None) -> None:
        self.published.refresh_in_callback(wait=wait, timeout=timeout)

    def wait_for(self, condition: Callable[[], bool], timeout: float | None, what: str) -> None:
        self.published.wait_for(condition, timeout, what)
        if self.published.stopped and not condition():
            raise TimeoutError(f"The buffer is closed, so there will be no {what}.")

    def retry(self) -> AbstractContextManager[Mapping[Hashable, int]]:
        return self.published.retry()

    def _reread(self, snapshot: Snapshot, earlier: Snapshot | None) -> Snapshot:
        schema, finished = self.schema_for(snapshot.schema), snapshot.finished
        if (own_goals := has_own_goals(schema, self._relabel)) != finished.has_own_goals:
            kept = rereading.still_held(earlier, snapshot, own_goals)  # The drawable rows differ.
            finished = kept.append(finished.episodes.take(slice(kept.count, None)))
        ours = rereading.without_remaps(snapshot)
        ours = replace(ours, schema=schema, finished=finished, memo=self._memo)
        try:
            ours, self._counted = rereading.with_goal_counts(
                ours, self._relabel, earlier, self._counted
            )
        except Evicted:  # The writer was faster. The next snapshot is counted.
            ours = replace(ours, goal_counts=earlier.goal_counts if earlier else None)
        return ours
