"""`goals=`, goals with no reward, stacked goals, and rewards at the current state."""

import pickle

import jax
import numpy as np
import pytest
from scipy import stats

import stitcher
from helpers import assert_same_bits, filled, with_masks
from stitcher import Hindsight
from walks import (
    CELLS,
    FORMS,
    LENGTHS,
    STEPS,
    WAYS,
    buffer_of,
    code,
    code_of,
    observe,
    reached,
    reader_of,
    reward,
    walks,
)

ACTOR = Hindsight(achieved="xy", fraction=1)
VALUE = Hindsight(
    reward,
    achieved="xy",
    done_fn=reached,
    strategy={"current": 0.2, "future": 0.8},
    reward_at="current",
    fraction=1,
)
FINAL = Hindsight(reward, achieved="xy", done_fn=reached, strategy="final", fraction=1)
OUTCOME = "goal", "relabeled", "goal_index", "reward", "terminated", "truncated", "discount"


def draw(size=512, segment=None, relabel=None, goals=None, capacity=10**5, **options):
    with buffer_of(segment or walks(), relabel=relabel, goals=goals, capacity=capacity) as buffer:
        return buffer.sample(size, **{"gamma": 0.5, "to": "numpy"} | options)


def distance(batch, goal):
    return goal.goal_index[..., 0] - batch.index[..., 0]


@pytest.mark.parametrize(("kind", "way"), CELLS)
def test_every_source_and_way_gives_them(kind, way, tmp_path):
    with reader_of(kind, tmp_path, relabel=VALUE, goals={"actor": ACTOR, "end": FINAL}) as reader:
        batch = jax.device_get(WAYS[way](reader, 64, gamma=0.5))
    actor, end = batch.goals["actor"], batch.goals["end"]
    for each in (batch, actor, end):
        assert np.array_equal(each.goal, code_of(each.goal_index))
        assert np.array_equal(each.goal_index[:, 1], batch.index[:, 1])
        assert np.array_equal(distance(batch, each), each.goal_index[:, 2] - batch.index[:, 2])
    assert np.array_equal(batch.reward == 0, distance(batch, batch) == 0)
    assert (distance(batch, actor) > 0).all()
    assert actor.reward is actor.discount is actor.terminated is None
    assert np.array_equal(end.reward == 0, distance(batch, end) == 1)
    assert np.array_equal(end.discount, 0.5 * (distance(batch, end) > 1))


@pytest.mark.parametrize("form", ["plain", "n_step", "window"])
@pytest.mark.parametrize("own_goals", [False, True])
def test_a_further_goal_is_scored_as_the_main_one_is_and_changes_nothing(form, own_goals):
    options = {"segment": walks(own_goals=own_goals), **FORMS[form]}
    batch = draw(relabel=VALUE, goals={"end": FINAL}, **options)
    assert_same_bits(batch.replace(goals=None), draw(relabel=VALUE, **options))
    expected, end = draw(relabel=FINAL, **options), batch.goals["end"]
    for name in (*OUTCOME, *{"n_step": ["next_obs"], "window": ["valid"]}.get(form, ())):
        assert_same_bits(getattr(end, name), getattr(expected, name))


def test_goals_are_drawn_independently_and_uniformly():
    same = Hindsight(reward, achieved="xy", remaps=False)
    batch = draw(60_000, relabel=same, goals={"a": same, "b": same}, only=["goals"])
    rows = (batch.index[:, 1] == 2) & (batch.index[:, 2] == 7)  # Four states lie ahead.
    steps = [distance(batch, x)[rows] - 1 for x in (batch, *batch.goals.values())]
    counts = np.bincount(np.ravel_multi_index(steps, (4, 4, 4)), minlength=64)
    assert stats.chisquare(counts).pvalue > 1e-3


def test_stored_goals_belong_to_the_main_relabeler_alone():
    batch = draw(relabel=FINAL, goals={"actor": ACTOR})
    assert (batch.goals["actor"].goal != batch.goal).any()


