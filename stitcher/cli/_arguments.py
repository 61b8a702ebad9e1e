"""The arguments of every command."""

import argparse
from typing import NoReturn

from stitcher.cli._printing import printable

_SORT_KEYS = ("id", "lane", "start", "length", "return")
# The options of `datasets.read` that take any number of names, and those that take one.
TREES = {
    "obs": "the observations",
    "action": "the actions",
    "reward": "the rewards; with no NAME, zeros",
    "goal": "the goal that the agent was given",
    "extras": "other arrays to keep",
    "next_obs": "the next observation, at every row",
    "final_obs": "the next observation, at rows with a flag",
}
FLAGS = {
    "terminated": "the flag of a step that reached a terminal state",
    "truncated": "the flag of a step after which the episode was cut off",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)}. See `{self.prog} --help`.\n")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="stitcher", description="Read, measure and make episode stores.")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        run: str,
        help: str,
        *,
        data: bool = True,
        slow: bool = True,
        path: tuple[str, str] = ("path", "the folder or URL of a store, or of several"),
    ) -> argparse.ArgumentParser:
        """`run` is `module:function`, which is imported only if the command is chosen."""
        sub = commands.add_parser(run.split(":")[1].strip("_"), help=help, description=help)
        sub.set_defaults(run=f"stitcher.cli.{run}")
        sub.add_argument("path", metavar=path[0], help=path[1])
        if data:
            sub.add_argument("--json", action="store_true", help="print JSON")
        if slow:
            sub.add_argument("-q", "--quiet", action="store_true", help="show no progress bar")
        return sub

    command("_checking:info", "Print the counts, and the bytes of each leaf.", slow=False)
    episodes = command("_reading:episodes", "List episodes, or their steps.")
    add = episodes.add_argument
    add("--running", action="store_true", help="list those that have not ended instead")
    text = "a row for each step, with leaves such as obs.position (default: all small ones)"
    add("--steps", nargs="*", metavar="LEAF", help=text)
    add("--csv", action="store_true", help="print CSV")
    _add_selection(episodes)

    show = command("_reading:show", "Show an episode, as a filmstrip or an animation.", data=False)
    show.add_argument("id", type=int, help="the episode's id or, with --running, its lane")
    show.add_argument("--running", action="store_true", help="show the episode that runs in a lane")
    show.add_argument("-o", "--output", help="a .png or .gif file (default: episode-ID.png)")
    show.add_argument("--force", action="store_true", help="replace that file if it exists")
    text = "a leaf of obs to show, with dots between nested keys; repeat it for a row of each"
    show.add_argument("--key", action="append", help=text)
    text = "leaves to plot beneath, such as obs.position action reward (default: all small ones)"
    show.add_argument("--series", nargs="*", metavar="LEAF", help=text)
    show.add_argument("--frames", type=_positive, help="at most this many (default: 8, or 500)")
    show.add_argument("--fps", type=float, default=10, help="frames a second (default: 10)")
    _add_derive(show)

    runs = "[LABEL=]path", "a store, or a folder whose stores are seeds"
    plot = command("_curves:plot", "Plot returns over one run or several.", data=False, path=runs)
    add = plot.add_argument
    add("more", nargs="*", metavar=runs[0], help="more runs; those with one label are seeds")
    add("-o", "--output", default="returns.png", help="a .png, .pdf or .svg file")
    add("--force", action="store_true", help="replace that file if it exists")
    text = "add the score and the rates of this mask of obs (default: achievements)"
    add("--achieved", nargs="?", const="achievements", metavar="KEY", help=text)
    add("--bins", type=_positive, metavar="N", help="the points of a line")

    add = command("_curves:scores", "Print Craftax's success rates and score.").add_argument
    add("--achieved", default="achievements", metavar="KEY", help="the mask in obs")
    add("--bins", type=_positive, default=1, metavar="N", help="stretches of the run (default: 1)")
    add("--csv", action="store_true", help="print CSV")

    command("_checking:verify", "Read the whole store, and list what is damaged.")

    frames = "path", "a store, a folder of stores, or a .npy or .npz file of frames"
    text = "Try packings and chunk lengths on a store, a .npy or a .npz file."
    _add_frames(command("_sizing:advise", text, path=frames))
    text = (
        "Measure the bytes a step of a store or of frames, with each packing and in other buffers."
    )
    _add_memory(command("_sizing:memory", text, path=frames))

    export = command("_reading:export", "Write episodes as plain Zarr, or as a Minari dataset.")
    target = export.add_mutually_exclusive_group(required=True)
    target.add_argument("--zarr", metavar="FOLDER", help="a new folder, for xarray")
    target.add_argument("--minari", metavar="DATASET_ID", help="such as craftax/random-v0")
    export.add_argument("--root", metavar="FOLDER", help="where Minari keeps its datasets")
    _add_derive(export)
    _add_selection(export)

    text = "Write chosen episodes to a new store. Damaged ones are skipped."
    copy = command("_making:copy", text)
    _add_new_store(copy, "new", ("own", "auto", "none"))
    _add_derive(copy)
    _add_selection(copy)

    source = "source", "a file, a folder, or the id of a Minari dataset on this machine"
    import_ = command("_making:import_", "Make a store of another tool's data set.", path=source)
    _add_new_store(import_, "store", ("auto", "none"))
    _add_array_names(import_)
    return top


def _add_new_store(parser: argparse.ArgumentParser, name: str, packs: tuple[str, ...]) -> None:
    add = parser.add_argument
    add("target", metavar=name, help="a new or empty folder")
    add("--pack", choices=packs, default=packs[0], help=f"the packing (default: {packs[0]})")
    add("--chunk-steps", type=_positive, metavar="N", help="the steps in a chunk: a power of two")
    add("--codec", choices=("auto", "lz4", "zstd"), help="lz4 is the fastest, zstd the smallest")


def _add_array_names(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the source").add_argument
    add("--format", help="such as d4rl or robomimic (default: by what the source holds)")
    for name, help in TREES.items():
        add(f"--{name.replace('_', '-')}", nargs="*", metavar="NAME", help=help)
    for name, help in FLAGS.items():
        add(f"--{name}", metavar="NAME", help=help)
    text = "why episodes end, where the source does not say"
    add("--ending", choices=("terminated", "truncated"), help=text)
    text = "each episode really ends where the next begins, as with check_final_obs=False"
    add("--continuing", action="store_true", help=text)


def _add_frames(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--key", help="the array of a .npz file (default: the largest)")
    parser.add_argument(
        "--lane-axis",
        action=argparse.BooleanOptionalAction,
        help="whether a file's frames are [T, B, ...] and not [T, ...] (default: by their shape)",
    )


def _add_memory(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--plot", metavar="FILE", help="also plot to a .pdf, .svg or .png file")
    add("--force", action="store_true", help="replace that file if it exists")
    add("--steps", type=_positive, metavar="N", help="at most N (default: 131,072, or 1 GiB)")
    add("--only", nargs="+", metavar="ROW", help="only these rows, such as own auto flashbax")
    add("--no-resident", dest="resident", action="store_false", help="only stored bytes: quicker")
    add("--goals", type=int, metavar="K", help="stored goals a step (default: the store's, or 4)")
    _add_frames(parser)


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
    add("--finished", action="store_true", help="leave running ones out of a copy or an export")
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
