"""The rewards of `HindsightReplayBuffer`'s relabeled rows, which the environment computes."""

import copy
from typing import Any

import numpy as np

from stitcher._src.base.arrays import HostArray, PyTree


class Rewards:
    """The environment's `compute_reward`, as a `reward_fn`.

    With `copy_info_dict` or n-step returns, rows carry a `number` in their extras, counted from 1.
    It locates their info, and tells them from the zeros that pad an n-step transition, which the
    environment never sees.

    The writer's thread refers to this object, so it must not refer to the buffer, or neither is
    freed.

    Attributes:
        infos: With `copy_info_dict`, the infos of every environment, by time.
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
