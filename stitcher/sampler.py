"""Batches from stores that are opened read-only."""

from stitcher._src.api.sampler import Sampler

__all__ = ["Sampler"]
