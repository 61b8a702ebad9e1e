"""Opens a store, and chooses episodes by the options."""

import argparse
import contextlib
import pkgutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stitcher._src.base.arrays import HostArray, Mask
    from stitcher._src.inspect.collection import Collection
    from stitcher._src.inspect.columns import Table
    from stitcher._src.inspect.episode import Episode
    from stitcher._src.inspect.episodes import Episodes
    from stitcher._src.packing.derived import Derive

FILTERED = ("id", "lane", "start", "length", "terminated", "truncated", "return")


def open_with_table(
    args: argparse.Namespace,
) -> "tuple[Episodes | Collection, Table]":
    """The store and its table."""
    import stitcher

    episodes = stitcher.open(args.path, derive=functions(getattr(args, "derive", [])))
    table = newest_table(episodes, args)
    check_ids(episodes, args)
    return episodes, table


def with_running(
    table: "Table", episodes: "Episodes | Collection", args: argparse.Namespace
) -> "tuple[Table, list[Episode]]":
    """The `FILTERED` columns with rows for the running episodes at their end, and those.

    They have no id, ending or return yet, so an option that names or counts some leaves them out.
    """
    import numpy as np

    running = [] if args.finished or args.ids or args.ending or args.limit else episodes.running
    more = {x: [getattr(episode, x, np.nan) for episode in running] for x in FILTERED}
    return {x: np.append(table[x], np.array(more[x], table[x].dtype)) for x in FILTERED}, running


def newest_table(episodes: "Episodes | Collection", args: argparse.Namespace) -> "Table":
    from stitcher_storage import Evicted

    try:
        return episodes.table(progress=not args.quiet)
    except Evicted:  # A running writer overtook us. It evicts in blocks, so not often.
        return episodes.refresh().table(progress=not args.quiet)


def check_ids(episodes: "Episodes | Collection", args: argparse.Namespace) -> None:
    """Raises for an id that the store lacks, and says which it has."""
    from stitcher_storage import DamagedStore

    for id in args.ids or ():
        with contextlib.suppress(DamagedStore):
            episodes.by_id(id)


def matching(table: "Table", args: argparse.Namespace) -> "Mask":
    """Which rows of a table pass the filters."""
    import numpy as np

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


def in_order(table: "Table", args: argparse.Namespace) -> "HostArray":
    """The positions of the rows that pass the filters, sorted and limited. NaN comes last."""
    import numpy as np

    rows = np.flatnonzero(matching(table, args))
    values = rows if args.sort == "id" else table[args.sort][rows]  # Under a root, store by store.
    order: HostArray = rows[np.argsort(-values if args.reverse else values, kind="stable")]
    return order[: args.limit]


def functions(options: Sequence[tuple[str, str]]) -> "Derive":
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
