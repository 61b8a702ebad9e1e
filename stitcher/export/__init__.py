"""Writes chosen episodes in the formats of other tools, a few megabytes at a time."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stitcher._src.inspect.episode import Episode
from stitcher.export._exporting import count_steps, progress_bar, staged, with_running
from stitcher_storage import local_path

__all__ = ["to_minari", "to_zarr"]


def to_zarr(
    episodes: Sequence[Episode], path: str | os.PathLike[str], *, progress: bool = True
) -> Path:
    """Writes episodes as plain, unpacked Zarr arrays, for `xarray.open_zarr`.

    All rows are concatenated along the dimension `step`. Per-episode values, such as the length and
    the final observation, lie along `episode`. The folder appears only when it is complete.

    A variable is named after its leaf, as in `obs.position`, with `_` for special characters. Its
    attributes `leaf` and `source_dtype` are exact. `episode_index` and `t` give each row's episode
    and step. `final_obs` is zeros where `has_final` is false.

    Args:
        episodes: Any sequence of episodes with the same trees, shapes and dtypes. A whole store,
            from `stitcher.open` or `buffer.episodes`, includes its running episodes, as truncated.
        path: A new local folder.
        progress: Whether to show a progress bar.

    Returns:
        The folder.

    Raises:
        FileExistsError: Something is at `path` already.
        ValueError: There are no episodes, or they differ in a tree, shape or dtype.
        Evicted: A writer evicted rows before they were read.
    """
    from stitcher.export import _to_zarr

    episodes = with_running(episodes)
    target, steps = local_path(path), count_steps(episodes)
    with staged(target) as folder, progress_bar(steps, progress) as advance:
        _to_zarr.write(episodes, steps, folder, advance)
    return target


def to_minari(
    episodes: Sequence[Episode],
    dataset_id: str,
    *,
    root: str | os.PathLike[str] | None = None,
    observation_space: Any = None,
    action_space: Any = None,
    env_spec: Any = None,
    metadata: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Path:
    """Writes episodes as a local Minari dataset, which appears only when it is complete.

    Minari needs an observation after the last action. Where that is not known, a terminated
    episode gets zeros, and a truncated one ends a row earlier: as in a `Batch`.

    Row t of `infos["goal"]` is the goal beside observation t, and row t of `infos["extras"]` comes
    from the step that led to it. Each episode's metadata has `has_final`, `source_id`, `lane`,
    `start` and `evicted`. Dataclasses become dicts, and complex numbers are refused.

    Args:
        episodes: Any sequence of episodes with the same trees, shapes and dtypes. A whole store,
            from `stitcher.open` or `buffer.episodes`, includes its running episodes, as truncated.
        dataset_id: `name-v0` or `namespace/name-v0`.
        root: The folder of datasets. By default, the one that `minari.load_dataset` reads.
        observation_space: A Gymnasium space. By default, boxes as wide as each dtype.
        action_space: The same for actions. Pass it if they are `Discrete`.
        env_spec: A Gymnasium `EnvSpec`, for `recover_environment`.
        metadata: More of the dataset's metadata, such as `author` and `description`.
        progress: Whether to show a progress bar.

    Returns:
        The dataset's folder. `minari.MinariDataset(folder / "data")` opens it under any root.

    Raises:
        FileExistsError: The dataset exists already.
        ImportError: Minari is not installed.
        ValueError: There are no episodes, or they differ, or do not fit Minari or a given space.
        Evicted: A writer evicted rows before they were read.
    """
    try:
        from stitcher.export import _to_minari
    except ImportError as error:
        raise ImportError(
            f'Exporting to Minari needs more packages ({error}). Run pip install ".[minari]" in '
            'the clone, or pip install "minari[hdf5]" pillow.'
        ) from error

    episodes = with_running(episodes)
    namespaces, steps = _to_minari.namespaces_of(dataset_id), count_steps(episodes)
    datasets = _to_minari.default_root() if root is None else local_path(root)
    spaces = _to_minari.spaces_of(episodes[0], observation_space, action_space)
    with staged(datasets / dataset_id) as folder, progress_bar(steps, progress) as advance:
        storage = _to_minari.create(folder, dataset_id, spaces, env_spec, metadata or {})
        _to_minari.write(episodes, storage, advance)
        _to_minari.declare(datasets / namespace for namespace in namespaces)
    return datasets / dataset_id
