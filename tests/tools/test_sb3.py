"""The buffer for Stable-Baselines3, beside SB3's own and inside its algorithms."""

import copy
import gc
import pickle
import threading
import warnings
import weakref
from collections import Counter

import numpy as np
import pytest

import manual
from helpers import run_python
from stitcher import EpisodeBuffer, NotReady, Segment
from stitcher.packing import Bits

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True, scope="module")
def _imports():
    """Here and not at the top, so that collecting the quick tests does not import PyTorch."""
    global gym, sb3, torch, vec_env, BitFlippingEnv, HindsightReplayBuffer
    torch, sb3 = pytest.importorskip("torch"), pytest.importorskip("stable_baselines3")
    import gymnasium as gym
    from stable_baselines3.common import vec_env
    from stable_baselines3.common.envs import BitFlippingEnv

    from stitcher.sb3 import HindsightReplayBuffer

    torch.set_num_threads(1)


def counter(lane):
    """An environment whose every state, action cost and goal is unlike any other."""

    class Counting(gym.Env):
        box = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
        observation_space = gym.spaces.Dict(
            observation=gym.spaces.Discrete(2**50), achieved_goal=box, desired_goal=box
        )
        action_space = gym.spaces.Box(-1, 1, (2,), np.float64)
        state, episode = 1000 * lane, 0

        def observe(self):
            goal = -self.state // 2  # It changes in mid-episode.
            return {
                "observation": 2**40 + self.state,
                "achieved_goal": np.array([self.state + 2**-30]),  # Not a `float32`.
                "desired_goal": np.array([float(goal)]),
            }

        def reset(self, *, seed=None, options=None):
            self.state, self.episode = self.state + 1, self.episode + 1
            self.left = 1 + (self.episode + lane) % 4
            return self.observe(), {}

        def step(self, action):
            self.state, self.left = self.state + 1, self.left - 1
            kind = self.episode % 3 if self.left == 0 else None
            info = {"cost": self.state % 7, "text": "any object"}
            return self.observe(), -self.state % 5, kind in (0, 1), kind in (1, 2), info

        def compute_reward(self, achieved, goal, infos):
            costs = np.array([info.get("cost", 0.5) for info in infos])
            return (goal - achieved)[:, 0] * 10 - costs

    return Counting()


def counters(lanes=3):
    return vec_env.DummyVecEnv([lambda lane=lane: counter(lane) for lane in range(lanes)])


def model_of(kind, env, *, algorithm="TD3", size=10_000, train=None, **options):
    settings = {"learning_starts": 10**9, "policy_kwargs": {"net_arch": [8]}, "seed": 0}
    return getattr(sb3, algorithm)(
        "MultiInputPolicy",
        env,
        buffer_size=size,
        replay_buffer_class=kind,
        replay_buffer_kwargs=options,
        device="cpu",
        **settings | (train or {}),
    )


def collector(kind, env=None, *, seed=0, **options):
    """A model that only collects. Its networks never see the observations, which are huge."""
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    blind = {"features_extractor_class": lambda space: BaseFeaturesExtractor(space, 1)}
    train = {"policy_kwargs": blind | {"net_arch": []}, "seed": seed}
    return model_of(kind, env or counters(), train=train, **options)


def both(steps=45, env=counters, **options):
    kinds = (HindsightReplayBuffer, sb3.HerReplayBuffer)
    return [collector(kind, env(), **options).learn(steps) for kind in kinds]


def tensors(batch):
    named = {f"obs.{key}": x for key, x in batch.observations.items()}
    named |= {f"next.{key}": x for key, x in batch.next_observations.items()}
    return named | {name: getattr(batch, name) for name in ("actions", "rewards", "dones")}


def rows_of(model, size=20_000):
    """How often each whole transition is drawn."""
    batch = model.replay_buffer.sample(size, model.get_vec_normalize_env())
    table = torch.cat([x.double() for _, x in sorted(tensors(batch).items())], dim=1)
    return Counter(map(tuple, table.tolist()))


