"""Compressed replay buffers for Stable-Baselines3 and SBX."""

from typing import TYPE_CHECKING, Any

try:
    from stitcher.sb3._replay import ReplayBuffer
except ModuleNotFoundError as error:
    raise ImportError(
        f'stitcher.sb3 needs Stable-Baselines3 ({error}). Run pip install ".[sb3]" in the clone, '
        "or pip install stable-baselines3."
    ) from error

if TYPE_CHECKING:
    from stitcher.sb3._hindsight import HindsightReplayBuffer

__all__ = ["HindsightReplayBuffer", "ReplayBuffer"]


def __getattr__(name: str) -> Any:
    """Only `HindsightReplayBuffer` needs JAX, so it is imported on first use."""
    if name != "HindsightReplayBuffer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from stitcher.sb3._hindsight import HindsightReplayBuffer

    return HindsightReplayBuffer


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
