"""Rows that lie in several arrays, one after the other."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

Pieces: TypeAlias = Sequence[NDArray[Any]]


def cut(pieces: Pieces, start: int, stop: int) -> list[NDArray[Any]]:
    """Views of the rows `start:stop`, with no empty one."""
    views = []
    for piece in pieces:
        if len(view := piece[max(start, 0) : max(stop, 0)]):
            views.append(view)
        start, stop = start - len(piece), stop - len(piece)
    return views
