"""`stitcher.open`, and the episodes of a folder of stores."""

from bisect import bisect_right
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NoReturn, Self

import numpy as np

from stitcher._src.inspect import html
from stitcher._src.inspect.columns import Columns, Table, make_table
from stitcher._src.inspect.episode import Episode
from stitcher._src.inspect.episodes import Episodes, and_running, as_sources, load_snapshot
from stitcher._src.inspect.sequence import EpisodeSequence
from stitcher._src.inspect.summary import read_summary
from stitcher._src.packing.derived import Derive, check_derive
from stitcher_storage import Folder, Location, locate


class Collection(EpisodeSequence):
    """The episodes of all the stores under a `root`: one store's after another's, by their names.

    It has `table` and `to_pandas`, as `Episodes` has. Ids and lanes count within a store, so they
    give one more column: `store`.

    Attributes:
        stores: Each store's own `Episodes`, by the name of its folder.
    """

    def __init__(self, root: Folder, derive: Derive | None = None) -> None:
        self._root, self._derive = root, derive
        self.refresh()

    def refresh(self) -> Self:
        """Moves this sequence to the present, with any new stores, and returns it."""
        self.stores = {x.name: _open_store(x, self._derive) for x in self._root.stores()}
        self._starts = list(accumulate(map(len, self.stores.values()), initial=0))
        return self

    def by_id(self, id: int) -> NoReturn:
        """Raises a `ValueError`. Call it on one of `stores` instead.

        Args:
            id: It counts within a store, so it names no single episode here.
        """
        raise needs_one_store(self, "An id")

    def to_zarr(self) -> NoReturn:
        """Raises a `ValueError`, since each store is a group of its own. Use one of `stores`."""
        raise needs_one_store(self, "A Zarr group")

    def __len__(self) -> int:
        return self._starts[-1]

    def __contains__(self, value: object) -> bool:
        return any(value in store for store in self.stores.values())

    def __repr__(self) -> str:
        place = f"{len(self.stores)} stores in {self._root.path}"
        return f"<{len(self)} episodes in {place}{and_running(self)}>"

    def _repr_html_(self) -> str:
        return html.of_summary("Episodes", read_summary(self._root))

    def _table(self, columns: Columns, progress: bool) -> Table:
        sources = [x for name, store in self.stores.items() for x in as_sources(store, name)]
        return {"store": np.zeros(0, str)} | make_table(sources, columns, progress=progress)

    def _optional_columns(self) -> tuple[str, ...]:
        parts = (name for x in self.stores.values() for name in x._optional_columns())  # noqa: SLF001
        return ("store", *dict.fromkeys(parts))

    def _running(self) -> list[Episode]:
        return [replace(x, store=name) for name, own in self.stores.items() for x in own.running]

    def _at(self, position: int) -> Episode:
        which = bisect_right(self._starts, position) - 1
        name = list(self.stores)[which]
        return replace(self.stores[name][position - self._starts[which]], store=name)


def needs_one_store(collection: Collection, what: str) -> ValueError:
    root, stores = collection._root.path, collection.stores  # noqa: SLF001
    return ValueError(
        f"{what} belongs to one store, and {root} holds {len(stores)}. Open "
        f"{root / next(iter(stores))} or another, or take it from `stores`."
    )


def open(path: Location, *, derive: Derive | None = None) -> Episodes | Collection:
    """The finished episodes of a store, read-only. A buffer may be writing to it meanwhile.

    Episodes that had not ended, even in a closed store, are in the result's `running`.

    Args:
        path: A store's folder, or its URL or TensorStore spec in a bucket. A folder of stores
            gives a `Collection`.
        derive: The function of each derived key, or `None` to leave that key out. Further keys may
            be new. Without its function, a derived leaf raises when it is read.

    Raises:
        FileNotFoundError: There is no store at `path`.
        DamagedStore: Its commit record is damaged.
        ValueError: It has a newer format, or a function in `derive` has changed.
    """
    folder, derive = locate(path), check_derive(derive, may_leave_out=True)
    return Collection(folder, derive) if folder.is_root() else _open_store(folder, derive)


def _open_store(folder: Folder, derive: Derive | None) -> Episodes:
    return Episodes(partial(load_snapshot, folder, derive), folder)
