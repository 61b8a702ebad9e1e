"""A summary of goals describes what `sample` gives, and leaves no trace in its source."""

import pickle
from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pytest

import stitcher
from helpers import assert_same_bits, counting, draw, filled, lane, with_masks
from stitcher.packing import Bits

NAMES = ["wood", "stone", "iron", "diamond"]
# Of 8 rows, one has wood and stone ahead, two have stone alone, and five have nothing.
MASKS = [set(), {0}, {0}, {0, 1}, {0, 1}], [set()] * 5
SET = stitcher.GoalSet("mask", k=64, fraction=0.5, rewards=(-1, 0))


def sparse(achieved, goal, extras):
    return (achieved == goal).astype(np.float32) - 1


def test_a_goal_set_with_a_known_answer(tmp_path):
    filled(with_masks(*MASKS, own=3), path=tmp_path, pack={"mask": Bits()}).close()
    summary = stitcher.goal_summary(stitcher.Sampler(tmp_path, relabel=SET), 20_000, names=NAMES)

    def near(expected):
        return pytest.approx(expected, abs=0.025)

    assert (summary.rows, summary.no_goal_ahead) == (20_000, near(5 / 8))
    assert summary.relabeled == near(3 / 16)
    assert list(summary.goals) == ["stone", "wood", "iron", "diamond"]
    assert summary.goals == {"stone": near(5 / 6), "wood": near(1 / 6), "iron": 0, "diamond": 0}
    new = summary.relabeled * summary.rows
    shares = {steps: rows / new for steps, rows in summary.steps_ahead.items()}
    assert shares == near({1: 1 / 2, 2: 1 / 3, 3: 1 / 6})
    assert summary.rewarded_relabeled == pytest.approx(shares[1])
    assert summary.rewarded == pytest.approx(shares[1] * summary.relabeled)  # A stored 7 is no 0.
    assert summary.places["ahead"] == 1


@pytest.mark.parametrize("jit", [True, False])
def test_hindsight_with_an_exact_answer(jit):
    relabel = stitcher.Hindsight(sparse, strategy="next", jit=jit)
    buffer = filled(lane([5, 5, 5], terminated=[2], final={2: 5}), relabel=relabel)
    places = {"ahead": 1, "behind": 0, "in another episode": 0, "never reached": 0}
    expected = stitcher.GoalSummary(64, 1, 0, 1, 1, 0, {"5": 1}, places, {1: 64})
    assert stitcher.goal_summary(buffer, 64) == expected
    assert pickle.loads(pickle.dumps(expected)).median_steps_ahead == 1


def by_hand(batch, are_ids):
    new, steps, places = batch.relabeled, Counter(), Counter()
    for (time, at, step), (goal_time, goal_at, goal_step) in zip(
        batch.index[new].tolist(), batch.goal_index[new].tolist(), strict=True
    ):
        if (at, time - step) != (goal_at, goal_time - goal_step):
            places["in another episode"] += 1
        elif are_ids and goal_step == step:
            places["never reached"] += 1
        else:
            places["ahead" if goal_step > step else "behind"] += 1
            steps[goal_step - step] += 1
    goals = Counter(map(str, batch.goal[new]))
    return {
        "relabeled": new.mean(),
        "rewarded": (batch.reward == 0).mean(),
        "rewarded_relabeled": (batch.reward[new] == 0).mean(),
        "mean_reward": batch.reward.mean(),
        "goals": {name: n / new.sum() for name, n in goals.items()},
        "places": {name: n / new.sum() for name, n in places.items()},
        "steps_ahead": steps,
    }


