"""The `advise` and `memory` commands, which estimate or measure the bytes per step."""

import argparse
from pathlib import Path

import stitcher
from stitcher._src.inspect.advice_samples import SAMPLE_BYTES, SAMPLE_STEPS
from stitcher._src.inspect.frame_files import Frames, is_file_of_frames, read_frames
from stitcher.cli._printing import new_file, print_json, print_lines
from stitcher.memory import measure


def advise(args: argparse.Namespace) -> None:
    file, reading = Path(args.path).expanduser(), None
    if is_file_of_frames(file):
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
        print_json(advice.to_json() | {"reading": reading})
    else:
        print_lines(f"{reading}\n{advice}" if reading else str(advice))


def memory(args: argparse.Namespace) -> None:
    if plot := args.plot and new_file(args.plot, (".pdf", ".svg", ".png"), force=args.force):
        from stitcher import plots  # noqa: F401  # Fail now, not minutes later, if it is missing.
    options = {x: getattr(args, x) for x in ("steps", "only", "resident", "goals", "key")}
    report = measure(args.path, lane_axis=args.lane_axis, progress=not args.quiet, **options)
    if args.json:
        print_json(report.to_json())
    else:
        print_lines(str(report))
    if plot:
        report.save_plot(plot)


def _reading(frames: Frames) -> str:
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
