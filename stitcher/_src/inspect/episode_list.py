"""A selection of episodes: a list that also has a table."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, overload

import jax
import numpy as np

from stitcher._src.base.arrays import HostArray
from stitcher._src.index.episode_index import COLUMNS, EpisodeRanges
from stitcher._src.index.schema import Schema
from stitcher._src.inspect import html
from stitcher._src.inspect.columns import Columns, Source, Table, make_table
from stitcher._src.inspect.episode import Episode, ending, return_text
from stitcher._src.inspect.tabular import Tabular

_SHOWN = 10


class EpisodeList(list[Episode], Tabular):
    """A `list` of episodes from one store or several, as returned by `episodes[mask]`.

    It also has `table` and `to_pandas`, which read only these episodes, in the list's order.
    Indexing with a slice, a mask or an array of positions returns another `EpisodeList`. You can
    also make one with `EpisodeList(episodes)`.
    """

    # The optional columns of the table that this list was selected from. With them, code that reads
    # a selection's table also works when nothing was selected.
    _optional: tuple[str, ...] = ()
    _schema: Schema | None = None  # The same for the table of steps.

    @overload
    def __getitem__(self, index: SupportsIndex) -> Episode: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, index: slice | Sequence[int] | HostArray) -> "EpisodeList": ...
    def __getitem__(self, index: Any) -> "Episode | EpisodeList":
        """The episode at a position, or a list for a slice, a mask or an array of positions."""
        get = super().__getitem__
        if isinstance(index, int) or (not isinstance(index, slice) and np.ndim(index) == 0):
            return get(index)
        return selection(map(get, positions(index, len(self))), self)

    def __add__(self, other: list[Any]) -> "EpisodeList":  # type: ignore[override]
        if not isinstance(other, list):
            return NotImplemented
        return selection([*self, *other], self, *getattr(other, "_optional", ()))

    def __mul__(self, times: SupportsIndex) -> "EpisodeList":
        return selection(super().__mul__(times), self)

    def copy(self) -> "EpisodeList":
        """Another list of the same episodes."""
        return self[:]

    def _origin(self) -> tuple[tuple[str, ...], Schema | None]:
        return self._optional, self._schema

    def _sources(self) -> tuple[list[Source], HostArray]:
        return sources_of(self)

    def _table(
        self, sources: Sequence[Source], places: HostArray, columns: Columns, progress: bool
    ) -> Table:
        optional = [x for x in self._optional if x == "running" or not self]
        table = make_table(sources, columns, optional, progress=progress)
        return {name: column[places] for name, column in table.items()}

    def _repr_html_(self) -> str:
        check_episodes(self)
        facts = {"steps": f"{sum(episode.length for episode in self):,}"}
        if running := sum(episode.running for episode in self):
            facts["running"] = f"{running:,}"
        if len(self) > _SHOWN:
            facts["shown"] = f"the first {_SHOWN}; to_pandas() has them all"
        first = self[:_SHOWN]
        table = first.table(progress=False)
        cells = {"store": table["store"].tolist()} if "store" in table else {}
        cells["ending"] = list(map(ending, first))
        text = len(cells)
        counts = ["id", "lane", "start", "length", *["evicted"] * bool(table["evicted"].any())]
        cells |= {x: [f"{n:,}" for n in table[x]] for x in counts}
        cells["return"] = [return_text(episode, 6) for episode in first]
        title = f"{len(self):,} selected episode{'s' * (len(self) != 1)}"
        return html.card(title, facts, list(cells), list(zip(*cells.values(), strict=True)), text)


# JAX would treat a subclass of `list` as a leaf.
jax.tree_util.register_pytree_node(EpisodeList, lambda x: (x, None), lambda _, x: EpisodeList(x))


def selection(episodes: Iterable[Episode], origin: Tabular, *more: str) -> EpisodeList:
    """A list whose table has the optional columns of its origin, and `more`."""
    chosen, (optional, schema) = EpisodeList(episodes), origin._origin()  # noqa: SLF001
    chosen._optional, chosen._schema = tuple(dict.fromkeys((*optional, *more))), schema  # noqa: SLF001
    return chosen


def positions(index: Any, count: int) -> Sequence[int]:
    """Converts a slice, a mask or an array to non-negative positions among `count` episodes."""
    if isinstance(index, slice):
        return range(count)[index]
    chosen = np.asarray(index)
    if chosen.dtype == bool and hasattr(index, "iloc"):
        chosen = index.index[chosen]  # A pandas mask, whose frame may be sorted or filtered.
    elif chosen.dtype == bool:
        chosen = np.arange(count)[chosen]
    return [checked_position(i, count) for i in chosen]


def checked_position(index: SupportsIndex, count: int) -> int:
    if not -count <= (position := operator.index(index)) < count:
        raise IndexError(f"There is no episode {index}, of {count}.")
    return position % count


def check_episodes(episodes: Sequence[object]) -> None:
    for position, item in enumerate(episodes):
        if not isinstance(item, Episode):
            raise TypeError(
                f"Item {position} of the list is a {type(item).__name__}, not an Episode. Take "
                "episodes from buffer.episodes or stitcher.open(path)."
            )


def sources_of(episodes: Sequence[Episode]) -> tuple[list[Source], HostArray]:
    """Groups distinct episodes by snapshot. Also returns each episode's position in the groups."""
    check_episodes(episodes)
    groups: dict[tuple[int, str | None], list[int]] = {}
    for position, episode in enumerate(episodes):
        groups.setdefault((id(episode._snapshot), episode.store), []).append(position)  # noqa: SLF001
    sources, rows, count, plain = [], np.zeros(len(episodes), np.int64), 0, list(episodes)
    for places in groups.values():
        own = [plain[place] for place in places]
        ids, first, inverse = np.unique([x.id for x in own], return_index=True, return_inverse=True)
        ranges = np.array([own[i]._range for i in first], np.int64).reshape(-1, COLUMNS)  # noqa: SLF001
        sources.append(Source(own[0]._snapshot, ids, EpisodeRanges(*ranges.T), own[0].store))  # noqa: SLF001
        rows[places], count = count + inverse, count + len(ids)
    return sources, rows
