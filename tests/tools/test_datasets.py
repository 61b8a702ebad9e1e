"""What each format's rows mean."""

import json
import shutil
import warnings
from dataclasses import replace
from typing import NamedTuple

import gymnasium as gym
import h5py
import jax
import jax.numpy as jnp
import minari
import numpy as np
import pytest
from flashbax.buffers.trajectory_buffer import TrajectoryBufferState
from minari.data_collector import EpisodeBuffer as MinariEpisode
from minari.dataset.minari_storage import MinariStorage

import dataset_files as files
import stitcher
from dataset_files import EPISODES, check, hdf5, less, npz, without, zarr_v2
from helpers import assert_same_bits, contents, draw
from stitcher import datasets, export
from stitcher.datasets import _columns


@pytest.fixture(params=["rows", "blocks", "whole"])
def _blocks(request, monkeypatch):
    """Blocks of one row and of a few, so that episodes end at every place in them."""
    if request.param != "whole":
        monkeypatch.setattr(_columns, "BLOCK_BYTES", {"rows": 1, "blocks": 80}[request.param])


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize("save", [npz, hdf5])
def test_d4rl_has_final_observations_only_with_next_observations(save, tmp_path):
    check(save(tmp_path / "a", files.d4rl()), EPISODES)
    check(tmp_path / "a", less(final=True), next_obs=[])
    check(save(tmp_path / "b", without(files.d4rl(), "next_observations")), less(final=True))


@pytest.mark.usefixtures("_blocks")
def test_an_episode_ends_where_the_next_row_does_not_go_on_from_it(tmp_path):
    check(npz(tmp_path / "a", without(files.d4rl(), "timeouts")), EPISODES)


def test_nan_and_a_wider_float_are_no_jump(tmp_path):
    wide = files.states(EPISODES[2]).astype(np.float64) / 3
    wide[3] = np.nan
    x = replace(EPISODES[2], obs=wide[:-1].astype("f4"), final_obs=wide[-1].astype("f4"))
    check(npz(tmp_path / "a", files.d4rl([x]) | {"next_observations": wide[1:]}), [x])


def test_both_flags_are_kept(tmp_path):
    episodes = [replace(EPISODES[0], truncated=EPISODES[0].terminated), EPISODES[1]]
    check(npz(tmp_path / "a", files.d4rl(episodes)), episodes)


@pytest.mark.parametrize("missing", ["terminals", "timeouts"])
def test_done_stands_in_for_the_flag_that_is_missing(missing, tmp_path):
    arrays = files.d4rl()
    arrays["dones"] = arrays["terminals"] | arrays["timeouts"]
    check(npz(tmp_path / "a", without(arrays, missing, "next_observations")), less(final=True))


def test_options_name_the_arrays(tmp_path):
    a = files.d4rl()
    arrays = {"s/x": a["observations"], "s/y": a["rewards"], "u": a["actions"], "r": a["rewards"]}
    arrays |= {"s2/x": a["next_observations"], "s2/y": a["rewards"] + 1, "infos/g": a["actions"]}
    path = hdf5(tmp_path / "a", arrays | {"dead": a["terminals"], "late": a["timeouts"]})
    expected = [
        replace(
            x,
            obs={"x": x.obs, "y": x.reward},
            final_obs={"x": x.final_obs, "y": np.array(x.reward[-1] + 1)},
            goal=x.action,
            extras={"g": x.action},
        )
        for x in EPISODES
    ]
    options = {"action": ["u"], "reward": "r", "goal": "infos/g", "extras": "infos"}
    options |= {"terminated": "dead", "truncated": "late"}
    check(path, expected, obs="s", next_obs="s2", **options)
    check(path, expected, obs=["s/y", "s/x"], final_obs=["s2/y", "s2/x"], **options)
    with pytest.raises(ValueError, match="other keys, shapes"):
        datasets.read(path, obs=["s/y", "s/x"], next_obs=["s2/x", "s2/y"], **options)


def test_a_flag_can_be_given_the_other_meaning(tmp_path):
    arrays = without(files.d4rl(), "timeouts")
    check(npz(tmp_path / "a", arrays), less(flags=True), truncated="terminals")


