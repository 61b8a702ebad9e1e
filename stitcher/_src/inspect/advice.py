"""Tries packings and chunk lengths on a user's own frames, and says which to use."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from stitcher._src.base.arrays import HostArray, PyTree
from stitcher._src.base.segment import Segment
from stitcher._src.index.names import REMAPS
from stitcher._src.inspect import advice_costs as costs
from stitcher._src.inspect.advice_samples import LeafSample, StoreSample, take_sample
from stitcher._src.inspect.arguments import nested, pack_source
from stitcher._src.inspect.episode import Episode
from stitcher._src.packing import craftax, planning
from stitcher._src.packing.parts import Bits, Packing, Uint8
from stitcher._src.packing.patched import Patched
from stitcher._src.packing.source import part_names, source
from stitcher._src.relabel.relabeler import Relabeler, check_relabeler

_CLOSE = 1.1  # Advise the shortest chunks whose store is within this factor of the smallest.
_NO_PACKING = "no packing"


@dataclass(frozen=True)
class Trial:
    """What one way of storing one leaf costs.

    Attributes:
        packing: The packing that was tried, or `None`.
        source: That packing, as Python source.
        chunk_steps: The steps of one lane that were compressed together.
        bytes_a_step: Stored bytes per step, with the chunk index but without final observations.
        read_seconds: The time to decode 256 rows, on this machine.
        leaf: The leaf's label, such as `obs['map']`.
    """

    packing: Packing | None
    source: str
    chunk_steps: int
    bytes_a_step: float
    read_seconds: float
    leaf: str


@dataclass(frozen=True)
class Estimate:
    """What a whole store costs with one chunk length, and the best packings for that length.

    Attributes:
        bytes_a_step: Bytes per step of a full buffer in RAM: `stats.stored_bytes / stats.steps`.
        disk_bytes_a_step: The same with `path=`, where the index of episodes does not count.
        read_seconds: The time to decode 256 rows of every leaf, on this machine.
        arrays: Each array's share of `bytes_a_step`, by label.
    """

    chunk_steps: int
    bytes_a_step: float
    disk_bytes_a_step: float
    read_seconds: float
    arrays: tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class Advice:
    """The result of `advise`. Pass its `pack` and `chunk_steps` to `EpisodeBuffer`.

    The advised packings are lossless, and accept any value.

    Attributes:
        leaf: The largest array of the observation.
        raw_bytes: The uncompressed size of one step of that array.
        best: The advised trial for that array.
        trials: All trials on that array, including a lossy packing if one applies.
        lanes: The number of lanes that the frames were taken to have. `None` for episodes.
        leaves: The trial that is advised for each array of the observation.
        store: What the whole store will cost, with this advice.
        stores: The same for each chunk length that was tried.
        source: `pack`, as Python source.
        assumed: The assumptions behind the estimates, as sentences.
    """

    pack: PyTree
    chunk_steps: int
    leaf: str
    raw_bytes: int
    best: Trial
    trials: tuple[Trial, ...]
    lanes: int | None
    leaves: tuple[Trial, ...]
    store: Estimate
    stores: tuple[Estimate, ...]
    source: str
    assumed: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        def entry(trial: Trial) -> dict[str, Any]:
            return vars(trial) | {"packing": trial.packing and trial.packing.to_json()}

        def estimate(store: Estimate) -> dict[str, Any]:
            return asdict(store) | {"arrays": dict(store.arrays)}

        return {name: value for name, value in vars(self).items() if name != "pack"} | {
            "best": entry(self.best),
            "trials": list(map(entry, self.trials)),
            "leaves": list(map(entry, self.leaves)),
            "store": estimate(self.store),
            "stores": list(map(estimate, self.stores)),
            "assumed": list(self.assumed),
        }

    def __str__(self) -> str:
        lanes = f" in each of {self.lanes:,} lanes (axis 1)" if (self.lanes or 1) > 1 else ""
        lines = [f"{self.leaf} takes {self.raw_bytes:,} bytes a step{lanes}, raw."]
        for text, trials in groupby(self.trials, lambda trial: trial.source):
            lines += ["", text, "  chunk_steps  bytes a step      ratio  ms to read 256"]
            lines += [
                f"{t.chunk_steps:13}{t.bytes_a_step:14,.1f}"
                f"{self.raw_bytes / t.bytes_a_step:10,.1f}x"
                f"{1e3 * t.read_seconds:16.2f}{'  <- advised' * (t is self.best)}"
                for t in trials
            ]
        lines += ["", "The whole store", "  chunk_steps  bytes a step    on disk  ms to read 256"]
        lines += [
            f"{x.chunk_steps:13}{x.bytes_a_step:14,.1f}{x.disk_bytes_a_step:11,.1f}"
            f"{1e3 * x.read_seconds:16.2f}{'  <- advised' * (x is self.store)}"
            for x in self.stores
        ]
        lines += ["", f"Expect {self.store.bytes_a_step:,.1f} bytes a step:"]
        lines += [f"{nbytes:13,.1f}  {label}" for label, nbytes in self.store.arrays]
        lines += [*self.assumed, "", "Pass these to EpisodeBuffer:", ""]
        if names := {name for x in self.leaves if x.packing for name in part_names(x.packing)}:
            lines.append(f"from stitcher.packing import {', '.join(sorted(names))}")
        return "\n".join([*lines, f"pack = {self.source}", f"chunk_steps = {self.chunk_steps}"])


def advise(
    frames: PyTree | Segment | Sequence[Episode],
    *,
    lane_axis: bool = True,
    relabel: Relabeler | None = None,
    progress: bool = True,
) -> Advice:
    """Compresses some frames in several ways, picks the best, and estimates the whole store.

    Args:
        frames: From a real policy: a `Segment` or its observations, with leaves `[T, B, ...]` and
            T of 64 or more; or episodes, as from `stitcher.open`. Chunks of up to 256 steps are
            tried, if T allows. At most 256 MiB are read.
        lane_axis: `False` for the leaves `[T, ...]` of one environment.
        relabel: The buffer's relabeler, so that the size of its stored goals is counted. For
            episodes, the default is to count the goals in their store.
        progress: Whether to show a bar.
    """
    check_relabeler(relabel)
    sample = take_sample(frames, lane_axis=lane_axis)
    obs = [leaf for leaf in sample.leaves if leaf.field == "obs"]
    largest = max(obs, key=lambda leaf: leaf.runs.nbytes)
    lengths = [2**i for i in range(len(largest.runs).bit_length())]

    tried: dict[str, list[Trial]] = {}
    finals: dict[tuple[str, Packing | None], float] = {}
    for leaf in tqdm(sample.leaves, "Trying", disable=not progress):
        if leaf.field == "obs":
            packings = list(_packings(leaf, lengths[-1], lossy=leaf is largest))
        else:
            packings = _goal_packings(leaf, obs, tried)
        tried[leaf.label] = [x for packing in packings for x in _try(leaf, packing, lengths)]
        for packing in packings if leaf.finals is not None else ():
            finals[leaf.label, packing] = sample.endings * _final_bytes(leaf, packing)

    def cost(trial: Trial) -> float:
        return trial.bytes_a_step + finals.get((trial.leaf, trial.packing), 0)

    bookkeeping, index_bytes, assumed = _bookkeeping(sample, relabel)
    picks, stores = {}, []
    for length in lengths:
        picks[length] = {
            label: min((x for x in trials if x.chunk_steps == length and _is_exact(x)), key=cost)
            for label, trials in tried.items()
        }
        chosen = picks[length].values()
        arrays = {x.leaf: x.bytes_a_step for x in chosen}
        arrays |= {"final_obs": sum(cost(x) - x.bytes_a_step for x in chosen)} if finals else {}
        arrays |= bookkeeping
        total, seconds = sum(arrays.values()), sum(x.read_seconds for x in chosen)
        stores.append(Estimate(length, total, total - index_bytes, seconds, tuple(arrays.items())))
    least = min(x.bytes_a_step for x in stores)
    store = next(x for x in stores if x.bytes_a_step <= _CLOSE * least)

    advised = picks[store.chunk_steps]
    pack = nested({leaf.keys: p for leaf in obs if (p := advised[leaf.label].packing)})
    return Advice(
        pack=pack,
        chunk_steps=store.chunk_steps,
        leaf=largest.label,
        raw_bytes=largest.runs[0, 0].nbytes,
        best=advised[largest.label],
        trials=tuple(tried[largest.label]),
        lanes=sample.lanes,
        leaves=tuple(advised[leaf.label] for leaf in obs),
        store=store,
        stores=tuple(stores),
        source=pack_source(pack),
        assumed=assumed,
    )


def _packings(leaf: LeafSample, longest: int, *, lossy: bool) -> Iterator[Packing | None]:
    """Yields `None`, the `"auto"` plans for short and long chunks, and Craftax's packings."""
    yield None
    runs = leaf.runs
    if not leaf.packable or runs.dtype.kind == "c":
        return
    plans = (planning.plan(runs, length) for length in (8, longest))
    inner = [plan.packing for plan in plans if plan]
    inner += [x for x in craftax.PACKINGS.values() if x.width == runs[0, 0].size]
    if runs[0, 0].nbytes < planning.MIN_ROW_BYTES:  # The planner skips rows this small.
        inner.append(Bits())
    for packing in dict.fromkeys(inner):
        most = max(_most_outliers(x, packing, n) for x, n in ((runs, 2), (leaf.finals, 1)))
        if 8 * most <= runs[0, 0].size:
            yield planning.with_slots(packing, most, runs[0, 0].size, runs.dtype)
    if lossy and runs.dtype.kind not in "biu":
        yield Uint8()


