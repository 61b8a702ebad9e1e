"""Writes episodes to a new store, which appears in one step or not at all."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from stitcher._src.api.buffer import EpisodeBuffer
from stitcher._src.base.segment import Segment
from stitcher._src.inspect.arguments import pack_source
from stitcher._src.inspect.episode import Episode
from stitcher._src.inspect.summary import read_summary
from stitcher._src.write.stitching import MAX_TIME
from stitcher.cli._printing import printable
from stitcher.export._exporting import staged
from stitcher_storage import local_path, locate
from stitcher_storage.folder import is_litter

_LEAST_STEPS = 2**15  # A smaller capacity would cut the longest chunks short.
_USUAL_STEPS = 2**18


class NewStore:
    """A buffer on disk that evicts nothing, and counts of what was added to it.

    Args:
        settings: Arguments of `EpisodeBuffer`.
        steps: The expected number of steps, if known. It sets the size of the files.
    """

    def __init__(
        self, folder: Path, settings: dict[str, Any], steps: int | None, bar: "tqdm[Any]"
    ) -> None:
        self._folder, self._settings, self._bar = folder, settings, bar
        self._capacity = _USUAL_STEPS if steps is None else max(steps, _LEAST_STEPS)
        self._buffer = EpisodeBuffer(self._capacity, path=folder, **settings)
        self.episodes = self.steps = self.stored_bytes = 0

    def add(self, episode: Episode | Segment) -> None:
        steps = len(episode if isinstance(episode, Episode) else episode.terminated)
        rows = self.steps + steps + self.episodes + 1  # Each final observation may take one.
        if rows > MAX_TIME:
            raise ValueError(f"One store takes {MAX_TIME:,} steps of episodes. Choose fewer.")
        if rows > self._capacity:  # Grow only now: `MAX_TIME` costs each array a 64 kB index.
            self.close()
            self._capacity = MAX_TIME
            self._buffer = EpisodeBuffer(MAX_TIME, path=self._folder, resume=True, **self._settings)
        self._buffer.add_episode(episode, timeout=None)
        self.episodes, self.steps = self.episodes + 1, self.steps + steps
        self._bar.update(steps)

    def close(self) -> None:
        self._buffer.close(timeout=None)

    def arguments(self) -> str:
        """Returns, as Python source, the `EpisodeBuffer` arguments that load the whole store."""
        autoreset, pack, derive = (self._settings.get(x) for x in ("autoreset", "pack", "derive"))
        text = f"capacity={self._buffer.stats().steps}, autoreset={autoreset!r}"
        text += f", pack={pack_source(pack)}" * bool(pack)
        functions = ", ".join(f"{key!r}: ..." for key in derive or ())
        return text + f", derive={{{functions}}}" * bool(derive)


def check_target(name: str, source: str) -> Path:
    """Refuses a folder that could not become the store, before any work is done."""
    if not name:
        raise ValueError("The new store's path is empty. Name a new folder.")
    target, source = Path(os.path.realpath(local_path(name))), source.removeprefix("file://")
    if source and target.is_relative_to(os.path.realpath(Path(source).expanduser())):
        raise ValueError(f"{name} is the source or lies inside it. Choose a folder elsewhere.")
    found = [x.name for x in target.iterdir() if not is_litter(x.name)] if target.is_dir() else []
    if found or target.is_file():
        holds = f", and holds {min(found)!r}" if found else ""
        raise FileExistsError(
            f"{name} already exists{holds}. Delete it first, or choose another name."
        )
    if target.is_mount() or target == Path.cwd():
        kind = "a mount point" if target.is_mount() else "the current folder"
        raise ValueError(f"{name} is {kind}, and cannot be replaced. Name a new folder in it.")
    return target


@contextlib.contextmanager
def new_store(
    target: Path, settings: dict[str, Any], title: str, steps: int | None, *, progress: bool
) -> Iterator[NewStore]:
    """Yields a new store, which appears at `target` only if the block raises no exception."""
    with (
        staged(target, ".writing-", if_empty=True) as folder,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("default", UserWarning)
        with (
            tqdm(desc=title, total=steps, unit="step", disable=not progress) as bar,
            contextlib.closing(NewStore(folder, settings, steps, bar)) as store,
        ):
            yield store
        store.stored_bytes = read_summary(locate(folder)).stats.stored_bytes
        for entry in target.iterdir() if target.is_dir() else ():
            if is_litter(entry.name):  # Only an empty folder can be replaced.
                entry.rename(folder / entry.name)
    for warning in caught:
        print("stitcher: warning:", printable(str(warning.message)), file=sys.stderr)
