"""Finished episodes, for inspection. Nothing is decoded until it is asked for."""

import contextlib
import operator
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray

from stitcher import _record
from stitcher._inspect import columns as _columns
from stitcher._inspect import html as _html
from stitcher._inspect import summary as _summary
from stitcher._inspect.episode import Episode
from stitcher._inspect.lazy import LazyArray
from stitcher._table import Spans, Table
from stitcher._view import EPISODES, View
from stitcher.stats import summarize_view
from stitcher_storage import DamagedStore, Directory, Evicted, Location, as_zarr, locate
from stitcher_storage.directory import Url

if TYPE_CHECKING:
    import pandas as pd
    import zarr

__all__ = ["Collection", "Episode", "Episodes", "LazyArray", "open"]

_AT_ONCE = 2**18  # A longer table is read in pages, so that opening takes a bounded time.
_PAGE = 2**12


class Episodes(Sequence[Episode]):
    """The finished episodes at one moment, in the order in which they ended, then by lane.

    On disk, a writer may evict rows after that moment. Reading them then raises `Evicted`.
    """

    def __init__(self, load: Callable[[], View | None], directory: Directory | None) -> None:
        self._load, self._directory = load, directory
        self.refresh()

    def refresh(self) -> Self:
        """Moves this sequence to the present, and returns it."""
        self._view = self._load()
        self._page = (range(0), Table.empty().spans)
        return self

    def by_id(self, id: int) -> Episode:
        """The episode with this `id`, which is its position too until something is evicted."""
        ids = self._ids
        if operator.index(id) not in ids:
            held = f"The ids are {ids[0]} to {ids[-1]}" if ids else "None has finished yet"
            raise IndexError(f"There is no episode with the id {id}. {held}.")
        return self[id - ids.start]

    def table(self, *, progress: bool = True) -> dict[str, NDArray[Any]]:
        """One array for each column, with a row for each episode. It decodes the rewards alone.

        The columns are the attributes of `Episode`, and `return`: the sum of the rewards held.
        Index this sequence with a mask or positions from them, as in
        `episodes[table["return"] > 3]`.

        Args:
            progress: Whether to show a bar, if it takes more than a second.
        """
        view = self._whole()
        held = view.table if view else Table.empty()
        spans = held.spans
        table = _columns.columns(self._ids, spans, held.floor)
        table["return"] = _columns.returns(view, spans, progress=progress) if view else np.zeros(0)
        return table

    def to_pandas(self, *, progress: bool = True) -> "pd.DataFrame":
        """`table` as a frame. Its index holds positions, so `episodes[frame.index]` works."""
        try:
            import pandas as pd
        except ImportError as error:
            raise ImportError(
                'to_pandas needs pandas: run `pip install ".[inspect]"` in the clone, or '
                "`pip install pandas`. table() gives the same columns as arrays."
            ) from error
        return pd.DataFrame(self.table(progress=progress))

    def to_zarr(self) -> "zarr.Group":
        """The arrays behind the episodes, still packed, as a read-only zarr-python group.

        On disk, it shows the last commit. Zarr reads evicted rows as zeros.
        """
        if self._directory is None:
            view = self._view
            return as_zarr(view.arrays if view else {}, {"schema": view and view.schema.to_json()})
        if isinstance(self._directory.path, Url):
            raise ValueError(
                f"Open {self._directory.path} with zarr-python's own stores for buckets."
            )
        import zarr

        return zarr.open_group(self._directory.path, mode="r")

    def __len__(self) -> int:
        return len(self._ids)

    def __contains__(self, value: object) -> bool:
        return (
            isinstance(value, Episode) and value.id in self._ids and self.by_id(value.id) == value
        )

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> Episode: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | NDArray[Any]) -> list[Episode]: ...
    def __getitem__(self, index: Any) -> Episode | list[Episode]:
        """The episode at a position, or a list for a slice, a mask or an array of positions."""
        if isinstance(index, slice):
            return [self._episode(i) for i in range(len(self))[index]]
        if np.ndim(index) == 0:
            return self._episode(index)
        positions = np.asarray(index)
        if positions.dtype == bool and hasattr(index, "iloc"):
            positions = index.index[positions]  # A mask from a frame, which may be sorted or cut.
        elif positions.dtype == bool:
            positions = np.arange(len(self))[positions]
        return [self._episode(i) for i in positions]

    def _episode(self, index: SupportsIndex) -> Episode:
        view, ids = self._view, self._ids
        if view is None or not -len(ids) <= operator.index(index) < len(ids):
            raise IndexError(f"There is no episode {index}, of {len(ids)}.")
        page, spans = self._page_with(view, ids[index])
        span: Any = Spans._make(column[ids[index] - page.start].item() for column in spans)
        start = max(span.start, view.table.floor)
        return Episode(
            id=ids[index],
            lane=span.lane,
            start=start,
            length=span.stop - start,
            evicted=start - span.start,
            terminated=bool(span.terminated),
            truncated=not span.terminated,
            _view=view,
            _span=span,
        )

    def __repr__(self) -> str:
        return f"<{len(self)} episodes in {self._directory.path if self._directory else 'RAM'}>"

    def _repr_html_(self) -> str:
        commit = self._directory and self._directory.commit()
        settings = commit.attributes["settings"] if commit else {}
        return _html.of_summary("Episodes", summarize_view(self._view, self._directory, settings))

    def _page_with(self, view: View, id: int) -> tuple[range, Spans]:
        """Some consecutive rows of the table, among them this episode's."""
        ids, page = self._ids, self._page
        if view.table.count == len(ids):
            return ids, view.table.spans
        if id not in page[0]:
            first = id - id % _PAGE
            wanted = range(max(first, ids.start), min(first + _PAGE, ids.stop))
            try:
                page = self._page = wanted, _record.read_spans(view, wanted.start, wanted.stop)
            except (DamagedStore, Evicted):  # Only the episodes that are affected may raise.
                return range(id, id + 1), _record.read_spans(view, id, id + 1)
        return page

    def _whole(self) -> View | None:
        """The view, with all of its table."""
        view = self._view
        return _record.with_episodes(view) if view and view.table.count != len(self) else view

    @property
    def _ids(self) -> range:
        if self._view is None:
            return range(0)
        return range(self._view.arrays[EPISODES].start, self._view.arrays[EPISODES].stop)


