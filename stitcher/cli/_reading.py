"""The commands that list, draw or export episodes."""

import argparse
import math

import stitcher
from stitcher.cli._choosing import Chosen, check_ids, functions, in_order, newest_table
from stitcher.cli._printing import new_file, print_json, print_table, printable
from stitcher.export import to_minari, to_zarr
from stitcher.export._exporting import transitions_in


def episodes(args: argparse.Namespace) -> None:
    store = stitcher.open(args.path)
    table = newest_table(store, args)
    check_ids(store, args)
    order = in_order(table, args)
    records = [
        dict(zip(table, row, strict=True))
        for row in zip(*(column[order].tolist() for column in table.values()), strict=True)
    ]
    if args.json:
        print_json([r if math.isfinite(r["return"]) else r | {"return": None} for r in records])
        return
    counts = [x for x in ("store", "id", "lane", "start", "length", "evicted") if x in table]
    rows = [
        (
            *(str(record[name]) for name in counts),
            f"{record['return']:.6g}",
            "terminated" if record["terminated"] else "truncated",
        )
        for record in records
    ]
    print_table([(*counts, "return", "ending"), *rows], 0)


def show(args: argparse.Namespace) -> None:
    output = new_file(args.output or f"episode-{args.id}.png", (".png", ".gif"), force=args.force)
    episode = stitcher.open(args.path, derive=functions(args.derive)).by_id(args.id)
    from stitcher import plots  # It may not be installed.

    options = {"key": args.key} | ({"steps": args.frames} if args.frames else {})
    if output.suffix.lower() == ".gif":
        plots.animation(episode, fps=args.fps, progress=not args.quiet, **options).save(output)
    else:
        plots.filmstrip(episode, **options).savefig(output)
    print(printable(str(output)))


def export(args: argparse.Namespace) -> None:
    if args.root and not args.minari:
        raise ValueError("--root is the folder of Minari's datasets, so it needs --minari.")
    chosen = list(Chosen(args, functions(args.derive), skips=False))
    if args.minari:
        to_minari(chosen, args.minari, root=args.root, progress=not args.quiet)
    else:
        to_zarr(chosen, args.zarr, progress=not args.quiet)
    lengths = [x for x in map(transitions_in if args.minari else len, chosen) if x]
    target, count, steps = args.minari or args.zarr, len(lengths), sum(lengths)
    if args.json:
        print_json({"target": target, "episodes": count, "steps": steps})
        return
    print(f"Wrote {count:,} episodes of {steps:,} steps to {printable(target)}")
    if last := sum(map(len, chosen)) - steps:
        print(f"{last:,} last rows have no next observation, so Minari holds just their own.")
