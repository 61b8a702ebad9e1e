"""ManiSkill, robomimic, robosuite and Isaac Lab: HDF5 with a group for each episode."""

from dataclasses import replace

import h5py
import numpy as np
import psutil
import pytest

import dataset_files as files
import stitcher
from dataset_files import EPISODES, check, hdf5, less
from stitcher import datasets


def joints(episodes):
    return [
        replace(
            x,
            obs={"joints": x.obs},
            final_obs=None if x.final_obs is None else {"joints": x.final_obs},
        )
        for x in episodes
    ]


def of_states(episodes):
    return [
        replace(x, obs=-x.obs, final_obs=None if x.final_obs is None else -x.final_obs)
        for x in episodes
    ]


def lacking(arrays, *names):
    return {key: x for key, x in arrays.items() if not set(names) & set(key.split("/"))}


def endings(path, **options):
    return [
        (len(x.reward), "terminated" if x.terminated[-1] else "truncated")
        for x in datasets.read(path, **options)
    ]


def test_maniskill_in_numeric_order(tmp_path):
    path = hdf5(tmp_path / "a.h5", files.maniskill(), compression="gzip")
    check(path, EPISODES)
    check(path, [replace(x, extras=-x.obs) for x in EPISODES], extras="env_states/actors/cube")
    check(path, of_states(EPISODES), "ManiSkill", obs="env_states/actors/cube")


def test_maniskill_with_states_alone_and_an_episode_of_no_steps(tmp_path):
    arrays = lacking(files.maniskill(), "obs", "env_states", "rewards")
    arrays |= {f"traj_{n}/env_states": files.states(x) for n, x in enumerate(EPISODES, 9)}
    arrays |= {"traj_0/env_states": np.zeros((1, 2, 3)), "traj_0/actions": np.zeros(0)}
    with h5py.File(hdf5(tmp_path / "a", arrays), "a") as file:
        file.create_group("traj_9/obs")
    check(tmp_path / "a", less(reward=True))


def test_maniskill_2_ends_by_success(tmp_path):
    path = hdf5(tmp_path / "a", lacking(files.maniskill(), "terminated", "truncated"))
    check(path, EPISODES)
    check(path, less(flags=True), ending="truncated")


def test_a_flag_that_stays_on_is_one_ending(tmp_path):
    t = np.arange(7)
    late = replace(EPISODES[2], truncated=t >= 2)
    solved = replace(late, terminated=t >= 4)
    path = hdf5(tmp_path / "a", files.maniskill([late, solved]))
    check(path, [EPISODES[2], replace(EPISODES[2], terminated=t == 6)])
    each = [(7, "truncated"), (5, "terminated"), (1, "terminated"), (1, "terminated")]
    assert endings(path, terminated="terminated") == each


@pytest.mark.parametrize("layout", [files.maniskill, files.robomimic])
def test_a_flag_that_goes_off_again_ends_an_episode(layout, tmp_path):
    x = replace(EPISODES[2], terminated=np.isin(np.arange(7), [4, 5]))
    path = hdf5(tmp_path / "a", layout([x]))
    assert endings(path) == [(6, "terminated"), (1, "truncated")]
    assert endings(path, terminated="", truncated="") == [(7, "truncated")]


def test_a_buffer_takes_demonstrations_that_go_on_after_a_flag(tmp_path):
    many = [files.episode(n, 7) for n in range(30)]
    many = [replace(x, terminated=np.arange(7) == 3, action=np.arange(7)) for x in many]
    path = hdf5(tmp_path / "a", lacking(files.robomimic(many), "next_obs"))
    with stitcher.EpisodeBuffer(1000, autoreset="same_step") as buffer:
        for x in datasets.read(path):
            buffer.add_episode(x)
    assert [len(x) for x in buffer.episodes] == [4, 3] * 30


def test_robomimic(tmp_path):
    arrays = files.robomimic()
    arrays["data/demo_9/obs/task"] = np.array([b"lift"] * 5)
    arrays["data/demo_9/datagen_info/subtask_term_signals/grasp"] = np.arange(5) > 2
    path = hdf5(tmp_path / "a", arrays)
    check(path, joints(EPISODES))
    check(path, EPISODES, "robosuite", obs="obs/joints")
    check(path, joints(less(final=True)), next_obs=[])
    check(path, joints(less(flags=True)), ending="truncated")
    check(hdf5(tmp_path / "b", lacking(arrays, "next_obs")), joints(less(final=True)))
    with pytest.raises(ValueError, match="other keys"):
        datasets.read(path, next_obs="states")


