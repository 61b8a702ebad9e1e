"""Classes whose fields have changed since they were pickled. Each loads as today's class."""

import dataclasses
import uuid
from typing import Any, ClassVar

from stitcher._src.index import episode_index, schema, snapshot
from stitcher._src.index.names import REMAPS
from stitcher._src.index.remaps import ID_REMAP, STATE_REMAP
from stitcher._src.inspect import episode


class _Earlier:
    """Becomes a `today`, with the `renamed` fields. What that has no field for is dropped."""

    today: ClassVar[Any]
    renamed: ClassVar[dict[str, str]] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {self.renamed.get(name, name): value for name, value in state.items()}
        names = {field.name for field in dataclasses.fields(self.today)}
        kept = {name: state[name] for name in names & state.keys()}
        vars(self).update(kept)
        self.__class__ = self.today
        if finish := getattr(self, "__setstate__", None):  # That of today's class.
            finish(kept)


class Episode(_Earlier):
    today = episode.Episode
    renamed: ClassVar = {"_view": "_snapshot", "_span": "_range"}


class Field(_Earlier):
    today = schema.Field
    renamed: ClassVar = {"structure": "known_structure"}


class Schema(_Earlier):
    today = schema.Schema


class Table(_Earlier):
    today = episode_index.EpisodeIndex
    renamed: ClassVar = {"floor": "oldest_step", "dead_ends": "has_own_goals"}


class View(_Earlier):
    today = snapshot.Snapshot
    renamed: ClassVar = {"table": "finished", "segments": "segment_starts"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It did not say what its remaps are, but there were only two kinds. Nor who wrote it."""
        dtype = None
        if remaps := state["arrays"].get(REMAPS):
            dtype = ID_REMAP if remaps.layout.row_shape[1] == ID_REMAP.itemsize else STATE_REMAP
        super().__setstate__({"remap_dtype": dtype, "writer": uuid.uuid4().hex} | state)
