"""The path of one batch stays short enough to read."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import stitcher
import stitcher_storage
from helpers import counting, filled, same_first_column
from stitcher.packing import Bits


def test_a_batch_runs_through_at_most_twenty_files():
    base = counting(0, 200)
    obs, final = ({"id": x, "bits": np.float32(x % 2)} for x in (base.obs, base.final_obs))
    relabel = stitcher.Hindsight(same_first_column, achieved="id")
    buffer = filled(replace(base, obs=obs, final_obs=final), relabel=relabel, pack={"bits": Bits()})
    buffer.sample(256)

    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        buffer.sample(256)
    finally:
        sys.setprofile(None)
    folders = {Path(package.__file__).parent for package in (stitcher, stitcher_storage)}
    own = sorted(name for name in files if folders & set(Path(name).parents))
    assert 0 < len(own) <= 20, "\n".join(own)
