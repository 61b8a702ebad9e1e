"""`stitcher.open`, and the episodes of a folder of stores."""

from bisect import bisect_right
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NoReturn, Self

from stitcher._src.index.snapshot import Snapshot
from stitcher._src.inspect import html
from stitcher._src.inspect.episode import Episode
from stitcher._src.inspect.episodes import Episodes, load_snapshot
from stitcher._src.inspect.sequence import EpisodeSequence
from stitcher._src.inspect.summary import read_summary
from stitcher._src.packing.derived import Derive, check_derive
from stitcher_storage import Folder, Location, locate


class Collection(EpisodeSequence):
    """The episodes of all the stores under a root, store by store in the order of their names.

    Like `Episodes`, it has `table` and `to_pandas`. Ids and lanes are unique only within a store,
    so the table has one more column: `store`.

    Attributes:
        stores: Each store's own `Episodes`, by the name of its folder.
    """

    def __init__(self, root: Folder, derive: Derive | None = None) -> None:
        self._root, self._derive = root, derive
        self.refresh()

    def refresh(self) -> Self:
        """Loads the latest episodes, including those of any new stores, and returns `self`."""
        self.stores = {x.name: _open_store(x, self._derive) for x in self._root.stores()}
        self._starts = list(accumulate(map(len, self.stores.values()), initial=0))
        return self

    def by_id(self, id: int) -> NoReturn:
        """Raises a `ValueError`. Call it on one of `stores` instead.

        Args:
            id: Unique only within a store, so it does not identify an episode here.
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
        return self._described(f"{len(self.stores)} stores in {self._root.path}")

    def _repr_html_(self) -> str:
        return html.of_summary("Episodes", read_summary(self._root), self._running_facts())

    def _snapshots(self) -> dict[str | None, Snapshot]:
        return {name: x._snapshot for name, x in self.stores.items() if x._snapshot}  # noqa: SLF001

    def _optional_columns(self) -> tuple[str, ...]:
        return ("store", *super()._optional_columns())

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
    """Opens a store's finished episodes, read-only. A buffer may be writing to it meanwhile.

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
