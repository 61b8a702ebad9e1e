"""The commands that list, render or export episodes."""

import argparse

import numpy as np

import stitcher
from stitcher._src.inspect.collection import Collection, needs_one_store
from stitcher._src.inspect.episode import Episode, return_text
from stitcher.cli._choosing import Chosen, check_ids, functions, in_order, newest_table
from stitcher.cli._printing import cells, new_file, print_data, print_json, print_table, printable
from stitcher.export import to_minari, to_zarr
from stitcher.export._exporting import transitions_in


def episodes(args: argparse.Namespace) -> None:
    store = stitcher.open(args.path)
    if args.running and (args.ids or args.ending or args.finished or args.min_return is not None):
        raise ValueError(
            "A running episode has no lasting id, no ending and no return. Choose among them with "
            "--lane, --min-length, --sort or -n."
        )
    listed = store.running if args.running else store
    table = listed.table(progress=not args.quiet) if args.running else newest_table(store, args)
    check_ids(store, args)
    order = in_order(table, args)
    table = {name: column[order] for name, column in table.items()}
    if args.steps is not None:
        table = listed[list(order)].table(steps=args.steps or True, progress=not args.quiet)
        del table["episode"]  # A position in a temporary list, which means nothing to the user.
    if print_data(table, args):
        return
    if args.steps is None:
        ending = np.where(
            table["terminated"], "terminated", "running" if args.running else "truncated"
        )
        names = ("store", "id", "lane", "start", "length", "evicted", "return")
        table = {name: table[name] for name in names if name in table} | {"ending": ending}
        if args.running:
            table["return"] = np.array([return_text(x, 6) for x in listed[list(order)]], str)
    print_table([list(table), *zip(*map(cells, table.values()), strict=True)], 0)


def show(args: argparse.Namespace) -> None:
    name = f"{'lane' if args.running else 'episode'}-{args.id}.png"
    output = new_file(args.output or name, (".png", ".gif"), force=args.force)
    is_gif = output.suffix.lower() == ".gif"
    if is_gif and args.series is not None:
        raise ValueError("--series are plotted beneath a filmstrip. Name a .png file.")
    episode = _episode(args)
    from stitcher import plots  # It may not be installed.

    options = {"key": args.key} | ({"steps": args.frames} if args.frames else {})
    if is_gif:
        plots.animation(episode, fps=args.fps, progress=not args.quiet, **options).save(output)
    else:
        series = args.series is not None and (args.series or True)
        plots.filmstrip(episode, series=series, **options).savefig(output)
    print(printable(str(output)))


def _episode(args: argparse.Namespace) -> Episode:
    store = stitcher.open(args.path, derive=functions(args.derive))
    if isinstance(store, Collection):
        raise needs_one_store(store, "A lane" if args.running else "An id")
    if not args.running:
        try:
            return store.by_id(args.id)
        except IndexError as error:
            lane = next((x.lane for x in store.running if x.id == args.id), None)
            hint = f" For the one that runs in lane {lane}, give `{lane} --running`."
            raise IndexError(f"{error}{hint * (lane is not None)}") from error
    for episode in store.running:
        if episode.lane == args.id:
            return episode
    raise IndexError(
        f"No episode runs in lane {args.id}. `episodes --running` lists those that do."
    )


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
        print(f"{last:,} last rows have no next observation, so only their obs is exported.")
