"""The `stitcher` command. Each subcommand imports what it needs, and `info` needs no JAX."""

import argparse
import json
import math
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from stitcher._src.base.arrays import HostArray
    from stitcher._src.inspect.frame_files import Frames
    from stitcher._src.packing.derived import Derive
    from stitcher.episodes import Collection, Episodes

_SORT_KEYS = ("id", "lane", "start", "length", "return")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {_printable(message)}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand, and gives its exit code."""
    args = _parser().parse_args(argv)
    try:
        code: int = args.run(args) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # As in `stitcher episodes PATH | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ImportError, LookupError, OSError, TypeError, ValueError) as error:
        print("stitcher: error:", _printable(" ".join(str(error).splitlines())), file=sys.stderr)
        return 1
    return code


def _info(args: argparse.Namespace) -> None:
    from stitcher._src.inspect.summary import COLUMNS, TEXT_COLUMNS, read_summary
    from stitcher_storage import locate

    summary = read_summary(locate(args.path))
    if args.json:
        _print_json(summary.to_json())
        return
    _print_table([("store", str(summary.path)), *summary.facts().items()], 2)
    if rows := summary.rows():
        print()
        _print_table([COLUMNS, *rows], TEXT_COLUMNS)


def _episodes(args: argparse.Namespace) -> None:
    _, _, table = _select(args)
    records = [
        dict(zip(table, row, strict=True))
        for row in zip(*(column.tolist() for column in table.values()), strict=True)
    ]
    if args.json:
        _print_json([r if math.isfinite(r["return"]) else r | {"return": None} for r in records])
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
    _print_table([(*counts, "return", "ending"), *rows], 0)


def _show(args: argparse.Namespace) -> None:
    import stitcher
    from stitcher_storage import local_path

    output = local_path(args.output or f"episode-{args.id}.png")
    kind = output.suffix.lower()
    if kind not in (".png", ".gif"):
        raise ValueError(f"{output} must end in .png, for a filmstrip, or .gif, for an animation.")
    if output.exists() and not args.force:
        raise FileExistsError(f"{output} exists. Name another file with -o, or pass --force.")
    episode = stitcher.open(args.path, derive=_functions(args.derive)).by_id(args.id)
    from stitcher import plots

    options = {"key": args.key} | ({"steps": args.frames} if args.frames else {})
    if kind == ".gif":
        plots.animation(episode, fps=args.fps, progress=not args.quiet, **options).save(output)
    else:
        plots.filmstrip(episode, **options).savefig(output)
    print(_printable(str(output)))


def _verify(args: argparse.Namespace) -> int:
    from stitcher.verification import verify

    report = verify(args.path, progress=not args.quiet)
    files = {str(path): loss for path, loss in report.damaged_files.items()}
    episodes = report.damaged_episodes
    if args.json:
        _print_json({"ok": not files, "damaged_files": files, "damaged_episodes": episodes})
    elif not files:
        print("ok")
    else:
        _print_table(files.items(), 2)
        print("damaged episodes:", _printable(" ".join(map(str, episodes))) or "none")
    if files:
        counts = f"{len(files):,} files and {len(episodes):,} episodes"
        print(f"stitcher: error: the store has damage in {counts}.", file=sys.stderr)
    return int(bool(files))


def _export(args: argparse.Namespace) -> None:
    from stitcher import export

    if args.root and not args.minari:
        raise ValueError("--root is the folder of Minari's datasets, so it needs --minari.")
    episodes, rows, table = _select(args)
    if not len(table["id"]):
        raise ValueError(f"None of the {len(episodes):,} finished episodes was chosen.")
    chosen = episodes[rows]
    if args.minari:
        export.to_minari(chosen, args.minari, root=args.root, progress=not args.quiet)
    else:
        export.to_zarr(chosen, args.zarr, progress=not args.quiet)
    target, steps = args.minari or args.zarr, int(table["length"].sum())
    if args.json:
        _print_json({"target": target, "episodes": len(chosen), "steps": steps})
    else:
        print(f"Wrote {len(chosen):,} episodes of {steps:,} steps to {_printable(target)}")


def _advise(args: argparse.Namespace) -> None:
    import stitcher
    from stitcher._src.inspect.advice_samples import SAMPLE_BYTES, SAMPLE_STEPS
    from stitcher._src.inspect.frame_files import read_frames

    file, reading = Path(args.path).expanduser(), None
    if file.is_file() or (file.suffix.lower() in (".npy", ".npz") and not file.is_dir()):
        frames = read_frames(
            file, key=args.key, lane_axis=args.lane_axis, steps=SAMPLE_STEPS, nbytes=SAMPLE_BYTES
        )
        advice = stitcher.advise(frames.array, lane_axis=frames.lane_axis, progress=not args.quiet)
        reading = _reading(frames)
    elif args.key is not None or args.lane_axis is not None:
        raise ValueError("--key and --lane-axis are for a .npy or .npz file, not for a store.")
    else:
        advice = stitcher.advise(stitcher.open(args.path), progress=not args.quiet)
    if args.json:
        _print_json(advice.to_json() | {"reading": reading})
    else:
        text = f"{reading}\n{advice}" if reading else str(advice)
        print("\n".join(map(_printable, text.splitlines())))


def _reading(frames: "Frames") -> str:
    """How a file's frames were read, and how to change that."""
    steps, *rest = frames.shape
    count = rest.pop(0) if frames.lane_axis else 1
    lanes = "one lane" if count == 1 else f"{count:,} lanes"
    change = "If axis 1 counts environments, pass --lane-axis."
    if frames.lane_axis:
        change = "If axis 1 is part of a frame, pass --no-lane-axis."
    name = "the file" if frames.key is None else repr(frames.key)
    other = "" if frames.key is None else " For another array, pass --key."
    return f"Read {name} as {steps:,} steps of {lanes}, in frames of {tuple(rest)}. {change}{other}"


