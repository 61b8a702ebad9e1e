"""Relabelers compare and hash by value."""

import dataclasses
import pickle
from functools import partial

import numpy as np
import pytest

from helpers import equal, reward_if_equal
from stitcher import GoalSet, Hindsight, geometric


def scaled(achieved, goal, extras, scale):
    return (achieved == goal).astype(np.float32) * scale


@dataclasses.dataclass
class Unhashable:
    scale: float = 1.0

    def __call__(self, achieved, goal, extras):
        return scaled(achieved, goal, extras, self.scale)


class WithBonus(Hindsight):
    def __init__(self, bonus):
        super().__init__(equal)
        self.bonus = bonus


UNHASHABLE, TWIN, SCALES = Unhashable(), Unhashable(), np.ones(2)
MAKERS = [
    lambda: Hindsight(equal),
    lambda: Hindsight(reward_if_equal),
    lambda: Hindsight(equal, done_fn=equal),
    lambda: Hindsight(equal, k=5),
    lambda: Hindsight(equal, jit=False),
    lambda: Hindsight(equal, strategy={"future": 0.5, "random": 0.5}),
    lambda: Hindsight(equal, strategy={"random": 0.5, "future": 0.5}),
    lambda: Hindsight(equal, strategy=geometric(0.9)),
    lambda: Hindsight(equal, strategy=geometric(0.8)),
    lambda: Hindsight(equal, strategy=geometric(0.9, clip=True)),
    lambda: Hindsight(equal, strategy={geometric(0.9): 0.5, geometric(0.9): 0.5}),
    *(lambda x=x: Hindsight(partial(scaled, scale=x)) for x in (1, 1.0, True, 0.0, -0.0, SCALES)),
    lambda: Hindsight(UNHASHABLE),
    lambda: Hindsight(TWIN),
    lambda: Hindsight(UNHASHABLE.__call__),
    lambda: WithBonus(1),
    lambda: WithBonus(2),
    lambda: GoalSet("mask"),
    lambda: GoalSet("mask", rewards=[-1, 0]),
    lambda: GoalSet("mask", rewards=(-0.0, 1.0)),
]


def test_relabelers_are_equal_only_if_made_alike():
    first, second = ([make() for make in MAKERS] for _ in range(2))
    assert np.array_equal([[a == b for a in first] for b in second], np.eye(len(MAKERS)))
    assert list(map(hash, first)) == list(map(hash, second))
    assert GoalSet("mask", rewards=[0, 1]) == GoalSet("mask")


@pytest.mark.parametrize(
    "relabel", [GoalSet("mask"), Hindsight(equal, strategy={geometric(0.9): 0.5, "final": 0.5})]
)
def test_a_pickled_relabeler_equals_its_original(relabel):
    assert {pickle.loads(pickle.dumps(relabel))} == {relabel}