@pytest.mark.usefixtures("_blocks")
def test_ogbench_marks_the_row_of_the_final_state(tmp_path):
    arrays, expected = files.ogbench(), list(less(flags=True, reward=True))
    check(npz(tmp_path / "a", arrays), expected, "ogbench")
    lone_state = {name: np.concatenate([x[-1:], x]) for name, x in arrays.items()}
    check(npz(tmp_path / "b", lone_state), expected, "ogbench")
    arrays["terminals"][-1] = False
    check(npz(tmp_path / "c", arrays), expected, "ogbench")


def test_ogbench_as_its_loader_leaves_it(tmp_path):
    expected, raw = list(less(flags=True, reward=True)), files.ogbench()
    marks = raw["terminals"]
    compact = raw | {"valids": 1.0 - marks, "terminals": marks | np.roll(marks, -1)}
    check(npz(tmp_path / "a", compact), expected, "ogbench")
    regular = files.d4rl()
    regular["terminals"] |= regular.pop("timeouts")
    check(npz(tmp_path / "b", without(regular, "rewards")), expected, "ogbench")


@pytest.mark.parametrize("more", [{}, {"rewards": np.zeros(16), "masks": np.ones(16)}])
def test_terminals_alone_are_not_guessed(more, tmp_path):
    path = npz(tmp_path / "a", files.ogbench() | more)
    with pytest.raises(ValueError, match=r'two ways.*format="ogbench".*--format d4rl'):
        datasets.read(path)
    as_d4rl = list(datasets.read(path, "d4rl"))
    assert [(len(x.obs), x.terminated[-1]) for x in as_d4rl] == [(6, True), (2, True), (8, True)]


@pytest.mark.usefixtures("_blocks")
def test_stable_baselines_marks_first_rows(tmp_path):
    arrays = files.stable_baselines()
    check(npz(tmp_path / "a", arrays), less(flags=True, final=True))
    arrays["episode_starts"][0] = False
    check(npz(tmp_path / "b", arrays), less(flags=True, final=True))


def test_one_continuous_action_keeps_its_axis(tmp_path):
    episodes = [replace(x, action=x.reward[:, None]) for x in EPISODES]
    check(npz(tmp_path / "a", files.d4rl(episodes)), episodes)


def test_diffusion_policy_has_every_other_array_as_an_observation(tmp_path):
    arrays, expected = files.diffusion_policy(), list(less(flags=True, final=True, reward=True))
    path = zarr_v2(tmp_path / "in" / "a.zarr", arrays | {"data/img": -arrays["data/state"]})
    check(path, [replace(x, obs={"state": x.obs, "img": -x.obs}) for x in expected])
    check(path, [replace(x, extras=-x.obs) for x in expected], extras="img")
    for root in (path, path.parent):  # The group may be the zip file's top, or a folder in it.
        check(shutil.make_archive(tmp_path / "a.zarr", "zip", root), expected, obs="state")


@pytest.mark.parametrize(("ends", "fits"), [([5, 5, 6], 1), ([6, 5, 13], 0), ([5, 6, 14], 0)])
def test_episode_ends_must_rise_within_the_rows(ends, fits, tmp_path):
    path = zarr_v2(tmp_path, files.diffusion_policy() | {"meta/episode_ends": np.array(ends)})
    if fits:
        check(path, less(flags=True, final=True, reward=True))
    else:
        with pytest.raises(ValueError, match="has 13 rows, so meta/episode_ends"):
            datasets.read(path)


def test_dreamer_s_actions_and_rewards_lead_into_their_rows(tmp_path):
    for number, x in zip((2, 9, 10), EPISODES, strict=True):
        more = {"log_entropy": np.append(0, x.reward), "seed": 3, "note": np.array([{}] * 2)}
        more["score"] = np.array([x.reward.sum()])
        npz(tmp_path / f"episode {number}.NPZ", files.dreamer(x) | more)
    npz(tmp_path / "episode 3.npz", {k: x[:1] for k, x in files.dreamer(EPISODES[0]).items()})
    npz(tmp_path / "a_summary.npz", {"mean": np.zeros(3)})
    for stray in ("._episode 2.npz", "stats.jsonl"):
        (tmp_path / stray).write_text("{}")
    check(tmp_path, EPISODES)
    first = replace(EPISODES[0], extras=EPISODES[0].reward, goal=EPISODES[0].obs)
    check(tmp_path / "episode 2.NPZ", [first], obs="image", goal="image", extras="log_entropy")


