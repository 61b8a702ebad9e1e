"""What all exports share: checking episodes, reading them, and publishing a folder in one step."""

import copy
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from stitcher._src.base import trees
from stitcher._src.base.arrays import DType, PyTree
from stitcher._src.index.schema import FIELDS
from stitcher._src.inspect.episode import Episode, state_count
from stitcher._src.inspect.lazy import LazyArray
from stitcher._src.inspect.sequence import EpisodeSequence
from stitcher_storage.syncing import sync_path

Advance: TypeAlias = Callable[[int], object]

PIECE_BYTES = 2**22
PIECE_ROWS = 2**16


class _WithRunning(Sequence[Episode]):
    """A store's finished episodes, which stay lazy, and then its running ones."""

    def __init__(self, episodes: EpisodeSequence) -> None:
        self._finished, self._running = episodes, episodes.running

    def __len__(self) -> int:
        return len(self._finished) + len(self._running)

    def __getitem__(self, position: int) -> Episode:  # type: ignore[override]
        beyond = position - len(self._finished)
        return self._finished[position] if beyond < 0 else self._running[beyond]


def with_running(episodes: Sequence[Episode]) -> Sequence[Episode]:
    """Adds the running episodes to a whole store's. A selection is returned unchanged."""
    return _WithRunning(episodes) if isinstance(episodes, EpisodeSequence) else episodes


def transitions_in(episode: Episode) -> int:
    """Counts an episode's rows, except a last one that is truncated with no final observation."""
    return state_count(episode) - 1 if episode.truncated else episode.length


def count_steps(episodes: Sequence[Episode]) -> int:
    """The rows of all episodes, which must be alike in their trees, shapes and dtypes."""
    if not isinstance(episodes, Sequence | np.ndarray):
        raise TypeError(
            f"episodes must be a sequence of episodes, not a {type(episodes).__name__}. Pass a "
            "list, stitcher.open(path) or buffer.episodes."
        )
    if not len(episodes):
        raise ValueError("There are no episodes to export.")
    steps, first = 0, None
    for position, episode in enumerate(episodes):
        if not isinstance(episode, Episode):
            raise TypeError(f"episodes[{position}] is a {type(episode).__name__}, not an Episode.")
        kinds = _kinds(episode)
        first = first or kinds
        if kinds != first:
            label = next(key for key in first | kinds if first.get(key) != kinds.get(key))
            raise ValueError(
                f"{label} is {kinds.get(label, 'missing')} in episodes[{position}], but "
                f"{first.get(label, 'missing')} in episodes[0]. Export them separately."
            )
        steps += episode.length
    return steps


def leaves_of(episode: Episode) -> dict[str, LazyArray]:
    """Each lazy leaf by its label, such as `obs['map']`."""
    return {
        field + path: leaf
        for field in FIELDS
        for tree in [getattr(episode, field)]
        for (_, path), leaf in zip(trees.paths(tree), jax.tree.leaves(tree), strict=True)
    }


def final_obs_of(episode: Episode) -> PyTree:
    """Reads `final_obs` through a copy, so that a list does not cache a frame for each episode."""
    return copy.copy(episode).final_obs


def plain_dtype(dtype: DType) -> DType:
    """Returns `dtype` or, for types such as bfloat16, a NumPy dtype that holds every value."""
    if issubclass(dtype.type, np.number | np.bool_):
        return dtype
    return np.dtype(np.int8 if jnp.issubdtype(dtype, jnp.integer) else np.float32)


def rows_per_piece(row_bytes: int) -> int:
    return max(1, min(PIECE_ROWS, PIECE_BYTES // row_bytes))


@contextmanager
def progress_bar(steps: int, shown: bool) -> Iterator[Advance]:
    with tqdm(desc="Exporting", total=steps, unit="step", disable=not shown) as bar:
        yield bar.update


@contextmanager
def staged(target: Path, prefix: str = ".exporting-", *, if_empty: bool = False) -> Iterator[Path]:
    """Yields a hidden folder, which is renamed to `target` on success and removed on an error.

    Args:
        if_empty: Whether `target` may be an existing empty folder. Renaming onto any other fails.
    """
    if not if_empty:
        _refuse_existing(target)
    made = [parent for parent in target.parents if not parent.exists()]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as scratch:
            folder = Path(scratch, "export")  # Unlike `scratch`, it has the usual permissions.
            folder.mkdir()
            yield folder
            for parent, _, files in os.walk(folder):
                for name in [*files, "."]:
                    sync_path(Path(parent, name))
            if not if_empty:
                _refuse_existing(target)
            folder.rename(target)
    except BaseException:
        for empty in made:
            with suppress(OSError):
                empty.rmdir()
        raise
    sync_path(target.parent)


def _kinds(episode: Episode) -> dict[str, str]:
    return {label: f"{x.dtype}{list(x.shape[1:])}" for label, x in leaves_of(episode).items()}


def _refuse_existing(target: Path) -> None:
    if os.path.lexists(target):
        raise FileExistsError(f"{target} already exists. Delete it first, or choose another name.")
