"""The `info` and `verify` commands. They start without importing JAX."""

import argparse
import sys

import stitcher
from stitcher._src.inspect.summary import COLUMNS, TEXT_COLUMNS, read_summary
from stitcher.cli._printing import print_json, print_table, printable
from stitcher_storage import locate


def info(args: argparse.Namespace) -> None:
    summary = read_summary(locate(args.path))
    if args.json:
        print_json(summary.to_json())
        return
    print_table([("store", str(summary.path)), *summary.facts().items()], 2)
    if rows := summary.rows():
        print()
        print_table([COLUMNS, *rows], TEXT_COLUMNS)


def verify(args: argparse.Namespace) -> int:
    report = stitcher.verify(args.path, progress=not args.quiet)
    files = {str(path): loss for path, loss in report.damaged_files.items()}
    damaged = report.damaged_episodes
    if args.json:
        print_json({"ok": not files, "damaged_files": files, "damaged_episodes": damaged})
    elif not files:
        print("ok")
    else:
        print_table(files.items(), 2)
        print("damaged episodes:", printable(" ".join(map(str, damaged))) or "none")
    if files:
        counts = f"{len(files):,} files and {len(damaged):,} episodes"
        advice = " `stitcher copy` saves the sound episodes." * bool(damaged)
        print(f"stitcher: error: the store has damage in {counts}.{advice}", file=sys.stderr)
    return int(bool(files))