def assert_same_draws(ours, theirs):
    """The same transitions to the last bit, with the same chances."""
    from scipy.stats import chi2_contingency

    a, b = rows_of(ours), rows_of(theirs)
    assert a.keys() == b.keys()
    assert chi2_contingency([[a[row], b[row]] for row in a]).pvalue > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"goal_selection_strategy": "FINAL", "n_sampled_goal": 1},
        {"goal_selection_strategy": "episode", "copy_info_dict": True},
        {"handle_timeout_termination": False, "n_sampled_goal": 9},
        {"n_sampled_goal": 0.5},
    ],
    ids=str,
)
def test_batches_are_those_of_sb3_s_own_buffer(options):
    ours, theirs = both(**options)
    assert_same_draws(ours, theirs)
    batches = [model.replay_buffer.sample(5) for model in (ours, theirs)]
    a, b = ({name: (x.shape, x.dtype) for name, x in tensors(x).items()} for x in batches)
    assert a == b
    assert batches[0].discounts is None
    assert ours.replay_buffer.size() == theirs.replay_buffer.size() == 15


def test_packed_64_bit_values_stay_whole():
    ours = collector(HindsightReplayBuffer, pack="auto").learn(45)
    assert_same_draws(ours, collector(sb3.HerReplayBuffer).learn(45))


def test_goals_and_rewards_are_normalized_after_relabeling():
    def env():
        return vec_env.VecNormalize(counters(), norm_obs_keys=["achieved_goal", "desired_goal"])

    ours, theirs = both(env=env, copy_info_dict=True)
    assert_same_draws(ours, theirs)


@pytest.mark.parametrize("normalize", [False, True])
def test_n_step_returns_are_recomputed_under_the_new_goal(normalize):
    env = counters()
    if normalize:
        env = vec_env.VecNormalize(env, norm_obs=False, clip_reward=100, training=False)
        env.ret_rms.var, env.epsilon = 4.0, 0.0
    options = {"n_steps": 3, "gamma": 0.5, "copy_info_dict": True, "size": 90}
    model = collector(HindsightReplayBuffer, env, n_sampled_goal=10**9, **options).learn(600)
    ends = {}
    for episode in model.replay_buffer.buffer.episodes:
        last = round(episode.final_obs["achieved_goal"].item())
        ends |= dict.fromkeys(range(last - episode.length, last), (last, episode.terminated))
    batch = model.replay_buffer.sample(1000, model.get_vec_normalize_env())
    states = [batch.observations["achieved_goal"], batch.next_observations["achieved_goal"]]
    states = torch.cat([*states, batch.observations["desired_goal"]], dim=1).round().long()
    outcomes = torch.cat([batch.rewards, batch.dones, batch.discounts], dim=1)
    taken = set()
    for (state, after, goal), outcome in zip(states.tolist(), outcomes.tolist(), strict=True):
        last, terminated = ends[state]
        assert after == min(state + 3, last)
        rewards = [(goal - s) * 10 - s % 7 for s in range(state + 1, after + 1)]
        total = sum(0.5**i * reward for i, reward in enumerate(rewards)) / (1 + normalize)
        done = int(terminated and after == last)
        assert outcome == pytest.approx(
            [total, done, (not done) * 0.5 ** (after - state)], abs=1e-4
        )
        taken.add(after - state)
    assert taken == {1, 2, 3}


def test_vec_normalize_does_not_clip_a_sum_as_if_it_were_one_reward():
    flips = vec_env.DummyVecEnv([lambda: BitFlippingEnv(20, continuous=True)])
    env = vec_env.VecNormalize(flips, norm_obs=False, clip_reward=1.5, training=False)
    model = collector(HindsightReplayBuffer, env, n_steps=3, gamma=1.0).learn(20)
    assert model.replay_buffer.sample(200, env).rewards.min().item() == pytest.approx(-3)


