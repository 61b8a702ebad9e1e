"""Pictures of episodes and of a run. They decode only the frames that they show."""

try:
    import matplotlib as _  # noqa: F401
except ImportError as error:
    raise ImportError(
        'Plots need Matplotlib: run `pip install ".[inspect]"` in the clone, or '
        "`pip install matplotlib`."
    ) from error

from stitcher.plots._browser import browser
from stitcher.plots._craftax import craftax_map
from stitcher.plots._episode import Animation, animation, filmstrip, goals
from stitcher.plots._lanes import lanes
from stitcher.plots._returns import returns
from stitcher.plots._summary import goal_summary

__all__ = [
    "Animation",
    "animation",
    "browser",
    "craftax_map",
    "filmstrip",
    "goal_summary",
    "goals",
    "lanes",
    "returns",
]
