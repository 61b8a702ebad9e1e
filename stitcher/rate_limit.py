"""Keeps an actor thread and a learner thread in step."""

from stitcher._src.api.rate_limiter import RateLimit

__all__ = ["RateLimit"]
