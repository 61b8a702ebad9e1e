"""`stitcher.sb3.ReplayBuffer` beside SB3's own buffers: one seed must give the same bits."""

import copy
import pickle
import pickletools
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import manual
from helpers import run_python
from stitcher import NotReady

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True, scope="module")
def _imports():
    """Here and not at the top, so that collecting the quick tests does not import PyTorch."""
    global gym, spaces, sb3, torch, buffers, vec_env, make_vec_env, ReplayBuffer
    torch, sb3 = pytest.importorskip("torch"), pytest.importorskip("stable_baselines3")
    import gymnasium as gym
    from gymnasium import spaces
    from stable_baselines3.common import buffers, vec_env
    from stable_baselines3.common.env_util import make_vec_env

    from stitcher.sb3 import ReplayBuffer

    torch.set_num_threads(1)


def pair(size, space, actions=None, lanes=1, **options):
    """Our buffer, and the one that SB3 would choose."""
    kind = buffers.DictReplayBuffer if isinstance(space, spaces.Dict) else buffers.ReplayBuffer
    kind = buffers.NStepReplayBuffer if "n_steps" in options else kind
    arguments = size, space, actions or spaces.Discrete(3), "cpu", lanes
    return ReplayBuffer(*arguments, **options), kind(*arguments, **options)


def bits(value):
    if isinstance(value, dict):
        return [(key, bits(x)) for key, x in value.items()]
    if isinstance(value, tuple):
        return type(value), [bits(x) for x in value]
    if value is None:
        return None
    array = np.asarray(value.numpy() if torch.is_tensor(value) else value)
    return array.dtype, array.shape, array.tobytes()


def batch_of(buffer, size=64, env=None):
    np.random.seed(size)
    return buffer.sample(size, env)


def assert_same(ours, theirs, env=None):
    """The same batch from one seed, and the same in every row that is held."""
    same = [bits(batch_of(ours, env=env)) == bits(batch_of(theirs, env=env))]
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        same.append(bits(getattr(ours, name)) == bits(getattr(theirs, name)))
    assert same == [True] * 7
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)


def add(both, obs, next_obs, rng, done=None):
    lanes = both[0].n_envs
    action = np.array([both[0].action_space.sample() for _ in range(lanes)])
    done = rng.random(lanes) < 0.1 if done is None else done
    infos = [{"TimeLimit.truncated": rng.random() < (0.5 if x else 0.02)} for x in done]
    reward = rng.normal(size=lanes)
    for buffer in both:
        buffer.add(*copy.deepcopy((obs, next_obs)), action, reward, done, infos)


def stream(rng, frame, dtype, lanes, phases):
    """Steps of random bits. Each phase has its own stacks, and its own chance to break them."""

    def noise(shape):
        shape = (lanes, *shape)
        return np.frombuffer(rng.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape)

    def broken(x, chance):
        x = x.copy()
        for lane in np.flatnonzero(rng.random(lanes) < chance):
            one_bit = x[lane].copy()
            one_bit.view(np.uint8).flat[rng.integers(one_bit.nbytes)] ^= 128
            x[lane] = [one_bit, noise(frame)[0], np.zeros(frame, dtype)][rng.integers(3)]
        return x

    obs = noise(frame)
    for steps, axis, frames, chance in phases:
        for _ in range(steps):
            obs, next_obs = broken(obs, chance), obs
            if frames:  # Otherwise nothing moves.
                parts = [*np.split(obs, frames, axis + 1)[1:]]
                parts.append(np.split(noise(frame), frames, axis + 1)[0])
                next_obs = np.concatenate(parts, axis + 1)
            next_obs = broken(next_obs, chance)
            yield obs, next_obs
            obs = next_obs


phases = st.tuples(
    st.integers(1, 120),
    st.integers(0, 1),
    st.sampled_from([0, 1, 2, 4, 12]),
    st.sampled_from([0, 0.02, 0.3, 1]),
)