def test_timeouts_tell_robomimic_s_dones_apart(tmp_path):
    arrays = files.robomimic()
    for n, x in enumerate(EPISODES, 9):
        arrays[f"data/demo_{n}/dones"] = x.terminated | x.truncated
        arrays[f"data/demo_{n}/timeouts"] = x.truncated
    check(hdf5(tmp_path / "a", arrays), joints(EPISODES))


def test_robosuite_has_states_and_actions_alone(tmp_path):
    path = hdf5(tmp_path / "a", lacking(files.robomimic(), "obs", "next_obs", "rewards", "dones"))
    check(path, of_states(less(flags=True, final=True, reward=True)))
    assert endings(path, ending="terminated") == [(n, "terminated") for n in (5, 1, 7)]


def test_last_rewards_are_weighed_over_all_groups(tmp_path):
    def save(*rewards):
        episodes = [replace(EPISODES[0], reward=np.array(x, float)) for x in rewards]
        return hdf5(tmp_path / "a", lacking(files.robomimic(episodes), "dones"))

    assert len(endings(save([0, 0, 0, 0, 1], [1, 0, 1, 1, 0]))) == 2
    with pytest.raises(ValueError, match=r"last rewards stand out.*ending="):
        datasets.read(save([0, 0, 0, 0, 0], [0, 0, 0, 0, 1]))
    assert endings(tmp_path / "a", ending="terminated") == [(5, "terminated")] * 2


def test_isaac_lab_records_states_after_each_step(tmp_path):
    with h5py.File(path := tmp_path / "a", "w") as file:
        for n, x in enumerate(EPISODES):
            group = file.create_group(f"data/demo_{n}")
            group.attrs.update(success=x.terminated[-1], num_samples=len(x.obs), seed=1)
            group["actions"], group["obs"] = x.action, -x.obs
            group["initial_state/joints"], group["states/joints"] = np.split(files.states(x), [1])
        file["data/demo_3/initial_state/joints"] = x.obs[:1]
        file["data/demo_3"].attrs["success"] = False
    check(path, of_states(less(final=True, reward=True)))
    check(path, joints(less(reward=True)), obs="states")
    with h5py.File(path, "a") as file:
        del file["data/demo_0/initial_state/joints"]
        file["data/demo_0/initial_state/joints"] = EPISODES[0].obs[:2]
    with pytest.raises(ValueError, match="recorded after each step"):
        datasets.read(path, obs="states")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": np.zeros(3)}, "traj_10 has 1 rows in actions, but 3 in obs"),
        ({"rewards": np.zeros(2)}, "traj_10 has 1 rows in actions, but 2 in rewards"),
        ({"truncated": np.zeros(2)}, "traj_10 has 1 steps, but 2 in truncated"),
        ({"rewards": None}, "traj_10 has no rewards, unlike the first"),
        ({"rewards": None, "sparse_reward": np.ones(1)}, "may be the reward"),
        ({"actions": None}, "traj_10 has no array for action"),
    ],
)
def test_a_group_that_does_not_fit_is_named(changes, message, tmp_path):
    arrays = files.maniskill() | {f"traj_10/{name}": x for name, x in changes.items()}
    path = hdf5(tmp_path / "a", {name: x for name, x in arrays.items() if x is not None})
    with pytest.raises(ValueError, match=message):
        list(datasets.read(path))


def test_an_unknown_flag_in_a_group_is_not_passed_over(tmp_path):
    path = hdf5(tmp_path / "a", files.maniskill() | {"traj_9/game_over": np.arange(5) == 1})
    with pytest.raises(ValueError, match="game_over, which may mark endings"):
        datasets.read(path)


def test_closing_the_generator_closes_the_file(tmp_path):
    path = hdf5(tmp_path / "a", files.robomimic())
    episodes = datasets.read(path)
    assert str(path) in [file.path for file in psutil.Process().open_files()]
    episodes.close()
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


def test_other_paths_and_formats_lead_to_the_right_one(tmp_path):
    path = hdf5(tmp_path / "a.h5", files.maniskill())
    (tmp_path / "a.json").write_text("{}")
    for other in (tmp_path, tmp_path / "a.json"):
        with pytest.raises(ValueError, match=r"a\.h5\.$"):
            datasets.read(other)
    with pytest.raises(ValueError, match='Pass format="maniskill"'):
        datasets.read(path, "d4rl")


def test_one_group_is_read_by_the_names_of_its_arrays(tmp_path):
    names = {"obs": "obs", "action": "actions", "reward": "rewards"}
    names |= {"terminated": "terminated", "truncated": "truncated"}
    options = {key: f"traj_9/{name}" for key, name in names.items()}
    check(hdf5(tmp_path / "a", files.maniskill()), EPISODES[:1], **options)
