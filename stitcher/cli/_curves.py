"""The `plot` and `scores` commands, which show a run's progress over its steps."""

import argparse
import os
from typing import Any

import stitcher
from stitcher.cli._printing import cells, new_file, print_data, print_table, printable


def plot(args: argparse.Namespace) -> None:
    output = new_file(args.output, (".png", ".pdf", ".svg"), force=args.force)
    from stitcher import plots  # It may not be installed.

    runs: dict[str, list[Any]] = {}
    for text in (args.path, *args.more):
        label, _, path = text.partition("=")
        if not path or "://" in label or os.path.exists(text):  # noqa: PTH110
            label = path = text  # Such as runs/lr=0.1.
        runs.setdefault(printable(label), []).append(opened := stitcher.open(path))
    is_one = not args.more and label == path and isinstance(opened, stitcher.Episodes)
    options = {"achieved": args.achieved, "bins": args.bins, "progress": not args.quiet}
    plots.returns(opened if is_one else runs, **options).savefig(output)
    print(printable(str(output)))


def scores(args: argparse.Namespace) -> None:
    options = {"achieved": args.achieved, "progress": not args.quiet}
    table = stitcher.craftax.scores(stitcher.open(args.path), args.bins, **options)
    if not print_data(table, args):  # Transposed, since there are many achievements.
        print_table([(name, *cells(column)) for name, column in table.items()], 1)
