"""A pool of the last release gets an error with the way out, and its token still resumes."""

import json
import pickle

import jax
import numpy as np
import pytest

import stitcher
from helpers import check_counting_batch, counting, filled
from stitcher._src.read.state import ReaderState

WAY_OUT = r"saved by an earlier release.*make a new one with buffer\.pool"


@pytest.mark.parametrize(("module", "name"), [("layout", "Stretches"), ("mixed", "MixedPool")])
def test_a_pickle_is_refused(module, name):
    """Of the classes that are gone, these are the first that such pickles name."""
    with pytest.raises(ValueError, match=WAY_OUT):
        pickle.loads(f"cstitcher._src.read.pool.{module}\n{name}\n.".encode())


def test_what_orbax_restores_with_no_template_is_refused():
    buffer, counts = filled(counting(0, 10)), np.zeros(1, np.int32)
    old = {"stretches": {"size": counts}, "held": counts, "head": counts, "fresh": counts}
    with pytest.raises(TypeError, match=WAY_OUT):
        buffer.refill(old, 8)
    with pytest.raises(TypeError, match=WAY_OUT):
        stitcher.Mixture([(buffer, 1)]).refill({"pools": {"0": old}}, 8)


def test_a_token_with_rows_read_ahead_resumes_and_gives_no_template_until_a_new_pool(tmp_path):
    with filled(counting(0, 10), path=tmp_path) as buffer, pytest.MonkeyPatch.context() as patch:
        patch.setattr(ReaderState, "save", lambda _: {"ahead": True, "batches": []})  # As it wrote.
        token = json.loads(json.dumps(buffer.checkpoint()))
    with filled(path=tmp_path, resume=token) as buffer:
        with pytest.raises(ValueError, match=WAY_OUT):
            buffer.pool(16, empty=True)
        check_counting_batch(buffer.pool(16).sample(jax.random.key(0), 16))
        assert not buffer.pool(16, empty=True).ready
