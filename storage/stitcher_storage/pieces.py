"""Rows that lie in several arrays, one after the other."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Pieces: TypeAlias = Sequence[NDArray[Any]]

_GIL_BYTES = 2**24  # A copy this large takes about as long as winning the GIL back can.


def join(pieces: Pieces) -> NDArray[Any]:
    """Concatenates C-ordered arrays into a new one. Unlike NumPy, it keeps hold of the GIL.

    Beside a thread of pure Python, adding Craftax segments and drawing batches of 256 take 1.2 to
    1.3 times as long with `np.concatenate`. Alone, it makes no clear difference.
    """
    joined = np.empty((sum(map(len, pieces)), *pieces[0].shape[1:]), pieces[0].dtype)
    start = 0
    for piece in pieces:
        target = joined[start : (start := start + len(piece))]
        if 0 < piece.nbytes <= _GIL_BYTES:
            target.data.cast("B")[:] = piece.data.cast("B")
        else:
            target[...] = piece
    return joined


def cut(pieces: Pieces, start: int, stop: int) -> list[NDArray[Any]]:
    """Views of the rows `start:stop`, with no empty one."""
    views = []
    for piece in pieces:
        if len(view := piece[max(start, 0) : max(stop, 0)]):
            views.append(view)
        start, stop = start - len(piece), stop - len(piece)
    return views
