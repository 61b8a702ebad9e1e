"""LeRobot's data sets: a row of Parquet for each step, with its frames in the row or in videos."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from stitcher._src.base.arrays import HostArray, Mask
from stitcher._src.base.segment import Segment
from stitcher.datasets import _endings, _lerobot_parquet, _lerobot_video
from stitcher.datasets._columns import Column, block_rows, in_blocks, parsing
from stitcher.datasets._endings import RowSet
from stitcher.datasets._flat import transitions
from stitcher.datasets._lerobot_meta import INFO, Meta, unread_version
from stitcher.datasets._names import may_be_ending, may_be_reward, meaning
from stitcher.datasets._source import Columns, Options, Source, option, with_discrete_action

_OBSERVED = re.compile(r"(observations?|obs)([._].*)?")
_STATE = re.compile(r"states?(\..*)?")
_ACTED = re.compile(r"actions?[._].*")
_SUCCESS = re.compile(r"(next[._])?(is_)?success")
_BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")


def find(path: Path) -> Path | None:
    """The data set at a path, or the part of one: a folder or a file of its rows."""
    for root in (path, *path.parents[:2]):
        if (root / INFO).exists() and path in (root, root / "meta", root / INFO):
            return root
    if (path / "meta_data/info.json").exists():
        raise unread_version(path, "v1")
    if path.is_dir():
        if not _root_above(path) and any(path.glob("data/chunk-*/*.parquet")):
            raise ValueError(f"{path} has LeRobot's rows, but no {INFO}. Download its meta folder.")
        return path if _root_above(path) and any(path.rglob("*.parquet")) else None
    return path if path.is_file() and "episode_index" in _lerobot_parquet.names_in(path) else None


def episodes(request: Source) -> Iterator[Segment]:
    """Yields episodes. A row has s_t, a_t, and their outcome in `next.reward` and `next.done`."""
    columns, lengths = _open(request.path, request.options)
    if not lengths:
        return iter(())
    lasts = frozenset(stop - 1 for stop in accumulate(lengths))
    source = replace(request, columns={(x.name,): x for x in columns})
    source = replace(source, options=_usual_names(source) | dict(source.options))
    fields = with_discrete_action(source.fields())
    successes = [x for x in columns if _SUCCESS.fullmatch(x.name) and not x.problem]
    _check_successes(source, successes, lasts)
    if "extras" not in source.options:
        kept = [x for x in columns if x.name == "task_index" and not x.problem] + successes
        fields["extras"] = {x.name: x for x in kept} or None
    flags: Columns = {(x.name,): _once(x, lasts) for x in columns}
    return transitions(replace(source, columns=flags), fields, lasts)


def _root_above(path: Path) -> Path | None:
    """The data set whose `data` folder is this path, or holds it."""
    folders = (x for x in (path, *path.parents[:2]) if x.name == "data")
    return next((x.parent for x in folders if (x.parent / INFO).exists()), None)


def _open(path: Path, options: Options) -> tuple[list[Column], list[int]]:
    """The columns, and the rows of each episode. A file with no `meta` above it has no videos."""
    root = path if (path / INFO).exists() else _root_above(path)
    meta = Meta(root) if root else None
    files = [x for x in meta.data_files() if path == root or x.is_relative_to(path)] if meta else []
    files = [path] if path.is_file() else files
    columns = _lerobot_parquet.columns_of(root or path, files)
    lengths: dict[int, int] = {}
    for file in files:
        for number, rows in _episodes_in(file):
            if number in lengths:
                raise ValueError(
                    f"{file} has more rows of episode {number}, after others. Each episode's rows "
                    "must lie together, in one file. Mend episode_index, or download it again."
                )
            if meta:
                meta.check_rows(number, rows, file)
            lengths[number] = rows
    if meta and path == root:
        meta.check_complete(lengths)
    elif meta and path.is_dir():  # Read only the episodes that have been downloaded.
        named = {name for names in options.values() for name in names}
        wanted = [name for name in meta.cameras if name in named or "obs" not in options]
        filmed = {number: rows for number, rows in lengths.items() if meta.has(wanted, number)}
        if 0 < len(filmed) < len(lengths):
            stops, keep = np.cumsum([*lengths.values()]), np.isin([*lengths], [*filmed])
            columns = {name: _part(column, stops, keep) for name, column in columns.items()}
            lengths = filmed
    if meta and meta.cameras and lengths:
        times = Source(path, {(name,): x for name, x in columns.items()}, {}).tree(["timestamp"])
        for name, feature in meta.cameras.items():
            clips = [meta.clip(name, number) for number in lengths]
            columns[name] = _lerobot_video.camera(name, feature, clips, times)
    return list(columns.values()), list(lengths.values())


def _part(column: Column, stops: HostArray, keep: Mask) -> Column:
    """Keeps the rows of the episodes in the mask `keep`. `stops` has where each episode ends."""

    def blocks() -> Iterator[HostArray]:
        for start, block in in_blocks(column):
            yield block[keep[np.searchsorted(stops, start + np.arange(len(block)), "right")]]

    total = int(np.diff(stops, prepend=0)[keep].sum())
    return replace(column, shape=(total, *column.shape[1:]), blocks=blocks)


def _episodes_in(file: Path) -> list[tuple[int, int]]:
    """Returns each episode's index and row count, and checks that its `frame_index` rises."""
    runs: list[tuple[int, int]] = []
    last, ordered = -np.inf, True
    with _lerobot_parquet.opened(file) as table, parsing(f"episode_index in {file}"):
        names = [x for x in ("episode_index", "frame_index") if x in table.schema_arrow.names]
        for batch in table.iter_batches(block_rows(16), columns=names, use_threads=False):
            numbers, frames = (
                _lerobot_parquet.values_of(file, batch.column(x)).reshape(len(batch)).astype(int)
                for x in ("episode_index", names[-1])
            )
            starts = np.flatnonzero(np.diff(numbers)) + 1
            for start, part in zip([0, *starts], np.split(frames, starts), strict=True):
                number, rows = int(numbers[start]), 0
                if runs and runs[-1][0] == number:
                    rows, ordered = runs.pop()[1], ordered and part[0] > last
                runs.append((number, rows + len(part)))
                last, ordered = part[-1], ordered and bool((np.diff(part) > 0).all())
    if "frame_index" in names and not ordered:
        raise ValueError(
            f"{file} has an episode whose frame_index does not rise. Sort its rows, or give each "
            "episode its own episode_index."
        )
    return runs