def test_with_no_sampled_goals_nothing_is_relabeled():
    model = collector(HindsightReplayBuffer, n_sampled_goal=0).learn(45)
    assert (model.replay_buffer.sample(500).observations["desired_goal"] <= 0).all()


def transitions(model, size=5000):
    """The states, next states and goals that are drawn. A goal below 1 is the row's own."""
    batch = model.replay_buffer.sample(size)
    columns = [batch.observations["achieved_goal"], batch.next_observations["achieved_goal"]]
    table = torch.cat([*columns, batch.observations["desired_goal"], batch.dones], dim=1)
    return set(map(tuple, table.round().long().tolist()))


def test_a_second_learn_does_not_join_two_episodes():
    ours, theirs = (model.learn(9) for model in both(7, env=lambda: counters(1)))
    a, b = transitions(ours), transitions(theirs)
    assert {(state, after, done) for state, after, _, done in a} == {(s, n, d) for s, n, _, d in b}
    ends = {
        e.obs["achieved_goal"][-1].round().item()
        for e in ours.replay_buffer.buffer.episodes
        if e.final_obs is None
    }
    (cut,) = ends
    assert any(state < cut < goal for state, _, goal, _ in b)  # SB3's goals cross the reset.
    assert a == {row for row in b if not row[0] < cut < row[2]}


def test_a_reset_of_one_environment_loses_no_transition():
    model = collector(HindsightReplayBuffer, copy_info_dict=True).learn(12)
    fresh, _ = model.env.envs[1].reset()
    for key, value in fresh.items():
        model._last_obs[key][1] = value
    model.learn(12, reset_num_timesteps=False)
    with pytest.warns(UserWarning, match="will be truncated"):
        model.replay_buffer.truncate_last_trajectory()
    pairs = {(state, after) for state, after, _, _ in transitions(model)}
    assert len(pairs) == 24
    assert all(after == state + 1 for state, after in pairs)


@pytest.mark.parametrize("truncate", [False, True])
def test_saving_and_loading_gives_what_sb3_s_own_buffer_gives(tmp_path, truncate):
    models = both(copy_info_dict=True)
    for model in models:
        model.save_replay_buffer(tmp_path / "buffer.pkl")
        model.replay_buffer = None
        if truncate:
            with pytest.warns(UserWarning, match="will be truncated"):
                model.load_replay_buffer(tmp_path / "buffer.pkl")
        else:
            model.load_replay_buffer(tmp_path / "buffer.pkl", truncate_last_traj=False)
        model.action_space.seed(1)
        model.learn(15, reset_num_timesteps=False)
    assert_same_draws(*models)


def test_a_loaded_buffer_goes_on_with_the_same_batches_and_needs_an_environment():
    model = collector(HindsightReplayBuffer, size=60, copy_info_dict=True).learn(600)
    loaded = pickle.loads(pickle.dumps(model.replay_buffer))
    with pytest.raises(RuntimeError, match="Call set_env"):
        pickle.loads(pickle.dumps(loaded)).sample(1)
    loaded.set_env(model.env)
    a, b = (tensors(buffer.sample(100)) for buffer in (model.replay_buffer, loaded))
    assert all(torch.equal(a[name], b[name]) for name in a)


def draws(buffer):
    return tuple(buffer.sample(50).observations["achieved_goal"].flatten().tolist())


def test_only_runs_with_one_seed_draw_alike_also_from_one_file(tmp_path):
    def run(seed, file=None):
        model = collector(HindsightReplayBuffer, seed=seed).learn(45)
        if file:
            model.load_replay_buffer(tmp_path / file, truncate_last_traj=False)
        return draws(model.replay_buffer)

    for seed in (0, None):
        collector(HindsightReplayBuffer, seed=seed).learn(45).save_replay_buffer(
            tmp_path / f"{seed}"
        )
    for file in (None, "0", "None"):
        assert run(1, file) == run(1, file)
        assert len({run(seed, file) for seed in (0, 1, 2, None, None)}) == 5