def _select(
    args: argparse.Namespace,
) -> "tuple[Episodes | Collection, HostArray, dict[str, HostArray]]":
    """The store, the positions that the options choose, and their rows of its table."""
    import numpy as np

    import stitcher

    episodes = stitcher.open(args.path, derive=_functions(getattr(args, "derive", [])))
    try:
        table = episodes.table(progress=not args.quiet)
    except stitcher.Evicted:  # A running writer overtook us. It evicts in blocks, so not often.
        table = episodes.refresh().table(progress=not args.quiet)
    keep = table["length"] >= args.min_length
    if args.ids:
        keep &= np.isin(table["id"], [episodes.by_id(id).id for id in args.ids])
    if args.lane is not None:
        keep &= table["lane"] == args.lane
    if args.min_return is not None:
        keep &= table["return"] >= args.min_return
    if args.ending:
        keep &= table[args.ending]
    rows = np.flatnonzero(keep)
    values = rows if args.sort == "id" else table[args.sort][rows]  # Under a root, store by store.
    rows = rows[np.argsort(-values if args.reverse else values, kind="stable")][: args.limit]
    return episodes, rows, {name: column[rows] for name, column in table.items()}


def _functions(options: Sequence[tuple[str, str]]) -> "Derive":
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


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="stitcher", description="See what an episode store holds.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        run: Callable[[argparse.Namespace], int | None],
        help: str,
        *,
        data: bool = True,
        slow: bool = True,
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(run.__name__.lstrip("_"), help=help, description=help)
        sub.set_defaults(run=run)
        sub.add_argument("path", help="the folder or URL of a store, or of several")
        if data:
            sub.add_argument("--json", action="store_true", help="print JSON")
        if slow:
            sub.add_argument("-q", "--quiet", action="store_true", help="show no progress bar")
        return sub

    command(_info, "Print the counts, and the bytes of each leaf.", slow=False)
    _add_selection(command(_episodes, "List the finished episodes."))

    show = command(_show, "Draw an episode, as a filmstrip or an animation.", data=False)
    show.add_argument("id", type=int, help="the episode's id")
    show.add_argument("-o", "--output", help="a .png or .gif file (default: episode-ID.png)")
    show.add_argument("--force", action="store_true", help="replace that file if it exists")
    show.add_argument("--key", help="the leaf of obs to draw, with dots between nested keys")
    show.add_argument("--frames", type=_positive, help="at most this many (default: 8, or 500)")
    show.add_argument("--fps", type=float, default=10, help="frames a second (default: 10)")
    _add_derive(show)

    command(_verify, "Read the whole store, and list what is damaged.")

    advise = command(_advise, "Try packings and chunk lengths on a store, a .npy or a .npz file.")
    advise.add_argument("--key", help="the array of a .npz file (default: the largest)")
    advise.add_argument(
        "--lane-axis",
        action=argparse.BooleanOptionalAction,
        help="whether a file's frames are [T, B, ...] and not [T, ...] (default: by their shape)",
    )

    export = command(_export, "Write episodes as plain Zarr, or as a Minari dataset.")
    target = export.add_mutually_exclusive_group(required=True)
    target.add_argument("--zarr", metavar="FOLDER", help="a new folder, for xarray")
    target.add_argument("--minari", metavar="DATASET_ID", help="such as craftax/random-v0")
    export.add_argument("--root", metavar="FOLDER", help="where Minari keeps its datasets")
    _add_derive(export)
    _add_selection(export)
    return parser


def _add_derive(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--derive",
        type=_key_and_name,
        action="append",
        default=[],
        metavar="KEY=MODULE:NAME",
        help="the function of a derived key of obs, or KEY=None to leave it out; may be repeated",
    )


def _add_selection(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("choosing episodes").add_argument
    add("--ids", type=int, nargs="+", metavar="ID", help="only these")
    add("--lane", type=int, help="only those of this lane")
    add("--min-length", type=int, default=0, metavar="N", help="only those of N steps or more")
    add("--min-return", type=float, metavar="R", help="only those with a return of R or more")
    add("--ending", choices=("terminated", "truncated"), help="only those that ended so")
    add("--sort", choices=_SORT_KEYS, default="id", help="the order (default: id)")
    add("--reverse", action="store_true", help="largest first")
    add("-n", "--limit", type=_positive, metavar="N", help="only the first N, in that order")


def _key_and_name(text: str) -> tuple[str, str]:
    key, _, name = text.rpartition("=")
    if not key or not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=MODULE:NAME")
    return key, name


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def _print_table(rows: Iterable[Sequence[str]], text_columns: int) -> None:
    """Aligns the first columns to the left, and the others to the right."""
    cells = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        )
        print("  ".join(padded).rstrip())


def _printable(text: str) -> str:
    """Keeps a store's text from steering the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
