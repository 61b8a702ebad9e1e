"""Detects a source's file type and format, and passes it to that format's reader."""

import re
import zipfile
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from stitcher._src.base.segment import Segment
from stitcher.datasets import (
    _chunks,
    _dreamer,
    _files,
    _flat,
    _groups,
    _lerobot,
    _minari,
    _unread,
    _vault,
    _zarr,
)
from stitcher.datasets._columns import parsing
from stitcher.datasets._names import meaning
from stitcher.datasets._source import Columns, Source, option

_FIELDS = ("obs", "action", "reward", "goal", "extras")
_FLAGS = ("terminated", "truncated")
_D4RL_TERMINATED = ("terminals", "terminations", "terminated")
_D4RL_TRUNCATED = ("timeouts", "truncations", "truncated")
_ENDINGS = (*_FLAGS, "next_obs", "final_obs")
_IN_GROUPS = ("maniskill", "robomimic")
_NOT_DREAMER = ("terminals", "timeouts", "episode_starts", "stepid")


class Reader(NamedTuple):
    """How to read one format.

    Attributes:
        options: The options that it accepts, besides those for fields.
        foreign: Arrays that mark endings in other formats. It would ignore them, so they are
            refused.
    """

    episodes: Callable[[Source], Iterator[Segment]]
    options: tuple[str, ...] = ()
    foreign: tuple[str, ...] = ()


READERS = {
    "minari": Reader(_minari.episodes),
    "d4rl": Reader(_flat.d4rl, _ENDINGS),
    "ogbench": Reader(_flat.ogbench, ("terminated",), ("timeouts", "episode_starts")),
    "diffusion_policy": Reader(_flat.diffusion_policy, _FLAGS),
    "stable_baselines": Reader(_flat.stable_baselines, _ENDINGS),
    "dreamer": Reader(_dreamer.dreamer, _FLAGS, _NOT_DREAMER),
    "dreamerv3": Reader(_dreamer.replay, _FLAGS),
    "maniskill": Reader(_groups.episodes, _ENDINGS),
    "robomimic": Reader(_groups.episodes, _ENDINGS),
    "imitation": Reader(_flat.imitation, _FLAGS),
    "lerobot": Reader(_lerobot.episodes, _ENDINGS),
    "vault": Reader(_flat.vault, _ENDINGS),
    "stitcher": Reader(_flat.exported),
}
# The tools that save in another's format.
_ALIASES = {
    "robosuite": "robomimic",
    "isaaclab": "robomimic",
    "d3rlpy": "d4rl",
    "vd4rl": "dreamer",
    "dmenv": "dreamer",
    "umi": "diffusion_policy",
}


def named(format: str) -> str:
    """The key of `READERS` for a format's name, in any case and spelling."""
    keys = {key.replace("_", ""): key for key in READERS} | _ALIASES
    if key := keys.get(re.sub(r"[-_ ]", "", str(format).lower())):
        return key
    raise ValueError(f"format must be one of {', '.join(READERS)}, not {format!r}.")


def episodes(request: Source, format: str | None) -> Generator[Segment, None, None]:
    """`request` has the path and the options, and no columns yet."""
    path = request.path
    if folder := _vault.find(path):
        vault = _vault.open_vault(replace(request, path=folder))
        yield from _read(vault, _only("vault", format, path))
    elif folder := _minari.find(path):
        yield from _read(replace(request, path=folder), _only("minari", format, path))
    elif part := _lerobot.find(path):
        yield from _read(replace(request, path=part), _only("lerobot", format, path))
    elif format == "lerobot":
        raise ValueError(
            f"{path} is not in the format lerobot, which is a folder with a meta/info.json, or a "
            f"Parquet file with episode_index. Give one, or leave out {option('format', format)}."
        )
    elif format in ("vault", "minari"):
        raise ValueError(
            f"{path} is not in the format {format}, which is a folder with a metadata.json. Give "
            f"that folder, or leave out {option('format', format)}."
        )
    elif found := _groups.detect(request):
        same = format in _IN_GROUPS
        yield from _read(request, _only(found, None if same else format, path))
    elif format in _IN_GROUPS:
        raise ValueError(
            f"{path} is not in the format {format}, which is an HDF5 file with groups such as "
            f"traj_0 or data/demo_0. Give that file, or leave out {option('format', format)}."
        )
    elif path.is_dir() and not _zarr.is_group(path):
        yield from _read_folder(request, format)
    else:
        with _open(path) as columns:
            source = replace(request, columns=columns)
            _unread.check_arrays(source)
            yield from _read(source, format or _detect(source))