def _usual_names(source: Source) -> dict[str, Sequence[str]]:
    """Picks `obs` and `action`. With no `observation.*`, as in openpi, unused arrays are `obs`."""
    named = {x for key, names in source.options.items() if key != "extras" for x in names}
    free = [x for x in source.columns.values() if x.dtype.kind != "U" and x.name not in named]
    action = source.names("action") or [x.name for x in free if _ACTED.fullmatch(x.name)]
    free = [x for x in free if x.name not in action and not x.name.startswith("next.")]
    if any(_OBSERVED.fullmatch(x.name) for x in source.columns.values()):
        obs = [
            x.name
            for x in free
            if _OBSERVED.fullmatch(x.name) or _STATE.fullmatch(x.name) or len(x.shape) == 4
        ]
    else:
        obs = [x.name for x in free if len(x.shape) == 4 or not _has_part(x.name)]
    return {"obs": obs, "action": action}


def _has_part(name: str) -> bool:
    known = name in _BOOKKEEPING or _SUCCESS.fullmatch(name) or _ACTED.fullmatch(name)
    return bool(known or meaning(name) or may_be_reward(name) or may_be_ending(name))


def _once(column: Column, lasts: RowSet) -> Column:
    """Reduces a `done` that stays set until an episode's last row to one flag, at that row.

    LeRobot's PushT sets it at the last two rows, and so do its records of evaluations.
    """
    if meaning(column.name) != "done" or column.problem or set(column.shape[1:]) - {1}:
        return column
    flagged = {int(at + x) for at, block in in_blocks(column) for x in np.flatnonzero(block == 1)}
    held = []
    for row in flagged & lasts:
        while (row := row - 1) in flagged and row not in lasts:
            held.append(row)
    rows = np.array(held, int)

    def blocks() -> Iterator[HostArray]:
        for start, block in in_blocks(column):
            block[rows[(rows >= start) & (rows < start + len(block))] - start] = 0
            yield block

    return replace(column, blocks=blocks) if held else column


def _check_successes(source: Source, successes: Sequence[Column], lasts: RowSet) -> None:
    """Raises if a success flag may be the missing reward, or the reason why episodes end."""
    explained = {meaning(x.name) for x in source.spare()} | source.options.keys()
    for column in successes:
        if not any(block.any() for _, block in in_blocks(column)):
            continue
        if not (source.reward_names() or "reward" in source.options):
            raise source.error(
                f"has {column.name}, which may be the reward. Pass {option('reward', column.name)}"
                ", or an empty name for rewards of zero."
            )
        if not explained & {"terminated", "truncated"}:
            try:
                _endings.check_last_rewards(source, column, lasts)
            except ValueError:
                raise _endings.ask_why(source, f"has episodes that end at {column.name}") from None
