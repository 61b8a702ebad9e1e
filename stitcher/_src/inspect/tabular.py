"""The table that a store's episodes, a collection and a selection all have."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from stitcher._src.base.arrays import HostArray
from stitcher._src.index.schema import Schema
from stitcher._src.inspect.columns import Columns, Source, Table, check_columns
from stitcher._src.inspect.steps import Leaves, check_leaves, find_leaves, step_table

if TYPE_CHECKING:
    import pandas as pd


class Tabular(ABC):
    """A base class that gives a sequence of episodes `table` and `to_pandas`."""

    def table(
        self, columns: Columns | None = None, *, steps: Leaves = None, progress: bool = True
    ) -> Table:
        """Returns a dict of columns, with a row for each episode, or with `steps` for each step.

        The columns are the attributes of `Episode`, and `return`: the sum of its rewards over all
        their parts, or NaN if its first rows were evicted. Rewards with a tree or a shape also give
        a column for each of up to 64 parts, such as `return.task` or `return[0]`. Index the
        episodes with a mask or positions from the table, as in `episodes[table["return"] > 3]`.

        Args:
            columns: More columns: for each name, a function from an `Episode` to one number, bool
                or string, such as `lambda e: e.states["achievements"][:, 13].any()`. Only the
                rewards and the leaves that they use are decoded, for many episodes at once. So the
                functions are called in any order, and the leaves of `final_obs` are lazy too.
            steps: Leaves, named as for `only=`: `["obs.position", "action"]`. `True` takes all
                stored leaves of at most 128 numbers. Only those and the rewards are decoded. Each
                number gets a column, such as `obs.position[0]`, after `episode` (its position),
                `id`, `lane`, `step`, `terminated` and `truncated`. `columns` repeat at each step.
            progress: Whether to show a bar, if it takes more than a second.

        Raises:
            ValueError: A name clashes with a built-in column, a function does not return a scalar,
                or `steps` names an unknown leaf or a frame: a leaf of 1,024 numbers or more.
        """
        columns, names = check_columns(columns), check_leaves("steps", steps)
        sources, places = self._sources()
        table = self._table(sources, places, columns, progress)
        if names is False:
            return table
        schemas = [x.snapshot.schema for x in sources] or filter(None, [self._origin()[1]])
        leaves = [find_leaves(schema, "steps", names) for schema in schemas]
        return step_table(sources, places, table, list(columns), leaves, progress=progress)

    def to_pandas(
        self, columns: Columns | None = None, *, steps: Leaves = None, progress: bool = True
    ) -> "pd.DataFrame":
        """Returns `table` as a DataFrame, indexed by position, so `episodes[frame.index]` works.

        Args:
            columns: As for `table`.
            steps: As for `table`. The positions are then in the column `episode`.
            progress: Whether to show a bar, if it takes more than a second.
        """
        try:
            import pandas as pd
        except ImportError as error:
            raise ImportError(
                'to_pandas needs pandas: run `pip install ".[inspect]"` in the clone, or '
                "`pip install pandas`. table() gives the same columns as arrays."
            ) from error
        return pd.DataFrame(self.table(columns, steps=steps, progress=progress))

    @abstractmethod
    def _origin(self) -> tuple[tuple[str, ...], Schema | None]:
        """The optional columns and a schema, for a selection that may have no episode."""

    @abstractmethod
    def _sources(self) -> tuple[list[Source], HostArray]:
        """Groups distinct episodes by snapshot. Also returns each one's position in the groups."""

    @abstractmethod
    def _table(
        self, sources: Sequence[Source], places: HostArray, columns: Columns, progress: bool
    ) -> Table:
        """Builds the episodes' table, from the result of `_sources` and checked arguments."""
