"""What a selector returns: distributions over rows, and the rows that are drawn from them."""

from typing import NamedTuple, Protocol

from stitcher._src.base.arrays import Floats, Ints
from stitcher._src.index.episode_index import EpisodeRanges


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
