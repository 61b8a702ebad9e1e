"""Records real frames once, for the benchmarks to replay.

    python -m benchmarks.recording

Every lane is its own world, so no two lanes share frames. The recording is a plain Zarr group,
written without `stitcher`.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import zarr
from tqdm import tqdm

import stitcher
from benchmarks.environments import atari

ENV, PIXELS, ATARI = "Craftax-Symbolic-v1", "Craftax-Pixels-v1", "ALE/MsPacman-84x84"
# The lanes and the steps of each recording.
SIZES = {
    ENV: (1024, 512),
    "Craftax-Classic-Symbolic-v1": (256, 512),
    PIXELS: (16, 512),
    ATARI: (32, 2048),
}
CACHE = Path(".cache")
SEGMENT = 8


def moving_policy(key: jax.Array, lanes: int, actions: int) -> jax.Array:
    """Moves on 70% of steps. A uniform policy mostly stands still, which flatters compression."""
    coin, move, other = jax.random.split(key, 3)
    return jnp.where(
        jax.random.uniform(coin, (lanes,)) < 0.7,
        jax.random.randint(move, (lanes,), 1, 5),
        jax.random.randint(other, (lanes,), 0, actions),
    )


def make_recorder(env_name: str, lanes: int, steps: int) -> Callable[[jax.Array], dict[str, Any]]:
    """A function from a key to `[steps, lanes]` of play. A lane restarts in its own world."""
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name(env_name, auto_reset=False)
    params = env.default_params

    @jax.jit
    def record(key: jax.Array) -> dict[str, Any]:
        world_key, play_key = jax.random.split(key)
        fresh = jax.vmap(env.reset, (0, None))(jax.random.split(world_key, lanes), params)

        def step(carry: Any, key: jax.Array) -> tuple[Any, dict[str, Any]]:
            obs, state = carry
            policy_key, env_key = jax.random.split(key)
            action = moving_policy(policy_key, lanes, env.num_actions)
            *after, reward, done, _ = jax.vmap(env.step, (0, 0, 0, None))(
                jax.random.split(env_key, lanes), state, action, params
            )
            row = {"obs": obs, "position": state.player_position, "action": action}
            row |= {"reward": reward, "done": done}
            row |= {"final_obs": after[0], "final_position": after[1].player_position}
            pick = jax.vmap(jnp.where)
            return jax.tree.map(lambda a, b: pick(done, a, b), fresh, tuple(after)), row

        return jax.lax.scan(step, fresh, jax.random.split(play_key, steps))[1]

    return record


def make_atari_recorder(lanes: int, steps: int) -> Callable[[jax.Array], dict[str, Any]]:
    """All lanes at once. The game gives no position, so that is zeros."""
    zeros = dict.fromkeys(("position", "final_position"), np.zeros((steps, lanes, 2), np.int32))
    return lambda key: atari("ms_pacman", lanes, steps) | zeros


def recording(env_name: str, lanes: int, steps: int) -> zarr.Group:
    """The recording of this size, which is made on the first call."""
    path = CACHE / f"{env_name.replace('/', '-')}-{lanes}x{steps}.zarr"
    if not path.exists():
        partial = path.with_suffix(".partial")
        group = zarr.open_group(partial, mode="w")
        width = min(lanes, 32 if "Symbolic" in env_name else 8)  # More would thrash the caches.
        if env_name == ATARI:
            width, record = lanes, make_atari_recorder(lanes, steps)
        else:
            record = make_recorder(env_name, width, steps)
        for lane in tqdm(range(0, lanes, width), f"Recording {env_name}"):
            rows = jax.device_get(record(jax.random.key(lane)))
            for name in ("final_obs", "final_position"):
                x = rows[name]
                rows[name] = np.where(rows["done"].reshape(steps, width, *[1] * (x.ndim - 2)), x, 0)
            for name, x in rows.items():
                shape, chunks = (steps, lanes, *x.shape[2:]), (SEGMENT, *x.shape[1:])
                array = group.require_array(name, shape=shape, chunks=chunks, dtype=x.dtype)
                array[:, lane : lane + width] = x[:, : lanes - lane]
        partial.rename(path)
    return zarr.open_group(path, mode="r")


def segments(group: zarr.Group, steps: int | None = None) -> Iterator[stitcher.Segment]:
    """The first `steps` steps of a recording, as raw NumPy segments with final observations."""
    arrays = dict(group.arrays())
    for start in range(0, steps or arrays["done"].shape[0], SEGMENT):
        rows = {name: np.asarray(x[start : start + SEGMENT]) for name, x in arrays.items()}
        yield stitcher.Segment(
            obs={"symbolic": rows["obs"], "position": rows["position"]},
            action=rows["action"],
            reward=rows["reward"],
            terminated=rows["done"],
            final_obs={"symbolic": rows["final_obs"], "position": rows["final_position"]},
        )


if __name__ == "__main__":
    for name, size in SIZES.items():
        recording(name, *size)
