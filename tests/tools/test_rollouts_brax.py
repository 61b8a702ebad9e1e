"""Brax and MuJoCo Playground: what is stored is what the bare environment gives, step by step."""

import copy
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import manual
import stitcher
from stitcher.rollouts import BraxEnv, Collector, OptimisticResetVecEnvWrapper

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),  # Warp compiles its kernels on first use.
    pytest.mark.usefixtures("lenient_jax"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:(brax|jaxopt|mujoco|warp)"),
    pytest.mark.filterwarnings("ignore:Brax System, piplines and environments are not actively"),
]

LANES, STEPS, LIMIT = 4, 48, 4
KEY = functools.partial(jax.random.key, 0)


@pytest.fixture
def envs():
    return pytest.importorskip("brax.envs")


@pytest.fixture
def playground():
    """Load only its DeepMind Control suite. The other two clone a repository of robots."""
    return pytest.importorskip("mujoco_playground")


def with_origin(env):
    """`env`, with the key of each episode's reset in `info`, so that a test can run it again."""
    from brax.envs import Wrapper

    class WithOrigin(Wrapper):
        def reset(self, rng):
            state = self.env.reset(rng)
            return state.replace(info={**state.info, "origin": jax.random.key_data(rng)})

    return WithOrigin(env)


@pytest.fixture
def pendulum(envs, monkeypatch):
    """The name of Brax's inverted pendulum, which falls within a few random actions."""
    make = functools.partial(envs.get_environment, "inverted_pendulum")
    monkeypatch.setitem(envs._envs, "pendulum", lambda: with_origin(make()))
    return "pendulum"


def explore(env):
    return lambda params, obs, state, key: jax.random.uniform(
        key, (LANES, env.action_size), minval=-1
    )


def collected(env, extras_fn=lambda step: step.info["origin"], **options):
    with stitcher.EpisodeBuffer(10_000, autoreset="same_step") as buffer:
        collector = Collector(
            buffer, env, explore(env), lanes=LANES, key=KEY(), extras_fn=extras_fn, **options
        )
        for _ in range(STEPS // 8):
            collector.collect()
    return buffer


def from_the_vector_wrapper(env):
    env = OptimisticResetVecEnvWrapper(env, LANES, reset_ratio=2)

    def step(carry, key):
        obs, state = carry
        action = explore(env)(None, obs, None, key)
        after, state, reward, _, info = env.step(key, state, action)
        ending = info["terminated"], info["truncated"], info["final_observation"]
        return (after, state), stitcher.Segment(obs, action, reward, *ending, extras=info["origin"])

    with stitcher.EpisodeBuffer(10_000, autoreset="same_step") as buffer:
        buffer.add(jax.lax.scan(step, env.reset(KEY()), jax.random.split(KEY(), STEPS))[1])
    return buffer


def check_episodes(buffer, bare, limit, repeat=1):
    """Runs each episode again in `bare`, alone. Gives the set of `(length, terminated)`."""
    reset, step = jax.jit(bare.reset), jax.jit(bare.step)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-3)
    assert len(buffer.episodes) >= LANES * (STEPS // -(-limit // repeat))
    for episode in buffer.episodes:
        state = reset(jax.random.wrap_key_data(episode.extras[0]))
        for t in itertools.count():
            jax.tree.map(lambda x, y, t=t: close(x[t], y), episode.obs, state.obs)
            reward = 0
            for _ in range(repeat):
                state = step(state, episode.action[t])
                reward += state.reward
            close(episode.reward[t], reward)
            if state.done or (t + 1) * repeat >= limit:
                break
        assert episode.length == t + 1
        assert (episode.terminated, episode.truncated) == (bool(state.done), not state.done)
        jax.tree.map(close, episode.final_obs, state.obs)
    return {(episode.length, episode.terminated) for episode in buffer.episodes}


WAYS = {
    "create": lambda envs, name: envs.create(name, LIMIT),
    "batched": lambda envs, name: envs.create(name, LIMIT, batch_size=7),
    "no reset": lambda envs, name: envs.create(name, LIMIT, auto_reset=False),
    "wrap": lambda envs, name: envs.training.wrap(envs.get_environment(name), LIMIT),
    "bare": lambda envs, name: BraxEnv(envs.get_environment(name), LIMIT),
    "another limit": lambda envs, name: BraxEnv(envs.create(name), episode_length=LIMIT),
    "under a wrapper": lambda envs, name: envs.Wrapper(envs.create(name, LIMIT, auto_reset=False)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_collector_stores_the_bare_environment_s_episodes(envs, pendulum, way):
    buffer = collected(WAYS[way](envs, pendulum))
    endings = check_episodes(buffer, envs.get_environment(pendulum), LIMIT)
    # A fall before the limit, a fall on its very step, and a timeout.
    assert endings >= {(LIMIT - 1, True), (LIMIT, True), (LIMIT, False)}
    # Brax's own auto-reset would start all of a lane's episodes in one state.
    assert len({x.obs[0].tobytes() for x in buffer.episodes}) == len(buffer.episodes)


@pytest.mark.parametrize("run", [functools.partial(collected, resets=3), from_the_vector_wrapper])
def test_optimistic_resets_and_repeated_actions(envs, pendulum, run):
    buffer = run(envs.create(pendulum, episode_length=3, action_repeat=2, batch_size=LANES))
    endings = check_episodes(buffer, envs.get_environment(pendulum), 3, repeat=2)
    assert endings >= {(2, True), (2, False)}


def test_observations_may_be_dicts(envs):
    bare = with_origin(envs.get_environment("fast", obs_mode="dict_pixels_state"))
    buffer = collected(envs.training.wrap(bare, episode_length=5))
    assert check_episodes(buffer, bare, 5) == {(5, False)}
    assert buffer.sample(8).next_obs["pixels/view_0"].shape == (8, 4, 4, 3)


def test_the_environment_that_was_passed_still_batches_and_resets(envs):
    env = envs.create("fast", episode_length=2, batch_size=3)
    assert copy.copy(BraxEnv(env, episode_length=9)).episode_length == 9
    state = env.reset(KEY())
    for _ in range(2):
        state = env.step(state, jnp.ones((3, 1)))
    assert state.done.tolist() == [1, 1, 1]
    assert not state.obs.any()


def randomized(envs):
    def with_gravities(system):
        axes = jax.tree.map(lambda _: None, system).replace(gravity=0)
        return system.replace(gravity=system.gravity * jnp.arange(1, LANES + 1)[:, None]), axes

    bare = envs.get_environment("inverted_pendulum")
    return envs.training.wrap(bare, LIMIT, randomization_fn=with_gravities)


@pytest.mark.parametrize("run", [collected, from_the_vector_wrapper])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda envs: envs.get_environment("fast"), r"no time limit.*BraxEnv\(env, episode_length"),
        (lambda envs: envs.create("fast", episode_length=None), "no time limit"),
        (lambda envs: envs.Wrapper(envs.create("fast")), "Wrapper is or wraps.*Put your wrappers"),
        (lambda envs: envs.training.EvalWrapper(envs.create("fast")), "EvalWrapper is or wraps"),
        (lambda envs: envs.Wrapper(envs.create("fast", 5, 1, False, 4)), "batches or resets"),
        (lambda envs: envs.training.wrap(envs.create("fast")), "two EpisodeWrappers"),
        (lambda envs: BraxEnv(envs.Wrapper(envs.create("fast", 5, 1, False)), 9), "in one place"),
        (lambda envs: BraxEnv(envs.create("fast"), episode_length=0), "episode_length must be"),
        (lambda envs: BraxEnv(envs.create("fast"), action_repeat=0), "action_repeat must be"),
        (randomized, "randomization_fn.*loop of your own"),
    ],
)
def test_what_would_be_stored_wrongly_is_refused(envs, run, make, message):
    with pytest.raises(ValueError, match=message):
        run(make(envs))