@pytest.mark.filterwarnings("ignore:.*final_obs")
@pytest.mark.parametrize("kind", ["set", "mixed", "unfinished"])
def test_it_agrees_with_a_loop_over_sample(kind, monkeypatch):
    monkeypatch.setattr("stitcher._src.api.goal_summary._BATCH_ROWS", 512)
    if kind == "mixed":
        segment = lane(np.arange(12) % 7, terminated=[4, 11], goal=np.zeros(12, np.int32))
        relabel = stitcher.Hindsight(sparse, strategy={"episode": 0.6, "random": 0.4})
    else:
        segment, relabel = with_masks(*MASKS, MASKS[0], own=3), replace(SET, unreached=0.3)
    if kind == "unfinished":
        segment = jax.tree.map(lambda x: x[:-1], segment)
    buffer = filled(segment, relabel=relabel, seed=3, unfinished=kind == "unfinished")
    summary = stitcher.goal_summary(buffer, 1200, seed=3)
    batch = jax.tree.map(lambda *x: np.concatenate(x)[:1200], *(draw(buffer) for _ in range(3)))

    for name, expected in by_hand(batch, kind != "mixed").items():
        found = getattr(summary, name)
        found = {k: x for k, x in found.items() if x} if isinstance(found, dict) else found
        assert found == pytest.approx(expected), name
    assert sum(map(bool, summary.places.values())) == (3 if kind == "mixed" else 2)
    times = {"mixed": [4, 11], "set": [3, 4, 5, 6, 7, 11], "unfinished": [3, 4, 5, 6, 7, 9]}
    none = np.isin(batch.index[:, 0], times[kind])
    assert summary.no_goal_ahead == none.mean() > 0
    ahead = [steps for steps, rows in summary.steps_ahead.items() for _ in range(rows) if steps > 0]
    assert summary.median_steps_ahead == sorted(ahead)[(len(ahead) - 1) // 2]


def test_it_follows_priorities_and_changes_nothing():
    def make():
        limit = stitcher.RateLimit(64, tolerance=1024)
        buffer = filled(with_masks(*MASKS, own=3), relabel=SET, prioritize=1.0, rate_limit=limit)
        index = np.array([[time, 0, time % 4] for time in range(8)])
        buffer.update_priorities(index, np.where(np.arange(8) == 2, 1.0, 0.0))
        return buffer

    seen, unseen = make(), make()
    summary = stitcher.goal_summary(seen, 5000)
    assert (summary.no_goal_ahead, summary.goals["1"], summary.rewarded_relabeled) == (0, 1, 1)
    assert_same_bits(draw(seen, timeout=0), draw(unseen, timeout=0))


def test_other_goals_and_chosen_episodes():
    buffer = filled(with_masks(*MASKS, own=3))
    for source, none in ((buffer.episodes[1:], 1), (buffer.episodes[:1], 1 / 4), (buffer, 5 / 8)):
        summary = stitcher.goal_summary(stitcher.Sampler(source, relabel=SET), 2048)
        assert summary.no_goal_ahead == pytest.approx(none, abs=0.04)
        assert "no goal ahead" in repr(summary)


def test_large_goals_are_named_by_a_state_and_all_parts_of_a_reward_count():
    def reward_fn(achieved, goal, extras):
        return {"far": sparse(achieved[:, 0], goal[:, 0], None), "pay": extras}

    segment = counting(0, 5)
    reward, extras = {"far": segment.reward, "pay": segment.reward}, segment.reward + 2
    relabel = stitcher.Hindsight(reward_fn, strategy="final")
    buffer = filled(replace(segment, reward=reward, extras=extras), relabel=relabel)
    summary, batch = stitcher.goal_summary(buffer, 512), draw(buffer)
    in_lanes = np.bincount(batch.index[:, 1]) / 512
    assert summary.goals == {f"state at time 5, lane {i}": in_lanes[i] for i in (0, 1)}
    assert summary.rewarded == (batch.index[:, 2] == 4).mean()
    assert summary.mean_reward == (batch.reward["far"] + batch.reward["pay"]).mean()


def test_rare_goals_are_summed_up(monkeypatch):
    monkeypatch.setattr("stitcher._src.inspect.goal_counts._MOST_COUNTED", 3)
    relabel = stitcher.Hindsight(sparse, strategy="next")
    buffer = filled(lane(range(9), terminated=[8], final={8: 9}), relabel=relabel)
    summary, goals = stitcher.goal_summary(buffer, 512), draw(buffer).goal
    assert len(summary.goals) == 3
    assert summary.goals == {name: (goals == int(name)).mean() for name in summary.goals}
    rest = f"{1 - sum(summary.goals.values()):.1%}"
    assert repr(summary).split()[-3:] == ["all", "others", rest]


def test_mistakes_are_named():
    buffer = filled(with_masks(*MASKS), relabel=SET)
    for source, options, error, message in [
        (buffer.episodes, {}, TypeError, "stitcher.Sampler"),
        (stitcher.Mixture([(buffer, 1)]), {}, TypeError, "each of its sources"),
        (filled(counting(0, 5)), {}, ValueError, "no `relabel`"),
        (filled(relabel=SET), {}, stitcher.NotReady, "nothing to draw"),
        (buffer, {"names": NAMES[:3]}, ValueError, "3 entries, for a set of 4"),
        (buffer, {"names": "wood"}, TypeError, "string"),
        (buffer, {"rows": 0}, ValueError, "rows"),
    ]:
        with pytest.raises(error, match=message):
            stitcher.goal_summary(source, **options)