def test_without_a_seed_copies_and_an_emptied_buffer_draw_anew():
    model = collector(HindsightReplayBuffer, seed=None).learn(45)
    buffers = [model.replay_buffer, *(copy.deepcopy(model.replay_buffer) for _ in range(2))]
    for buffer in buffers[1:]:
        buffer.set_env(model.env)
    assert len(seen := set(map(draws, buffers))) == 3
    model.replay_buffer.reset()
    model.set_env(counters())
    assert draws(model.learn(45).replay_buffer) not in seen


@pytest.mark.parametrize("limit", [{"size": 60}, {"max_bytes": 20_000}], ids=str)
def test_a_full_buffer_is_loaded_with_all_its_steps(tmp_path, limit):
    model = collector(HindsightReplayBuffer, **limit).learn(3000)
    held = model.replay_buffer.buffer.stats().steps
    assert held < 3000
    model.save_replay_buffer(tmp_path / "buffer")
    smaller = collector(HindsightReplayBuffer, size=6)
    smaller.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    assert smaller.replay_buffer.buffer.stats().steps == held
    assert transitions(smaller, 200)


def test_saving_and_loading_need_no_fcntl(tmp_path):
    code = """
import stable_baselines3, like_windows
from fixtures.released_sb3 import sb3_model
sb3_model(learning_starts=10**9).learn(52).save_replay_buffer("buffer")
model = sb3_model()
model.load_replay_buffer("buffer", truncate_last_traj=False)
print(model.replay_buffer.buffer.stats().steps, len(model.replay_buffer.sample(5).rewards))
"""
    assert run_python(code, cwd=tmp_path) == "52 5\n"


def add_walk(buffer, steps, *, length=None):
    """One environment whose state is the time. An episode ends at every `length` steps."""

    def obs(x):
        return {"observation": np.zeros(1, int), "achieved_goal": [[x]], "desired_goal": [[0]]}

    for t in range(steps):
        done = bool(length) and (t + 1) % length == 0
        buffer.add(obs(t), obs(t + 1), np.zeros(2), [0], [done], [{}])


@pytest.mark.parametrize("options", [{"size": 16}, {"n_sampled_goal": 0}], ids=str)
def test_running_episodes_are_drawn_if_they_outlive_the_buffer_or_are_not_relabeled(options):
    buffer = collector(HindsightReplayBuffer, counters(1), **options).replay_buffer
    add_walk(buffer, 40)
    assert buffer.sample(2000).observations["achieved_goal"].max() >= 38
    buffer = collector(
        HindsightReplayBuffer, counters(1), unfinished=False, **options
    ).replay_buffer
    add_walk(buffer, 40)
    with warnings.catch_warnings(action="ignore"), pytest.raises(NotReady):
        buffer.sample(1)


def test_terminal_observations_that_are_resets_are_refused_unless_they_are_meant():
    buffer = collector(HindsightReplayBuffer, counters(1)).replay_buffer
    add_walk(buffer, 60, length=3)
    with pytest.raises(ValueError, match="check_final_obs=False"):
        buffer.sample(1)
    model = collector(HindsightReplayBuffer, counters(1), check_final_obs=False)
    add_walk(model.replay_buffer, 60, length=3)
    assert {row[:2] for row in transitions(model)} == {(t, t + 1) for t in range(60)}


def test_old_steps_go_with_their_infos():
    model = collector(HindsightReplayBuffer, size=60, copy_info_dict=True).learn(1500)
    batch = model.replay_buffer.sample(2000)
    after, goal = batch.next_observations["achieved_goal"], batch.observations["desired_goal"]
    relabeled = goal > 0
    expected = (goal - after) * 10 - after.round() % 7
    assert torch.equal(batch.rewards[relabeled], expected[relabeled].float())
    assert 60 <= model.replay_buffer.buffer.stats().steps <= 75
    assert len(model.replay_buffer._rewards.infos) <= 25


