"""The parts of `stitcher.sb3` that need no PyTorch."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from stitcher._src.base.arrays import HostArray, PyTree
from stitcher._src.base.segment import Segment


class Rewards:
    """The environment's `compute_reward`, as a `reward_fn`.

    Where it matters, rows carry a `number` in their extras, from 1 on. It leads to their info, and
    tells them from the zeros that pad an n-step transition, which the environment never sees.

    The writer's thread refers to this, so it must not refer to the buffer, or neither is freed.

    Attributes:
        infos: With `copy_info_dict`, those of every environment, by time.
    """

    def __init__(self, env: Any, lanes: int) -> None:
        self.env, self.lanes = env, lanes
        self.infos: dict[int, list[dict[str, Any]]] = {}

    def __call__(self, achieved: HostArray, goal: HostArray, extras: PyTree) -> HostArray:
        if self.env is None:
            raise RuntimeError("The buffer needs an environment for its rewards. Call set_env.")
        real = np.ones(len(achieved), bool) if extras is None else extras["number"] > 0
        infos: Any = [{} for _ in range(real.sum())]
        if self.infos:
            places = (divmod(number - 1, self.lanes) for number in extras["number"][real].tolist())
            infos = np.array([copy.deepcopy(self.infos[time][lane]) for time, lane in places])
        arguments = achieved[real], goal[real], infos
        result = np.asarray(self.env.env_method("compute_reward", *arguments, indices=[0])[0])
        if result.size != len(infos):
            raise ValueError(
                f"compute_reward returned shape {result.shape} for a batch of {len(infos)} goals; "
                f"expected ({len(infos)},). It gets whole batches: reduce over the goal's axes "
                "only, as with axis=-1."
            )
        rewards = np.zeros(len(real), np.float32)
        rewards[real] = result.ravel()
        return rewards


def jumps(last: Segment, row: Segment) -> dict[str, float]:
    """The keys of `obs` in which a running episode is not where it was left, and by how much."""
    running, found = ~np.logical_or(last.terminated, np.asarray(last.truncated)), {}
    for key, x in row.obs.items():
        now, before = x[running], last.final_obs[key][running]
        if now.tobytes() != before.tobytes():
            with np.errstate(all="ignore"):
                found[key] = float(np.nan_to_num(np.abs(now.astype(float) - before)).max())
    return found


@contextlib.contextmanager
def on_the_host() -> Iterator[None]:
    """Keeps JAX off the GPU, whose memory is PyTorch's, and keeps 64-bit values whole."""
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(True):
        yield
