"""No reward or ending of a file is passed over, whatever its name and sense."""

from dataclasses import replace

import numpy as np
import pytest

import dataset_files as files
from dataset_files import EPISODES, check, hdf5, less, npz, without, zarr_v2
from stitcher import datasets
from stitcher.datasets import _columns

FLAT = without(files.d4rl(), "next_observations")
STEPS = without(FLAT, "terminals", "timeouts")
DEAD, LATE, REWARDS = FLAT["terminals"], FLAT["timeouts"], FLAT["rewards"]
DONE, T = DEAD | LATE, np.arange(13)
IDS = np.repeat([7, 8, 9], [5, 1, 7])
CLOCK = files.joined(lambda x: np.arange(len(x.obs)))
NO_FINALS = list(less(final=True))


@pytest.fixture(params=[40, 2**20], ids=["blocks", "whole"])
def save(request, tmp_path, monkeypatch):
    monkeypatch.setattr(_columns, "BLOCK_BYTES", request.param)
    return lambda arrays: npz(tmp_path / "a", arrays)


def terminated(episodes):
    return [
        replace(x, terminated=x.terminated | x.truncated, truncated=x.truncated & False)
        for x in episodes
    ]


def ends(path, *format, **options):
    episodes = datasets.read(path, *format, **options)
    return [(len(x.reward), bool(x.terminated[-1])) for x in episodes]


@pytest.mark.parametrize(
    "name", ["rews", "rew", "r", "R", "Rewards", "reward_t", "rew_buf", "infos/reward"]
)
def test_a_reward_under_another_spelling(name, save):
    check(save(without(FLAT, "rewards") | {name: REWARDS[:, None, None]}), NO_FINALS)


@pytest.mark.parametrize("name", ["sparse_reward", "envRewards", "returns", "episode/r", "payoff"])
def test_what_may_be_the_reward_is_not_replaced_by_zeros(name, save):
    path = save(without(FLAT, "rewards") | {name: REWARDS})
    with pytest.raises(ValueError, match=f"{name}, which may be the reward.*reward="):
        datasets.read(path)
    check(path, NO_FINALS, reward=name)
    check(path, less(final=True, reward=True), reward=[])


def test_two_rewards_must_agree(save):
    check(save(FLAT | {"rew": REWARDS.astype("f4")[:, None]}), NO_FINALS)
    with pytest.raises(ValueError, match=r"both rewards and rew, which differ.*reward="):
        datasets.read(save(FLAT | {"rew": np.roll(REWARDS, 1)}))


def test_an_observed_reward_or_flag_is_still_one(save):
    expected = [replace(x, goal={"rewards": x.reward, "timeouts": x.truncated}) for x in NO_FINALS]
    check(save(FLAT), expected, goal=["rewards", "timeouts"])


def test_other_formats_find_rewards_and_flags_too(tmp_path):
    more = {"data/Rews": REWARDS, "data/terminal": DEAD}
    check(zarr_v2(tmp_path / "a", files.diffusion_policy() | more), NO_FINALS)
    arrays = without(files.stable_baselines(), "rewards") | {"rews": REWARDS, "masks": ~DEAD}
    check(npz(tmp_path / "b", arrays), NO_FINALS)
    arrays = files.dreamer(EPISODES[0])
    arrays["rew"], arrays["terminal"] = arrays.pop("reward"), arrays.pop("is_terminal")
    check(npz(tmp_path / "c", arrays), EPISODES[:1])


