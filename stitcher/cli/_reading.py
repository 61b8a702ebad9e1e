"""The commands that show or export what a store holds."""

import argparse
import math
import sys

from stitcher.cli._choosing import functions, in_order, open_with_table, with_running
from stitcher.cli._printing import print_json, print_table, printable


def info(args: argparse.Namespace) -> None:
    from stitcher._src.inspect.summary import COLUMNS, TEXT_COLUMNS, read_summary
    from stitcher_storage import locate

    summary = read_summary(locate(args.path))
    if args.json:
        print_json(summary.to_json())
        return
    print_table([("store", str(summary.path)), *summary.facts().items()], 2)
    if rows := summary.rows():
        print()
        print_table([COLUMNS, *rows], TEXT_COLUMNS)


def episodes(args: argparse.Namespace) -> None:
    _, table = open_with_table(args)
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
    import stitcher
    from stitcher_storage import local_path

    output = local_path(args.output or f"episode-{args.id}.png")
    kind = output.suffix.lower()
    if kind not in (".png", ".gif"):
        raise ValueError(f"{output} must end in .png, for a filmstrip, or .gif, for an animation.")
    if output.exists() and not args.force:
        raise FileExistsError(f"{output} exists. Name another file with -o, or pass --force.")
    episode = stitcher.open(args.path, derive=functions(args.derive)).by_id(args.id)
    from stitcher import plots

    options = {"key": args.key} | ({"steps": args.frames} if args.frames else {})
    if kind == ".gif":
        plots.animation(episode, fps=args.fps, progress=not args.quiet, **options).save(output)
    else:
        plots.filmstrip(episode, **options).savefig(output)
    print(printable(str(output)))


def verify(args: argparse.Namespace) -> int:
    import stitcher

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


def export(args: argparse.Namespace) -> None:
    from stitcher.export import to_minari, to_zarr
    from stitcher.export._exporting import transitions_in

    if args.root and not args.minari:
        raise ValueError("--root is the folder of Minari's datasets, so it needs --minari.")
    store, table = open_with_table(args)
    table, running = with_running(table, store, args)
    rows = in_order(table, args)
    chosen = [store[i] if i < len(store) else running[i - len(store)] for i in rows]
    if not chosen:
        raise ValueError(f"None of the {len(table['id']):,} episodes was chosen.")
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