@pytest.mark.parametrize("x", EPISODES[:2], ids=["terminated", "truncated"])
def test_older_dreamers_end_with_a_discount_of_zero(x, tmp_path):
    arrays = without(files.dreamer(x), "is_first", "is_last", "is_terminal")
    discount = np.append(0, 0.99 * ~x.terminated)[:, None]  # Crafter fills the first row with 0.
    check(npz(tmp_path / "a", arrays | {"discount": discount}), [x])
    path = npz(tmp_path / "b", arrays | {"done": np.append(False, x.terminated | x.truncated)})
    with pytest.raises(ValueError, match="--terminated done"):
        datasets.read(path, "dreamer")
    check(path, less(flags=True, episodes=[x]), "dreamer", terminated="")


def minari_dataset(root, episodes, observation_space=None, **options):
    spaces = (
        observation_space or gym.spaces.Box(-np.inf, np.inf, (2, 3)),
        gym.spaces.Discrete(2**50),
    )
    storage = MinariStorage.new(root / "data", *spaces, **options)
    storage.update_episodes(
        MinariEpisode(
            observations=files.states(x),
            actions=x.action,
            rewards=x.reward,
            terminations=x.terminated,
            truncations=x.truncated,
            infos={"cost": [0.0, *x.reward], "name": ["text"] * (len(x.reward) + 1)},
        )
        for x in episodes
    )
    return root


def test_minari_with_no_flag_or_both(tmp_path):
    both = replace(EPISODES[0], truncated=EPISODES[0].terminated)
    none = replace(EPISODES[2], truncated=EPISODES[2].terminated)
    minari_dataset(tmp_path, [*EPISODES, both, none])
    before, expected = contents(tmp_path), [*EPISODES, both, EPISODES[2]]
    for path in (tmp_path, tmp_path / "data", tmp_path / "data/main_data.hdf5"):
        check(path, expected)
    check(tmp_path, [replace(x, extras=x.reward) for x in expected], extras="infos/cost")
    assert contents(tmp_path) == before
    with pytest.raises(ValueError, match="infos/name"):
        datasets.read(tmp_path, extras="infos")


def test_minari_with_a_flag_before_the_last_row(tmp_path):
    x = replace(EPISODES[2], terminated=np.arange(7) == 2)
    head, tail = (
        jax.tree.map(lambda leaf, rows=rows: leaf[rows], replace(x, final_obs=None))
        for rows in (slice(3), slice(3, None))
    )
    expected = [replace(head, final_obs=x.obs[3]), replace(tail, final_obs=x.final_obs)]
    check(minari_dataset(tmp_path, [x]), expected)


def test_minari_with_a_flag_that_stays_on_is_taken_by_a_buffer(tmp_path):
    x = replace(files.episode(1, 30), terminated=np.arange(30) >= 9, action=np.arange(30))
    episodes = stored(datasets.read(minari_dataset(tmp_path, [x]))).episodes
    assert [len(episode) for episode in episodes] == [10] + [1] * 20
    assert [episode.final_obs is None for episode in episodes] == [False, *[True] * 19, False]


def test_minari_with_an_action_too_many_is_not_shifted(tmp_path):
    x = replace(EPISODES[0], action=np.arange(6))
    with pytest.raises(ValueError, match="5 steps, with 6 rows in actions"):
        datasets.read(minari_dataset(tmp_path, [x]))


def test_minari_with_an_episode_that_lacks_its_last_observation(tmp_path):
    def keep(rows):
        with h5py.File(tmp_path / "data/main_data.hdf5", "a") as file:
            del file["episode_2/observations"]
            file["episode_2/observations"] = EPISODES[2].obs[:rows]

    minari_dataset(tmp_path, EPISODES)
    keep(7)
    check(tmp_path, [*EPISODES[:2], replace(EPISODES[2], final_obs=None)])
    keep(6)
    with pytest.raises(ValueError, match="episode 2 of 7 steps, with 6 rows in observations"):
        list(datasets.read(tmp_path))


