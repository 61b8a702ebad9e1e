"""The table that a store's episodes, a collection and a selection all have."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from stitcher._src.inspect.columns import Columns, Table, check_columns

if TYPE_CHECKING:
    import pandas as pd


class Tabular(ABC):
    """Episodes in some order."""

    def table(self, columns: Columns | None = None, *, progress: bool = True) -> Table:
        """One array for each column, with a row for each episode.

        The columns are the attributes of `Episode`, and `return`: the sum of all its rewards, over
        all their parts, or NaN if its head is evicted. Rewards with a tree or a shape also give a
        column for each of up to 64 parts, such as `return.task` or `return[0]`. Index the episodes
        with a mask or positions from the table, as in `episodes[table["return"] > 3]`.

        Args:
            columns: More columns: for each name, a function from an `Episode` to one number, bool
                or string, such as `lambda e: e.states["achievements"][:, 13].any()`. Only the
                rewards and the leaves that these use are decoded, for many episodes at once. So
                they are called in no set order, and the leaves of `final_obs` are lazy too.
            progress: Whether to show a bar, if it takes more than a second.

        Raises:
            ValueError: A name is that of a built-in column, or a function gives no single value.
        """
        return self._table(check_columns(columns), progress)

    def to_pandas(self, columns: Columns | None = None, *, progress: bool = True) -> "pd.DataFrame":
        """`table` as a frame. Its index holds positions, so `episodes[frame.index]` works.

        Args:
            columns: As for `table`.
            progress: Whether to show a bar, if it takes more than a second.
        """
        try:
            import pandas as pd
        except ImportError as error:
            raise ImportError(
                'to_pandas needs pandas: run `pip install ".[inspect]"` in the clone, or '
                "`pip install pandas`. table() gives the same columns as arrays."
            ) from error
        return pd.DataFrame(self.table(columns, progress=progress))

    @abstractmethod
    def _table(self, columns: Columns, progress: bool) -> Table:
        """`table`, with checked arguments."""
