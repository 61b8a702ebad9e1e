"""Packs the rows that follow `leading` axes: with NumPy alone, or as a traced `buffer.pack`."""

from types import SimpleNamespace

import jax
import numpy as np

import stitcher
from helpers import filled


def pack(x, packing, leading):
    words = x.view(f"u{x.itemsize}").reshape(*x.shape[:leading], -1)
    data, column = packing.pack(words, x.dtype)

    def unpack():
        return packing.decode(data, words.shape[-1], x.dtype).view(x.dtype).reshape(x.shape)

    return SimpleNamespace(data=data, misfit_column=column, unpack=unpack)


def pack_on_device(x, packing, leading):
    flags = np.zeros(x.shape[:leading], bool)
    with filled(pack=packing) as buffer:
        return jax.jit(lambda x: buffer.pack(stitcher.Segment(x, flags, flags, flags)).obs)(x)
