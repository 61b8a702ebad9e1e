"""Vectorized work on many ranges of integers."""

from itertools import pairwise

import numpy as np

from stitcher._src.base.arrays import Ints


def expand(start: Ints, stop: Ints) -> tuple[Ints, Ints]:
    """Expands the ranges `start:stop`. Returns each number's range index, and the numbers."""
    lengths = np.maximum(stop - start, 0)
    which = np.repeat(np.arange(len(lengths)), lengths)
    return which, np.arange(len(which)) + (start + lengths - np.cumsum(lengths))[which]


def slices(sizes: Ints, budget: int) -> list[slice]:
    """Cuts a list of sizes into consecutive parts that each add up to about `budget`."""
    cuts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // budget, prepend=-1)).tolist()
    return [slice(a, b) for a, b in pairwise([*cuts, len(sizes)])]