def _most_outliers(values: HostArray | None, packing: Packing, leading: int) -> int:
    if values is None:
        return 0
    pieces = costs.in_pieces(values, leading)
    return max(planning.most_outliers(packing, words, values.dtype) for words in pieces)


def _goal_packings(
    leaf: LeafSample, obs: list[LeafSample], tried: dict[str, list[Trial]]
) -> list[Packing | None]:
    """Returns the packings to try outside `obs`. Only a goal shaped like `obs` is packed."""
    packings: list[Packing | None] = [None]
    for like in obs if leaf.field == "goal" else ():
        if (like.runs.shape, like.runs.dtype) == (leaf.runs.shape, leaf.runs.dtype):
            packings += [x.packing for x in tried[like.label] if _is_exact(x)]
    return list(dict.fromkeys(packings))


def _try(leaf: LeafSample, packing: Packing | None, lengths: list[int]) -> Iterator[Trial]:
    with np.errstate(all="ignore"):
        rows = costs.stored_rows(leaf.runs, packing, 2)
    if rows is None:
        return
    text = source(packing) + ", which is lossy" * (not packing.lossless) if packing else _NO_PACKING
    measured = costs.step_costs(rows, lengths, padded=isinstance(packing, Patched))
    for length, cost in measured.items():
        yield Trial(packing, text, length, *cost, leaf.label)


