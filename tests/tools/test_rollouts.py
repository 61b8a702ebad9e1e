"""`Collector`, on an environment whose observations say where they come from, and on gymnax."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stitcher
from counter_env import KEY, LANES, Counter, chance
from helpers import assert_same_bits, draw
from stitcher.rollouts import Act, Collector


def new_buffer(**options):
    return stitcher.EpisodeBuffer(10_000, **{"autoreset": "same_step"} | options)


def new_collector(buffer, policy=chance, env=None, **options):
    defaults = {"lanes": LANES, "steps": 3, "key": KEY}
    return Collector(buffer, env or Counter(), policy, **defaults | options)


def run(collector, segments, params=None):
    collected = [jax.device_get(collector.collect(params)) for _ in range(segments)]
    return jax.tree.map(lambda *x: np.concatenate(x), *collected)


def check_whole(buffer):
    """Asserts that no episode mixes worlds or skips a step. Gives the episodes."""
    buffer.wait()
    for episode in buffer.episodes:
        assert len(set(episode.obs["world"][:])) == 1
        assert (np.diff(episode.obs["time"][:]) == 1).all()
    return buffer.episodes


class SelfResetting(Counter):
    name = "final_observation"

    def step(self, key, state, action):
        obs, state, reward, terminated, truncated, _ = super().step(key, state, action)
        after = jax.lax.cond(terminated | truncated, self.reset, lambda _: (obs, state), key)
        return *after, reward, terminated, truncated, {self.name: obs}


class OtherName(SelfResetting):
    name = "terminal_observation"


@pytest.mark.parametrize(
    ("env", "resets"),
    [(Counter, None), (Counter, 1), (Counter, 12), (SelfResetting, None), (OtherName, None)],
)
def test_episodes_are_whole_and_keep_their_final_observation(env, resets):
    buffer = new_buffer(pack={"mask": stitcher.packing.Bits(8)})
    segment = run(new_collector(buffer, env=env(), resets=resets), 10)
    assert sum(x.nbytes for x in jax.tree.leaves(segment.obs["mask"])) < 30 * LANES * 8
    episodes = check_whole(buffer)
    for episode in episodes:
        assert episode.obs["time"][0] == 0
        assert episode.final_obs["world"] == episode.obs["world"][0]
        assert episode.final_obs["time"] == episode.final_obs["mask"].sum() == episode.length
        assert episode.terminated == (episode.action[-1] == 1)
        assert episode.terminated or episode.length == 5
    assert {episode.terminated for episode in episodes} == {False, True}
    starts = [(e.start, e.obs["world"][0]) for e in episodes]
    if resets == 1:  # One new world for each segment, and for each lane at first.
        later = {((start - 1) // 3, world) for start, world in starts if start}
        assert len(later) == len(dict(later)) == len({world for _, world in later})
        starts = [start for start in starts if not start[0]]
    assert len({world for _, world in starts}) == len(starts) >= LANES


def test_a_recurrent_policy_starts_each_episode_from_its_first_state():
    def policy(params, obs, state, key):
        return Act(chance(params, obs, state, key), state={"h": state["h"] + 1}, extras=state["h"])

    first = 100 * jnp.arange(LANES)
    buffer = new_buffer()
    segment = run(new_collector(buffer, policy, policy_state={"h": first}, record_state=True), 6)
    assert np.array_equal(segment.extras, segment.obs["time"] + np.asarray(first)[None])
    buffer.wait()
    windows = draw(buffer, window=stitcher.Window(2, start="segment", across=False))
    assert np.array_equal(windows.state["h"], 100 * windows.index[:, 1] + windows.index[:, 2])


def test_a_goal_changes_on_success_without_a_reset():
    def holds(obs, goal):
        return obs["mask"][jnp.arange(LANES), goal]

    def policy(params, obs, goal, key):
        goal = jnp.where(holds(obs, goal), goal + 2, goal)
        return Act(jnp.zeros(LANES, jnp.int32), state=goal, goal=goal, extras=obs["time"])

    buffer = new_buffer()
    collector = new_collector(
        buffer,
        policy,
        policy_state=jnp.ones(LANES, jnp.int32),
        reward_fn=lambda step: holds(step.next_obs, step.goal),
        extras_fn=lambda step: step.info["cost"] - step.extras,
    )
    run(collector, 4)
    assert len(check_whole(buffer)) == 2 * LANES
    for episode in buffer.episodes:
        assert episode.goal[:].tolist() == [1, 1, 3, 3, 5]
        assert episode.reward[:].tolist() == [0, 1, 0, 1, 0]
        assert episode.extras[:].tolist() == [2, 3, 4, 5, 6]


def test_it_compiles_once_donates_its_carry_and_leaves_the_user_s_arrays():
    traces = []

    def policy(params, obs, state, key):
        traces.append(params)
        return Act(jnp.full(LANES, params), state=state + 1)

    first = jnp.full(LANES, 0.5)  # A weak type.
    collector = new_collector(None, policy, policy_state=first)
    inner, outer = collector._carry, collector.carry
    assert [run(collector, 2, action).action.mean() for action in (0, 1)] == [0, 1]
    collector.reset(KEY)
    collector.collect(0)
    collector.carry = outer
    collector.collect(0)
    assert len(traces) == 1
    assert inner.policy_state.is_deleted()
    assert first.tolist() == outer.policy_state.tolist()


def test_the_pure_rollout_equals_collect():
    collector = new_collector(None, resets=3)
    assert len(set(collector.carry.obs["world"].tolist())) == LANES
    _, scanned = jax.lax.scan(lambda c, _: collector.rollout(c), collector.carry, length=3)
    assert_same_bits(jax.tree.map(np.concatenate, jax.device_get(scanned)), run(collector, 3))


def test_a_checkpoint_and_a_carry_continue_the_run(tmp_path):
    with new_buffer(path=tmp_path) as buffer:
        collector = new_collector(buffer)
        run(collector, 1)
        token, carry = buffer.checkpoint(), collector.carry
        expected = run(collector, 3)
    endings = [(e.lane, e.start, e.length) for e in check_whole(buffer)]
    with new_buffer(path=tmp_path, resume=token) as buffer:
        collector = new_collector(buffer, key=jax.random.key(1))
        with pytest.raises(ValueError, match="The carry has the shapes"):
            collector.carry = carry._replace(obs=None)
        collector.carry = carry
        assert_same_bits(run(collector, 3), expected)
    assert [(e.lane, e.start, e.length) for e in check_whole(buffer)] == endings


def test_no_gap_is_stitched_over():
    buffer = new_buffer()
    first, second = new_collector(buffer), new_collector(buffer, key=jax.random.key(1))
    first.collect()
    carry = first.carry
    first.collect()
    first.carry = carry  # The buffer was not rolled back with it.
    first.collect()
    second.collect()
    with pytest.raises(RuntimeError, match="Another collector"):
        first.collect()
    first.reset(jax.random.key(2))
    first.collect()
    with pytest.raises(TypeError):
        first.collect("not an array")
    with pytest.raises(RuntimeError, match=r"last collect\(\) failed"):
        first.collect()
    first.reset(jax.random.key(3))
    run(first, 2)
    assert sum(episode.final_obs is None for episode in check_whole(buffer)) > LANES
    batch = draw(buffer)
    assert np.array_equal(batch.next_obs["world"], batch.obs["world"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    obs: float


def giving(reset=(0.0, 0.0), step=None):
    return SimpleNamespace(reset=lambda key: reset, step=lambda *_: step)


class FiveValues(Counter):
    def step(self, *arguments):
        return super().step(*arguments)[:5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lanes": 0}, "lanes must be"),
        ({"resets": 0}, "resets must be"),
        ({"env": "CartPole-v1"}, "env must have reset"),
        ({"env": FiveValues()}, "gave 5 values"),
        ({"env": giving(reset=State(0.0))}, r"reset must give the pair.*not one State"),
        ({"env": giving(reset=jnp.zeros(2))}, "reset must give the pair"),
        ({"env": giving(reset=(0, 0, {}))}, "reset must give the pair.*not 3 values"),
        ({"env": giving(step=State(0.0))}, "step gave one State"),
        ({"policy": None}, "policy must be a function"),
        ({"policy": lambda *_: 0}, r"action has shape \(\)"),
        ({"policy_state": {"h": np.zeros(7)}}, r"policy_state\['h'\] has shape \(7,\)"),
        ({"policy_state": np.zeros(LANES)}, "returned a state with the shapes None"),
        ({"record_state": True}, "needs policy_state"),
        ({"reward_fn": lambda step: 0.0}, "The reward has shape"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        new_collector(None, **options).collect()


def test_a_buffer_with_the_other_autoreset_is_refused():
    with pytest.raises(ValueError, match='Make the buffer with autoreset="same_step"'):
        new_collector(new_buffer(autoreset="next_step"))


@pytest.mark.slow  # Importing gymnax takes longer than most of this file.
@pytest.mark.usefixtures("lenient_jax")
def test_gymnax_episodes_equal_a_plain_loop():
    gymnax = pytest.importorskip("gymnax")
    env, params = gymnax.make("CartPole-v1")
    params = params.replace(max_steps_in_episode=10)

    class Keyed:
        reset = env.reset

        def step(self, key, *arguments):
            *result, info = env.step(key, *arguments)
            return *result, info | {"key": jax.random.key_data(key)}

    buffer = new_buffer()
    options = {"env": Keyed(), "env_params": params, "extras_fn": lambda step: step.info["key"]}
    collector = new_collector(buffer, **options)
    first = jax.device_get(collector.carry[:2])
    run(collector, 15)
    buffer.wait()
    lanes = [jax.tree.map(lambda x, lane=lane: x[lane], first) for lane in range(LANES)]
    for episode in buffer.episodes:
        obs, state = lanes[episode.lane]
        for t, (key, action) in enumerate(zip(episode.extras[:], episode.action[:], strict=True)):
            np.testing.assert_allclose(episode.obs[t], obs, atol=1e-5)
            key = jax.random.wrap_key_data(key)
            obs, state, reward, terminated, truncated, info = env.step(key, state, action, params)
            assert episode.reward[t] == reward
            assert (terminated | truncated) == (t == episode.length - 1)
        assert episode.terminated == terminated
        np.testing.assert_allclose(episode.final_obs, info["final_observation"], atol=1e-5)
        lanes[episode.lane] = obs, state
    assert {episode.terminated for episode in buffer.episodes} == {False, True}
    with pytest.raises(ValueError, match="resets itself"):
        new_collector(None, resets=LANES, **options).collect()


def test_a_collector_does_not_go_on_from_an_add_that_was_not_its_own():
    buffer = new_buffer()
    collector = new_collector(buffer)
    buffer.add(collector.collect())
    with pytest.raises(RuntimeError, match="an add of your own"):
        collector.collect()
    collector.reset(jax.random.key(1))
    collector.collect()
