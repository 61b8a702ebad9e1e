"""Where a sampler's snapshots come from: a buffer's writer, stores on disk, or chosen episodes."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from stitcher._src.index.snapshot import Snapshot
from stitcher._src.read.request import BatchSpec


class StoreSnapshot(NamedTuple):
    """One of a sampler's stores, at one moment.

    Attributes:
        name: It stays the same while the store only grows and evicts. A rollback changes it.
        first_lane: The number that batches give its lane 0.
    """

    snapshot: Snapshot
    name: Hashable = None
    first_lane: int = 0


class SnapshotProvider(ABC):
    """Offers the newest snapshot of each of some stores, and never an older one than before.

    Attributes:
        has_gaps: Whether its snapshots list only some of their stores' episodes.
    """

    has_gaps = False

    @property
    def name(self) -> str:
        """What people call it."""
        return "a buffer"

    @property
    def stopped(self) -> bool:
        """Whether iterators over it should end."""
        return False

    @abstractmethod
    def stores(self) -> Sequence[StoreSnapshot]:
        """Those that have had a step."""

    @abstractmethod
    def poll(self) -> None:
        """Called before each batch. It may look for new steps, and raises if it has failed."""

    def refresh(self) -> None:
        """Looks for new steps now. A buffer's writer publishes them unasked."""
        return

    @abstractmethod
    def wait_for(self, condition: Callable[[], bool], timeout: float | None, what: str) -> None:
        """Waits until the condition holds or the provider stops. It may raise `TimeoutError`."""

    def hold(self) -> AbstractContextManager[object]:
        """A context in which the writer deletes no file, if it is ours. Any thread may leave it."""
        return contextlib.nullcontext()

    @abstractmethod
    def retry(self) -> AbstractContextManager[Mapping[Hashable, int]]:
        """The context in which to draw again, after a writer deleted a file that a draw needed.

        It gives, by the names of some stores, a time before which that draw should read nothing.
        """

    def check_spec(self, spec: BatchSpec) -> None:
        """Raises a `ValueError` if such a batch can never be drawn from these stores."""
        if self.has_gaps and spec.window and spec.window.across:
            raise ValueError(
                "Window(across=True) follows a lane through time, and chosen episodes have gaps "
                "between them. Lay them end to end first: add each to a new buffer by add_episode."
            )

    def episode_id(self, store: StoreSnapshot, position: int) -> int:
        """That of the episode at a position in the store's `finished` index."""
        return store.snapshot.finished.first_id + position

    def why_empty(self) -> str:
        """What to tell a user while there is no store."""
        return "No step has been stored yet."