def _final_bytes(leaf: LeafSample, packing: Packing | None) -> float:
    """Returns a final observation's bytes, or 0 for a lossy packing, which is never advised."""
    if leaf.finals is None or (packing and not packing.lossless):
        return 0
    rows = costs.stored_rows(leaf.finals, packing, 1)
    assert rows is not None  # The slots were counted for these too.
    return costs.final_bytes(rows)


def _is_exact(trial: Trial) -> bool:
    return trial.packing is None or trial.packing.lossless


def _bookkeeping(
    sample: StoreSample, relabel: Relabeler | None
) -> tuple[dict[str, float], float, tuple[str, ...]]:
    """Returns the sizes that no advice changes, the RAM-only part of them, and all assumptions."""
    table, index = costs.episode_bytes(sample.lengths, sample.lanes or 1)
    arrays, assumed = {"episode table": sample.endings * (table + index)}, sample.assumed
    arrays |= {label: x for label, x in sample.known.items() if label != REMAPS or not relabel}
    if relabel and relabel.remap_dtype is not None:
        arrays[REMAPS] = costs.remap_bytes(sample.lengths, relabel)
        if relabel.remap_dtype.names != ("offset",):
            assumed += ("A goal set's goals are counted as Hindsight's. A store shows its own.",)
    elif not relabel and sample.lanes is not None:
        assumed += ("No stored goals are counted. For those, pass relabel=.",)
    return arrays, sample.endings * index, assumed
