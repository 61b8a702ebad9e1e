"""Where a reader's snapshots come from: a buffer's writer, stores on disk, or chosen episodes."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from stitcher._src.base.caller import Owner
from stitcher._src.index.schema import Schema
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.packing.derived import Derive
from stitcher._src.read.request import BatchSpec


class StoreSnapshot(NamedTuple):
    """One of a reader's stores, at one moment.

    Attributes:
        name: An id that is stable while the store only grows and evicts. A rollback changes it.
        first_lane: The number that batches give its lane 0.
    """

    snapshot: Snapshot
    name: Hashable = None
    first_lane: int = 0


class SnapshotProvider(ABC):
    """Provides the latest snapshot of each of its stores, and never goes back to an older one.

    Attributes:
        derive: The functions of the stores' derived leaves.
        owner: The process that may read from it.
        has_gaps: Whether its snapshots list only some of their stores' episodes.
    """

    has_gaps = False

    def __init__(self, derive: Derive, owner: Owner | None = None) -> None:
        self.derive, self.owner = derive, owner or Owner()

    @property
    def name(self) -> str:
        """A description for messages."""
        return "a buffer"

    @property
    def stopped(self) -> bool:
        """Whether iterators over it should end."""
        return False

    @abstractmethod
    def stores(self) -> Sequence[StoreSnapshot]:
        """Returns the latest snapshot of each store that has had a step."""

    def known_schema(self) -> Schema | None:
        """Returns the stores' schema, or `None` before the first segment."""
        stores = self.stores()
        return stores[0].snapshot.schema if stores else None

    def poll(self) -> None:
        """Called before each batch. It may look for new steps, and raises if it has failed."""
        return

    def refresh(self) -> None:
        """Makes the latest steps visible to `stores`."""
        return

    def expect_callbacks(self) -> None:
        """Notes that jitted programs may be calling it from now on."""
        return

    def refresh_in_callback(self, *, wait: bool, timeout: float | None) -> None:
        """Refreshes without running JAX, so not if there are derived leaves to check."""
        if not self.derive:
            self.poll()

    def allows(self, rows: int) -> bool | None:
        """Whether a rate limit lets `rows` rows be drawn now, or `None` if there is no limit."""
        return None

    def turn(self, rows: int, timeout: float | None) -> AbstractContextManager[None]:
        """Returns a context for drawing `rows` rows, which waits for any rate limit."""
        return contextlib.nullcontext()

    @abstractmethod
    def wait_for(self, condition: Callable[[], bool], timeout: float | None, what: str) -> None:
        """Waits until the condition holds or the provider stops. It may raise `TimeoutError`."""

    @abstractmethod
    def retry(self) -> AbstractContextManager[Mapping[Hashable, int]]:
        """The context in which to draw again, after a writer deleted a file that a draw needed.

        The context yields, by store name, a time before which the retry should read nothing.
        """

    def check_spec(self, spec: BatchSpec) -> None:
        """Raises a `ValueError` if such a batch can never be drawn from these stores."""
        if self.has_gaps and spec.window and spec.window.across:
            raise ValueError(
                "Window(across=True) follows a lane through time, and chosen episodes have gaps "
                "between them. Lay them end to end first: add each to a new buffer by add_episode."
            )

    def episode_id(self, store: StoreSnapshot, position: int) -> int:
        """Returns the id of the episode at a position in the store's `finished` index."""
        return store.snapshot.finished.first_id + position

    def why_empty(self) -> str:
        """What to tell a user while there is no store."""
        return "No step has been stored yet."
