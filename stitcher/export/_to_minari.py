"""Episodes in Minari's HDF5 storage, which takes a long one in pieces."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import minari
import minari.dataset._storages.hdf5_storage  # Fails now if h5py or Pillow is missing.
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer as Piece
from minari.dataset.minari_dataset import DATASET_ID_RE
from minari.dataset.minari_storage import MinariStorage
from minari.namespace import NAMESPACE_METADATA_FILENAME
from minari.storage.datasets_root_dir import get_dataset_path

from stitcher._src.base import trees
from stitcher._src.base.arrays import HostArray, PyTree
from stitcher._src.inspect.episode import Episode
from stitcher._src.inspect.lazy import LazyArray
from stitcher.export._exporting import (
    Advance,
    final_obs_of,
    leaves_of,
    plain_dtype,
    rows_per_piece,
    transitions_in,
)

Space = spaces.Space[Any]


def default_root() -> Path:
    return Path(get_dataset_path())


def namespaces_of(dataset_id: str) -> list[Path]:
    """Validates a dataset id, and returns its namespace and that namespace's parents."""
    match = DATASET_ID_RE.fullmatch(dataset_id)
    if not match or not match["version"] or "//" in dataset_id:
        raise ValueError(
            f"dataset_id must look like 'name-v0' or 'namespace/name-v0', not {dataset_id!r}."
        )
    return list(Path(dataset_id).parents)[:-1]


def declare(namespaces: Iterable[Path]) -> None:
    for folder in namespaces:
        if not (file := folder / NAMESPACE_METADATA_FILENAME).exists():
            file.write_text("{}")


def spaces_of(episode: Episode, *given: Space | None) -> list[Space]:
    """The spaces of observations and actions: those given, checked, or else the widest.

    It raises a `ValueError` if Minari cannot hold such an episode.
    """
    if not isinstance(episode.reward, LazyArray):
        labels = ", ".join("reward" + path for _, path in trees.paths(episode.reward))
        raise ValueError(
            f"Minari holds one array of rewards, and these episodes have a tree: {labels}. Use "
            "to_zarr, which keeps it."
        )
    result = []
    for name, tree, space in zip(
        ("observation_space", "action_space"), (episode.obs, episode.action), given, strict=True
    ):
        widest = _widest(_plain(tree), name)
        if space is not None and _outline(space) != _outline(widest):
            raise ValueError(
                f"{name} has the shapes {_outline(space)}, but the episodes have "
                f"{_outline(widest)}. Pass the space of one environment, or leave it out."
            )
        result.append(widest if space is None else space)
    return result


def create(
    folder: Path, dataset_id: str, both: Sequence[Space], env_spec: Any, metadata: Mapping[str, Any]
) -> MinariStorage:
    # Minari fails on a relative path, and by default would store images as lossy JPEG.
    storage = MinariStorage.new(
        folder.absolute() / "data", both[0], both[1], env_spec, "hdf5", jpeg_encoding=False
    )
    storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__})
    extra = dict(metadata)
    if counts := {"total_episodes", "total_steps"} & extra.keys():
        raise ValueError(f"metadata cannot set {min(counts)}, which is counted. Leave it out.")
    for key in {"author", "author_email"} & extra.keys():
        extra[key] = {extra[key]} if isinstance(extra[key], str) else set(extra[key])
    storage.update_metadata(extra)
    return storage


def write(episodes: Sequence[Episode], storage: MinariStorage, advance: Advance) -> None:
    steps, has_final = np.zeros(len(episodes), np.int64), np.zeros(len(episodes), bool)

    def pieces() -> Iterator[Piece]:
        number = 0
        for position, episode in enumerate(episodes):
            final = final_obs_of(episode)
            count = transitions_in(episode)
            steps[position], has_final[position] = count, final is not None or episode.truncated
            for piece in _pieces(episode, final, count, number):
                yield piece
                advance(len(piece.rewards))
            advance(episode.length - count)
            number += count > 0

    def records() -> Iterator[dict[str, Any]]:
        for episode, count, known in zip(episodes, steps, has_final, strict=True):
            if count:
                origin = {name: getattr(episode, name) for name in ("lane", "start", "evicted")}
                # Minari has noted the steps of the last piece alone.
                yield origin | {"source_id": episode.id, "has_final": known, "total_steps": count}

    storage.update_episodes(pieces())
    if not steps.any():
        raise ValueError(
            "These episodes hold no transition: each was truncated after one row, with no final "
            "observation. Choose others."
        )
    storage.update_episode_metadata(records())


def _pieces(episode: Episode, final: PyTree, count: int, number: int) -> Iterator[Piece]:
    """The first `count` rows. The last piece has one more observation, and the first one more
    row of extras, since Minari's infos begin with that of the reset.
    """
    obs, action, reward = _plain(episode.obs), _plain(episode.action), episode.reward
    goal, extras = _plain(episode.goal), _plain(episode.extras)
    leaves = leaves_of(episode).values()
    size = rows_per_piece(sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in leaves))
    for start in range(0, count, size):
        rows = np.arange(start, min(start + size, count))
        is_last = rows == count - 1
        states = np.append(rows, count) if is_last[-1] else rows
        held = states[states < episode.length]
        observations = _read(obs, held)
        if len(held) < len(states):
            last = _zeros(obs) if final is None else _read(_plain(final), None)
            observations = _join(observations, last)
        infos = {}
        if episode.goal is not None:
            infos["goal"] = _read(goal, np.minimum(states, episode.length - 1))
        if episode.extras is not None:
            read = _read(extras, rows)
            infos["extras"] = read if start else _join(_zeros(extras), read)
        yield Piece(
            id=number,
            observations=observations,
            actions=_read(action, rows),
            rewards=_read(reward, rows),
            terminations=is_last & episode.terminated,
            truncations=is_last & episode.truncated,
            infos=infos,
        )


def _read(tree: PyTree, rows: HostArray | None) -> PyTree:
    return jax.tree.map(lambda x: x[rows].astype(plain_dtype(x.dtype), copy=False), tree)


def _zeros(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: np.zeros((1, *x.shape[1:]), plain_dtype(x.dtype)), tree)


def _join(first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(lambda *parts: np.concatenate(parts), first, second)


def _plain(tree: PyTree) -> PyTree:
    """The tree as tuples and dicts, with keys that HDF5 can hold, and `{}` for `None`."""
    if hasattr(tree, "dtype") and jax.tree_util.all_leaves([tree]):
        return tree
    children = {key: _plain(trees.child(tree, key)) for key in trees.keys(tree)}
    if type(tree) in (tuple, list):
        return tuple(children.values())
    result = {}
    for key, child in children.items():
        name = re.sub(r"[/\0\ud800-\udfff]|\A\.?\Z", "_", str(key))
        while name != key and (name in children or name in result):
            name += "_"
        result[name] = child
    return result


def _widest(tree: PyTree, name: str) -> Space:
    if isinstance(tree, dict):
        return spaces.Dict({key: _widest(child, name) for key, child in tree.items()})
    if isinstance(tree, tuple):
        return spaces.Tuple([_widest(child, name) for child in tree])
    dtype: Any = plain_dtype(tree.dtype)
    if dtype.kind == "c":
        raise ValueError(f"Minari's {name} cannot hold {dtype}. Use to_zarr, which can.")
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, tree.shape[1:], dtype)
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, tree.shape[1:], dtype)


def _outline(space: Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _outline(child) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return [_outline(child) for child in space]
    return space.shape
