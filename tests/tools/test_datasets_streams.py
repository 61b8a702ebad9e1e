"""Formats with a row for each final state, and the memory of every family."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import dataset_files as files
from dataset_files import EPISODES, check, hdf5, less, npz, without, zarr_v2
from stitcher import datasets
from stitcher.datasets import _columns


def test_imitation(tmp_path):
    path = npz(tmp_path / "a", files.imitation())
    check(path, EPISODES)
    check(path, less(flags=True), ending="truncated")
    check(path, EPISODES, ending="terminated")
    check(npz(tmp_path / "b", without(files.imitation(), "rews")), less(reward=True))
    for x in EPISODES:  # With one episode, `indices` is empty, and of floats.
        check(npz(tmp_path / "c", files.imitation([x])), [x])


@pytest.mark.parametrize(
    "changes",
    [{"indices": [6, 5]}, {"indices": [5, 13]}, {"terminal": [True]}, {"obs": np.zeros(13)}],
)
def test_imitation_s_arrays_must_fit(changes, tmp_path):
    with pytest.raises(ValueError, match=r"13 steps in 3 episodes.*16 observations"):
        datasets.read(npz(tmp_path / "a", files.imitation() | changes))


@pytest.mark.parametrize(
    "flag",
    [{"terminal": True}, {"terminals": np.arange(5) == 4}, {"is_terminal": np.arange(5) == 4}],
)
def test_one_episode_with_one_more_observation(flag, tmp_path):
    x = EPISODES[0]
    path = npz(tmp_path / "a", {"obs": files.states(x), "action": x.action} | flag)
    check(path, less(reward=True, episodes=[x]))


@pytest.mark.parametrize("size", [1, 3, 6, 99])
def test_dreamer_v3_s_episodes_go_on_in_the_next_chunk_of_their_chain(size, tmp_path):
    others = [files.episode(4, 4), files.episode(5, 2, terminated=True)]
    files.chunks(tmp_path, files.replay(), size, "a")
    files.chunks(tmp_path, files.replay(others), size, "b")
    npz(tmp_path / "summary.npz", {"mean": np.zeros(3)})
    check(tmp_path, [*EPISODES, *others])


def part(x, start, stop):
    """Some steps of an episode, cut off."""
    new = files.episode(0, stop - start)
    rows = {key: getattr(x, key)[start:stop] for key in ("obs", "action", "reward")}
    return replace(new, **rows, final_obs=files.states(x)[stop])


def test_no_step_is_made_across_a_lost_chunk(tmp_path):
    x = files.episode(1, 8)
    files.chunks(tmp_path, files.replay([x]), 3)
    middle = next(tmp_path.glob("*-a1-a2-*"))
    with pytest.raises(ValueError, match=r"middle of an episode.*Give their folder.*ending="):
        datasets.read(middle)
    check(middle, [part(x, 3, 5)], ending="truncated")
    middle.unlink()
    check(tmp_path, [part(x, 6, 8), part(x, 0, 2)])


def test_an_episode_that_dreamer_v3_abandoned_is_truncated(tmp_path):
    arrays = files.replay()
    arrays["is_last"][7] = False
    check(npz(tmp_path / "chunk.npz", arrays), EPISODES)


def test_chunks_of_2023_are_padded_and_saved_again(tmp_path):
    arrays = without(files.replay(), "stepid", "dyn/deter")
    arrays |= {"id": np.ones((16, 16), "u1"), "reset": arrays["is_last"]}

    def save(name, start, length):
        rows = {
            key: np.full((10, *x.shape[1:]), 7 * (key != "id"), x.dtype)
            for key, x in arrays.items()
        }
        for key, x in rows.items():
            x[:length] = arrays[key][start : start + length]
        return npz(tmp_path / f"20230301T120000F000000-{name}-{length}.npz", rows)

    save("a-0", 0, 4), save("a-0", 0, 10), save("a-b", 0, 10), save("b-0", 10, 2)
    last = save("b-0", 10, 6)
    check(tmp_path, EPISODES)
    with pytest.raises(ValueError, match="Restore that name"):
        datasets.read(last.rename(tmp_path / "renamed.npz"))


def test_a_stream_with_no_ids_must_be_told_which_way_actions_lead(tmp_path):
    out = without(files.replay(), "stepid", "dyn/deter")
    into = out | {"action": np.roll(out["action"], 1)}
    for format, arrays in {"dreamerv3": out, "dreamer": into}.items():
        with pytest.raises(ValueError, match=f"two ways.*--format {format}\\)"):
            datasets.read(npz(tmp_path / "a", arrays))
        check(tmp_path / "a", EPISODES, format)


@pytest.mark.parametrize("name", ["0.npz", "z.npz"])
def test_episodes_among_chunks_are_refused(name, tmp_path):
    npz(files.chunks(tmp_path, files.replay(), 99) / name, files.dreamer(EPISODES[0]))
    with pytest.raises(ValueError, match="DreamerV3's replay"):
        list(datasets.read(tmp_path))


def time_steps(episodes):
    arrays = {
        "observation": files.states,
        "action": lambda x: np.append(0, x.action),
        "reward": lambda x: np.append(0, x.reward),
        "discount": lambda x: np.append(1.0, ~x.terminated),
        "step_type": lambda x: [0.0, *[1] * (len(x.obs) - 1), 2],
    }
    return {name: files.joined(function, episodes) for name, function in arrays.items()}


def test_a_folder_of_v_d4rl_s_shards(tmp_path):
    hdf5(tmp_path / "shard_9.hdf5", time_steps(EPISODES[:2]))
    hdf5(tmp_path / "shard_10.hdf5", time_steps(EPISODES[2:]))
    check(tmp_path, EPISODES)
    check(tmp_path, EPISODES, "V-D4RL")


FAMILIES = {
    "d4rl": lambda path, episodes: hdf5(path, files.d4rl(episodes)),
    "maniskill": lambda path, episodes: hdf5(path, files.maniskill(episodes)),
    "robomimic": lambda path, episodes: hdf5(path, files.robomimic(episodes)),
    "imitation": lambda path, episodes: npz(path, files.imitation(episodes)),
    "v-d4rl": lambda path, episodes: hdf5(path, time_steps(episodes)),
    "diffusion_policy": lambda path, episodes: zarr_v2(path, files.diffusion_policy(episodes), 50),
    "dreamerv3": lambda path, episodes: files.chunks(path, files.replay(episodes), 128),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_memory_is_flat_at_ten_times_the_size(family, tmp_path, monkeypatch):
    monkeypatch.setattr(_columns, "BLOCK_BYTES", 2**16)

    def peak(count):
        frames = [np.full((51, 2**14), n, "u1") for n in range(count)]
        episodes = [replace(files.episode(1, 50), obs=x[1:], final_obs=x[0]) for x in frames]
        path = FAMILIES[family](tmp_path / str(count), episodes)
        tracemalloc.start()
        try:
            assert [len(x.reward) for x in datasets.read(path)] == [50] * count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # The larger file has 30 MB more of frames. The margin is for garbage that awaits collection.
    assert peak(40) - peak(4) < 3e6
