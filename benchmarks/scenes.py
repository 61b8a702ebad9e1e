"""Craftax's pixels stored as scenes and re-rendered, beside the same pixels stored as they are.

    python -m benchmarks.scenes

That only makes the recordings. `python -m benchmarks --only scenes` measures.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import zarr
from tqdm import tqdm

import stitcher
from benchmarks.common import Workload, new_buffer
from benchmarks.figures import Figure, latencies
from benchmarks.recording import CACHE, PIXELS, SEGMENT, moving_policy

CLASSIC_PIXELS = "Craftax-Classic-Pixels-v1"
SIZES = {CLASSIC_PIXELS: (32, 1024), PIXELS: (16, 1024)}  # The lanes and the steps.
QUICK_SIZES = {CLASSIC_PIXELS: (8, 256)}
RENDER = {CLASSIC_PIXELS: stitcher.craftax.render_classic, PIXELS: stitcher.craftax.render}
KEYS = ("pixels", "scene", "achievements", "position")
BATCH = 256


def play(env_name: str, lanes: int, steps: int) -> Iterator[dict[str, Any]]:
    """Arrays of `[SEGMENT, lanes]` under the moving policy. A lane restarts in its own world."""
    env = stitcher.craftax.Env(
        env_name, scene=True, observe=lambda state: {"position": state.player_position}
    )
    pick = jax.vmap(jnp.where)

    @jax.jit
    def rollout(fresh: Any, carry: Any, key: jax.Array) -> tuple[Any, dict[str, Any]]:
        def step(carry: Any, key: jax.Array) -> tuple[Any, dict[str, Any]]:
            obs, state = carry
            policy_key, env_key = jax.random.split(key)
            action = moving_policy(policy_key, lanes, env.num_actions)
            *after, reward, terminated, truncated, _ = jax.vmap(env.step)(
                jax.random.split(env_key, lanes), state, action
            )
            done = terminated | truncated
            row = obs | {"action": action, "reward": reward, "done": done}
            row |= {f"final_{k}": pick(done, x, jnp.zeros_like(x)) for k, x in after[0].items()}
            row |= {"night": state.light_level < 0.5}
            return jax.tree.map(lambda a, b: pick(done, a, b), fresh, tuple(after)), row

        return jax.lax.scan(step, carry, jax.random.split(key, SEGMENT))

    world_key, play_key = jax.random.split(jax.random.key(0))
    fresh = jax.jit(jax.vmap(env.reset))(jax.random.split(world_key, lanes))
    # A weak type in the first carry would compile the step twice.
    carry = fresh = jax.tree.map(
        lambda x: x.astype(x.dtype) if jax.typeof(x).weak_type else x, fresh
    )
    for key in jax.random.split(play_key, steps // SEGMENT):
        carry, rows = rollout(fresh, carry, key)
        yield jax.device_get(rows)


def recording(env_name: str, lanes: int, steps: int) -> zarr.Group:
    """The recording of this size, with pixels and scenes, which is made on the first call."""
    path = CACHE / f"{env_name}-scenes-{lanes}x{steps}-jax-{jax.__version__}.zarr"
    if not path.exists():
        partial = path.with_suffix(".partial")
        group = zarr.open_group(partial, mode="w")
        stream = tqdm(play(env_name, lanes, steps), f"Recording {env_name}", steps // SEGMENT)
        for i, rows in enumerate(stream):
            for name, x in rows.items():
                shape = (steps, *x.shape[1:])
                array = group.require_array(name, shape=shape, chunks=x.shape, dtype=x.dtype)
                array[i * SEGMENT : (i + 1) * SEGMENT] = x
        partial.rename(path)
    return zarr.open_group(path, mode="r")


def segments(group: zarr.Group) -> Iterator[stitcher.Segment]:
    """A recording as NumPy segments, with final observations."""
    arrays = dict(group.arrays())
    for start in tqdm(range(0, arrays["done"].shape[0], SEGMENT), "Filling", leave=False):
        rows = {name: np.asarray(x[start : start + SEGMENT]) for name, x in arrays.items()}
        yield stitcher.Segment(
            obs={key: rows[key] for key in KEYS},
            action=rows["action"],
            reward=rows["reward"],
            terminated=rows["done"],
            final_obs={key: rows[f"final_{key}"] for key in KEYS},
        )


def without_scenes(segment: stitcher.Segment) -> stitcher.Segment:
    kept = [key for key in KEYS if key != "scene"]
    obs, final = ({key: x[key] for key in kept} for x in (segment.obs, segment.final_obs))
    return dataclasses.replace(segment, obs=obs, final_obs=final)


def differences(ours: stitcher.EpisodeBuffer, theirs: stitcher.EpisodeBuffer) -> Iterator[float]:
    """The largest difference in each frame of the finished episodes, final ones included."""
    pairs = zip(ours.episodes, theirs.episodes, strict=True)
    for pair in tqdm(pairs, "Comparing", len(ours.episodes), leave=False):
        a, b = (np.r_[x.obs["pixels"][:], [x.final_obs["pixels"]]] for x in pair)
        yield from abs(a - b).max(axis=(1, 2, 3)).tolist()


def compare(env_name: str, lanes: int, steps: int, rounds: int) -> Iterator[Figure]:
    """Both buffers also hold achievements, positions, actions, rewards and hindsight goals."""
    group, game = recording(env_name, lanes, steps), env_name.removesuffix("-v1")
    # They end up full. In a buffer that is nearly empty, the shards' indexes would dominate.
    options = {"packed": False, "capacity": lanes * steps}
    with (
        new_buffer(**options, derive={"pixels": RENDER[env_name]}) as drawn,
        new_buffer(**options) as plain,
    ):
        for segment in segments(group):
            drawn.add(segment, copy=False)
            plain.add(without_scenes(segment), copy=False)

    raw = plain.stats().raw_bytes  # For both: a scene is no part of what the user asked to keep.
    for kind, buffer in (("re-rendered", drawn), ("stored pixels", plain)):
        stats = buffer.stats()
        yield Figure(f"{game}: raw / stored bytes, {kind}", raw / stats.stored_bytes, "x")
        yield Figure(f"{game}: stored bytes a step, {kind}", stats.stored_bytes / stats.steps, "B")

    errors = np.fromiter(differences(drawn, plain), float)
    yield Figure(f"{game}: frames compared", len(errors), "frames")
    yield Figure(f"{game}: of those, bit for bit", 100 * np.mean(errors == 0), "%")
    yield Figure(f"{game}: largest difference", errors.max() * 1e6, "ppm")
    yield Figure(f"{game}: steps at night", 100 * np.mean(group["night"][:]), "%")

    cases = {
        "re-rendered": lambda: drawn.sample(BATCH),
        "stored pixels": lambda: plain.sample(BATCH),
    }
    times = latencies(cases, rounds, 5)
    for kind in ("re-rendered", "stored pixels"):
        yield Figure(f"{game}: a batch of {BATCH}, {kind}", 1e3 * times[kind], "ms")
    ratio = times["re-rendered"] / times["stored pixels"]
    yield Figure(f"{game}: a batch, re-rendered / stored pixels", ratio, "x")


def re_rendered(work: Workload) -> Iterator[Figure]:
    """A batch draws two frames for each row: `obs` and `next_obs`."""
    for env_name, size in (SIZES if PIXELS in work.sizes else QUICK_SIZES).items():
        yield from compare(env_name, *size, work.rounds)


if __name__ == "__main__":
    for name, size in SIZES.items():
        recording(name, *size)
