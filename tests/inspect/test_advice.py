"""The advice on packing and chunks."""

import dataclasses
import json

import numpy as np
import pytest
import zarr

import stitcher
from helpers import assert_same_bits, counting, filled
from stitcher import cli
from stitcher.packing import Bits, Concat, Raw


def frames(steps=256, lanes=4):
    """A map of 2,000 bits, of which a few change at each step, and then 3 real values."""
    rng = np.random.default_rng(0)
    flips = rng.random((steps, lanes, 2000)) < 0.001
    flips[0] = rng.random((lanes, 2000)) < 0.5
    parts = np.logical_xor.accumulate(flips), rng.random((steps, lanes, 3))
    return np.concatenate(parts, axis=-1, dtype=np.float32)


def segment_of(obs):
    return dataclasses.replace(counting(0, 256, lanes=4, length=128), obs=obs, final_obs=obs)


def test_the_advice_is_lossless_and_its_size_is_what_a_buffer_then_stores(tmp_path):
    obs = {"small": np.zeros((256, 4), np.int32), "view": {"map": frames()}}
    advice = stitcher.advise(obs, progress=False)
    assert advice.pack == {"view": {"map": Concat(Bits(2000), Raw(3))}}
    assert advice.chunk_steps >= 16
    assert "Uint8(), which is lossy" in str(advice)
    options = {"pack": advice.pack, "chunk_steps": advice.chunk_steps, "capacity": 8192}
    with filled(segment_of(obs), path=tmp_path, **options) as buffer:
        assert_same_bits(buffer.episodes[0].obs["view"]["map"][:], obs["view"]["map"][:128, 0])
    assert zarr.open_group(tmp_path)["steps/obs.view.map"].chunks[0] == advice.chunk_steps
    stored = sum(path.stat().st_size for path in tmp_path.glob("steps/obs.view.map/c.*"))
    assert stored / 1024 == pytest.approx(advice.best.bytes_a_step, rel=0.02)


def test_the_command_takes_a_store_or_frames(tmp_path, capsys):
    filled(segment_of(frames()), path=tmp_path / "store").close()
    np.save(tmp_path / "frames.npy", frames())
    for name in ("store", "frames.npy"):
        assert cli.main(["advise", str(tmp_path / name), "--json", "-q"]) == 0
        assert json.loads(capsys.readouterr().out)["best"]["source"] == "Concat(Bits(2000), Raw(3))"


def test_noise_is_left_unpacked_in_short_chunks():
    noise = np.random.default_rng(0).integers(0, 256, (64, 2, 1000), np.uint8)
    advice = stitcher.advise(noise, progress=False)
    assert (advice.pack, advice.chunk_steps) == (None, 1)


@pytest.mark.parametrize("data", [frames(8, 64), np.zeros(100), [], np.full((64, 2), "a")])
def test_too_little_to_judge_is_refused(data):
    with pytest.raises(ValueError, match="advise needs"):
        stitcher.advise(data)