def test_minari_with_nested_spaces_and_jpeg_images(tmp_path):
    box, image = gym.spaces.Box(-np.inf, np.inf, (2, 3)), gym.spaces.Box(0, 255, (32, 32, 3), "u1")
    space = gym.spaces.Dict(pair=gym.spaces.Tuple([box, box]), image=image)
    s, frames = files.states(EPISODES[0]), np.random.default_rng(0).integers(0, 99, (6, 32, 32, 3))

    def with_states(tree):
        obs, final = (jax.tree.map(lambda x, i=i: x[i], tree) for i in (slice(-1), -1))
        return replace(EPISODES[0], obs=obs, final_obs=final)

    tree = {"pair": (s, -s), "image": frames.astype("u1")}
    minari_dataset(tmp_path, [with_states(tree)], space)
    decoded = next(iter(MinariStorage.read(tmp_path / "data").get_episodes([0])))["observations"]
    check(tmp_path, [with_states(tree | {"image": decoded["image"]})])
    check(tmp_path, [EPISODES[0]], obs="observations/pair/0")


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author and much else.
def test_minari_s_own_collector_by_the_dataset_s_id(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    with pytest.raises(FileNotFoundError, match="Nothing is downloaded"):
        datasets.read("test/cart-v0")
    assert not list(tmp_path.iterdir())
    env = minari.DataCollector(gym.make("CartPole-v1", max_episode_steps=12))
    for seed, period in enumerate((1, 2)):
        env.reset(seed=seed)
        next(t for t in range(12) if any(env.step(t % period)[2:4]))
    dataset = env.create_dataset("test/cart-v0")
    env.close()
    episodes = list(datasets.read("test/cart-v0"))
    assert [x.terminated[-1] for x in episodes] == [True, False]
    for ours, theirs in zip(episodes, dataset, strict=True):
        assert_same_bits(
            (files.states(ours), ours.action, ours.reward, ours.truncated),
            (theirs.observations, theirs.actions, theirs.rewards, theirs.truncations),
        )


def test_minari_is_not_let_make_an_environment(tmp_path):
    file = minari_dataset(tmp_path, EPISODES) / "data/metadata.json"
    file.write_text(json.dumps(without(json.loads(file.read_text()), "action_space")))
    with pytest.raises(ValueError, match="does not record its spaces"):
        datasets.read(tmp_path)


def vault(folder, experience):
    """Writes a tree `[B, T, ...]`."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # In Orbax.
        from flashbax.vault import Vault

    steps = jax.tree.leaves(experience)[0].shape[1]
    state = TrajectoryBufferState(experience=experience, current_index=steps, is_full=False)
    Vault("my run", experience, rel_dir=str(folder), vault_uid="1").write(state)
    return folder / "my run" / "1"


@pytest.fixture(scope="module")
def lanes(tmp_path_factory):
    """The episodes of two lanes of 13 steps, and their Vault. No lane's last row has a flag."""
    later = [files.episode(4, 9, terminated=True), files.episode(5, 4)]
    episodes = [
        replace(x, action=x.action.astype("i4")[:, None], reward=x.reward.astype("f4"))
        for x in (*EPISODES, *later)
    ]
    a = {name: x.reshape(2, 13, *x.shape[1:]) for name, x in files.d4rl(episodes).items()}
    a["timeouts"][:, -1] = False
    ended = (a["terminals"] | a["timeouts"])[..., None, None]
    experience = {
        "obs": a["observations"],
        "action": a["actions"],
        "reward": a["rewards"],
        "dead": np.stack([a["terminals"]] * 2, -1).astype("f4"),  # One for each agent.
        "one_dead": np.stack([a["terminals"], a["timeouts"]], -1),
        "info": {"late": a["timeouts"], "after": a["next_observations"]},
        "final": a["next_observations"] * ended,
    }
    return episodes, vault(tmp_path_factory.mktemp("vaults"), experience)


FLAGS = {"terminated": "dead", "truncated": "info/late"}


@pytest.mark.usefixtures("_blocks")
def test_a_vault_is_read_lane_by_lane(lanes):
    episodes, path = lanes
    before = contents(path)
    check(path, less(final=True, episodes=episodes), **FLAGS)
    check(path.parent, episodes, "vault", next_obs="info/after", **FLAGS)
    unflagged = [replace(x, final_obs=None) if i in (2, 4) else x for i, x in enumerate(episodes)]
    check(path, unflagged, final_obs="final", **FLAGS)
    assert contents(path) == before


def test_a_vault_must_be_told_its_endings(lanes, tmp_path):
    with pytest.raises(ValueError, match=r"--terminated NAME.*info/late bool"):
        datasets.read(lanes[1])
    with pytest.raises(ValueError, match="several values for each step, which differ"):
        datasets.read(lanes[1], terminated="one_dead")
    with pytest.raises(ValueError, match='Pass format="vault"'):
        datasets.read(lanes[1], "d4rl")
    for uid in "12":
        shutil.copytree(lanes[1], tmp_path / uid)
    with pytest.raises(ValueError, match="several Vaults: 1, 2"):
        datasets.read(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 700, 4000), (300, 150, 100)])
