"""Three episodes whose values say where they belong, in the files of each format."""

from dataclasses import replace

import h5py
import jax
import numpy as np
import zarr

import stitcher
from helpers import assert_same_bits
from stitcher import datasets


def episode(number, length, terminated=False):
    t = 100 * number + np.arange(length + 1)
    states = (t[:, None, None] + np.arange(6).reshape(2, 3) / 8).astype(np.float32)
    last = np.arange(length) == length - 1
    return stitcher.Segment(
        obs=states[:-1],
        action=t[:-1] + 2**40,
        reward=t[:-1] + 0.1,
        terminated=last & terminated,
        truncated=last & (not terminated),
        final_obs=states[-1],
    )


EPISODES = [episode(1, 5, terminated=True), episode(2, 1), episode(3, 7)]


def states(x):
    return jax.tree.map(lambda obs, final: np.concatenate([obs, final[None]]), x.obs, x.final_obs)


def joined(function, episodes=EPISODES):
    return np.concatenate([function(x) for x in episodes])


def less(*, flags=False, final=False, reward=False, episodes=EPISODES):
    """The episodes, without what a format does not hold."""
    for x in episodes:
        if flags:
            x = replace(x, terminated=x.terminated & False, truncated=x.terminated | x.truncated)
        if reward:
            x = replace(x, reward=np.zeros(len(x.reward), np.float32))
        yield replace(x, final_obs=None) if final else x


def d4rl(episodes=EPISODES):
    fields = {"observations": "obs", "actions": "action", "rewards": "reward"}
    fields |= {"terminals": "terminated", "timeouts": "truncated"}
    arrays = {k: np.concatenate([getattr(x, v) for x in episodes]) for k, v in fields.items()}
    return arrays | {"next_observations": joined(lambda x: states(x)[1:], episodes)}


def ogbench():
    return {
        "observations": joined(states),
        "actions": joined(lambda x: np.append(x.action, -1)),
        "terminals": joined(lambda x: np.arange(len(x.obs) + 1) == len(x.obs)),
    }


def stable_baselines():
    return {
        "obs": joined(lambda x: x.obs),
        "actions": joined(lambda x: x.action[:, None]),
        "rewards": joined(lambda x: x.reward),
        "episode_starts": joined(lambda x: np.arange(len(x.obs)) == 0),
        "episode_returns": np.array([x.reward.sum() for x in EPISODES]),
    }


def diffusion_policy(episodes=EPISODES):
    return {
        "data/state": joined(lambda x: x.obs, episodes),
        "data/action": joined(lambda x: x.action, episodes),
        "meta/episode_ends": np.cumsum([len(x.obs) for x in episodes]),
    }


def dreamer(x):
    t = np.arange(len(x.obs) + 1)
    return {
        "image": states(x),
        "action": np.append(0, x.action),
        "reward": np.append(0, x.reward),
        "is_first": t == 0,
        "is_last": t == t[-1],
        "is_terminal": np.append(False, x.terminated),
    }


def maniskill(episodes=EPISODES):
    return {
        f"traj_{number}/{name}": array
        for number, x in enumerate(episodes, 9)
        for name, array in {
            "obs": states(x),
            "actions": x.action,
            "rewards": x.reward,
            "terminated": x.terminated,
            "truncated": x.truncated,
            "success": x.terminated,
            "env_states/actors/cube": -states(x),
        }.items()
    }


def robomimic(episodes=EPISODES):
    return {"mask/train": np.array([b"demo_9"])} | {
        f"data/demo_{number}/{name}": array
        for number, x in enumerate(episodes, 9)
        for name, array in {
            "obs/joints": x.obs,
            "next_obs/joints": states(x)[1:],
            "actions": x.action,
            "rewards": x.reward,
            "dones": x.terminated.astype(int),
            "states": -x.obs,
        }.items()
    }


def imitation(episodes=EPISODES):
    return {
        "obs": joined(states, episodes),
        "acts": joined(lambda x: x.action, episodes),
        "rews": joined(lambda x: x.reward, episodes),
        "infos": joined(lambda x: np.full(len(x.obs), {}), episodes),
        "terminal": np.array([x.terminated[-1] for x in episodes]),
        "indices": np.cumsum([len(x.obs) for x in episodes[:-1]]),
    }


def replay(episodes=EPISODES):
    """One environment's rows in DreamerV3's replay."""
    parts = [dreamer(x) | {"action": np.append(x.action, 0)} for x in episodes]
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    rows = len(arrays["action"])
    return arrays | {"stepid": np.ones((rows, 20), "u1"), "dyn/deter": np.ones((rows, 2))}


def chunks(folder, arrays, size, lane="a"):
    """Names them as DreamerV3 does, but with times that fall, so that only ids give the order."""
    folder.mkdir(exist_ok=True)
    for i, start in enumerate(range(0, len(arrays["action"]), size)):
        part = {name: x[start : start + size] for name, x in arrays.items()}
        name = f"20250101T000000F{999 - i}-{lane}{i}-{lane}{i + 1}-{len(part['action'])}.npz"
        npz(folder / name, part)
    return folder


def without(arrays, *names):
    return {name: x for name, x in arrays.items() if name not in names}


def npz(path, arrays, save=np.savez_compressed):
    with path.open("wb") as file:
        save(file, **arrays)
    return path


def hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, x in arrays.items():
            file.create_dataset(name, data=x, **(options if np.ndim(x) else {}))
    return path


def zarr_v2(path, arrays, rows=4):
    group = zarr.open_group(path, mode="w", zarr_format=2)
    for name, x in arrays.items():
        order = "F" if x.flags.fnc else "C"
        group.create_array(name, data=x, chunks=(rows, *x.shape[1:]), order=order)
    return path


def check(source, expected, format=None, **options):
    actual = list(datasets.read(source, format, **options))
    assert_same_bits(actual, list(expected))
    for leaf in jax.tree.leaves(actual):
        assert type(leaf) is np.ndarray
        assert leaf.flags.c_contiguous
        assert leaf.flags.writeable
