"""A time for each lane: one number while the lanes are even, and else one for each."""

from typing import TypeAlias

import numpy as np

from stitcher._src.base.arrays import Ints


class LaneTimes:
    """An immutable, hashable array of each lane's time. Unknown lanes have the time 0."""

    def __init__(self, times: Ints) -> None:
        self._times = np.append(times, 0)
        self._key = np.trim_zeros(self._times, "b").tobytes()

    def __getitem__(self, lane: Ints) -> Ints:
        return self._times.take(lane, mode="clip")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LaneTimes) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


Times: TypeAlias = int | LaneTimes


def in_lanes(times: Times, lane: Ints) -> Ints | int:
    """The time of each of these lanes, or one number that stands for all."""
    return times[lane] if isinstance(times, LaneTimes) else times
