"""The one interface for picking the rows of a batch. A selector sees indices, never values."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from stitcher._src.base.arrays import Floats, Ints
from stitcher._src.base.window import Start
from stitcher._src.index.episode_index import EpisodeRanges
from stitcher._src.read.provider import StoreSnapshot
from stitcher._src.read.selectors.full_windows import Full


class Selection(NamedTuple):
    """N rows of one store.

    Attributes:
        episode, time: `[N]`: each row's episode, and its time step.
        mass: `[N]`: a row was picked with the chance `mass / total`.
    """

    episode: EpisodeRanges
    time: Ints
    mass: Floats | float = 1.0


class RowDistribution(Protocol):
    """A distribution over the rows of one store, sampled by inverse CDF. It is not normalized."""

    @property
    def total(self) -> float:
        """The mass of all rows. It decides this store's share of a batch."""

    def at(self, positions: Floats) -> Selection:
        """The rows at which the running total passes these numbers, from 0 to `total`."""


class Selector(ABC):
    """Says how likely each row is. One thread at a time calls it, with snapshots in their order.

    Attributes:
        unfinished: Whether rows of running episodes may be picked. It never turns false.
        by_default: Whether the user left that to us.
        weighted: Whether rows differ in their chances, so that batches need importance weights.
    """

    weighted = False

    def __init__(self, *, unfinished: bool, by_default: bool = False) -> None:
        self.unfinished, self.by_default = unfinished, by_default

    def wants_unfinished(self, stores: Sequence[StoreSnapshot]) -> bool:
        """What `unfinished` should be. Episodes that outlive the buffer are not waited for."""
        if self.unfinished or not self.by_default:
            return self.unfinished
        return any(x.snapshot.oldest_step and x.snapshot.evicted_unfinished for x in stores)

    def drawable(self, stores: Sequence[StoreSnapshot]) -> int:
        """The transitions that can be drawn."""
        unfinished = self.wants_unfinished(stores)
        return sum(x.snapshot.drawable(unfinished=unfinished) for x in stores)

    @abstractmethod
    def distributions(
        self,
        stores: Sequence[StoreSnapshot],
        start: Start,
        first_times: Sequence[int],
        full: Full | None = None,
    ) -> list[RowDistribution]:
        """For each store, a distribution over the rows that can be drawn.

        Args:
            start: What a row must be the first of: a `"segment"`, an `"episode"`, or `"any"`.
            first_times: For each store, the earliest time step that a row may have.
            full: If given, a row must also start such a window with no padding.
        """

    def update(
        self, stores: Sequence[StoreSnapshot], time: Ints, lane: Ints, priorities: Floats
    ) -> None:
        """Takes the learner's priorities for some rows. Only a `weighted` selector gets any."""
        return