def test_a_vault_of_many_chunks(shape, tmp_path):
    obs = np.arange(np.prod(shape), dtype="i4").reshape(shape)
    action = (obs[..., 0] % 251).astype(jnp.bfloat16)
    path = vault(tmp_path, {"obs": obs, "action": action, "done": obs[..., 0] % 7 == 0})
    episodes = list(datasets.read(path, terminated="done"))
    assert_same_bits(files.joined(lambda x: x.obs, episodes), obs.reshape(-1, shape[2]))
    assert_same_bits(files.joined(lambda x: x.action, episodes), action.ravel())
    last = obs[:, -1, 0]
    assert {x.obs[-1, 0] for x in episodes if x.truncated[-1]} == set(last[last % 7 != 0])


def stored(episodes):
    buffer = stitcher.EpisodeBuffer(1000, autoreset="same_step")
    with buffer:
        for x in episodes:
            buffer.add_episode(x)
    return buffer


class Arm(NamedTuple):
    angle: object


def test_our_zarr_export_comes_back_with_its_trees_and_dtypes(tmp_path):
    def nested(x, record):
        def tree(obs):
            return {"a/b": obs, "it's": (obs.astype(jnp.bfloat16), record(angle=-obs)), "a_b": -obs}

        reward = {"fun": x.reward.astype("f4"), "cost": x.obs[:, 0, :1]}
        final = None if len(x.obs) == 1 else tree(x.final_obs)
        x = replace(x, obs=tree(x.obs), final_obs=final, action=x.action.astype("i4")[:, None])
        return replace(x, reward=reward, goal=x.action, extras={7: x.action})

    buffer = stored(nested(x, Arm) for x in EPISODES)
    path = export.to_zarr(buffer.episodes, tmp_path / "out", progress=False)
    check(path, [nested(x, dict) for x in EPISODES])
    assert_same_bits(next(datasets.read(path, obs="obs/a/b")).final_obs, EPISODES[0].final_obs)
    next((path / "action").glob("c*")).unlink()
    with pytest.raises(ValueError, match=r"action.*chunks are missing"):
        datasets.read(path)


def test_our_minari_export_gives_no_zeros_for_a_final_observation(tmp_path):
    episodes = [
        replace(x, action=x.obs[:, 0], reward=x.obs[:, 0, 1], goal=-x.obs, extras={"c": 2 * x.obs})
        for x in (replace(EPISODES[0], final_obs=None), *EPISODES)
    ]
    episodes = jax.tree.map(np.array, episodes)
    check(
        export.to_minari(stored(episodes).episodes, "a-v0", root=tmp_path, progress=False), episodes
    )


def test_what_is_read_is_sampled_as_the_file_s_transitions(tmp_path):
    arrays = files.d4rl([replace(x, action=x.action - 2**40) for x in EPISODES])
    batch = draw(stored(datasets.read(hdf5(tmp_path / "a", arrays))))
    rows = np.searchsorted(arrays["actions"], batch.action)
    assert set(rows) == set(range(13))
    assert_same_bits(
        (batch.obs, batch.next_obs, batch.terminated, batch.truncated),
        tuple(
            arrays[x][rows] for x in ("observations", "next_observations", "terminals", "timeouts")
        ),
    )
    assert_same_bits(batch.reward, arrays["rewards"][rows].astype("f4"))
