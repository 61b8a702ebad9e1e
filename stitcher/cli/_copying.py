"""What `copy` reads: the chosen episodes that are sound, and the settings of their stores."""

import argparse
import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from stitcher._src.device.deriving import check_all_given
from stitcher._src.index.chunking import Chunking
from stitcher._src.index.record import Record
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.inspect import collection
from stitcher._src.inspect.arguments import nested, own_chunking
from stitcher._src.inspect.columns import Table
from stitcher._src.inspect.episode import Episode, total_reward
from stitcher._src.inspect.episodes import Episodes
from stitcher._src.packing import parts
from stitcher._src.packing.derived import Derive
from stitcher.cli._choosing import (
    FILTERED,
    check_ids,
    in_order,
    matching,
    newest_table,
    with_running,
)
from stitcher_storage import DamagedStore, Evicted

_COLUMNS = np.dtype(list(zip(FILTERED, "qqqq??d", strict=True)))


class Chosen:
    """The episodes that the options choose, and those that were lost on the way.

    Attributes:
        steps: Those of the chosen episodes.
        evicted: How many a running writer evicted before they were read.
    """

    def __init__(self, args: argparse.Namespace, derive: Derive) -> None:
        self._args, self._all = args, collection.open(args.path, derive=derive)
        self._damaged: set[tuple[str | None, int]] = set()
        self.evicted = 0
        stores = self._by_name()
        check_ids(self._all, args)
        tables = [self._table(name, store) for name, store in stores.items()]
        table = {name: np.concatenate([x[name] for x in tables]) for name in FILTERED}
        names = np.repeat(np.array(list(stores), object), [len(x["id"]) for x in tables])
        table, running = with_running(table, self._all, args)
        names = np.append(names, np.array([x.store for x in running], object))
        rows = in_order(table, args)
        self._running = {(x.store, x.id): x for x in running}
        self._names, self._ids, self._held = names[rows], table["id"][rows], len(names)
        self.steps = int(table["length"][rows].sum())
        if not len(rows):
            raise self.nothing_to_copy()

    def __iter__(self) -> Iterator[Episode]:
        stores = self._by_name()
        for name, id in zip(self._names, map(int, self._ids), strict=True):
            episode = None
            with self.skipping(name, id):
                episode = self._running.get((name, id)) or stores[name].by_id(id)
            if episode is not None:
                yield replace(episode, store=name)

    @contextlib.contextmanager
    def skipping(self, store: str | None, id: int) -> Iterator[None]:
        """Notes an episode that cannot be read, and goes on."""
        try:
            yield
        except DamagedStore:
            self._damaged.add((store, id))
        except Evicted:
            self.evicted += 1

    def stores(self) -> list[Episodes]:
        """Those that some episode is chosen from."""
        used = set(self._names)
        return [store for name, store in self._by_name().items() if name in used]

    def damaged(self) -> list[int | str]:
        """As `verify` names them. A running episode has the id that `truncate()` would give it."""
        order = {name: i for i, name in enumerate(self._by_name())}
        pairs = sorted(self._damaged, key=lambda pair: (order[pair[0]], pair[1]))
        return [id if name is None else f"{name}/{id}" for name, id in pairs]

    def nothing_to_copy(self) -> ValueError:
        lost = {"damaged": len(self._damaged), "evicted meanwhile": self.evicted}
        why = "".join(f" {count:,} were {how}." for how, count in lost.items() if count)
        return ValueError(
            f"None of the {self._held:,} episodes was chosen"
            f"{' and could be read' * bool(why)}, so no store was made.{why}"
        )

    def _by_name(self) -> dict[str | None, Episodes]:
        if isinstance(self._all, collection.Collection):
            return dict(self._all.stores.items())
        return {None: self._all}

    def _table(self, name: str | None, store: Episodes) -> Table:
        """Where damage stops the table, it is made episode by episode, of those that are sound."""
        with contextlib.suppress(DamagedStore, Evicted):
            return newest_table(store, self._args)
        held, rows, args = store._ids, [], self._args  # noqa: SLF001
        ids = [id for id in sorted(set(args.ids)) if id in held] if args.ids else held
        for id in tqdm(ids, "Looking for sound episodes", disable=args.quiet):
            with self.skipping(name, id):
                episode = store.by_id(id)
                row = np.array([(*(getattr(episode, x) for x in FILTERED[:-1]), np.inf)], _COLUMNS)
                # The filters come first, so that one which is not wanted is not missed either.
                if matching({x: row[x] for x in FILTERED}, args)[0]:
                    rows.append((*row[0].tolist()[:-1], total_reward(episode)))
        table = np.array(rows, _COLUMNS)
        return {x: table[x] for x in FILTERED}


def settings_of(
    stores: list[Episodes], args: argparse.Namespace
) -> tuple[dict[str, Any], list[str]]:
    """The new store's arguments, and sentences on what does not carry over."""
    snapshots: list[Snapshot] = [x._snapshot for x in stores if x._snapshot]  # noqa: SLF001
    records = [Record.current(x._directory).settings() for x in stores if x._directory]  # noqa: SLF001
    for snapshot in snapshots:
        check_all_given(snapshot.schema)
    own = own_chunking(snapshots[0]) if args.pack == "own" else Chunking()
    settings = {"autoreset": records[0]["autoreset"], "pack": None}
    settings |= {"chunk_steps": args.chunk_steps or own.steps, "codec": args.codec or own.codec}
    if args.pack == "own":
        settings["pack"] = _own_pack(snapshots, records)
    elif args.pack == "auto":
        settings["pack"] = "auto"
    notes = []
    if any(record["strategy"] for record in records):
        notes.append("Stored goals are not copied. Any relabel= draws new ones when it samples.")
    if any(snapshot.schema.state.leaves for snapshot in snapshots):
        notes.append("Recurrent states are not copied.")
    return settings, notes


def _own_pack(snapshots: list[Snapshot], records: list[dict[str, Any]]) -> Any:
    packs = [record["pack"] or [] for record in records]
    if any(pack != packs[0] for pack in packs):
        raise ValueError("These stores have different packings. Pass --pack auto or --pack none.")
    choices = {tuple(keys): x if x == "auto" else parts.from_json(x) for keys, x in packs[0]}
    for schema in (snapshot.schema for snapshot in snapshots):
        # With no relabeler, a goal that is like obs gets its packing, which it may not have had.
        if schema.goal.description == schema.obs.description:
            for goal, obs in zip(schema.goal.leaves, schema.obs.leaves, strict=True):
                alike = (goal.shape, goal.dtype) == (obs.shape, obs.dtype)
                if alike and obs.packing and not obs.packing.lossless and not goal.packing:
                    raise ValueError(
                        f"The lossy packing of {obs.label} would change {goal.label} in a copy. "
                        "Pass --pack auto or --pack none."
                    )
    return nested(choices)