def test_other_things_are_not_taken_for_brax(envs):
    for other in ("ant", BraxEnv(envs.create("fast"))):
        with pytest.raises(TypeError, match=r"Make one with brax\.envs\.create"):
            BraxEnv(other)


@pytest.mark.parametrize("impl", ["jax", "warp"])
def test_playground_s_config_gives_the_limit_and_the_repeat(playground, impl):
    config = {"impl": impl, "episode_length": 10, "action_repeat": 2}
    bare = playground.dm_control_suite.load("CartpoleBalance", config_overrides=config)
    buffer = collected(with_origin(bare))
    assert check_episodes(buffer, with_origin(bare), 10, repeat=2) == {(5, False)}

    buffer = collected(bare, extras_fn=lambda step: step.info["reward/upright"])
    assert {x.length for x in buffer.episodes} == {5}
    batch = buffer.sample(64)
    np.testing.assert_allclose(batch.extras, (batch.next_obs[:, 1] + 1) / 2, rtol=1e-5)


@pytest.mark.parametrize("run", [functools.partial(collected, resets=3), from_the_vector_wrapper])
def test_playground_s_training_wrappers_over_contacts_that_all_lanes_share(playground, run):
    config = {"impl": "warp", "naconmax": 200}
    bare = with_origin(playground.dm_control_suite.load("HopperHop", config_overrides=config))
    buffer = run(playground.wrapper.wrap_for_brax_training(bare, 12, 2, full_reset=True))
    assert check_episodes(buffer, bare, 12, repeat=2) == {(6, False)}
    assert any(x.obs[1:][:, -2:].any() for x in buffer.episodes)  # The foot's touch sensors.


def test_playground_s_randomization_is_refused(playground):
    bare = playground.dm_control_suite.load("CartpoleBalance", config_overrides={"impl": "jax"})
    env = playground.wrapper.wrap_for_brax_training(bare, randomization_fn=lambda x: (x, None))
    with pytest.raises(ValueError, match="randomization_fn"):
        collected(env)


def test_the_manual_s_brax_code_runs(envs):
    code = [x for x in manual.blocks("docs/rollouts.md", "py") if "brax" in x]
    names = manual.run(manual.OVERVIEW, "from stitcher.rollouts import Collector", *code)
    assert names["batch"].has_next.all()
    assert names["batch"].terminated.any()

    env = randomized(envs)
    state = jax.jit(env.reset)(jax.random.split(jax.random.PRNGKey(0), LANES))  # Brax needs these.
    actions = jax.random.uniform(KEY(), (STEPS, LANES, 1), minval=-1)
    with stitcher.EpisodeBuffer(10_000, autoreset="same_step") as buffer:
        buffer.add(jax.lax.scan(functools.partial(names["brax_step"], env), state, actions)[1])
    assert {x.length for x in buffer.episodes if x.truncated} == {LIMIT}
    assert {x.length for x in buffer.episodes if x.terminated} >= {LIMIT - 1, LIMIT}
