"""`measure`: takes a sample of steps, and measures each buffer on it in its own process."""

import math
import os
import pickle
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from stitcher._src.api.buffer import EpisodeBuffer
from stitcher._src.base.checks import check_choice, check_int
from stitcher._src.base.segment import Segment
from stitcher._src.inspect import collection
from stitcher._src.inspect.advice import Advice, advise
from stitcher._src.inspect.advice_samples import SAMPLE_STEPS
from stitcher._src.inspect.episode import Episode
from stitcher._src.inspect.frame_files import is_file_of_frames, is_picture, read_frames
from stitcher._src.relabel.relabeler import MAX_K
from stitcher.memory import _worker
from stitcher.memory._contenders import NAMES, contenders
from stitcher.memory._ours import Setup
from stitcher.memory._report import RAW, Report
from stitcher.memory._row import OURS, Row
from stitcher.memory._sources import OfEpisodes, OfFrames, Source, default_steps, take
from stitcher.memory._steps import REMAPS, Steps

_FILL_SECONDS = 4.0
_FRAME_GOALS = 4
_FEW_STEPS = 4096
_SMALL_CHUNK_STEPS = 512  # The most steps in a chunk, unless `chunk_steps` is longer.


def measure(
    source: Any,
    *,
    steps: int | None = None,
    only: Sequence[str] | None = None,
    resident: bool = True,
    goals: int | None = None,
    lane_axis: bool | None = None,
    key: str | None = None,
    progress: bool = True,
) -> Report:
    """Measures stored and resident bytes per step, for each packing and each installed peer.

    A peer is another replay buffer library.

    Args:
        source: A store's path, a buffer or some episodes. Or frames: an array, a tree of arrays,
            or the path of a `.npy` or `.npz` file.
        steps: The most steps to use, at least 64. They are kept uncompressed in a temporary folder.
            The default is 131,072, or fewer if those would exceed 1 GiB.
        only: The report's rows to measure: `"none"`, `"own"`, `"auto"`, `"advised"`, `"flashbax"`,
            `"cpprb"`, `"SB3"`, `"SB3 HER"`, `"TorchRL"` and `"TorchRL compressed"`.
        resident: `False` measures only what is stored, which is much quicker.
        goals: How many future goals to store for each step. By default, episodes keep the goals in
            their store, and frames get 4.
        lane_axis: Whether frames are `[T, B, ...]`, and not `[T, ...]`. By default it is inferred
            from their shape, and the report says which was chosen.
        key: The array of a `.npz` file. By default, the largest.
        progress: Whether to show bars.

    Raises:
        ValueError: There are fewer than 64 steps.
        OSError: The temporary folder has no room for the steps.
    """
    steps = steps if steps is None else check_int("steps", steps, SAMPLE_STEPS)
    goals = goals if goals is None else check_int("goals", goals, 0, MAX_K)
    only = [only] if isinstance(only, str) else only
    for name in only or ():
        check_choice("only", name, NAMES)
    sample, text, available, adviser = _open(source, steps, lane_axis, key)
    store = sample.snapshot if isinstance(sample, OfEpisodes) else None
    if not store and "own" in (only or ()):
        raise ValueError('Frames have no packing of their own. Leave "own" out, or give a store.')
    names = [x for x in NAMES if (only is None or x in only) and (store or x != "own")]
    goals = _FRAME_GOALS if goals is None and not store else goals
    with tempfile.TemporaryDirectory(prefix="stitcher-memory-") as scratch:
        count = min(steps or default_steps(sample.step_bytes), available)
        taken = take(sample, count, Path(scratch), progress=progress)
        raw = taken.raw_bytes() / taken.count
        rows = {RAW: Row(name=RAW, library=None, settings="plain arrays", stored=raw)}
        with tqdm(desc="Measuring", total=len(names), unit="row", disable=not progress) as bar:
            for row, contender in contenders(names, store, goals, adviser):
                bar.set_postfix_str(row.label)
                if contender is not None:
                    job = _worker.Job(taken, contender, Path(scratch), resident, _FILL_SECONDS)
                    row = _measured(row, job)
                rows[row.name] = row
                bar.update()
    return Report(
        source=text,
        steps=taken.count,
        lanes=taken.lanes,
        rows=rows,
        notes=(*sample.notes, *_notes(taken, goals, rows)),
        versions=_versions(rows),
    )