class Collection(Episodes):
    """The episodes of all the stores under a root: one store's after another's, by their names.

    Ids and lanes count within a store, so `table` has one more column: `store`.

    Attributes:
        stores: Each store's own `Episodes`, by the name of its folder.
    """

    def __init__(self, root: Directory) -> None:
        self._root = root
        self.refresh()

    def refresh(self) -> Self:
        self.stores = {store.name: _open_store(store) for store in self._root.stores()}
        self._starts = list(accumulate(map(len, self.stores.values()), initial=0))
        return self

    def table(self, *, progress: bool = True) -> dict[str, NDArray[Any]]:
        tables = [store.table(progress=progress) for store in self.stores.values()]
        names = np.repeat(list(self.stores), np.diff(self._starts))
        return {"store": names} | {
            key: np.concatenate([t[key] for t in tables]) for key in tables[0]
        }

    def by_id(self, id: int) -> Episode:
        raise self._needs_one_store("An id")

    def to_zarr(self) -> "zarr.Group":
        raise self._needs_one_store("A Zarr group")

    def __len__(self) -> int:
        return self._starts[-1]

    def __contains__(self, value: object) -> bool:
        return any(value in store for store in self.stores.values())

    def __repr__(self) -> str:
        return f"<{len(self)} episodes in {len(self.stores)} stores in {self._root.path}>"

    def _repr_html_(self) -> str:
        return _html.of_summary("Episodes", _summary.read(self._root))

    def _episode(self, index: SupportsIndex) -> Episode:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no episode {index}, of {len(self)}.")
        position = operator.index(index) % len(self)
        which = bisect_right(self._starts, position) - 1
        name = list(self.stores)[which]
        return replace(self.stores[name][position - self._starts[which]], store=name)

    def _whole(self) -> View | None:
        raise self._needs_one_store("This plot")

    def _needs_one_store(self, what: str) -> ValueError:
        name = next(iter(self.stores))
        return ValueError(
            f"{what} belongs to one store, and {self._root.path} holds {len(self.stores)}. Open "
            f"{self._root.path / name} or another, or take it from `stores`."
        )


def open(path: Location) -> Episodes:
    """The finished episodes of a store, read-only. A buffer may be writing to it meanwhile.

    A folder of stores gives a `Collection`. `path` may be a bucket's URL or TensorStore spec.

    Raises:
        FileNotFoundError: There is no store at `path`.
        DamagedStore: Its commit record is damaged.
        ValueError: It has a newer format.
    """
    directory = locate(path)
    return Collection(directory) if directory.is_root() else _open_store(directory)


def _open_store(directory: Directory) -> Episodes:
    return Episodes(partial(_load, directory), directory)


def _load(directory: Directory) -> View | None:
    view = _record.load(directory, episodes=False)
    if view and view.arrays[EPISODES].stop - view.arrays[EPISODES].start <= _AT_ONCE:
        with contextlib.suppress(DamagedStore, Evicted):
            return _record.with_episodes(view)
    return view
