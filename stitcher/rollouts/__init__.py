"""Collectors, which run a policy in an environment and add short segments to a buffer."""

from stitcher.rollouts._brax import BraxEnv
from stitcher.rollouts._device import Collector, Environment
from stitcher.rollouts._host import GymnasiumCollector
from stitcher.rollouts._rows import Act, Step
from stitcher.rollouts._vector import OptimisticResetVecEnvWrapper

__all__ = [
    "Act",
    "BraxEnv",
    "Collector",
    "Environment",
    "GymnasiumCollector",
    "OptimisticResetVecEnvWrapper",
    "Step",
]