def test_sampling_too_early_names_learning_starts_and_unfinished():
    with pytest.raises(NotReady, match=r"learning_starts.*unfinished=True"):
        collector(HindsightReplayBuffer, counters(1)).learn(1).replay_buffer.sample(1)
    model = collector(HindsightReplayBuffer, counters(1), unfinished=True).learn(1)
    model.learn(1, reset_num_timesteps=False)
    assert {row[:2] for row in transitions(model)} == {(1, 2), (2, 3)}


def test_bad_arguments_are_named():
    for options, message in [
        ({"goal_selection_strategy": "best"}, "goal_selection_strategy must be one of"),
        ({"n_sampled_goal": -1}, "n_sampled_goal must be"),
        ({"n_sampled_goal": np.nan}, "n_sampled_goal must be"),
        ({"n_steps": 3}, "n_steps needs gamma"),
    ]:
        with pytest.raises(ValueError, match=message):
            collector(HindsightReplayBuffer, **options)
    with pytest.raises(ValueError, match="'achieved_goal' and 'desired_goal'"):
        sb3.DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=HindsightReplayBuffer)
    with pytest.raises(ValueError, match="optimize_memory_usage"):
        model_of(HindsightReplayBuffer, counters(), train={"optimize_memory_usage": True})


def test_with_endless_sampled_goals_everything_is_relabeled():
    model = collector(HindsightReplayBuffer, n_sampled_goal=np.inf).learn(45)
    assert (model.replay_buffer.sample(500).observations["desired_goal"] > 0).all()


def test_a_later_ratio_and_strategy_are_followed_also_after_loading():
    models = both()
    for model in models:
        model.replay_buffer.sample(5)
        model.replay_buffer.her_ratio = 0.3
        model.replay_buffer.goal_selection_strategy = sb3.her.GoalSelectionStrategy.FINAL
    loaded = pickle.loads(pickle.dumps(models[0].replay_buffer))
    loaded.set_env(models[0].env)
    assert_same_draws(*models)
    models[0].replay_buffer = loaded
    assert_same_draws(*models)
    loaded.her_ratio = 2
    with pytest.raises(ValueError, match="her_ratio must be"):
        loaded.sample(5)


@pytest.mark.parametrize("name", ["_sample_goals", "_get_virtual_samples", "_get_real_samples"])
def test_an_override_that_would_never_be_called_is_refused(name):
    with pytest.raises(TypeError, match=f"Mine overrides {name}"):
        collector(type("Mine", (HindsightReplayBuffer,), {name: lambda *_: None}))
    buffer = collector(type("Mine", (HindsightReplayBuffer,), {})).learn(45).replay_buffer
    assert len(buffer.sample(5).rewards) == 5
    setattr(buffer, name, lambda *_: None)
    with pytest.raises(TypeError, match=f"overrides {name}"):
        buffer.sample(5)


def test_one_reward_for_a_whole_batch_is_refused():
    model = collector(HindsightReplayBuffer).learn(45)
    model.env.envs[0].compute_reward = lambda achieved, goal, infos: np.linalg.norm(achieved - goal)
    with pytest.raises(ValueError, match=r"compute_reward returned shape \(\) for a batch of 5"):
        model.replay_buffer.sample(5)


@pytest.mark.parametrize(
    ("jumps", "warns"),
    [({}, False), ({2: 9}, False), ({2: 9, 12: 9}, False), ({2: 1e-3}, True), ({2: 9, 7: 9}, True)],
    ids=str,
)
def test_a_jump_that_does_not_look_like_a_reset_gets_a_warning(jumps, warns):
    def obs(x):
        return {"observation": np.zeros(1, int), "achieved_goal": [[x]], "desired_goal": [[0]]}

    buffer = collector(HindsightReplayBuffer, counters(1)).replay_buffer
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", UserWarning)
        for t in range(15):
            buffer.add(obs(t + jumps.get(t, 0)), obs(t + 1), np.zeros(2), [0], [t % 5 == 4], [{}])
    assert ["obs['achieved_goal'] is not the last next_obs" in str(w.message) for w in said] == [
        True
    ] * warns