def test_only_names_them():
    goals = {"actor": ACTOR, "end": FINAL}
    whole, part = (draw(goals=goals, only=only) for only in (None, ["goals.end"]))
    assert_same_bits(part.goals, {"end": whole.goals["end"]})
    assert draw(goals=goals, only=["obs"]).goals is None


def test_with_no_main_relabeler_the_rows_are_as_stored_and_episodes_are_waited_for():
    batch = draw(goals={"actor": ACTOR})
    assert batch.goal is None
    assert np.array_equal(batch.reward, code_of(batch.index))
    time, lane, step = batch.index.T
    assert (time - step + LENGTHS[lane] <= STEPS).all()


def test_a_row_with_no_next_state_and_no_goal_gets_its_own_state():
    batch = draw(segment=walks(final_obs=False), goals={"actor": ACTOR})
    actor = batch.goals["actor"]
    assert not batch.has_next.all()
    assert np.array_equal(actor.relabeled, batch.has_next)
    assert np.array_equal(actor.goal, code_of(actor.goal_index))


def test_a_row_that_keeps_its_goal_is_scored_by_that_goal_s_own_function():
    half = Hindsight(reward, achieved="xy", fraction=0.5)
    goal = draw(segment=walks(own_goals=True), goals={"x": half}).goals["x"]
    assert 0.4 < goal.relabeled.mean() < 0.6
    assert (goal.goal[~goal.relabeled] < 0).all()
    assert (goal.reward[~goal.relabeled] == -1).all()


def test_a_goal_may_be_of_another_kind_than_the_stored_one():
    batch = draw(segment=walks(own_goals=True), goals={"x": Hindsight(fraction=1)})
    assert np.array_equal(batch.goals["x"].goal["xy"], code_of(batch.goals["x"].goal_index))


def test_a_goal_set_can_be_a_further_goal():
    segment, goals = with_masks([(), (1,), (1, 2)]), {"id": stitcher.GoalSet("mask", fraction=1)}
    with filled(segment, goals=goals) as buffer:
        batch = jax.device_get(buffer.sample(64))
    goal = batch.goals["id"]
    found = zip(batch.index[:, 0].tolist(), goal.goal.tolist(), goal.reward.tolist(), strict=True)
    assert set(found) == {(0, 1, 1), (0, 2, 0), (1, 2, 1)}


@pytest.mark.parametrize("form", FORMS)
def test_with_no_reward_fn_there_is_no_reward(form):
    batch = draw(relabel=ACTOR, to="jax", **FORMS[form])
    assert batch.reward is None
    assert np.array_equal(batch.goal, code_of(batch.goal_index))


@pytest.mark.parametrize("pad", ["zeros", "first"])
@pytest.mark.parametrize("to", ["jax", "numpy"])
def test_goals_are_stacked_as_obs_is_and_never_from_evicted_frames(pad, to):
    anywhere = {"episode": 0.4, "random": 0.3, "current": 0.3}
    whole = Hindsight(lambda a, g, _: reward(a["xy"], g["xy"], _), strategy=anywhere)
    goals = {"plus": Hindsight(achieved=lambda obs: obs["xy"] + 7, strategy="episode")}
    segment = walks(0, 60)
    batch = draw(2048, segment, whole, goals, capacity=3 * 32, stack=3, pad=pad, to=to)
    batch, oldest = jax.device_get(batch), np.asarray(batch.index)[:, 0].min() - 2
    assert oldest > 0
    for goal in (batch, batch.goals["plus"]):
        time, lane, step = goal.goal_index.T[..., None]
        back = np.minimum(np.arange(2, -1, -1)[None], step)
        assert (time - back).min() == oldest
        exists = (np.arange(2, -1, -1)[None] <= step) | (pad == "first")
        xy = code(time - back, lane, step - back)
        if goal is batch:
            assert np.array_equal(goal.goal["xy"], xy * exists)
            assert np.array_equal(goal.goal["picture"], observe(xy)["picture"] * exists[..., None])
        else:
            assert np.array_equal(goal.goal, (xy + 7) * exists)
    assert np.array_equal(
        batch.reward == 0, code_of(batch.goal_index) == batch.next_obs["xy"][:, 2]
    )


