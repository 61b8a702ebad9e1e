"""Derives the settings of a copy from those of its source stores."""

import argparse
from typing import Any

from stitcher._src.device.deriving import check_all_given
from stitcher._src.index.chunking import Chunking
from stitcher._src.index.record import Record
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.inspect.arguments import nested, own_chunking
from stitcher._src.inspect.episodes import Episodes
from stitcher._src.packing import parts


def settings_of(
    stores: list[Episodes], args: argparse.Namespace
) -> tuple[dict[str, Any], list[str]]:
    """The new store's arguments, and sentences on what does not carry over."""
    snapshots: list[Snapshot] = [x._snapshot for x in stores if x._snapshot]  # noqa: SLF001
    records = [Record.current(x._directory).settings() for x in stores if x._directory]  # noqa: SLF001
    for snapshot in snapshots:
        check_all_given(snapshot.schema)
    own = own_chunking(snapshots[0]) if args.pack == "own" else Chunking()
    settings = {"autoreset": records[0]["autoreset"], "pack": None}
    settings |= {"chunk_steps": args.chunk_steps or own.steps, "codec": args.codec or own.codec}
    if args.pack == "own":
        settings["pack"] = _own_pack(snapshots, records)
    elif args.pack == "auto":
        settings["pack"] = "auto"
    notes = []
    if any(record["strategy"] for record in records):
        notes.append("Stored goals are not copied. Any relabel= draws new ones when it samples.")
    if any(snapshot.schema.state.leaves for snapshot in snapshots):
        notes.append("Recurrent states are not copied.")
    return settings, notes


def _own_pack(snapshots: list[Snapshot], records: list[dict[str, Any]]) -> Any:
    packs = [record["pack"] or [] for record in records]
    if any(pack != packs[0] for pack in packs):
        raise ValueError("These stores have different packings. Pass --pack auto or --pack none.")
    choices = {tuple(keys): x if x == "auto" else parts.from_json(x) for keys, x in packs[0]}
    for schema in (snapshot.schema for snapshot in snapshots):
        # With no relabeler, a goal that is like obs gets its packing, which it may not have had.
        if schema.goal.description == schema.obs.description:
            for goal, obs in zip(schema.goal.leaves, schema.obs.leaves, strict=True):
                alike = (goal.shape, goal.dtype) == (obs.shape, obs.dtype)
                if alike and obs.packing and not obs.packing.lossless and not goal.packing:
                    raise ValueError(
                        f"The lossy packing of {obs.label} would change {goal.label} in a copy. "
                        "Pass --pack auto or --pack none."
                    )
    return nested(choices)
