"""`stitcher advise` on `.npy` and `.npz` files, as people save them."""

import json
import tracemalloc

import numpy as np
import pytest

import stitcher
from stitcher import cli
from stitcher._src.inspect.frame_files import read_frames

FRAMES = np.random.default_rng(0).integers(0, 4, (64, 32, 32, 3)).astype(np.uint16)


@pytest.fixture
def advise(capsys):
    def run(path, *options, code=0):
        assert cli.main(["advise", str(path), "-q", *options]) == code
        return capsys.readouterr()[code]

    return run


def save(path, *arrays, how=np.save, **named):
    with path.open("wb") as file:
        how(file, *arrays, **named)
    return path


def test_frames_give_the_same_advice_however_they_are_saved(tmp_path, advise):
    def figures(path):
        advice = json.loads(advise(path, "--json"))
        sizes = [(t["source"], t["chunk_steps"], t["bytes_a_step"]) for t in advice["trials"]]
        return advice["raw_bytes"], advice["lanes"], sizes

    clean = figures(save(tmp_path / "clean.npy", FRAMES))
    assert clean[:2] == (32 * 32 * 3 * 2, 1)
    beside = {"rewards": np.zeros((64, 1)), "returns": np.zeros(3), "info": {"a": 1}, "seed": 7}
    for path in (
        save(tmp_path / "lane.npy", FRAMES[:, None]),
        save(tmp_path / "UPPER.NPY", FRAMES.astype(">u2")),
        save(tmp_path / "no suffix", np.asfortranarray(FRAMES)),
        save(tmp_path / "plain.npz", np.asfortranarray(FRAMES), how=np.savez),
        save(tmp_path / "run.npz", how=np.savez_compressed, **beside, obs=FRAMES, next_obs=FRAMES),
    ):
        assert figures(path) == clean, path


def test_it_says_which_reading_it_took_and_how_to_change_it(tmp_path, advise):
    path = save(tmp_path / "run.npz", how=np.savez, image=FRAMES, state=FRAMES[:, 0, 0])
    text = advise(path)
    assert "'image' as 64 steps of one lane, in frames of (32, 32, 3)" in text
    assert "--lane-axis" in text
    assert "--key" in text
    text = advise(path, "--lane-axis")
    assert "64 steps of 32 lanes, in frames of (32, 3)" in text
    assert "192 bytes a step in each of 32 lanes" in text
    assert "--no-lane-axis" in text
    assert "takes 6 bytes a step" in advise(path, "--key=state")
    assert "It holds: image uint16[64, 32, 32, 3], state" in advise(path, "--key=x", code=1)
    assert "not for a store" in advise(tmp_path, "--key=x", code=1)
    assert stitcher.advise(FRAMES, lane_axis=False, progress=False).raw_bytes == 6144


@pytest.mark.parametrize(
    ("frame", "dtype", "beside", "lane_axis"),
    [
        ((8268,), "f4", None, False),
        ((84, 84), "f4", None, False),
        ((210, 160), "u1", None, False),
        ((210, 160, 3), "u1", None, False),
        ((3, 64, 64), "u1", None, False),
        ((10, 10, 6), "?", None, False),
        ((4, 84, 84), "u1", (), False),
        ((4, 84, 84), "u1", (4,), True),
        ((64, 64), "f4", (64,), True),
        ((16, 1345), "f4", None, True),
        ((64, 64, 64), "u1", None, True),
        ((64, 64, 64, 3), "u1", None, True),
    ],
    ids=str,
)
def test_the_lane_axis_is_found(tmp_path, frame, dtype, beside, lane_axis):
    arrays = {"obs": np.zeros((64, *frame), dtype)}
    arrays |= {} if beside is None else {"done": np.zeros((64, *beside), bool)}
    path = save(tmp_path / "run.npz", how=np.savez, **arrays)
    report = stitcher.memory.measure(path, steps=64, only=[], progress=False)
    assert report.source.endswith(f"{frame[0]} lanes (axis 1)" if lane_axis else "one lane")


def test_only_the_start_of_a_large_archive_is_inflated(tmp_path):
    path = save(tmp_path / "run.npz", np.zeros((2**15, 1024), np.uint8), how=np.savez_compressed)
    tracemalloc.start()
    try:
        frames = read_frames(path, key=None, lane_axis=None, steps=64, nbytes=2**20)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    assert (frames.array.shape, frames.shape) == ((1024, 1024), (2**15, 1024))


def test_a_file_with_no_frames_gets_one_line(tmp_path, advise):
    def written(name, data):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    whole = save(tmp_path / "whole.npy", FRAMES).read_bytes()
    archive = save(tmp_path / "whole.npz", FRAMES, how=np.savez_compressed).read_bytes()
    for path, message in {
        written("empty.npy", b""): "is empty",
        written("empty.npz", b""): "is empty",
        written("text.npy", b"1,2,3\n"): "not a .npy or .npz file",
        written("half.npy", whole[:5000]): "cut short",
        written("half.npz", archive[:5000]): "cut short",
        written("holed.npz", archive[:5000] + bytes(999) + archive[5999:]): "cut short",
        save(tmp_path / "dict.npy", {"obs": FRAMES}): "a pickle",
        save(tmp_path / "nothing.npz", how=np.savez): "It holds: nothing",
        save(tmp_path / "no-width.npy", np.zeros((128, 2, 0))): "has no frames",
        save(tmp_path / "no-steps.npy", FRAMES[:0]): "has no frames",
        save(tmp_path / "words.npy", np.full((64, 2), "a")): "has no frames",
        save(tmp_path / "short.npy", FRAMES[:5]): "not the 5 on axis 0",
        tmp_path / "missing.npy": "No such file",
    }.items():
        (line,) = advise(path, code=1).splitlines()
        assert message in line, path
    with pytest.raises(ValueError, match="advise needs frames with values"):
        stitcher.advise(np.zeros((128, 2, 0)))