def _open(
    source: Any, steps: int | None, lane_axis: bool | None, key: str | None
) -> tuple[Source, str, int, Callable[[], Advice]]:
    """Returns the sample, its description, an upper bound on its steps, and an adviser."""
    name = None
    if isinstance(source, str | os.PathLike):
        name, file = str(source), Path(source).expanduser()
        if is_file_of_frames(file):
            source, lane_axis, array = _frames_in(file, steps, lane_axis, key)
            name, key = f"{array!r} in {name}" if array else name, None
        else:
            source = collection.open(source)
    if key is not None:
        raise ValueError("key names an array of a .npz file, but the source is not such a file.")
    if isinstance(source, Segment):
        raise TypeError("Give a segment's obs, or add it to an EpisodeBuffer and give that.")
    source = source.episodes if isinstance(source, EpisodeBuffer) else source
    if isinstance(source, Sequence) and (not len(source) or isinstance(source[0], Episode)):
        if lane_axis is not None:
            raise ValueError("lane_axis is for frames, not for a store or episodes.")
        if not len(source):
            raise ValueError(f"{name or 'That'} has no finished episode to measure.")
        stores = getattr(source, "stores", {"": source}).values()
        most = sum(x[0]._snapshot.steps for x in stores if len(x))  # noqa: SLF001
        most = sum(map(len, source)) if isinstance(source, list | tuple) else most
        text = name or f"{len(source):,} episodes"
        return OfEpisodes(source), text, most, partial(advise, source, progress=False)
    if lane_axis is None:
        x: Any = max(jax.tree.leaves(source), key=np.size, default=0)
        lane_axis = np.ndim(x) > 2 and not is_picture(x.shape[1:], x.dtype)
    frames = OfFrames(source, lane_axis=lane_axis)
    lanes = f"{frames.lanes:,} lanes (axis 1)" if lane_axis else "one lane"
    adviser = partial(advise, source, lane_axis=lane_axis, progress=False)
    return frames, f"{name or 'frames'}, read as {lanes}", frames.available, adviser


def _frames_in(
    file: Path, steps: int | None, lane_axis: bool | None, key: str | None
) -> tuple[Any, bool, str | None]:
    """Memory-maps a whole `.npy` file, or reads enough of the start of a `.npz` file's array."""
    read = partial(read_frames, file, key=key, lane_axis=lane_axis, nbytes=0)
    first = read(steps=1)
    if first.key is None:
        return np.load(file, "r"), first.lane_axis, None
    lanes = math.prod(first.shape[1 : 1 + first.lane_axis])
    steps = steps or default_steps(first.array.nbytes // lanes)
    return read(steps=max(-(-steps // lanes), SAMPLE_STEPS)).array, first.lane_axis, first.key


def _measured(row: Row, job: _worker.Job) -> Row:
    if isinstance(job.contender, Setup):
        chunk = max(job.contender.chunk_steps or 0, _SMALL_CHUNK_STEPS)
        if job.resident and job.steps.length < chunk:  # A chunk would hold some steps twice.
            job = replace(job, resident=False)
            row = replace(row, missing=f"resident needs {chunk:,} steps in each lane")
        if not job.resident:
            return replace(row, **_worker.run(job))
    file = job.scratch / "job.pickle"
    file.write_bytes(pickle.dumps(job))
    on_the_cpu = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-P", "-c", f"from {_worker.__name__} import main; main()", file],
        env=os.environ | on_the_cpu | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        killed = f"killed by signal {-done.returncode}, as when memory runs out"
        return replace(row, missing=f"failed: {killed if done.returncode < 0 else last}")
    return replace(row, **pickle.loads(file.read_bytes()))


def _notes(steps: Steps, goals: int | None, rows: dict[str, Row]) -> list[str]:
    if goals is None:
        goals = steps.columns[REMAPS].shape[0] if REMAPS in steps.columns else 0
    notes = [f"stitcher's sizes are of the whole store, with {goals} stored goals a step."]
    if any(row.resident is not None for row in rows.values()):
        notes.append("Resident is what each further step adds to a process, without fixed costs.")
    if noisy := [x.label for x in rows.values() if x.noise and x.noise > (x.resident or 0) / 4]:
        notes.append(f"Its noise is over a quarter of it for: {'; '.join(noisy)}.")
    if steps.count < _FEW_STEPS:
        notes.append(
            "These are few steps: part-filled chunks weigh on stored, and a few episodes may not "
            f"be typical. Give {_FEW_STEPS:,} or more."
        )
    return notes


def _versions(rows: dict[str, Row]) -> dict[str, str]:
    used = {row.library for row in rows.values() if row.library and row.stored}
    used |= {OURS, "jax", "numpy", "zstandard"}
    used |= {"torch"} if used & {"torchrl", "stable-baselines3"} else set()
    found = {name: x.version for name in sorted(used) for x in metadata.distributions(name=name)}
    return {"python": platform.python_version(), "platform": platform.platform(), **found}
