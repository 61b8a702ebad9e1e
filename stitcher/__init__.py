"""A compressed replay buffer with hindsight relabeling, for JAX and large observations.

Each name is imported when it is first used, so that the command line starts without JAX.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING

__all__ = [
    "Batch",
    "DamagedStore",
    "Episode",
    "EpisodeBuffer",
    "Episodes",
    "Evicted",
    "GoalSet",
    "Hindsight",
    "NotReady",
    "PackingError",
    "RateLimit",
    "Report",
    "SampleTimeout",
    "Sampler",
    "Segment",
    "Stats",
    "StoreLocked",
    "Window",
    "WindowBatch",
    "advise",
    "craftax",
    "geometric",
    "open",
    "packing",
    "relabel",
    "set_threads",
    "verify",
]

_NAMES = {
    "stitcher.advice": ["advise"],
    "stitcher.buffer": ["EpisodeBuffer"],
    "stitcher.episodes": ["Episode", "Episodes", "open"],
    "stitcher.errors": ["NotReady", "PackingError", "SampleTimeout"],
    "stitcher.goal_set": ["GoalSet"],
    "stitcher.hindsight": ["Hindsight", "geometric"],
    "stitcher.rate_limit": ["RateLimit"],
    "stitcher.sampler": ["Sampler"],
    "stitcher.segment": ["Batch", "Segment"],
    "stitcher.stats": ["Stats"],
    "stitcher.trajectories": ["relabel"],
    "stitcher.verification": ["Report", "verify"],
    "stitcher.window": ["Window", "WindowBatch"],
    "stitcher_storage": ["DamagedStore", "Evicted", "StoreLocked", "set_threads"],
}

if TYPE_CHECKING:
    from stitcher import craftax, packing
    from stitcher import export as export
    from stitcher import plots as plots
    from stitcher import rollouts as rollouts
    from stitcher.advice import advise
    from stitcher.buffer import EpisodeBuffer
    from stitcher.episodes import Episode, Episodes, open
    from stitcher.errors import NotReady, PackingError, SampleTimeout
    from stitcher.goal_set import GoalSet
    from stitcher.hindsight import Hindsight, geometric
    from stitcher.rate_limit import RateLimit
    from stitcher.sampler import Sampler
    from stitcher.segment import Batch, Segment
    from stitcher.stats import Stats
    from stitcher.trajectories import relabel
    from stitcher.verification import Report, verify
    from stitcher.window import Window, WindowBatch
    from stitcher_storage import DamagedStore, Evicted, StoreLocked, set_threads
else:

    def __getattr__(name: str) -> object:
        """A name from `_NAMES`, or any public submodule."""
        for module, names in _NAMES.items():
            if name in names:
                globals()[name] = value = getattr(importlib.import_module(module), name)
                return value
        public = name.isidentifier() and not name.startswith("_")
        if public and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
