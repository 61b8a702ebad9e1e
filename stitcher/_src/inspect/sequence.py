"""What any sequence of finished episodes can do, whether it comes from one store or several."""

import operator
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, overload

import numpy as np

from stitcher._src.base.arrays import HostArray
from stitcher._src.inspect.episode import Episode

if TYPE_CHECKING:
    import pandas as pd


class EpisodeSequence(Sequence[Episode]):
    """Finished episodes at one moment. Nothing is decoded until it is asked for."""

    @abstractmethod
    def refresh(self) -> Self:
        """Moves this sequence to the present, and returns it."""

    @abstractmethod
    def table(self, *, progress: bool = True) -> dict[str, HostArray]:
        """One array for each column, with a row for each episode. It decodes the rewards alone.

        The columns are the attributes of `Episode`, and `return`: the sum of the rewards held.
        Index this sequence with a mask or positions from them, as in
        `episodes[table["return"] > 3]`.

        Args:
            progress: Whether to show a bar, if it takes more than a second.
        """

    def to_pandas(self, *, progress: bool = True) -> "pd.DataFrame":
        """`table` as a frame. Its index holds positions, so `episodes[frame.index]` works.

        Args:
            progress: Whether to show a bar, if it takes more than a second.
        """
        try:
            import pandas as pd
        except ImportError as error:
            raise ImportError(
                'to_pandas needs pandas: run `pip install ".[inspect]"` in the clone, or '
                "`pip install pandas`. table() gives the same columns as arrays."
            ) from error
        return pd.DataFrame(self.table(progress=progress))

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> Episode: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | HostArray) -> list[Episode]: ...
    def __getitem__(self, index: Any) -> Episode | list[Episode]:
        """The episode at a position, or a list for a slice, a mask or an array of positions."""
        if isinstance(index, slice):
            return [self._at(i) for i in range(len(self))[index]]
        if np.ndim(index) == 0:
            return self._checked_at(index)
        positions = np.asarray(index)
        if positions.dtype == bool and hasattr(index, "iloc"):
            positions = index.index[positions]  # A mask from a frame, which may be sorted or cut.
        elif positions.dtype == bool:
            positions = np.arange(len(self))[positions]
        return [self._checked_at(i) for i in positions]

    def _checked_at(self, index: SupportsIndex) -> Episode:
        if not -len(self) <= (position := operator.index(index)) < len(self):
            raise IndexError(f"There is no episode {index}, of {len(self)}.")
        return self._at(position % len(self))

    @abstractmethod
    def _at(self, position: int) -> Episode:
        """The episode at a position from 0 to `len(self)`."""