AGREEING = [
    *({"terminals": DEAD, x: LATE} for x in ("timeout", "truncateds", "Truncation", "time_outs")),
    *({"timeouts": LATE, x: DEAD} for x in ("terminal", "is_terminal", "next/terminated")),
    *({"terminals": DEAD, x: DONE} for x in ("episode_terminals", "is_last", "Dones", "info/done")),
    *({"timeouts": LATE, x: 1.0 - DEAD} for x in ("masks", "discount", "not_done")),
    *({"timeouts": LATE, x: ~DONE} for x in ("masks", "not_dones")),
    {"terminal": DEAD[:, None, None], "isTruncated": LATE},
    {"terminals": DONE, "infos/TimeLimit.truncated": LATE},
    {"dones": DONE, "infos/TimeLimit.truncated": LATE},
    {"dones_float": 1.0 * DONE, "masks": 1.0 - DEAD},
    {"terminals": DEAD, "episode_id": IDS},
    {"terminals": DEAD, "is_first": CLOCK == 0},
    {"terminals": DEAD, "episode_lengths": np.array([5, 1, 7])},
    {"terminals": DEAD, "episode_ends": np.array([5, 6, 13])},
    {"terminals": DEAD, "traj_ends": np.array([4, 5, 12])},
    {"terminals": DEAD | (T == 3), "episode_terminals": DONE},  # As in d3rlpy's CartPole.
]


@pytest.mark.parametrize("flags", AGREEING, ids="+".join)
def test_endings_under_other_names_and_senses(flags, save):
    check(save(STEPS | flags), NO_FINALS)


def test_harmless_arrays_need_no_option(save):
    arrays = {"dones": DONE, "masks": ~DEAD, "mask": DEAD, "discount": np.full(13, 0.99)}
    arrays |= {"episode": IDS, "timestep": CLOCK, "step": T, "reset": CLOCK == 0, "died": DEAD}
    arrays |= {"success": T == 2, "last_action": T % 2, "action_mask": np.eye(13), "d": T / 3}
    arrays |= {"infos/reward_ctrl": -REWARDS, "returns": T, "r": T, "episode_lengths": T[:3]}
    arrays |= {"done": np.eye(13), "episode_end": np.repeat([5, 6, 13], [5, 1, 7])}
    arrays |= {"terminal_observation": FLAT["observations"], "metadata/timeout": 1000}
    check(save(FLAT | arrays | {"infos/termination": T % 3, "seg/masks": np.eye(13)}), NO_FINALS)


@pytest.mark.parametrize(
    "more",
    [
        {"terminated": DONE},
        {"truncated": T == 8},
        {"dones": np.roll(DONE, 1)},
        {"dones": DONE | (T == 8)},
        {"masks": T != 8},
        {"game_over": T == 8},
        {"infos/hit_time_limit": T == 8},
        {"alive": T != 8},
        {"timestep": T % 9},
        {"episode_id": T % 2},
        {"episode_terminals": 2 * (T == 8)},
    ],
    ids="+".join,
)
def test_an_array_that_disagrees_is_refused_until_both_flags_are_named(more, save):
    path = save(FLAT | more)
    with pytest.raises(ValueError, match=f"{next(iter(more))}.*, which may mark endings"):
        datasets.read(path)
    check(path, NO_FINALS, terminated="terminals", truncated="timeouts")


def test_a_flag_with_a_row_too_many_is_refused(save):
    with pytest.raises(ValueError, match="13 steps, but 14 in infos/timeout"):
        datasets.read(save(STEPS | {"terminals": DEAD, "infos/timeout": np.append(False, LATE)}))


def test_flags_that_are_a_row_late_are_refused(save):
    with pytest.raises(ValueError, match="terminals, which may mark endings"):
        datasets.read(save(STEPS | {"terminals": T == 6, "episode_id": IDS}))


def test_a_mask_of_the_opposite_sense_is_not_guessed(save):
    path = save(STEPS | {"timeouts": LATE, "masks": DEAD})
    with pytest.raises(ValueError, match="masks, which may mark endings"):
        datasets.read(path)
    check(path, NO_FINALS, terminated="masks")
    check(save(STEPS | {"timeouts": LATE, "masks": ~DEAD}), NO_FINALS, terminated="masks")


def test_naming_one_flag_does_not_hide_the_other(save):
    check(save(STEPS | {"x": DEAD, "done": DONE}), NO_FINALS, terminated="x")
    check(save(STEPS | {"done": DONE, "timeout": LATE}), NO_FINALS, terminated="done")


