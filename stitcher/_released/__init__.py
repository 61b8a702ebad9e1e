"""Keeps the programs and the pickles of earlier releases working. No other code needs this.

A pickle names each class by its module. `_MOVED` gives, for the private modules that a release had,
where their classes are now. Public modules need no entry: they re-export their old names.
"""

import pkgutil
import sys
from types import ModuleType

_MOVED = {
    "stitcher._cutting": {"Lanes": "stitcher._src.index.boundaries:LaneProgress"},
    "stitcher._inspect": {},
    "stitcher._inspect.episode": {"Episode": "stitcher._released.pickles:Episode"},
    "stitcher._inspect.lazy": {"LazyArray": "stitcher._src.inspect.lazy:LazyArray"},
    "stitcher._packed": {"Packed": "stitcher._src.packing.packed:Packed"},
    "stitcher._read": {},
    "stitcher._read.populations": {"_SomeRows": "types:SimpleNamespace"},  # A cache, to be dropped.
    "stitcher._schema": {
        "Field": "stitcher._released.pickles:Field",
        "Leaf": "stitcher._src.index.schema:Leaf",
        "Schema": "stitcher._released.pickles:Schema",
    },
    "stitcher._table": {
        "Spans": "stitcher._src.index.episode_index:EpisodeRanges",
        "Table": "stitcher._released.pickles:Table",
    },
    "stitcher._view": {"View": "stitcher._released.pickles:View"},
}


class _MovedModule(ModuleType):
    """Imports a class from its new place when a pickle asks for it."""

    def __getattr__(self, name: str) -> object:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(_MOVED[self.__name__][name])


def register_moved_modules() -> None:
    sys.modules.update({name: _MovedModule(name) for name in _MOVED})