def test_a_row_s_own_goal_fills_its_stack():
    half = Hindsight(achieved="xy", fraction=0.5)
    goal = draw(segment=walks(own_goals=True), goals={"x": half}, stack=2).goals["x"]
    own = goal.goal[~goal.relabeled]
    assert (own < 0).all()
    assert np.array_equal(own[:, 0], own[:, 1])
    assert np.array_equal(goal.goal[goal.relabeled, 1], code_of(goal.goal_index[goal.relabeled]))


def test_windows_of_whole_episodes_mix():
    longer = {"relabel": VALUE, "goals": {"end": FINAL}}
    with buffer_of(walks(0, 4), **longer) as short, buffer_of(**longer) as long:
        batch = stitcher.Mixture([(short, 0.5), (long, 0.5)]).sample(8, window="episode")
    assert batch.goals["end"].reward.shape == (8, 16)
    assert np.array_equal(batch.goals["end"].valid, batch.valid)


def test_current_goals_are_rewarded_in_their_share_of_rows():
    batch = draw(20_000, relabel=VALUE)
    at_goal = distance(batch, batch) == 0
    assert abs(at_goal.mean() - 0.2) < 0.01
    assert np.array_equal(batch.reward, at_goal - 1.0)
    assert batch.terminated[at_goal].all()
    assert not batch.discount[at_goal].any()


def test_a_return_at_the_current_state_stops_at_the_goal():
    batch = draw(relabel=VALUE, n_step=3)
    _, lane, step = batch.index.T
    misses = np.minimum(np.minimum(distance(batch, batch), LENGTHS[lane] - step), 3)
    assert np.array_equal(batch.reward, 2 * (0.5**misses - 1))


def test_trajectories_are_scored_at_the_current_state_too():
    rows = jax.tree.map(lambda x: x.swapaxes(0, 1), walks())
    batch = stitcher.relabel(jax.random.key(0), rows, VALUE, autoreset="same_step")
    real = np.asarray(batch.weight) > 0
    assert np.array_equal((batch.reward == 0)[real], (batch.obs["xy"] == batch.goal)[real])


def test_a_sampler_with_goals_pickles(tmp_path):
    with reader_of("store", tmp_path, relabel=VALUE, goals={"actor": ACTOR}) as sampler:
        sampler.sample(8)
        assert_same_bits(pickle.loads(pickle.dumps(sampler)).sample(8), sampler.sample(8))


def test_readers_with_other_goals_share_no_pool_and_no_program():
    with buffer_of(goals={"a": ACTOR}) as one, buffer_of(goals={"a": FINAL}) as other:
        with pytest.raises(ValueError, match="other `goals`"):
            other.refill(one.pool(8), 8)
        with pytest.raises(ValueError, match="differ in goals"):
            stitcher.Runs([one, other])


def test_wrong_goals_are_refused():
    with buffer_of() as buffer:
        for goals in ([ACTOR], {"a": reward}, {0: ACTOR}):
            with pytest.raises(TypeError, match="goals must be a dict of relabelers by name"):
                stitcher.Sampler(buffer, goals=goals)
        with pytest.raises(ValueError, match="achieved='xz' is not a key of obs"):
            stitcher.Sampler(buffer, goals={"a": Hindsight(achieved="xz")})
        with pytest.raises(ValueError, match="has a rarity"):
            stitcher.Sampler(buffer, goals={"a": stitcher.GoalSet("mask", rarity=1)})
        with pytest.raises(ValueError, match="give this `relabel` a reward_fn"):
            stitcher.goal_summary(stitcher.Sampler(buffer, relabel=ACTOR))
    with pytest.raises(ValueError, match="achieved='xz' is not a key of obs"):
        draw(goals={"a": Hindsight(achieved="xz")})
    with pytest.raises(ValueError, match="reward_at must be one of"):
        Hindsight(reward, reward_at="now")
    with pytest.raises(ValueError, match="would never see it"):
        Hindsight(reward, done_fn=reached, goal_ends_episode=True, reward_at="current")
