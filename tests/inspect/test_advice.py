"""The advice on packing and chunks."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import zarr

import stitcher
from helpers import assert_same_bits, counting, equal, filled
from stitcher import cli
from stitcher.packing import Bits, Concat, Patched, Raw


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
    assert advice.pack == {"view": {"map": Patched(Concat(Bits(2000), Raw(3)), 8)}}
    assert advice.chunk_steps >= 16
    assert "Uint8(), which is lossy" in str(advice)
    options = {"pack": advice.pack, "chunk_steps": advice.chunk_steps, "capacity": 8192}
    with filled(segment_of(obs), path=tmp_path, codec="auto", **options) as buffer:
        assert_same_bits(buffer.episodes[0].obs["view"]["map"][:], obs["view"]["map"][:128, 0])
    assert zarr.open_group(tmp_path)["steps/obs.view.map"].chunks[0] == advice.chunk_steps
    stored = sum(path.stat().st_size for path in tmp_path.glob("steps/obs.view.map/c.*"))
    assert stored / 1024 == pytest.approx(advice.best.bytes_a_step, rel=0.02)


def test_the_command_takes_a_store_or_frames(tmp_path, capsys):
    filled(segment_of(frames()), path=tmp_path / "store").close()
    np.save(tmp_path / "frames.npy", frames())
    for name in ("store", "frames.npy"):
        assert cli.main(["advise", str(tmp_path / name), "--json", "-q"]) == 0
        advice = json.loads(capsys.readouterr().out)
        assert advice["best"]["source"] == "Patched(Concat(Bits(2000), Raw(3)), 8)"
        assert advice["store"]["arrays"]["obs"] == advice["best"]["bytes_a_step"]
        assert bool(advice["assumed"]) == (name == "frames.npy")


def test_noise_is_left_unpacked_in_short_chunks():
    noise = np.random.default_rng(0).integers(0, 256, (64, 2, 1000), np.uint8)
    advice = stitcher.advise(noise, progress=False)
    assert (advice.pack, advice.chunk_steps) == (None, 1)


@pytest.mark.parametrize("data", [frames(8, 64), np.zeros(100), [], np.full((64, 2), "a")])
def test_too_little_to_judge_is_refused(data):
    with pytest.raises(ValueError, match="advise needs"):
        stitcher.advise(data)


def game(length, steps=256, lanes=8):
    """A sparse board, a picture in whole numbers and a position, in episodes of about `length`."""
    rng, lead = np.random.default_rng(0), (steps, lanes)
    position = (rng.integers(-1, 2, (*lead, 2)).cumsum(axis=0) % 10).astype(np.int32)
    board = np.float32((position @ [30, 3])[..., None] == np.arange(300))
    sight = np.float32(rng.integers(0, 7, (16, 40)))[position[..., 0]]
    sight[..., :8] = rng.integers(0, 7, (*lead, 8))
    obs = {"board": board, "more": (sight, position)}
    return stitcher.Segment(
        obs=obs,
        action=rng.integers(0, 18, lead, np.int32),
        reward=np.float32(rng.random(lead) < 0.1),
        terminated=rng.random(lead) < 1 / length,
        final_obs=jax.tree.map(lambda x: x[::-1], obs),
        extras={"value": rng.normal(size=lead).astype(np.float16)},
    )


def bytes_a_step(segment, advice, **options):
    options |= {"pack": advice.pack, "chunk_steps": advice.chunk_steps}
    with filled(segment, capacity=8 * segment.reward.size, codec="auto", **options) as buffer:
        for _ in range(7):
            buffer.add(segment)
        buffer.flush()
        return buffer.stats().stored_bytes / buffer.stats().steps


@pytest.mark.parametrize(("length", "relabel"), [(6, None), (100, stitcher.Hindsight(equal))])
def test_the_whole_store_is_predicted_from_a_segment_or_from_episodes(tmp_path, length, relabel):
    segment = game(length)
    advice = stitcher.advise(segment, relabel=relabel, progress=False)
    assert [x.packing is not None for x in advice.leaves] == [True, True, False]
    in_ram = bytes_a_step(segment, advice, relabel=relabel)
    assert advice.store.bytes_a_step == pytest.approx(in_ram, rel=0.2)
    assert advice.store.bytes_a_step > 2 * advice.best.bytes_a_step

    episodes = filled(segment, capacity=2048, relabel=relabel).episodes
    advice = stitcher.advise(episodes, progress=False)
    on_disk = bytes_a_step(segment, advice, relabel=relabel, path=tmp_path)
    assert advice.store.disk_bytes_a_step == pytest.approx(on_disk, rel=0.2)


def test_bare_frames_say_what_is_assumed_and_the_source_can_be_pasted():
    segment = dataclasses.replace(game(200), extras=None)
    advice = stitcher.advise(segment.obs, progress=False)
    assert advice.store.bytes_a_step == pytest.approx(bytes_a_step(segment, advice), rel=0.2)
    text, code = str(advice).split("Pass these to EpisodeBuffer:")
    assert "assumes 8 actions" in text
    exec(code, names := {})
    assert (names["pack"], names["chunk_steps"]) == (advice.pack, advice.chunk_steps)


def test_a_three_in_a_column_that_looked_binary_is_kept():
    kitchen = np.uint8(np.random.default_rng(0).random((256, 4, 4, 5, 26)) < 0.03)
    advice = stitcher.advise(kitchen, progress=False)
    assert isinstance(advice.pack, Patched)
    kitchen[100:, :, 0, 2, 16] = 3
    with filled(segment_of(kitchen), pack=advice.pack, chunk_steps=advice.chunk_steps) as buffer:
        assert_same_bits(buffer.episodes[0].obs[:], kitchen[:128, 0])
        assert buffer.stats().exceptions >= 156 * 4


def test_pictures_that_hardly_change_get_long_chunks_and_their_price_is_shown():
    rng = np.random.default_rng(0)
    screen = np.tile(rng.integers(0, 256, (84, 84), np.uint8), (256, 1, 1))
    screen[np.arange(256), 40, np.arange(256) % 84] = 0
    advice = stitcher.advise(screen, lane_axis=False, progress=False)
    assert (advice.pack, advice.chunk_steps) == (None, 256)
    assert f"{1e3 * advice.store.read_seconds:.2f}  <- advised" in str(advice)


def test_a_segment_may_be_on_the_device_packed_and_hold_keys():
    segment = game(20, 64, 2)
    obs = {"board": segment.obs["board"], "key": jax.random.split(jax.random.key(0), (64, 2))}
    segment = dataclasses.replace(segment, obs=obs, final_obs=obs, state=np.zeros((2, 64), "f4"))
    with stitcher.EpisodeBuffer(1000, autoreset="same_step", pack={"board": Bits()}) as buffer:
        packed = jax.device_put(buffer.pack(segment))
    plain, other = (stitcher.advise(x, progress=False) for x in (segment, packed))
    assert list(plain.pack) == ["board"]
    assert dict(plain.store.arrays)["state"] == 4
    assert (other.pack, other.store.arrays) == (plain.pack, plain.store.arrays)


def test_derived_leaves_are_left_out():
    segment = game(20, 64, 2)
    segment = dataclasses.replace(segment, obs={"board": segment.obs["board"]}, final_obs=None)
    buffer = filled(segment, derive={"twice": lambda obs: 2 * obs["board"]})
    advice = stitcher.advise(buffer.episodes, progress=False)
    assert [x.leaf for x in advice.leaves] == ["obs['board']"]
