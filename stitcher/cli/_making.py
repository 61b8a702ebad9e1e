"""The commands that make a new store: `import` and `copy`."""

import argparse
import contextlib
from typing import Any

import stitcher
from stitcher.cli._arguments import FLAGS, TREES
from stitcher.cli._choosing import Chosen, functions
from stitcher.cli._copying import settings_of
from stitcher.cli._new_store import NewStore, check_target, new_store
from stitcher.cli._printing import print_json, print_lines


def import_(args: argparse.Namespace) -> None:
    target = check_target(args.target, args.path)
    options = {name: getattr(args, name) for name in (*TREES, *FLAGS, "ending")}
    settings = {
        "autoreset": "same_step",
        "pack": "auto" if args.pack == "auto" else None,
        "chunk_steps": args.chunk_steps,
        "codec": args.codec or "auto",
        "check_final_obs": not args.continuing,
    }
    with (
        contextlib.closing(stitcher.datasets.read(args.path, args.format, **options)) as episodes,
        new_store(target, settings, "Importing", None, progress=not args.quiet) as store,
    ):
        for episode in episodes:
            store.add(episode)
        if not store.episodes:
            raise ValueError(f"{args.path} holds no episode, so no store was made.")
    _report(args, store, {}, [])


def copy(args: argparse.Namespace) -> None:
    target, derive = check_target(args.target, args.path), functions(args.derive)
    chosen = Chosen(args, derive, skips=True)
    settings, notes = settings_of(chosen.stores(), args)
    settings["derive"] = {key: x for key, x in derive.items() if x is not None} or None
    with new_store(target, settings, "Copying", chosen.steps, progress=not args.quiet) as store:
        for episode in chosen:
            with chosen.skipping(episode.store, episode.id):
                store.add(episode)
        if not store.episodes:
            raise chosen.nothing_to_write()
    damaged = chosen.damaged()
    if damaged:
        notes.append(f"Skipped {len(damaged):,} damaged episodes: {' '.join(map(str, damaged))}")
    if chosen.evicted:
        notes.append(f"Skipped {chosen.evicted:,} episodes that the writer evicted meanwhile.")
    _report(args, store, {"damaged_episodes": damaged, "evicted_episodes": chosen.evicted}, notes)


def _report(
    args: argparse.Namespace, store: NewStore, more: dict[str, Any], notes: list[str]
) -> None:
    nbytes, load = store.stored_bytes, store.arguments()
    if args.json:
        counts = {"episodes": store.episodes, "steps": store.steps, "stored_bytes": nbytes}
        print_json({"target": args.target, **counts, "arguments": load, **more, "notes": notes})
        return
    wrote = f"Wrote {store.episodes:,} episodes of {store.steps:,} steps to {args.target}"
    print_lines(f"{wrote}, in {nbytes / store.steps:,.1f} bytes a step.")
    print_lines("\n".join([f"To load or resume it, give EpisodeBuffer: {load}", *notes]))
