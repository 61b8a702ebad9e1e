"""Tries packings and chunk lengths on your own frames, and says which to use."""

from stitcher._src.base.arrays import PyTree
from stitcher._src.inspect.advice import Advice, Estimate, Trial, advise
from stitcher._src.inspect.episode import Episode
from stitcher._src.packing.parts import Bits, Concat, Packing, Raw, Uint8

__all__ = [
    "Advice",
    "Bits",
    "Concat",
    "Episode",
    "Estimate",
    "Packing",
    "PyTree",
    "Raw",
    "Trial",
    "Uint8",
    "advise",
]