@pytest.mark.parametrize("flags", [{"done": DONE}, {"not_done": ~DONE}, {"masks": ~DONE}])
def test_one_flag_for_every_ending_does_not_say_why(flags, save):
    path = save(STEPS | flags)
    with pytest.raises(ValueError, match=r'ending="terminated".*--ending truncated'):
        datasets.read(path)
    check(path, less(flags=True, final=True), ending="truncated")
    check(path, terminated(NO_FINALS), ending="terminated")


def test_ending_changes_nothing_that_the_file_says(save):
    check(save(FLAT), NO_FINALS, ending="terminated")
    check(save(FLAT), NO_FINALS, ending="truncated")
    check(save(without(files.d4rl(), "timeouts")), EPISODES, ending="terminated")
    assert ends(save(STEPS | {"done": DEAD}), ending="terminated") == [(5, True), (8, False)]


@pytest.mark.parametrize("flags", [{}, {"terminals": T < 0}, {"timeouts": T < 0}])
def test_rows_with_no_ending_are_one_episode_only_if_that_is_said(flags, save):
    path = save(STEPS | flags)
    with pytest.raises(ValueError, match=r"time limits.*cannot be seen.*ending="):
        datasets.read(path)
    assert ends(path, ending="truncated") == [(13, False)]
    assert ends(path, ending="terminated") == [(13, True)]
    assert ends(save(STEPS | {"terminals": T < 0, "timeouts": T < 0})) == [(13, False)]


