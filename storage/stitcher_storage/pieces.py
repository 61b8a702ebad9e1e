"""Rows that lie in several arrays, one after the other."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Pieces: TypeAlias = Sequence[NDArray[Any]]

_GIL_BYTES = 2**24  # A copy this large takes about as long as winning the GIL back can.


def join(pieces: Pieces) -> NDArray[Any]:
    """Concatenates C-ordered arrays of one dtype. Unlike NumPy, it keeps hold of the GIL.

    Beside a thread of pure Python, adding Craftax segments and drawing batches of 256 take 1.2 to
    1.3 times as long with `np.concatenate`. Alone, it makes no clear difference.
    """
    if sum(piece.nbytes for piece in pieces) > _GIL_BYTES:
        return np.concatenate(pieces)
    joined = np.frombuffer(bytearray().join([piece.data for piece in pieces]), pieces[0].dtype)
    return joined.reshape(sum(map(len, pieces)), *pieces[0].shape[1:])


def cut(pieces: Pieces, start: int, stop: int) -> list[NDArray[Any]]:
    """Views of the rows `start:stop`, with no empty one."""
    views = []
    for piece in pieces:
        if len(view := piece[max(start, 0) : max(stop, 0)]):
            views.append(view)
        start, stop = start - len(piece), stop - len(piece)
    return views
