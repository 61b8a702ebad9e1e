"""What any sequence of finished episodes can do, whether it comes from one store or several."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self, overload

import numpy as np

from stitcher._src.base.arrays import HostArray
from stitcher._src.inspect.episode import Episode
from stitcher._src.inspect.episode_list import EpisodeList, checked_position, positions, selection
from stitcher._src.inspect.tabular import Tabular


class EpisodeSequence(Sequence[Episode], Tabular):
    """Finished episodes at one moment. Nothing is decoded until it is asked for."""

    @abstractmethod
    def refresh(self) -> Self:
        """Moves this sequence to the present, and returns it."""

    @property
    def running(self) -> EpisodeList:
        """The episodes that had not ended, as `truncate()` would leave them, and with those ids.

        They are not part of the sequence, and their return is NaN. An export of the whole sequence
        includes them.
        """
        return selection(self._running(), self._optional_columns())

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> Episode: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | HostArray) -> EpisodeList: ...
    def __getitem__(self, index: Any) -> Episode | EpisodeList:
        """The episode at a position, or a list for a slice, a mask or an array of positions."""
        if not isinstance(index, slice) and np.ndim(index) == 0:
            return self._at(checked_position(index, len(self)))
        return selection(map(self._at, positions(index, len(self))), self._optional_columns())

    @abstractmethod
    def _at(self, position: int) -> Episode:
        """The episode at a position from 0 to `len(self)`."""

    @abstractmethod
    def _running(self) -> list[Episode]:
        """Those of `running`."""

    @abstractmethod
    def _optional_columns(self) -> tuple[str, ...]:
        """The built-in columns of its table that not every table has."""
