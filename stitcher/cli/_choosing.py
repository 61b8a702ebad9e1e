"""Selects a store's episodes by the command-line options."""

import argparse
import contextlib
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from stitcher._src.base.arrays import HostArray, Mask
from stitcher._src.inspect import collection
from stitcher._src.inspect.collection import Collection
from stitcher._src.inspect.columns import Table
from stitcher._src.inspect.episode import Episode, total_reward
from stitcher._src.inspect.episodes import Episodes
from stitcher._src.packing.derived import Derive
from stitcher_storage import DamagedStore, Evicted

_FACTS = ("id", "lane", "start", "length", "terminated", "truncated")
_ROW = np.dtype(list(zip(("store", *_FACTS, "return"), "Oqqqq??d", strict=True)))


class Chosen:
    """The episodes that the options select, running ones too, and a record of any unreadable ones.

    Args:
        skips: Whether to skip an episode that is damaged or evicted, instead of raising.

    Attributes:
        steps: The total length of the selected episodes.
        evicted: How many episodes a running writer evicted before they were read.
    """

    def __init__(self, args: argparse.Namespace, derive: Derive, *, skips: bool) -> None:
        self._args, self._skips, whole = args, skips, collection.open(args.path, derive=derive)
        self._stores: dict[Any, Episodes]
        self._stores = whole.stores if isinstance(whole, Collection) else {None: whole}
        self._damaged: set[tuple[str | None, int]] = set()
        self.evicted = 0
        check_ids(whole, args)
        tables = [self._table(name, store) for name, store in self._stores.items()]
        # Running episodes have no id, ending or return yet, so these options leave them out.
        running = [] if args.finished or args.ids or args.ending or args.limit else whole.running
        self._running = {(x.store, x.id): x for x in running}
        table = np.concatenate([*tables, *(_row(x, x.store, np.nan) for x in running)])
        self._rows, self._held = table[in_order(table, args)], len(table)
        self.steps = int(self._rows["length"].sum())
        if not len(self._rows):
            raise self.nothing_to_write()

    def __iter__(self) -> Iterator[Episode]:
        for name, id in self._rows[["store", "id"]].tolist():
            episode = None
            with self.skipping(name, id):
                episode = self._running.get((name, id)) or self._stores[name].by_id(id)
            if episode is not None:
                yield replace(episode, store=name)

    @contextlib.contextmanager
    def skipping(self, store: str | None, id: int) -> Iterator[None]:
        """With `skips`, notes an episode that cannot be read, and goes on."""
        try:
            yield
        except (DamagedStore, Evicted) as error:
            if not self._skips:
                raise
            if isinstance(error, DamagedStore):
                self._damaged.add((store, id))
            else:
                self.evicted += 1

    def stores(self) -> list[Episodes]:
        """Returns the stores that have a selected episode."""
        used = set(self._rows["store"])
        return [store for name, store in self._stores.items() if name in used]

    def damaged(self) -> list[int | str]:
        """Returns the damaged ids, as `verify` does. A running episode has its `truncate()` id."""
        order = {name: i for i, name in enumerate(self._stores)}
        pairs = sorted(self._damaged, key=lambda pair: (order[pair[0]], pair[1]))
        return [id if name is None else f"{name}/{id}" for name, id in pairs]

    def nothing_to_write(self) -> ValueError:
        lost = {"damaged": len(self._damaged), "evicted meanwhile": self.evicted}
        why = "".join(f" {count:,} were {how}." for how, count in lost.items() if count)
        return ValueError(
            f"None of the {self._held:,} episodes was chosen"
            f"{' and could be read' * bool(why)}, so nothing was written.{why}"
        )

    def _table(self, name: str | None, store: Episodes) -> HostArray:
        """Returns a store's table. After damage, it is built from readable episodes one by one."""
        with contextlib.suppress(*(DamagedStore, Evicted) * self._skips):
            table = newest_table(store, self._args)
            columns = [table[x] for x in (*_FACTS, "return")]
            return np.rec.fromarrays([np.full(len(store), name, object), *columns], dtype=_ROW)
        held, rows, args = store._ids, [np.zeros(0, _ROW)], self._args  # noqa: SLF001
        ids = [id for id in sorted(set(args.ids)) if id in held] if args.ids else held
        for id in tqdm(ids, "Looking for sound episodes", disable=args.quiet):
            with self.skipping(name, id):
                episode = store.by_id(id)
                # Filter first, so that an unwanted episode is not reported as damaged.
                if _matching(_row(episode, name, np.inf), args)[0]:
                    rows.append(_row(episode, name, total_reward(episode)))
        return np.concatenate(rows)


def _row(episode: Episode, store: str | None, total: float) -> HostArray:
    return np.array([(store, *(getattr(episode, x) for x in _FACTS), total)], _ROW)


def newest_table(episodes: Episodes | Collection, args: argparse.Namespace) -> Table:
    try:
        return episodes.table(progress=not args.quiet)
    except Evicted:  # A running writer evicted these rows. That is rare, as it evicts in blocks.
        return episodes.refresh().table(progress=not args.quiet)


def check_ids(episodes: Episodes | Collection, args: argparse.Namespace) -> None:
    """Raises for an id that the store lacks, and says which it has."""
    for id in args.ids or ():
        with contextlib.suppress(DamagedStore):
            episodes.by_id(id)


def _matching(table: Table | HostArray, args: argparse.Namespace) -> Mask:
    """Which rows of a table pass the filters."""
    keep: Mask = table["length"] >= args.min_length
    if args.ids:
        keep &= np.isin(table["id"], args.ids)
    if args.lane is not None:
        keep &= table["lane"] == args.lane
    if args.min_return is not None:
        keep &= table["return"] >= args.min_return
    if args.ending:
        keep &= table[args.ending]
    return keep


def in_order(table: Table | HostArray, args: argparse.Namespace) -> HostArray:
    """The positions of the rows that pass the filters, sorted and limited. NaN comes last."""
    rows = np.flatnonzero(_matching(table, args))
    values = rows if args.sort == "id" else table[args.sort][rows]  # Under a root, store by store.
    order: HostArray = rows[np.argsort(-values if args.reverse else values, kind="stable")]
    return order[: args.limit]


def functions(options: Sequence[tuple[str, str]]) -> Derive:
    """Imports the functions that `--derive` names, also from the current folder."""
    if options and "" not in sys.path:
        sys.path.append("")
    functions: dict[str | int, Any] = {}
    for key, name in options:
        try:
            functions[key] = None if name == "None" else pkgutil.resolve_name(name)
        except (AttributeError, ImportError, ValueError) as error:
            raise ValueError(
                f"--derive {key}={name} names no function: {error}. Give MODULE:NAME, such as "
                "stitcher.craftax:render_classic."
            ) from error
    return functions
