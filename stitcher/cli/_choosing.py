"""Opens a store, and chooses episodes by the options."""

import argparse
import contextlib
import pkgutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stitcher._src.base.arrays import HostArray, Mask
    from stitcher._src.inspect.columns import Table
    from stitcher._src.packing.derived import Derive
    from stitcher.episodes import Collection, Episodes


def select(args: argparse.Namespace) -> "tuple[Episodes | Collection, HostArray, Table]":
    """The store, the positions that the options choose, and their rows of its table."""
    import stitcher

    episodes = stitcher.open(args.path, derive=functions(getattr(args, "derive", [])))
    table = newest_table(episodes, args)
    check_ids(episodes, args)
    rows = in_order(table, matching(table, args), args)
    return episodes, rows, {name: column[rows] for name, column in table.items()}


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


def in_order(table: "Table", keep: "Mask", args: argparse.Namespace) -> "HostArray":
    """The positions of the kept rows, sorted and limited."""
    import numpy as np

    rows = np.flatnonzero(keep)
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
