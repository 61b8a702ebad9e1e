"""Tries packings and chunk lengths on a user's own frames, and says which to use."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from stitcher._src.base import trees
from stitcher._src.base.arrays import HostArray, Key, PyTree
from stitcher._src.base.bits import to_words
from stitcher._src.base.dtypes import dtype_name
from stitcher._src.index.schema import Leaf
from stitcher._src.inspect.episode import Episode
from stitcher._src.packing import craftax
from stitcher._src.packing.packed import pack
from stitcher._src.packing.parts import Bits, Concat, Packing, Raw, Uint8, check_packing
from stitcher_storage import Array, Layout

_CHUNK_STEPS = (1, 2, 4, 8, 16, 32, 64)
SAMPLE_BYTES, SAMPLE_STEPS = 2**28, _CHUNK_STEPS[-1]  # The most to try, and the least of a lane.
_SAMPLE_ROWS, _PACK_BYTES = 2**14, 2**24
_WORTH = 0.8  # A chunk of twice the length, which is twice as slow to read, must shrink to this.
_READ_BYTES = 2**16  # No chunk larger than this is advised, unless one row is.
_MAX_PARTS = 32
_BATCH = 256


@dataclass(frozen=True)
class Trial:
    """What one way of storing the largest leaf costs.

    Attributes:
        packing: The one that was tried, or `None`.
        source: That packing, as Python.
        chunk_steps: The steps of one lane that were compressed together.
        bytes_a_step: With the chunks' index.
        read_seconds: To decode 256 rows, on this machine.
    """

    packing: Packing | None
    source: str
    chunk_steps: int
    bytes_a_step: float
    read_seconds: float


@dataclass(frozen=True)
class Advice:
    """Pass `pack` and `chunk_steps` to `EpisodeBuffer`. They lose nothing of the frames tried.

    Attributes:
        leaf: The largest array of the observation, which is the one that was tried.
        raw_bytes: Of one step of that array.
        best: The trial that is advised.
        trials: All that were tried, a lossy packing too if one fits.
        lanes: How many lanes the frames were taken for. `None` for episodes.
    """

    pack: PyTree
    chunk_steps: int
    leaf: str
    raw_bytes: int
    best: Trial
    trials: tuple[Trial, ...]
    lanes: int | None = None

    def to_json(self) -> dict[str, Any]:
        def entry(trial: Trial) -> dict[str, Any]:
            return vars(trial) | {"packing": trial.packing and trial.packing.to_json()}

        trials = {"best": entry(self.best), "trials": list(map(entry, self.trials))}
        return {"leaf": self.leaf, "raw_bytes": self.raw_bytes, "lanes": self.lanes} | trials

    def __str__(self) -> str:
        lanes = f" in each of {self.lanes:,} lanes (axis 1)" if (self.lanes or 1) > 1 else ""
        lines = [f"{self.leaf} takes {self.raw_bytes:,} bytes a step{lanes}, raw."]
        for source, trials in groupby(self.trials, lambda trial: trial.source):
            lines += ["", source, "  chunk_steps  bytes a step      ratio  ms to read 256"]
            lines += [
                f"{t.chunk_steps:13}{t.bytes_a_step:14,.1f}"
                f"{self.raw_bytes / t.bytes_a_step:10,.1f}x"
                f"{1e3 * t.read_seconds:16.2f}{'  <- advised' * (t is self.best)}"
                for t in trials
            ]
        lines += [
            "",
            f"Use {self.best.source} for {self.leaf}, and chunk_steps={self.chunk_steps}.",
        ]
        if self.best.packing:
            lines.append("It fits the frames tried. A later value that does not fit is refused.")
        return "\n".join(lines)


def advise(
    frames: PyTree | Sequence[Episode], *, lane_axis: bool = True, progress: bool = True
) -> Advice:
    """Compresses some frames in several ways, and picks the best that is lossless.

    Args:
        frames: Observations `[T, B, ...]` from a real policy, with T of 64 or more; or episodes,
            as from `stitcher.open`. At most 256 MiB of them are read.
        lane_axis: `False` for the observations `[T, ...]` of one environment.
        progress: Whether to show a bar.
    """
    keys, label, lanes, sample = _sample(frames, lane_axis)
    trials: list[Trial] = []
    for source, packing in tqdm(list(_packings(sample)), "Trying", disable=not progress):
        leaf = Leaf(label, "", sample.shape[2:], dtype_name(sample.dtype), packing)
        rows = _packed(sample, packing) if packing else sample.view(leaf.stored_dtype)
        if rows is not None:
            trials += _try(rows, packing, source)
    picks = []
    for _, group in groupby(trials, lambda trial: trial.source):
        pick, *longer = group
        row_bytes = Leaf(label, "", sample.shape[2:], sample.dtype.name, pick.packing).stored_bytes
        for trial in longer:
            affordable = trial.chunk_steps * row_bytes <= _READ_BYTES
            if affordable and trial.bytes_a_step <= _WORTH * pick.bytes_a_step:
                pick = trial
        picks += [pick] if pick.packing is None or pick.packing.lossless else []
    best = min(picks, key=lambda trial: trial.bytes_a_step)
    tree: PyTree = best.packing
    for key in reversed(keys if tree else ()):
        tree = {key: tree}
    return Advice(tree, best.chunk_steps, label, sample[0, 0].nbytes, best, tuple(trials), lanes)


def _sample(frames: PyTree, lane_axis: bool) -> tuple[tuple[Key, ...], str, int | None, HostArray]:
    """The keys, label and lanes of the largest leaf, and runs of it as `[64, runs, ...]`."""
    steps = SAMPLE_STEPS
    is_episodes = isinstance(frames, Sequence) and (not frames or isinstance(frames[0], Episode))
    observations = [e.obs for e in frames[:: len(frames) // 256 + 1]] if is_episodes else [frames]
    lead = 1 if is_episodes or not lane_axis else 2
    leaves = trees.flatten(observations[0])[0] if observations else []
    if not leaves or any(np.ndim(x) < lead or x.dtype.kind in "OSUMm" for x in leaves):
        axes = "[T, B, ...]" if lane_axis else "[T, ...]"
        raise ValueError(f"advise needs finished episodes, or arrays of numbers {axes}.")
    sizes = [int(np.prod(x.shape[lead:])) * x.dtype.itemsize for x in leaves]
    which = int(np.argmax(sizes))
    shape = leaves[which].shape
    if 0 in shape:
        raise ValueError(f"advise needs frames with values in them, not of the shape {shape}.")
    lanes = None if is_episodes else shape[1] if lane_axis else 1
    rows = max(min(_SAMPLE_ROWS, SAMPLE_BYTES // sizes[which]), steps)
    if lead == 1:
        pieces = [trees.flatten(tree)[0][which] for tree in observations]
    else:
        pieces = [leaves[which][:rows, lane] for lane in range(min(shape[1], rows))]
    taken = []
    for piece in pieces:  # One lane after another, as a lane has one episode after another.
        taken.append(np.asarray(piece[:rows]))
        if not (rows := rows - len(taken[-1])):
            break
    stream = np.concatenate(taken)
    if len(stream) < steps or (not is_episodes and len(pieces[0]) < steps):
        found = len(stream) if is_episodes else f"the {shape[0]} on axis 0 of {shape}"
        raise ValueError(
            f"advise needs {steps} or more consecutive steps, not {found}. Record some more."
        )
    runs = stream[: len(stream) // steps * steps].reshape(-1, steps, *stream.shape[1:])
    keys, path = trees.paths(observations[0])[which]
    return keys, "obs" + path, lanes, np.ascontiguousarray(runs.swapaxes(0, 1))


def _packings(sample: HostArray) -> Iterator[tuple[str, Packing | None]]:
    """Those that may fit. One-hot groups are not guessed: a rare overlap would end a long run."""
    yield "no packing", None
    if sample.dtype.kind == "c":
        return
    for name, packing in craftax.PACKINGS.items():
        yield f"stitcher.craftax.packing({name!r})", packing
    words = to_words(sample).reshape(sample.shape[0] * sample.shape[1], -1)
    binary = ((words == 0) | (words == to_words(np.ones(1, sample.dtype))[0])).all(axis=0)
    # A short run of binary columns saves little, and may be chance.
    runs = [(bool(same), len(list(run))) for same, run in groupby(binary.tolist())]
    merged = groupby(runs, lambda run: run[0] and run[1] >= 16)
    parts = [(Bits if bits else Raw)(sum(n for _, n in group)) for bits, group in merged]
    if len(parts) <= _MAX_PARTS and any(isinstance(part, Bits) for part in parts):
        source = ", ".join(f"{type(part).__name__}({part.width})" for part in parts)
        yield (f"Concat({source})", Concat(*parts)) if parts[1:] else (source, parts[0])
    if not binary.all():
        yield "Uint8(), which is lossy", Uint8()


def _packed(sample: HostArray, packing: Packing) -> HostArray | None:
    """The sample's bytes, or `None` if it does not fit."""
    try:
        check_packing(packing, "obs", sample.shape[2:], sample.dtype)
    except ValueError:
        return None
    pieces = []
    for piece in np.array_split(sample, min(sample.nbytes // _PACK_BYTES + 1, len(sample))):
        packed = pack(piece, packing, 2)
        if np.any(packed.misfit_column):
            return None
        pieces.append(packed.data)
    return np.ascontiguousarray(np.concatenate(pieces))


def _try(rows: HostArray, packing: Packing | None, source: str) -> Iterator[Trial]:
    steps, lanes, *shape = rows.shape
    cells = np.random.default_rng(0).integers(0, [[steps], [lanes]], (2, _BATCH))
    tried = set()
    for length in _CHUNK_STEPS:
        layout = Layout.for_lanes(
            rows.dtype.name, tuple(shape), lanes, max_rows=steps, chunk_rows=length
        )
        if layout in tried:  # Small rows, and very large ones, leave no choice.
            continue
        tried.add(layout)
        array, seconds = Array.empty(layout).append([rows]), []
        for _ in range(3):
            start = time.perf_counter()
            array.read(*cells)
            seconds.append(time.perf_counter() - start)
        yield Trial(packing, source, length, array.nbytes / (steps * lanes), min(seconds))
