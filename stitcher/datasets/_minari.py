"""Minari's datasets: L + 1 observations for L steps, which Minari itself decodes."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from stitcher._src.base import trees
from stitcher._src.base.segment import Segment
from stitcher.datasets._columns import parsing, sliced, whole
from stitcher.datasets._cutting import as_flags, cut_trajectories
from stitcher.datasets._source import Source, name_of


def installed(dataset_id: Path) -> Path:
    """Returns the path where `minari.load_dataset` would look, without creating any folder."""
    root = os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")
    return Path(root).expanduser() / dataset_id


def find(path: Path) -> Path | None:
    """The folder `data` of a dataset, from that folder, the one above it, or its HDF5 file."""
    for folder in (path.parent,) if path.name == "main_data.hdf5" else (path / "data", path):
        if (file := folder / "metadata.json").is_file() and b'"total_steps"' in file.read_bytes():
            return folder
    return None


def episodes(dataset: Source) -> Iterator[Segment]:
    """Yields the episodes. `dataset` has no columns: each episode has its own."""
    folder = dataset.path
    storage = _open(folder)
    with parsing(folder):
        numbers = range(storage.total_episodes)
        records = zip(
            storage.get_episodes(numbers), storage.get_episode_metadata(numbers), strict=True
        )
    for number in numbers:
        with parsing(f"Episode {number} of {folder}"):
            record, notes = next(records)
        yield from _episodes_of(_source(dataset, record), notes, number)


def _open(folder: Path) -> Any:
    try:
        from minari.dataset.minari_storage import MinariStorage

        with parsing(folder):
            metadata = MinariStorage.read_raw_metadata(folder)
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise ValueError(
                f"{folder} does not record its spaces. Minari would make its environment to find "
                "them, which runs the code that the file names. Add observation_space and "
                "action_space to metadata.json, from minari.serialization.serialize_space."
            )
        with parsing(folder):
            return MinariStorage.read(folder)
    except ImportError as error:
        raise ImportError(
            f'Reading {folder} needs more packages ({error}). Run pip install ".[minari]" in the '
            'clone, or pip install "minari[hdf5]" pillow. Arrow and Parquet need "minari[arrow]".'
        ) from error


def _source(dataset: Source, record: dict[str, Any]) -> Source:
    # A list is the texts of a `Text` space.
    arrays = jax.tree.map(np.asarray, record, is_leaf=lambda x: isinstance(x, list))
    leaves = zip(trees.paths(arrays), jax.tree.leaves(arrays), strict=True)
    columns = {keys: sliced(dataset.path, name_of(keys), x) for (keys, _), x in leaves}
    return replace(dataset, columns=columns)


def _episodes_of(source: Source, notes: dict[str, Any], number: int) -> Iterator[Segment]:
    ours = "has_final" in notes  # From `export.to_minari`, which puts these in the infos.
    fields = source.fields(
        **{key: source.names(key, f"infos/{key}") for key in ("goal", "extras") if ours}
    )
    flags = [source.flag([name]) for name in ("terminations", "truncations")]
    steps = source.count_rows(flags)
    # An episode may lack its last observation.
    states = steps + any(x.shape[0] != steps for x in jax.tree.leaves(fields["obs"]))
    for key, tree in fields.items():
        for column in jax.tree.leaves(tree):
            is_state = column.name.startswith("observations")
            is_info = column.name.startswith("infos")
            fits = [states] if key == "obs" or is_state else [steps, steps + is_info]
            if column.shape[0] not in fits:
                raise source.error(
                    f"has episode {number} of {steps} steps, with {column.shape[0]} rows in "
                    f"{column.name}. Minari has one observation more than it has steps."
                )

    terminated, truncated = (as_flags(whole(x), x) for x in flags if x)
    lead_in = ("action", "reward", "extras")  # The first of L + 1 infos is that of the reset.
    segments = cut_trajectories(
        fields, [(terminated, truncated)], source.ending, steps, lead_in=lead_in
    )
    if ours and not notes["has_final"]:  # The export had to put zeros there.
        return (replace(segment, final_obs=None) for segment in segments)
    return segments