@settings(max_examples=150, deadline=None)
@given(
    phases=st.lists(phases, min_size=1, max_size=4),
    dtype=st.sampled_from(["uint8", "float16", "float32", "int64"]),
    lanes=st.integers(1, 3),
    size=st.sampled_from([1, 2, 7, 50, 300]),
    segment=st.sampled_from([1, 2, 5, 32]),
    options=st.sampled_from(
        [{}, {"handle_timeout_termination": False}, {"n_steps": 3, "gamma": 0.9}]
    ),
    seed=st.integers(0, 2**32 - 1),
)
def test_any_stream_is_drawn_as_from_sb3_s_buffer(
    phases, dtype, lanes, size, segment, options, seed
):
    rng, space = np.random.default_rng(seed), spaces.Box(0, 1, (12, 24), dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stitcher.sb3._history._SEGMENT_STEPS", segment)
        both = list(pair(size * lanes, space, lanes=lanes, **options))
        for obs, next_obs in stream(rng, space.shape, space.dtype, lanes, phases):
            add(both, obs, next_obs, rng)
            if rng.random() < 0.05:
                both[0] = pickle.loads(pickle.dumps(both[0]))
            if rng.random() < 0.2:
                assert_same(*both)
    assert_same(*both)


def every_space():
    return {
        "discrete": spaces.Discrete(5, start=-2),
        "multi_discrete": spaces.MultiDiscrete([3] * 20),
        "binary": spaces.MultiBinary([9, 9]),
        "vector": spaces.Box(-1, 1, (3,)),
        "doubles": spaces.Box(-1, 1, (17,), np.float64),
        "flags": spaces.Box(0, 1, (70,), bool),
        "image": spaces.Box(0, 255, (3, 12, 12), np.uint8),
    }


@pytest.mark.parametrize("name", ["discrete", "multi_discrete", "binary", "flags", "image", "dict"])
@pytest.mark.parametrize("lanes", [1, 3])
def test_every_kind_of_observation_and_action(name, lanes):
    def observe():
        rows = {key: [x.sample() for _ in range(lanes)] for key, x in kinds.items()}
        rows = {key: np.array(x) for key, x in rows.items()}
        return rows.get(name, rows)

    kinds, rng = every_space(), np.random.default_rng(0)
    space = kinds.get(name) or spaces.Dict(kinds)
    grid = spaces.Box(-1, 1, (2, 3), np.float64)
    for actions in (kinds["discrete"], kinds["multi_discrete"], spaces.MultiBinary(4), grid):
        both, obs = pair(20 * lanes, space, actions, lanes), observe()
        for _ in range(50):
            add(both, obs, obs := observe(), rng)
        assert_same(*both)


def test_n_step_returns_of_dict_observations_are_those_of_each_key():
    """SB3 has no such buffer, so its plain n-step buffer gets one of the keys."""
    box, rng, options = every_space()["doubles"], np.random.default_rng(0), {"n_steps": 4}
    ours = ReplayBuffer(40, spaces.Dict(x=box), spaces.Discrete(3), "cpu", 2, gamma=0.9, **options)
    theirs = pair(40, box, lanes=2, gamma=0.9, **options)[1]
    states = rng.random((51, 2, 17))
    for t in range(50):
        rest = np.zeros(2, int), rng.random(2), rng.random(2) < 0.2, [{}, {}]
        ours.add({"x": states[t]}, {"x": states[t + 1]}, *rest)
        theirs.add(states[t], states[t + 1], *rest)
    a, b = batch_of(ours), batch_of(theirs)
    assert bits((a.observations["x"], a.actions, a.next_observations["x"], *a[3:])) == bits((*b,))
    assert len(a.discounts.unique()) == 4


def bytes_a_step(buffer):
    """Beyond those that it takes when empty."""
    empty = copy.copy(buffer)
    empty.reset()
    return (buffer.nbytes - empty.nbytes) / buffer.size() / buffer.n_envs


def noisy(shape):
    """An environment whose frames do not compress, so that bytes count the frames stored."""

    class Noisy(gym.Env):
        observation_space = spaces.Box(0, 255, shape, np.uint8)
        action_space = spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return self.step(0)[0], {}

        def step(self, action):
            frame, end = self.np_random.integers(0, 256, shape, np.uint8), self.np_random.random()
            return frame, end, end < 0.02, end > 0.98, {}

    return Noisy()


def stacked(kind):
    def envs(shape, wrap=lambda env: env):
        return vec_env.DummyVecEnv([lambda: wrap(noisy(shape))] * 2)

    def in_a_dict(env):
        space = spaces.Dict(pixels=env.observation_space)
        return gym.wrappers.TransformObservation(env, lambda x: {"pixels": x}, space)

    def by_gymnasium(padding):
        return lambda env: gym.wrappers.FrameStackObservation(env, 4, padding_type=padding)

    return {
        "transposed": lambda: vec_env.VecFrameStack(envs((36, 36, 1)), 4),
        "colour": lambda: vec_env.VecFrameStack(envs((24, 18, 3)), 4),
        "first": lambda: vec_env.VecFrameStack(envs((1, 36, 36)), 4, "first"),
        "last": lambda: vec_env.VecFrameStack(envs((6, 6, 18, 2)), 4),
        "vector": lambda: vec_env.VecFrameStack(envs((1296,)), 4),
        "dict": lambda: vec_env.VecFrameStack(envs((36, 36, 1), in_a_dict), 4),
        "reset padding": lambda: envs((36, 36), by_gymnasium("reset")),
        "zero padding": lambda: envs((24, 18, 3), by_gymnasium("zero")),
    }[kind]()


def collector(kind, env, size, **options):
    """A model that only collects."""
    from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor

    if is_dict := isinstance(env.observation_space, spaces.Dict):
        options["policy_kwargs"] = {"features_extractor_class": CombinedExtractor}
    else:
        options["policy_kwargs"] = {"features_extractor_class": FlattenExtractor, "net_arch": []}
    options |= {"buffer_size": size, "learning_starts": 10**9, "seed": 0, "device": "cpu"}
    policy = "MultiInputPolicy" if is_dict else "MlpPolicy"
    return sb3.DQN(policy, env, replay_buffer_class=kind, **options)


@pytest.mark.parametrize(
    "kind",
    ["transposed", "colour", "first", "last", "vector", "dict", "reset padding", "zero padding"],
)
def test_each_frame_of_a_stack_is_stored_once_and_old_ones_go(kind):
    models = [collector(x, stacked(kind), 4000).learn(9000) for x in (ReplayBuffer, None)]
    ours, theirs = (model.replay_buffer for model in models)
    assert_same(ours, theirs)
    assert bytes_a_step(ours) < 1.4 * 1296  # SB3 takes 8 frames a step.


@pytest.mark.parametrize("before", [0, 1, 2], ids=["still", "no stack", "another stack"])
def test_stacks_are_found_though_the_first_steps_do_not_show_them(before):
    space, rng = spaces.Box(0, 255, (4, 500), np.uint8), np.random.default_rng(0)
    both = pair(3000, space)
    for step in stream(rng, (4, 500), space.dtype, 1, [(600, 1, before, 0), (4500, 0, 4, 0)]):
        add(both, *step, rng)
    assert_same(*both)
    assert bytes_a_step(both[0]) < 1.3 * 500


@pytest.mark.parametrize("game", ["Breakout", "MsPacman"])
def test_atari_with_its_lives_as_episodes_is_exact_in_under_500_bytes_a_step(game):
    gym.register_envs(pytest.importorskip("ale_py"))
    pytest.importorskip("cv2")
    from stable_baselines3.common.env_util import make_atari_env

    def filled(kind):
        env = vec_env.VecFrameStack(make_atari_env(f"{game}NoFrameskip-v4", 2, seed=0), 4)
        return collector(kind, env, 2000).learn(2400).replay_buffer

    ours = filled(ReplayBuffer)
    assert_same(ours, filled(None))
    assert ours.dones.sum() > 5
    assert bytes_a_step(ours) < 500


def weights(model):
    return bits(torch.cat([x.detach().flatten() for x in model.policy.parameters()]))


def history_env(name, normalize=False):
    env = vec_env.VecFrameStack(make_vec_env(name, 2, env_kwargs={"max_episode_steps": 15}), 8)
    return vec_env.VecNormalize(env, clip_reward=0.5) if normalize else env


SMALL = {"buffer_size": 60, "learning_starts": 20, "batch_size": 8, "seed": 0}


@pytest.mark.parametrize(
    ("algorithm", "name", "normalize", "n_steps"),
    [
        ("DQN", "CartPole-v1", False, 1),
        ("DQN", "CartPole-v1", True, 3),
        ("SAC", "Pendulum-v1", True, 1),
        ("TD3", "Pendulum-v1", False, 9),
        ("DDPG", "Pendulum-v1", False, 1),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is ignored.*`NStepReplayBuffer`")  # SB3 says so on loading.
def test_a_seeded_run_ends_with_the_weights_that_sb3_s_buffer_gives(
    tmp_path, algorithm, name, normalize, n_steps
):
    """Through a second `learn`, and through saving and loading both the model and the buffer."""

    def run(**options):
        options |= SMALL | {"policy_kwargs": {"net_arch": [8]}, "device": "cpu"}
        model = getattr(sb3, algorithm)("MlpPolicy", history_env(name, normalize), **options)
        before = weights(model)
        model.learn(100).learn(50).save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "buffer")
        model = type(model).load(tmp_path / "model", env=model.env, device="cpu")
        model.load_replay_buffer(tmp_path / "buffer")
        assert weights(model.learn(40, reset_num_timesteps=False)) != before
        return model

    returns = {"n_steps": n_steps, "gamma": 0.99} if n_steps > 1 else {}
    ours = run(replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=returns)
    theirs = run(n_steps=n_steps)
    assert type(ours.replay_buffer) is ReplayBuffer
    assert weights(ours) == weights(theirs)
    assert_same(ours.replay_buffer, theirs.replay_buffer, ours.get_vec_normalize_env())


def test_dict_observations_are_normalized_and_trained_on_as_in_sb3():
    from stable_baselines3.common.envs import SimpleMultiObsEnv

    def run(kind):
        np.random.seed(0)  # The environment draws its pictures when it is made.
        env = vec_env.VecTransposeImage(make_vec_env(SimpleMultiObsEnv, 2))
        env = vec_env.VecNormalize(env, norm_obs_keys=["vec"])
        model = sb3.DQN("MultiInputPolicy", env, replay_buffer_class=kind, device="cpu", **SMALL)
        return weights(model.learn(100))

    assert run(ReplayBuffer) == run(None)


@pytest.mark.usefixtures("lenient_jax")
@pytest.mark.parametrize(
    ("algorithm", "name", "n_steps"), [("SAC", "Pendulum-v1", 3), ("DQN", "CartPole-v1", 1)]
)
def test_sbx_ends_with_the_weights_that_sb3_s_buffer_gives(tmp_path, algorithm, name, n_steps):
    import jax

    def run(**options):
        model = getattr(sbx, algorithm)("MlpPolicy", history_env(name), **SMALL, **options)
        model.learn(80).save_replay_buffer(tmp_path / "buffer")
        model.load_replay_buffer(tmp_path / "buffer")
        state = model.learn(20).policy.qf_state
        assert state.step > 0
        return [bits(x) for x in jax.tree.leaves(state.params)]

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        sbx = pytest.importorskip("sbx")
        returns = {"n_steps": n_steps, "gamma": 0.99}
        ours = run(replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=returns)
        assert ours == run(n_steps=n_steps)
        with pytest.raises(ValueError, match="The model has n_steps=5"):
            run(replay_buffer_class=ReplayBuffer, n_steps=5)


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_the_model_s_n_steps_is_refused_unless_the_buffer_has_it_too():
    def model(**returns):
        options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": returns}
        return sb3.DQN("MlpPolicy", "CartPole-v1", n_steps=3, gamma=0.9, **options)

    for returns in ({}, {"n_steps": 2, "gamma": 0.9}):
        with pytest.raises(ValueError, match=r'kwargs=\{"n_steps": 3, "gamma": 0\.9\}'):
            model(**returns)
    with pytest.raises(ValueError, match="n_steps needs gamma"):
        model(n_steps=3)
    assert model(n_steps=3, gamma=0.9).replay_buffer.n_steps == 3


def test_optimize_memory_usage_keeps_final_observations_and_timeouts():
    ours, theirs = (
        collector(kind, history_env("CartPole-v1"), 60, optimize_memory_usage=bool(kind)).learn(100)
        for kind in (ReplayBuffer, None)
    )
    assert_same(ours.replay_buffer, theirs.replay_buffer)
    with pytest.warns(UserWarning, match="will be truncated"):
        ours.learn(8)
    assert ours.replay_buffer.dones[theirs.replay_buffer.pos - 1].all()


def small_pair(steps=25):
    space, rng = spaces.Box(0, 1, (4, 6), np.float32), np.random.default_rng(0)
    both = pair(20, space, lanes=2)
    for step in stream(rng, space.shape, space.dtype, 2, [(steps, 0, 4, 0.1)]):
        add(both, *step, rng)
    return both


def test_extend_takes_another_buffer_s_rows_and_reset_empties():
    source, both = small_pair()[0], small_pair(13)
    infos = [[{"TimeLimit.truncated": x} for x in row] for row in source.timeouts]
    rows = source.observations, source.next_observations, source.actions, source.rewards
    for buffer in both:
        buffer.reset()
        assert buffer.size() == 0
    with pytest.raises(NotReady, match="empty"):
        both[0].sample(1)
    for buffer in both:
        buffer.extend(*rows, source.dones, infos)
    assert_same(*both)
    assert_same(both[0], copy.deepcopy(both[0]))


def test_observations_are_indexed_as_arrays_are_and_cannot_be_written():
    ours, theirs = small_pair()
    s, mask = np.s_, theirs.rewards > 0
    for index in [
        3, -1, s[2:7:2], s[:0], s[1, 0], s[[1, 4], [0, 1], :], s[:, 1], s[...], s[..., 2], mask,
        mask[:, 0], s[mask, 1], s[None], s[1, None, 0], s[1, 1, 2, 3], s[:, [0, 1], :, 0],
        s[[2, 2], ..., 1:3], theirs.observations > 0,
    ]:  # fmt: skip
        assert bits(ours.observations[index]) == bits(theirs.observations[index])
    assert np.array_equal(ours.observations == 0, theirs.observations == 0)
    with pytest.raises(IndexError):
        ours.observations[10]
    with pytest.raises(TypeError, match="add or extend"):
        ours.observations[0] = 1
    with pytest.raises(TypeError, match="add or extend"):
        ours.next_observations = theirs.next_observations
    with pytest.raises(ValueError, match="read-only"):
        ours.observations[0][0] = 1


def test_a_batch_and_the_arrays_that_were_added_may_be_overwritten():
    both, obs = small_pair(), np.ones((2, 4, 6), np.float32)
    for buffer in both:
        buffer.add(obs, obs, np.zeros(2), np.zeros(2), np.zeros(2), [{}, {}])
    obs[:] = 2
    for tensor in batch_of(both[0])[:5]:
        tensor.fill_(7)
    assert_same(*both)


def test_a_bad_step_is_named_and_changes_nothing():
    ours, theirs = small_pair()
    obs, two = np.zeros((2, 4, 6)), np.zeros(2)
    good = {"obs": obs, "next_obs": obs, "action": two, "reward": two, "done": two, "infos": [{}]}
    for bad, message in [
        ({"next_obs": np.zeros((2, 6, 4))}, r"next_obs has the shape \(2, 6, 4\).*\(2, 4, 6\)"),
        ({"action": np.zeros(3)}, "action has the shape"),
        ({"reward": np.zeros(4)}, "reward has the shape"),
        ({"done": [True]}, "made for n_envs=2"),
        ({"infos": [{}] * 3}, "infos has 3 dicts"),
    ]:
        with pytest.raises(ValueError, match=message):
            ours.add(**good | bad)
    ours.pos = 0
    with pytest.raises(ValueError, match="Set it back to 5"):
        ours.add(**good)
    ours.pos = 5
    assert_same(ours, theirs)
    with pytest.raises(ValueError, match="obs has no key 'x'"):
        pair(4, spaces.Dict(x=theirs.observation_space), lanes=2)[0].add(**good)


def test_a_saved_buffer_names_no_private_class():
    words = [x for _, x, _ in pickletools.genops(pickle.dumps(small_pair()[0]))]
    assert [x for x in words if isinstance(x, str) and "stitcher" in x] == ["stitcher.sb3"]


def test_it_runs_without_importing_jax():
    code = """
import sys, stitcher
from stable_baselines3 import DQN
DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=stitcher.sb3.ReplayBuffer).learn(120)
print("jax" in sys.modules)
"""
    assert run_python(code) == "False\n"


def test_the_manual_s_atari_example_runs(tmp_path, monkeypatch):
    pytest.importorskip("ale_py")
    pytest.importorskip("cv2")
    monkeypatch.chdir(tmp_path)
    first, saving = manual.blocks("docs/sb3.md", "py")[:2]
    buffer = manual.run(first, saving)["model"].replay_buffer
    assert (type(buffer), buffer.size()) == (ReplayBuffer, 1000)
    assert buffer.nbytes < 30e6
