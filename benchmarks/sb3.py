"""`stitcher.sb3.ReplayBuffer` beside SB3's own: memory and speed, with DQN on Atari."""

import argparse
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import psutil

import stitcher
from benchmarks.figures import Figure, latencies

if TYPE_CHECKING:
    from benchmarks.common import Workload

MILLION, BATCH, TRAIN_FREQ = 10**6, 32, 4


class Sizes(NamedTuple):
    """The steps that are played, those that our buffer is filled to, and those of a timed round."""

    games: tuple[str, ...]
    played: int
    filled: int
    timed: int
    rounds: int


FULL = Sizes(("Breakout", "MsPacman", "Enduro", "YarsRevenge"), 10_000, MILLION, 300, 5)
QUICK = Sizes(("Breakout",), 400, 2000, 20, 1)


def atari_dqn(game: str, kind: type | None, size: int, learning_starts: int) -> Any:
    """DQN on stacks of four gray frames, with SB3's own wrappers."""
    import ale_py
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = VecFrameStack(make_atari_env(f"{game}NoFrameskip-v4", seed=0), 4)
    options = {"buffer_size": size, "learning_starts": learning_starts, "seed": 0}
    options |= {"batch_size": BATCH, "train_freq": TRAIN_FREQ}
    return DQN("CnnPolicy", env, replay_buffer_class=kind, **options)


def resident() -> int:
    return psutil.Process().memory_info().rss


def one_torch_thread() -> None:
    """PyTorch's threads spin while they wait, which would take a core from the buffer."""
    import torch

    torch.set_num_threads(1)


def fill(game: str, sizes: Sizes) -> dict[str, float]:
    """The bytes a step that the process grows by, with each buffer.

    A uniform policy fills SB3's buffer. Ours gets those steps lap after lap, which gains it
    nothing: it compresses no more than 32 steps together.
    """
    one_torch_thread()
    model = atari_dqn(game, None, sizes.played, MILLION)
    theirs, start = model.replay_buffer, resident()
    model.learn(sizes.played)
    results = {"their bytes": (resident() - start) / sizes.played}

    def add(buffer: Any, step: int) -> None:
        at = step % sizes.played
        states = theirs.observations[at], theirs.next_observations[at]
        infos = [{"TimeLimit.truncated": theirs.timeouts[at, 0]}]
        buffer.add(*states, theirs.actions[at], theirs.rewards[at], theirs.dones[at], infos)

    start = resident()
    ours = stitcher.sb3.ReplayBuffer(sizes.filled, theirs.observation_space, theirs.action_space)
    for step in range(sizes.filled + sizes.filled // 10):  # Until it has evicted too.
        add(ours, step)
        if step % 1000 == 0:
            ours.sample(BATCH)
    results |= {"our bytes": (resident() - start) / sizes.filled}
    places = np.random.default_rng(0).integers(sizes.filled, size=1000)
    for name in ("observations", "next_observations"):
        if not np.array_equal(
            getattr(ours, name)[places], getattr(theirs, name)[places % sizes.played]
        ):
            raise RuntimeError(f"The two buffers have other {name} in {game}.")
    return results


def memory(sizes: Sizes) -> Iterator[Figure]:
    for game in sizes.games:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found = pool.submit(fill, game, sizes).result()
        name = f"{game}: resident, SB3's buffer at {sizes.played:,} steps"
        yield Figure(name, found["their bytes"], "B/step")
        name = f"{game}: resident, ours at {sizes.filled:,} steps"
        yield Figure(name, found["our bytes"], "B/step")


def speed(name: str, make: Callable[..., Any], steps: int, sizes: Sizes) -> Iterator[Figure]:
    """Two models that differ in their buffer alone take turns to learn."""
    kinds = {"SB3's": None, "our": stitcher.sb3.ReplayBuffer}
    warm_up = sizes.played // 2
    models = {label: make(kind, sizes.played, warm_up) for label, kind in kinds.items()}
    cases = {
        label: partial(x.learn(warm_up).learn, steps, reset_num_timesteps=False)
        for label, x in models.items()
    }
    times = latencies(cases, sizes.rounds, 1)
    for label in kinds:
        yield Figure(f"{name}, with {label} buffer", steps / times[label], "steps/s")
    yield Figure(f"{name}: our speed over SB3's", times["SB3's"] / times["our"], "x")


def on_vectors(algorithm: str, env: str, kind: type | None, size: int, learning_starts: int) -> Any:
    """With stacks of eight observations, which are large enough to be compressed."""
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    envs = VecFrameStack(make_vec_env(env), 8)
    options = {"buffer_size": size, "learning_starts": learning_starts, "seed": 0}
    model = getattr(stable_baselines3, algorithm)
    return model("MlpPolicy", envs, replay_buffer_class=kind, **options)


def figures(sizes: Sizes) -> Iterator[Figure]:
    yield from memory(sizes)
    one_torch_thread()
    yield from speed("DQN on MsPacman", partial(atari_dqn, "MsPacman"), sizes.timed, sizes)
    sac, dqn = partial(on_vectors, "SAC", "Pendulum-v1"), partial(on_vectors, "DQN", "CartPole-v1")
    yield from speed("SAC on Pendulum", sac, sizes.timed // 4, sizes)
    yield from speed("DQN on CartPole", dqn, sizes.timed * 4, sizes)


def beside_sb3(work: "Workload") -> Iterator[Figure]:
    return figures(FULL if work.rounds > 1 else QUICK)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sb3", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few steps of one game")
    parser.add_argument("--games", nargs="+", help="the memory alone, in games such as Seaquest")
    args = parser.parse_args()
    sizes = QUICK if args.quick else FULL
    for figure in memory(sizes._replace(games=args.games)) if args.games else figures(sizes):
        print(figure, flush=True)


if __name__ == "__main__":
    main()