def _read(source: Source, format: str) -> Iterator[Segment]:
    reader = READERS[format]
    if unfit := [key for key in source.options if key not in (*_FIELDS, *reader.options)]:
        raise ValueError(
            f"{source.path} is read as {format}, which marks endings in its own way. Leave out "
            f"{option(unfit[0])}, or read flat arrays with flags by {option('format', 'd4rl')}."
        )
    if foreign := [name for name in reader.foreign if name in source]:
        raise source.error(
            f"marks episodes with {foreign[0]}, which the format {format} does not have. Leave "
            f"out {option('format', format)}."
        )
    return reader.episodes(source)


def _only(found: str, format: str | None, path: Path) -> str:
    if format not in (None, found):
        raise ValueError(f"{path} is not in the format {format}. Pass {option('format', found)}.")
    return found


def _read_folder(request: Source, format: str | None) -> Iterator[Segment]:
    """Dreamer's episodes or replay, or V-D4RL's shards. Files with no actions are left out."""
    path, found = request.path, False
    files = _files.files_in(path, ".npz") or _files.files_in(path, ".hdf5", ".h5")
    for file in files if format in (None, "dreamer", "dreamerv3") else ():
        if _groups.detect(replace(request, path=file)):
            continue
        with _open(file) as columns:
            source = replace(request, path=file, columns=columns)
            _unread.check_arrays(source)
            if not any(name in source for name in (*source.names("action"), "is_first", "reward")):
                continue
            kind = format or ("dreamer" if found else _detect(source))
            if kind == "dreamerv3":
                yield from _read(request, kind)
                return
            if kind != "dreamer":
                break
            if found and not format:
                _dreamer.check_one_episode(source)
            found = True
            yield from _read(source, kind)
    if not found:
        _unread.check_folder(path)
        inside = [*files, *path.glob("replay/"), *path.glob("*.zarr*")]
        raise ValueError(
            f"{path} is a folder, but not a Minari dataset, a Vault, a Zarr group or a folder of "
            "Dreamer's files. Give the path of one of those, or of one .npz or HDF5 file"
            + (f", such as {inside[0]}." if inside else ".")
        )


def _open(path: Path) -> AbstractContextManager[Columns]:
    """Opens a file by its first bytes, whatever its name."""
    if path.is_dir():
        return _zarr.open_zarr(path)
    start = _files.first_bytes(path)
    if start.startswith(b"PK"):
        with parsing(path), zipfile.ZipFile(path) as archive:
            is_zarr = _zarr.root_in(archive) is not None
            names = [] if is_zarr else archive.namelist()
        _unread.check_zip(path, names)
        return _zarr.open_zarr(path) if is_zarr else _files.open_npz(path)
    if _files.is_hdf5(path):
        return _files.open_hdf5(path)
    raise _unread.refuse_file(path, start)


def _detect(source: Source) -> str:
    def has(*names: str) -> bool:
        return any(name in source for name in names)

    if has("meta/episode_ends"):
        return "diffusion_policy"
    if has("episode_index") and has("has_final"):
        return "stitcher"
    if has("acts") and has("indices"):
        return "imitation"
    if _chunks.is_chunk(source):
        return "dreamerv3"
    marks = [name for name in _dreamer.MARKS if has(name)]
    if not has("episode_starts", "step_type") and _flat.is_one_episode(source, marks):
        return "d4rl"
    flags = has(*_D4RL_TERMINATED, *_D4RL_TRUNCATED)
    if not (flags or has("episode_starts")):
        if has("step_type") or (marks and has("action")):
            _dreamer.check_one_episode(source)
            _dreamer.check_filler(source)
            return "dreamer"
        if has("is_first", "is_last") and not set(_FLAGS) & source.options.keys():
            raise _dreamer.two_ways(source, "Dreamer and RLDS both mark first and last rows")
    if set(_FLAGS) & source.options.keys() and (flags or not has("episode_starts")):
        return "d4rl"
    if has("episode_starts"):
        if not flags:
            return "stable_baselines"
        raise source.error(
            "marks both the first rows of episodes and their last. To go by episode_starts, pass "
            f"{option('format', 'stable_baselines')}. To go by the flags of last rows, pass "
            f"{option('format', 'd4rl')}."
        )
    if has("terminals") and _may_be_ogbench(source):
        raise source.error(
            "can be read two ways. In OGBench, `terminals` marks the final state of an episode "
            f"that was cut off: pass {option('format', 'ogbench')}. In D4RL, it marks a step that "
            f"reached a terminal state: pass {option('format', 'd4rl')}."
        )
    return "d4rl"


def _may_be_ogbench(source: Source) -> bool:
    if {meaning(x.name) for x in source.spare() if x.shape} & {"truncated", "done", "last"}:
        return False
    return "masks" in source or "valids" in source or not source.reward_names()