ROWS = np.arange(400)
LAST = ROWS % 20 == 19
NOISE = np.random.default_rng(0).normal(size=400)
BOUNDS = {
    "stable_baselines": lambda x: x | {"episode_starts": ROWS % 20 == 0},
    "diffusion_policy": lambda x: (
        {f"data/{name.rstrip('s')}": x[name] for name in x} | {"meta/episode_ends": ROWS[LAST] + 1}
    ),
    "numbers": lambda x: x | {"episode_index": ROWS // 20},
}


@pytest.mark.parametrize("bounds", BOUNDS)
@pytest.mark.parametrize(
    ("reward", "matters"),
    [
        (1.0 * LAST, True),
        (1.0 * (ROWS == 59), True),
        (LAST - 1.0, True),
        (NOISE + 20 * LAST, True),
        (1.0 * (LAST | (ROWS % 20 == 3)), True),
        (np.stack([NOISE, LAST], -1), True),
        (np.zeros(400), False),
        (np.full(400, 0.1), False),
        (NOISE, False),
    ],
)
def test_last_rewards_that_stand_out_need_an_ending(bounds, reward, matters, save):
    path = save(BOUNDS[bounds]({"obs": ROWS, "actions": ROWS, "rewards": reward}))
    if matters:
        with pytest.raises(ValueError, match=r"last rewards stand out.*ending="):
            datasets.read(path)
    assert ends(path, ending="truncated" if matters else None) == [(20, False)] * 20
    assert ends(path, ending="terminated") == [(20, True)] * 20


def shifted(flags):
    states = (np.arange(41) % 5 + 100 * (np.arange(41) // 5)).astype("f4")
    arrays = {"observations": states[:-1], "actions": ROWS[:40], "rewards": np.ones(40)}
    return arrays | {"next_observations": states[1:].copy()} | flags


def finals(path, **options):
    return [x.final_obs for x in datasets.read(path, **options)]


ENDED = ROWS[:40] % 5 == 4


@pytest.mark.parametrize("options", [{}, {"final_obs": "next_observations"}])
@pytest.mark.parametrize("flag", ["terminals", "timeouts"])
def test_shifted_observations_give_no_final_one(flag, options, save):
    assert finals(save(shifted({flag: ENDED})), **options) == [None] * 8


def test_a_final_observation_may_be_the_next_reset_by_chance(save):
    arrays = shifted({"terminals": ENDED})
    arrays["next_observations"][[4, 14, 19, 24, 34, 39]] = -1
    assert finals(save(arrays)) == [-1, 200, -1, -1, -1, 600, -1, -1]
    assert finals(save(shifted({"terminals": ROWS[:40] == 4}))) == [100, 800]


def test_one_kind_of_ending_may_be_shifted_alone(save):
    late = ROWS[:40] % 10 == 9
    arrays = shifted({"terminals": ENDED & ~late, "timeouts": late})
    arrays["next_observations"][late] = -1
    assert finals(save(arrays)) == [None, -1] * 4


def test_rolled_observations_do_not_end_in_the_first(save):
    arrays = shifted({"terminals": ENDED & (ROWS[:40] < 39)})
    assert finals(save(arrays))[-1] == 800
    arrays["next_observations"] = np.roll(arrays["observations"], -1)
    assert finals(save(arrays)) == [None] * 8


def test_next_observations_under_a_shorter_name(save):
    arrays = without(FLAT, "timeouts") | {"next_obs": files.d4rl()["next_observations"]}
    check(save(arrays | {"t": CLOCK}), EPISODES)


def test_one_episode_with_its_final_observation(save):
    x = EPISODES[0]
    arrays = {"obs": files.states(x), "actions": x.action, "rewards": x.reward}
    check(save(arrays | {"dones": x.terminated}), [x], terminated="dones")
    check(save(arrays), [x], ending="terminated")
    with pytest.raises(ValueError, match="5 rows in actions, but 6 in obs"):
        datasets.read(save(arrays | {"terminated": np.arange(5) == 1}))


@pytest.mark.parametrize("layout", ["raw", "loaded"])
def test_ogbench_does_not_bootstrap_where_its_mask_is_zero(layout, save):
    states = np.arange(11.0)
    masks = 1.0 - np.isin(states, [5, 6, 9])
    arrays = {"observations": states, "actions": states, "rewards": masks - 1, "masks": masks}
    if layout == "loaded":
        arrays = {name: x[:-1] for name, x in arrays.items()} | {"next_observations": states[1:]}
    path = save(arrays | {"terminals": arrays["actions"] == arrays["actions"][-1]})
    assert ends(path, "ogbench") == [(6, True), (1, True), (3, True)]
    assert finals(path, format="ogbench") == [None, None, 10]
    assert ends(path, "ogbench", terminated="") == [(10, False)]
    with pytest.raises(ValueError, match="masks, which may mark endings"):
        datasets.read(path, "d4rl")


def test_step_type_marks_the_episodes_of_dm_env(tmp_path):
    arrays = {
        "observation": files.joined(files.states),
        "action": files.joined(lambda x: np.append(0, x.action)),
        "reward": files.joined(lambda x: np.append(np.nan, x.reward)),
        "discount": files.joined(lambda x: np.append(0.0, ~x.terminated)),
        "step_type": files.joined(lambda x: [0.0, *[1] * (len(x.obs) - 1), 2]),
    }
    check(hdf5(tmp_path / "a", arrays), EPISODES)
    with pytest.raises(ValueError, match="other than dm_env's"):
        datasets.read(hdf5(tmp_path / "b", arrays | {"step_type": arrays["step_type"] + 1}))


def test_rows_that_may_lead_out_are_not_shifted_as_dreamer_s(save):
    x = EPISODES[0]
    arrays = {"obs": x.obs, "action": x.action, "reward": x.reward, "is_terminal": x.terminated}
    with pytest.raises(ValueError, match=r"two ways.*--format dreamer.*--format d4rl"):
        datasets.read(save(arrays))
    check(save(arrays), NO_FINALS[:1], "d4rl")
    with pytest.raises(ValueError, match="two ways"):
        datasets.read(save(STEPS | {"is_last": DONE, "is_terminal": DEAD}))


def test_a_dreamer_episode_that_does_not_say_why_it_ends(save):
    x = replace(EPISODES[0], reward=1.0 * EPISODES[0].terminated)
    path = save(without(files.dreamer(x), "is_terminal"))
    with pytest.raises(ValueError, match="ending="):
        datasets.read(path)
    check(path, [x], ending="terminated")