def test_another_number_of_environments_is_named_and_the_steps_can_still_be_drawn(tmp_path):
    collector(HindsightReplayBuffer, counters(1)).learn(45).save_replay_buffer(tmp_path / "buffer")
    model = collector(HindsightReplayBuffer, counters(4))
    model.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    with pytest.raises(ValueError, match="made for n_envs=1, but got a step of 4 environments"):
        model.learn(4)
    assert len(model.replay_buffer.sample(5).rewards) == 5


def test_a_dropped_buffer_frees_its_memory_and_its_thread():
    before = set(threading.enumerate())
    model = collector(HindsightReplayBuffer).learn(45)
    inner, threads = weakref.ref(model.replay_buffer.buffer), set(threading.enumerate()) - before
    del model
    gc.collect()
    assert inner() is None
    assert threads
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()


@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        ("DQN", {"discrete_obs_space": True}, {"n_steps": 2, "gamma": 0.99}),
        ("DQN", {"image_obs_space": True, "channel_first": False}, {}),
        ("SAC", {"continuous": True}, {"pack": {"achieved_goal": Bits(4)}}),
        ("DQN", {"image_obs_space": True}, {"pack": "auto"}),
        ("TD3", {"continuous": True}, {"goal_selection_strategy": "final"}),
    ],
)
def test_algorithms_train_save_and_load_reproducibly(tmp_path, algorithm, env, options):
    def run():
        envs = vec_env.DummyVecEnv([lambda: BitFlippingEnv(4, **env)] * 2)
        train = {"learning_starts": 20, "batch_size": 8}
        model = model_of(HindsightReplayBuffer, envs, algorithm=algorithm, train=train, **options)
        before = weights(model)
        assert not torch.equal(before, weights(model.learn(60)))
        return model

    def weights(model):
        return torch.cat([x.detach().flatten() for x in model.policy.parameters()])

    model = run()
    assert torch.equal(weights(model), weights(run()))
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = type(model).load(tmp_path / "model", env=model.env, device="cpu")
    loaded.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    loaded.learn(20, reset_num_timesteps=False)
    assert loaded.replay_buffer.size() == loaded.num_timesteps // 2 >= 40
    assert not torch.equal(weights(model), weights(loaded))


def test_the_code_in_the_manual_learns_to_flip_bits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = manual.run(*manual.blocks("docs/sb3.md", "py")[2:])
    assert names["success"] >= 0.9

    # The page's settings for a JAX learner, on the same VecEnv.
    env, rng = names["env"], np.random.default_rng(0)
    with EpisodeBuffer(1000, autoreset="same_step", relabel=names["hindsight"]) as buffer:
        obs = env.reset()
        for action in rng.integers(12, size=(30, 4)):
            after, reward, done, infos = env.step(action)
            last = [info.get("terminal_observation") for info in infos]
            final = {
                key: np.stack([last[i][key] if done[i] else x[i] for i in range(4)])[None]
                for key, x in after.items()
            }
            row = {key: x[None] for key, x in obs.items()}, action[None], reward[None], done[None]
            buffer.add(Segment(*row, final_obs=final))
            obs = after
    batch = buffer.sample(256, to="numpy")
    reached = (batch.next_obs["achieved_goal"] == batch.obs["desired_goal"]).all(-1)
    assert 0 < reached.sum() < 256
    assert np.array_equal(batch.reward, reached - 1.0)


def test_a_missing_sb3_says_what_to_install():
    code = """
import sys
sys.modules["torch"] = None
try:
    import stitcher.sb3
except ImportError as error:
    print(error)
"""
    assert 'pip install ".[sb3]"' in run_python(code)
