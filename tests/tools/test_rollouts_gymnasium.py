"""`GymnasiumCollector`, against single environments stepped in a plain loop."""

import functools

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import stitcher
from helpers import assert_same_bits, draw
from stitcher.rollouts import Act, Collector, GymnasiumCollector

KEY, LANES = jax.random.key(0), 3
each_mode = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)


class Line(gym.Env):
    """A goal environment: walk to a point on a line. Every step costs more than the last."""

    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Dict(
        {
            name: gym.spaces.Box(-99, 99, (1,), np.float32)
            for name in ("observation", "achieved_goal", "desired_goal")
        }
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.position, self.goal = 0, 0, self.np_random.choice([-2, -1, 1, 2])
        return self.observe(), {}

    def step(self, action):
        self.time, self.position = self.time + 1, self.position + 2 * action - 1
        obs, info = self.observe(), {"costs": {"effort": self.time / 8}}
        reward = self.compute_reward(obs["achieved_goal"], obs["desired_goal"], info)
        return obs, reward, bool(self.position == self.goal), self.time == 4, info

    def compute_reward(self, achieved, goal, info):
        return (achieved == goal).all(-1) - info["costs"]["effort"]

    def observe(self):
        values = {"observation": self.time, "achieved_goal": self.position}
        return {k: np.float32([v]) for k, v in (values | {"desired_goal": self.goal}).items()}


class InPlace(Line):
    """Writes two of its three keys into the same arrays at every step and reset."""

    def __init__(self):
        self.arrays = {key: np.zeros(1, np.float32) for key in ("observation", "achieved_goal")}

    def observe(self):
        obs = super().observe()
        for key, x in self.arrays.items():
            x[:] = obs[key]
        return obs | self.arrays


MAKERS = {
    "CartPole": functools.partial(gym.make, "CartPole-v1", max_episode_steps=14),
    "Blackjack": functools.partial(gym.make, "Blackjack-v1", max_episode_steps=2),  # Tuples.
    "Line": Line,
    "InPlace": InPlace,
}


def new_buffer(mode, **options):
    autoreset = "next_step" if mode is AutoresetMode.NEXT_STEP else "same_step"
    return stitcher.EpisodeBuffer(10_000, autoreset=autoreset, **options)


def chance(rng, obs, state, key):
    return rng.integers(2, size=len(jax.tree.leaves(obs)[0]))


def run(buffer, env, policy=chance, **options):
    collector, rng = GymnasiumCollector(buffer, env, policy, key=KEY, **options), generator()
    segments = [collector.collect(rng) for _ in range(10)]
    buffer.wait()
    return segments


def generator():
    return np.random.default_rng(0)


def check_against_plain_loop(buffer, make, seeds):
    singles = [make() for _ in seeds]
    for episode in buffer.episodes:
        env = singles[episode.lane]
        obs, _ = env.reset(seed=None if episode.start else seeds[episode.lane])
        for t, action in enumerate(episode.action[:]):
            np.testing.assert_equal(jax.tree.map(lambda x, t=t: x[t], episode.obs), obs)
            obs, reward, terminated, truncated, _ = env.step(action)
            assert episode.reward[t] == reward
            assert (terminated or truncated) == (t == episode.length - 1)
        assert episode.terminated == terminated
        np.testing.assert_equal(episode.final_obs, obs)
    assert {episode.terminated for episode in buffer.episodes} == {False, True}


@each_mode
@pytest.mark.parametrize("name", MAKERS)
def test_episodes_equal_a_plain_loop(name, mode):
    # With copy=False, the environment overwrites its observations.
    env = SyncVectorEnv([MAKERS[name]] * LANES, copy=False, autoreset_mode=mode)
    run(buffer := new_buffer(mode), env)
    check_against_plain_loop(buffer, MAKERS[name], env.np_random_seed)


@pytest.mark.slow
@each_mode
def test_environments_in_other_processes(mode):
    env = AsyncVectorEnv([MAKERS["CartPole"]] * LANES, context="spawn", autoreset_mode=mode)
    try:
        run(buffer := new_buffer(mode), env)
        check_against_plain_loop(buffer, MAKERS["CartPole"], env.np_random_seed)
    finally:
        env.close()


def test_a_natively_vectorized_environment_with_a_jitted_policy():
    def policy(params, obs, state, key):
        return Act(jax.random.randint(key, (LANES,), 0, 2), state=state + 1, extras=state)

    env, buffer = gym.make_vec("CartPole-v1", LANES), new_buffer(AutoresetMode.NEXT_STEP)
    first = np.zeros(LANES, np.int32)
    collector = GymnasiumCollector(
        buffer, env, jax.jit(policy), key=KEY, steps=64, policy_state=first
    )
    collector.collect()
    buffer.wait()
    batch = draw(buffer)
    np.testing.assert_allclose(
        batch.next_obs[:, 0], batch.obs[:, 0] + 0.02 * batch.obs[:, 1], atol=1e-6
    )
    assert np.array_equal(batch.extras, batch.index[:, 2])


@each_mode
@pytest.mark.parametrize("lanes", [1, LANES])
def test_a_goal_environment_is_relabeled_with_its_own_reward_and_info(mode, lanes):
    relabel = stitcher.Hindsight(
        Line().compute_reward, achieved="achieved_goal", desired="desired_goal", jit=False
    )
    buffer = new_buffer(mode, relabel=relabel)
    env = SyncVectorEnv([Line] * lanes, autoreset_mode=mode)
    run(buffer, env, extras_fn=lambda step: {"costs": {"effort": step.info["costs"]["effort"]}})
    batch = draw(buffer)
    hit = batch.next_obs["achieved_goal"] == batch.obs["desired_goal"]
    assert np.array_equal(batch.reward, (hit - batch.next_obs["observation"] / 8)[:, 0])
    assert (batch.relabeled & batch.terminated).any()


@each_mode
def test_a_recurrent_policy_that_works_in_place_starts_each_episode_afresh(mode):
    def policy(rng, obs, state, key):
        state += 1
        return Act(chance(rng, obs, state, key), state=state, extras=state)

    buffer, env = new_buffer(mode), SyncVectorEnv([Line] * LANES, autoreset_mode=mode)
    run(buffer, env, policy, policy_state=100 * np.arange(LANES), record_state=True)
    windows = draw(buffer, window=stitcher.Window(2, start="segment", across=False))
    assert np.array_equal(windows.state, 100 * windows.index[:, 1] + windows.index[:, 2])
    batch = draw(buffer)
    assert np.array_equal(batch.extras, 100 * batch.index[:, 1] + batch.index[:, 2] + 1)


def test_the_same_key_gives_the_same_run():
    mode = AutoresetMode.NEXT_STEP
    assert_same_bits(*(run(new_buffer(mode), SyncVectorEnv([Line] * LANES)) for _ in range(2)))


@each_mode
def test_a_failed_segment_is_not_stitched_over(mode):
    calls = iter(range(1000))

    def policy(*arguments):
        if next(calls) == 10:
            raise KeyboardInterrupt
        return chance(*arguments)

    buffer, env = new_buffer(mode), SyncVectorEnv([Line] * LANES, autoreset_mode=mode)
    collector, rng = GymnasiumCollector(buffer, env, policy, key=KEY), generator()
    collector.collect(rng)
    with pytest.raises(KeyboardInterrupt):
        collector.collect(rng)
    with pytest.raises(RuntimeError, match=r"Call reset\(\)"):
        collector.collect(rng)
    collector.reset(KEY)
    collector.collect(rng)
    buffer.wait()
    batch = draw(buffer)
    assert np.array_equal(batch.next_obs["observation"], batch.obs["observation"] + 1)


@each_mode
def test_a_buffer_with_the_other_autoreset_is_refused(mode):
    other = AutoresetMode.SAME_STEP if mode is AutoresetMode.NEXT_STEP else AutoresetMode.NEXT_STEP
    env = SyncVectorEnv([Line], autoreset_mode=mode)
    SyncVectorEnv([Line], autoreset_mode=other)  # This overwrites the first one's metadata.
    with pytest.raises(ValueError, match=f"the environment has AutoresetMode.{mode.name}"):
        GymnasiumCollector(new_buffer(other), env, chance, key=KEY)


def test_the_wrong_kind_of_environment_is_refused():
    with pytest.raises(TypeError, match=r"gymnasium\.make_vec"):
        GymnasiumCollector(None, Line(), chance, key=KEY)
    env = gym.make_vec("CartPole-v1", LANES)
    with pytest.raises(TypeError, match="use GymnasiumCollector"):
        Collector(None, env, chance, lanes=LANES, key=KEY)
    env.metadata = {}
    with pytest.raises(ValueError, match=r'metadata\["autoreset_mode"\] is None'):
        GymnasiumCollector(None, env, chance, key=KEY)


@pytest.mark.parametrize("steps", [1, 64])
def test_an_info_whose_keys_come_and_go_names_extras_fn(steps):
    wrappers = [gym.wrappers.RecordEpisodeStatistics]
    collector = GymnasiumCollector(
        stitcher.EpisodeBuffer(1000, autoreset="next_step"),
        gym.make_vec("CartPole-v1", 2, vectorization_mode="sync", wrappers=wrappers),
        lambda *_: np.zeros(2, int),
        key=KEY,
        steps=steps,
        extras_fn=lambda step: step.info,
    )
    with pytest.raises(ValueError, match=r"extras_fn must give the same keys.*episode'\] is new"):
        [collector.collect() for _ in range(64)]


def test_a_policy_whose_goal_changes_shape_is_named():
    widths = iter(range(1, 99))

    def policy(*_):
        return Act(np.zeros(2, int), goal=np.zeros((2, next(widths))))

    collector = GymnasiumCollector(None, gym.make_vec("CartPole-v1", 2), policy, key=KEY)
    with pytest.raises(ValueError, match=r"The policy .* goal went from the shape \(2, 1\) to"):
        collector.collect()


class Reshaped(gym.vector.VectorWrapper):
    """Gives `info["final_obs"]` in another form."""

    def __init__(self, make, reshape):
        super().__init__(SyncVectorEnv([make] * LANES, autoreset_mode=AutoresetMode.SAME_STEP))
        self.reshape = reshape

    def step(self, action):
        *result, info = self.env.step(action)
        if "final_obs" in info:
            info["final_obs"] = self.reshape(info["final_obs"])
        return *result, info


def as_batch(finals):
    """As Isaac Lab gives them. The lanes that go on hold nonsense."""
    other = jax.tree.map(lambda x: x * 0 + 77, next(x for x in finals if x is not None))
    return jax.tree.map(lambda *x: np.stack(x), *(other if x is None else x for x in finals))


@pytest.mark.parametrize("reshape", [as_batch, list])
@pytest.mark.parametrize("name", MAKERS)
def test_final_observations_may_be_a_batch_or_a_list(name, reshape):
    env = Reshaped(MAKERS[name], reshape)
    run(buffer := new_buffer(AutoresetMode.SAME_STEP), env)
    check_against_plain_loop(buffer, MAKERS[name], env.unwrapped.np_random_seed)
    assert all(isinstance(single, gym.Env) for single in env.unwrapped.envs)


@pytest.mark.parametrize(
    "reshape",
    [
        lambda finals: None,
        lambda finals: [None] * LANES,
        lambda finals: [x for x in finals if x is not None],
        lambda finals: {"policy": as_batch(finals)},
    ],
)
def test_final_observations_that_do_not_say_their_lane_are_refused(reshape):
    with pytest.raises(ValueError, match='info has no "final_obs" for it'):
        run(new_buffer(AutoresetMode.SAME_STEP), Reshaped(MAKERS["CartPole"], reshape))


@each_mode
@pytest.mark.parametrize("shares", ["the buffer", "the environment", "both"])
def test_a_second_collector_never_joins_two_episodes(mode, shares):
    buffer, env = new_buffer(mode), SyncVectorEnv([Line] * LANES, autoreset_mode=mode)
    first, rng = GymnasiumCollector(buffer, env, chance, key=KEY, steps=3), generator()
    for key in jax.random.split(KEY, 6):
        first.collect(rng)
        GymnasiumCollector(
            None if shares == "the environment" else buffer,
            SyncVectorEnv([Line] * LANES, autoreset_mode=mode) if shares == "the buffer" else env,
            chance,
            key=key,
            steps=2,
        ).collect(rng)
        if shares == "the buffer":
            first.reset(key)
    buffer.truncate()
    for episode in buffer.episodes:
        assert episode.obs["observation"][:, 0].tolist() == list(range(episode.length))
    batch = draw(buffer)
    steps = batch.next_obs["observation"] - batch.obs["observation"]
    assert (steps[batch.has_next] == 1).all()


def breakout(mode, lanes=2, **options):
    vector = pytest.importorskip("ale_py.vector_env")
    small = {"img_height": 42, "img_width": 42, "num_threads": 1}
    return vector.AtariVectorEnv("breakout", lanes, autoreset_mode=mode, **small | options)


def fire(params, obs, state, key):
    return np.ones(len(obs), int)


@pytest.mark.parametrize(
    ("mode", "option"),
    [
        (AutoresetMode.SAME_STEP, "life_loss_info"),
        (AutoresetMode.SAME_STEP, "episodic_life"),
        (AutoresetMode.NEXT_STEP, "episodic_life"),
    ],
)
def test_in_atari_a_lost_life_ends_with_the_frames_that_follow(mode, option):
    env, buffer = breakout(mode, **{option: True}), new_buffer(mode)
    run(buffer, env, fire, steps=16)
    assert len(buffer.episodes) >= 12  # More than the five lives of a game in each lane.
    for episode in buffer.episodes:
        stacks = np.concatenate([episode.obs[:], episode.final_obs[None]])
        assert np.array_equal(stacks[1:, :-1], stacks[:-1, 1:])
        assert episode.terminated


def test_atari_that_would_lose_steps_or_swap_lanes_is_refused():
    mode = AutoresetMode.NEXT_STEP
    with pytest.raises(ValueError, match=r'life_loss_info=True.*autoreset_mode="SameStep"'):
        run(new_buffer(mode), breakout(mode, life_loss_info=True), fire)
    with pytest.raises(ValueError, match="an asynchronous batch_size cannot be used"):
        run(new_buffer(mode), breakout(mode, 4, batch_size=2), fire)
