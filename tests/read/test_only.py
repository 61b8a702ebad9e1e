"""`only=`: the batch of the same seed, less what is not asked for, which is not decoded."""

import jax
import numpy as np
import pytest

import stitcher
from helpers import assert_same_bits, filled, with_masks
from walks import CELLS, FORMS, WAYS, buffer_of, code_of, reached, reader_of, reward, walks

ENDING = stitcher.Hindsight(reward, achieved="xy", done_fn=reached, fraction=0.5)
RELABELERS = {
    "none": None,
    "reward": stitcher.Hindsight(reward, achieved="xy", fraction=0.5),
    "ending": ENDING,
    "current": stitcher.Hindsight(reward, achieved="xy", done_fn=reached, reward_at="current"),
}
OPTIONAL = "obs", "next_obs", "action", "reward", "goal", "extras", "own_goal", "own_reward"


def cut(batch, *names):
    return batch.replace(**{x: None for x in OPTIONAL if hasattr(batch, x) and x not in names})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("relabel", RELABELERS)
def test_each_field_alone_is_as_in_the_whole_batch(relabel, form):
    def draw(only):
        with buffer_of(walks(own_goals=True), relabel=RELABELERS[relabel]) as buffer:
            return buffer.sample(64, gamma=0.5, only=only, to="numpy", **FORMS[form])

    whole = draw(None)
    for name in (x for x in OPTIONAL if hasattr(whole, x)):
        assert_same_bits(draw([name]), cut(whole, name))
    assert_same_bits(draw([]), cut(whole))


@pytest.mark.parametrize(("kind", "way"), CELLS)
def test_every_source_and_way_takes_it(kind, way, tmp_path):
    with reader_of(kind, tmp_path, relabel=ENDING) as reader:
        batch = WAYS[way](reader, 32, gamma=0.5, only=["action", "extras.b.1"])
    batch = jax.device_get(batch)
    assert batch.obs is batch.next_obs is batch.goal is batch.reward is None
    assert np.array_equal(batch.action, 2 * code_of(batch.index))
    assert_same_bits(batch.extras, {"a": None, "b": (None, 5 * code_of(batch.index))})
    at_goal = batch.goal_index[:, 0] == batch.index[:, 0] + 1
    assert at_goal.any()
    assert not batch.discount[at_goal].any()


@pytest.mark.parametrize("name", ["obs.xy", "obs['xy']"])
@pytest.mark.parametrize("form", ["plain", "stack", "window"])
def test_a_leaf_that_is_left_out_is_not_decoded(name, form, decoded):
    with buffer_of() as buffer:
        decoded.clear()
        batch = buffer.sample(32, only=[name], **FORMS[form])
    assert batch.obs["picture"] is None
    assert batch.obs["xy"] is not None
    assert {(x.layout.row_shape, x.layout.dtype) for x in decoded} == {((), "int32")}
    assert len(decoded) <= 2  # Its steps and its final observations.


def test_one_frame_is_decoded_for_a_row_with_no_next_obs(decoded):
    with buffer_of(relabel=RELABELERS["reward"]) as buffer:
        decoded.clear()
        buffer.sample(32, only="obs")
    assert [x.rows for x in decoded if x.layout.row_shape == (12,)] == [32]


def test_a_goal_that_is_written_into_obs_is_still_drawn():
    segment = walks(own_goals=True)
    obs, final_obs = (x | {"wish": segment.goal} for x in (segment.obs, segment.final_obs))
    segment = segment.replace(obs=obs, final_obs=final_obs, goal=None)
    relabel = stitcher.Hindsight(reward, achieved="xy", desired="wish", fraction=1)
    with buffer_of(segment, relabel=relabel) as buffer:
        batch = buffer.sample(32, only=["next_obs.wish"])
    assert batch.obs is None
    assert np.array_equal(batch.next_obs["wish"], code_of(batch.goal_index))


def test_a_derived_leaf_brings_its_sources_unseen():
    with buffer_of(derive={"twice": lambda obs: obs["xy"] * 2}) as buffer:
        batch, other = (buffer.sample(32, only=[x]) for x in ("obs.twice", "obs.xy"))
    assert_same_bits(batch.obs, {"xy": None, "picture": None, "twice": 2 * code_of(batch.index)})
    assert other.obs["twice"] is None


def test_it_names_leaves_of_goals_and_of_recurrent_states():
    state = {"h": np.arange(3, dtype=np.int32), "c": np.ones(3, np.int32)}
    window = stitcher.Window(4, start="segment", across=True)
    with buffer_of(walks().replace(state=state), relabel=stitcher.Hindsight()) as buffer:
        batch = buffer.sample(8, window=window, only=["state.h", "goal.xy"], to="numpy")
        assert buffer.sample(8, window=window, only=["obs"]).state is None
    assert_same_bits(batch.state, {"h": batch.index[:, 1], "c": None})
    assert_same_bits(batch.goal, {"xy": code_of(batch.goal_index), "picture": None})


def test_a_goal_set_still_ends_its_rows():
    def draw(only):
        with filled(with_masks([(), (1,), (1, 2)]), relabel=stitcher.GoalSet("mask")) as buffer:
            return buffer.sample(32, only=only)

    assert_same_bits(draw(["action"]), cut(draw(None), "action"))


@pytest.mark.parametrize(
    ("only", "options", "message"),
    [
        (["actions"], {}, "only has 'actions', which is not in such a batch.* action, reward"),
        (["xy"], {}, 'such as "obs.position"'),
        (["obs.xz"], {}, "no leaf of obs. Those are obs.picture, obs.xy"),
        (["action.0"], {}, "Ask for all of it, as 'action'"),
        (["goals.actor"], {}, "no leaf of goals"),
        (["next_obs"], {"window": 2}, "not in such a batch"),
        (["state"], {}, "not in such a batch"),
        ([["obs"]], {}, r"only has \['obs'\]"),
        (3, {}, "only has 3"),
    ],
)
def test_an_unknown_name_is_refused_and_takes_no_random_number(only, options, message):
    with buffer_of() as buffer, buffer_of() as other:
        with pytest.raises(ValueError, match=message):
            buffer.sample(8, only=only, **options)
        assert_same_bits(buffer.sample(8), other.sample(8))


def test_the_names_of_masks_are_welcome():
    with buffer_of() as buffer:
        batch = buffer.sample(8, only=["terminated", "index"])
    assert batch.obs is None
    assert batch.terminated.shape == (8,)
