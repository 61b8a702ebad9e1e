"""A stream whose final observations are the resets is refused, and no other."""

import dataclasses

import jax
import numpy as np
import pytest

import stitcher
from helpers import filled
from stitcher.cli import main

REFUSAL = "final_obs is the first observation of the next episode.*check_final_obs=False"


def stream(obs, final_obs, done, *, steps=8, cut=False):
    """Segments of the rows `[T, B]`, whose endings are all terminations, or `cut`."""
    obs, final_obs, zeros = np.float32(obs), np.float32(final_obs), np.zeros(done.shape, np.float32)
    whole = stitcher.Segment(obs, zeros, zeros, done & ~np.bool_(cut), done & cut, final_obs)
    return [jax.tree.map(lambda x, t=t: x[t : t + steps], whole) for t in range(0, len(obs), steps)]


def clock(length, lanes=3, steps=160):
    """The observations of episodes that count their steps, and their endings."""
    obs = np.arange(steps + 1)[:, None] % length + np.zeros(lanes, int)
    return obs, obs[:-1] == length - 1


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize("steps", [1, 5, 8, 160])
def test_resets_are_refused_however_the_segments_fall(path, steps, cut):
    obs, done = clock(5)
    buffer = filled(path=path)
    with pytest.raises(ValueError, match=REFUSAL):  # noqa: PT012
        for segment in stream(obs[:-1], obs[1:], done, steps=steps, cut=cut):
            buffer.add(segment)
            buffer.wait()
    with pytest.raises(ValueError, match=REFUSAL):
        buffer.sample(1)
    assert len(buffer.episodes) <= 18
    assert not path or len(stitcher.open(path)) == len(buffer.episodes)


@pytest.mark.parametrize("pack", [None, "auto"])
def test_random_frames_that_were_shifted_are_refused(pack):
    obs = np.random.default_rng(0).random((161, 3, 40)) < 0.2
    with pytest.raises(ValueError, match=REFUSAL):
        filled(*stream(obs[:-1], obs[1:], clock(7)[1], steps=80), pack=pack)


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_whole_episodes_that_end_in_the_next_are_refused(autoreset):
    buffer, rows = filled(autoreset=autoreset), np.arange(3, dtype=np.float32)
    with pytest.raises(ValueError, match=REFUSAL):  # noqa: PT012
        for _ in range(20):
            buffer.add_episode(stitcher.Segment(rows, rows, rows, rows == 2, final_obs=rows[0]))


def test_right_terminations_do_not_vouch_for_truncations():
    obs, done = clock(5)
    cut = np.arange(3) > 0
    with pytest.raises(ValueError, match=REFUSAL):
        filled(*stream(obs[:-1], np.where(cut, obs[1:], 5), done, cut=cut))


@pytest.mark.parametrize("cells", [2, 3, 9])
def test_a_small_world_with_chance_matches_is_stored(cells):
    for seed in range(10):
        obs, finals = np.random.default_rng(seed).integers(cells, size=(2, 160, 1))
        assert len(filled(*stream(obs, finals, clock(2, 1)[1], cut=True)).episodes) == 80


@pytest.mark.parametrize("circle", [1, 2, 4])
def test_an_agent_that_stands_still_or_walks_in_a_circle_is_stored(circle):
    obs, done = clock(8, lanes=32)
    segments = stream(obs[:-1] % circle, obs[1:] % circle, done, cut=True)
    assert len(filled(*segments).episodes) == 640


def test_a_continuing_task_is_stored_on_request_and_can_be_copied(tmp_path, capsys):
    obs, done = np.arange(161)[:, None], clock(5, 1)[1]
    buffer, copy = (
        filled(*stream(obs[:-1], obs[1:], done, cut=True), check_final_obs=False),
        filled(),
    )
    for episode in buffer.episodes:
        copy.add_episode(episode)
    assert [float(e.final_obs) for e in copy.episodes] == list(range(5, 161, 5))

    stitcher.export.to_zarr(buffer.episodes, tmp_path / "export", progress=False)
    command = ["import", str(tmp_path / "export"), str(tmp_path / "store"), "-q"]
    assert main(command)
    assert "--continuing" in capsys.readouterr().err
    assert not (tmp_path / "store").exists()
    (tmp_path / "store").mkdir()
    (tmp_path / "store/.DS_Store").touch()
    assert not main([*command, "--continuing"])
    assert [float(e.final_obs) for e in stitcher.open(tmp_path / "store")] == list(range(5, 161, 5))


def test_a_stream_with_no_final_observations_is_not_read():
    obs, done = clock(5)
    segments = [dataclasses.replace(x, final_obs=None) for x in stream(obs[:-1], obs[1:], done)]
    assert len(filled(*segments).episodes) == 96
