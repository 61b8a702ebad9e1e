"""Plots of goals and unlocks, of selections, and of rewards with several parts."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw

import stitcher
from helpers import counting, filled, with_masks
from stitcher import plots

NAMES = ["wood", "$\\nope$", "iron", "diamond"]
STATES = [{2}, {2}, {0, 2}, {2}, {0, 2}, {0, 2}, {0, 1, 2}]


@pytest.fixture(scope="module")
def episode():
    return filled(with_masks(STATES, own=[3, 3, 3, 3, 2, 2])).episodes[0]


def notes(figure):
    return [[text.get_text() for text in axes.texts] for axes in figure.axes]


def test_a_filmstrip_shows_the_goal_and_every_unlock(episode, monkeypatch):
    monkeypatch.setattr("stitcher.plots._notes._READ_BYTES", 8)
    figure = plots.filmstrip(episode, [0, 5, 6], names=NAMES)
    assert notes(figure) == [
        ["goal: diamond"],
        ["goal: iron", "+ wood at 2, 4"],
        ["goal: iron", "+ $\\nope$ at 6"],  # The final observation alone has it.
    ]
    assert [axes.spines["top"].get_visible() for axes in figure.axes] == [False, True, True]
    assert figure._repr_png_()
    assert notes(plots.filmstrip(episode, [5, 4], achieved="mask")) == [
        ["goal: 2"],
        ["goal: 2", "+ goal 0 at 4"],
    ]
    assert notes(plots.filmstrip(episode, 2)) == [["goal: 3"], ["goal: 2"]]


def test_many_unlocks_are_counted():
    flicker = [set(), {0}] * 4 + [set(range(20))]
    episode = filled(with_masks(flicker, goals=20)).episodes[0]
    _, lines = notes(plots.filmstrip(episode, 2, achieved="mask"))
    assert (len(lines), lines[1], lines[-1]) == (
        13,
        "+ goal 0 at 1, 3 and 2 more",
        "+ 9 more goals",
    )


@pytest.mark.parametrize(("frames", "goals"), [(2, 4), (4, 12), (8, 12)])
def test_no_note_is_cut_off_or_covers_a_frame(frames, goals):
    masks = [set()] * 7 + [set(range(goals))] * 8
    episode = filled(with_masks(masks, goals=goals)).episodes[0]
    figure = plots.filmstrip(episode, frames, achieved="mask", render=lambda _: np.zeros((9, 9, 3)))
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for axes in figure.axes for text in axes.texts]
    assert len(boxes) == goals + frames
    assert min(box.y0 for box in boxes) >= 0
    assert not any(box.overlaps(axes.bbox) for box in boxes for axes in figure.axes)


def test_an_animation_keeps_the_latest_unlock_in_view(episode, monkeypatch):
    written, write = [], ImageDraw.ImageDraw.text
    monkeypatch.setattr(
        ImageDraw.ImageDraw, "text", lambda *a, **k: written.append(a[2]) or write(*a, **k)
    )
    animation = plots.animation(episode, slice(1, 4), names=NAMES)
    assert Image.open(io.BytesIO(animation.gif)).n_frames == 3
    assert [text for text in written if text.startswith(("goal", "+"))] == [
        "goal: diamond",
        *["goal: diamond", "+ wood at 2"] * 2,
    ]


def test_a_goal_may_be_in_the_observation_or_a_picture():
    shade = np.arange(3, dtype=np.uint8)[:, None, None, None, None] * 100
    obs = {"rgb": np.tile(shade, (32, 32, 3)), "to": np.full((3, 1, 2), 1 / 3, np.float32)}
    goal = {"rgb": obs["rgb"][::-1], "to": obs["to"]}
    segment = stitcher.Segment(obs, None, np.zeros((3, 1)), np.arange(3)[:, None] == 2, goal=goal)
    episode = filled(segment).episodes[0]
    corners = [axes.child_axes[0].images[0] for axes in plots.filmstrip(episode).axes]
    assert [image.get_array()[0, 0, 0] for image in corners] == [200, 100, 0]
    gif = Image.open(io.BytesIO(plots.animation(episode).gif)).convert("RGB")
    assert gif.getpixel((gif.width - 20, 50))[0] == pytest.approx(200, abs=8)
    assert notes(plots.filmstrip(episode, 1, desired="to")) == [["goal: (0.333, 0.333)"]]


def test_a_mask_that_is_not_clear_is_asked_for(episode):
    segment = with_masks(STATES)
    obs = {"mask": segment.obs["mask"], "seen": segment.obs["mask"]}
    twice = filled(replace(segment, obs=obs, final_obs=obs)).episodes[0]
    in_set = filled(segment, relabel=stitcher.GoalSet("mask")).episodes[0]
    for shown, options, message in [
        (twice, {"names": NAMES}, r"\['mask', 'seen'\] may be the mask"),
        (in_set, {"names": NAMES[:3]}, "3 entries, and obs has no mask"),
        (episode, {"names": NAMES[:3], "achieved": "mask"}, "3 entries, for 4 goals"),
        (episode, {"achieved": "nope"}, "not a key of obs"),
    ]:
        with pytest.raises(ValueError, match=message):
            plots.filmstrip(shown, **options)


def test_a_summary_is_drawn_as_it_is():
    places = {"ahead": 0.5, "behind": 0.25, "in another episode": 0.25, "never reached": 0}
    goals, steps = {"$\\nope$": 0.7, "wood": 0.2, "iron": 0}, {0: 20, 1: 10, 4: 30}
    summary = stitcher.GoalSummary(100, 0.8, 0.1, 0.05, 0.06, 0.0, goals, places, steps)
    figure = plots.goal_summary(summary)
    names, rows, distances = figure.axes
    assert [label.get_text() for label in names.get_yticklabels()] == ["$\\nope$", "wood"]
    assert [bar.get_width() for bar in (*names.patches, *rows.patches)] == [
        0.7,
        0.2,
        0.8,
        0.1,
        0.05,
    ]
    assert "all other goals have 10.0%" in names.get_xlabel()
    bars = {round(bar.get_center()[0], 6): bar.get_height() for bar in distances.patches}
    assert bars == {0: 0.25, 1: 0.125, 4: 0.375}
    assert figure._repr_png_()
    assert plots.goal_summary(replace(summary, relabeled=0, goals={}, steps_ahead={}))._repr_png_()
    with pytest.raises(TypeError, match=r"stitcher\.goal_summary\(buffer\)"):
        plots.goal_summary(filled())


def spans(figure):
    boxes = (path.get_extents() for x in figure.axes[0].collections for path in x.get_paths())
    return [(round(box.y0 + 0.4), box.x0, box.x1) for box in boxes]


@pytest.mark.parametrize("kind", [list, stitcher.EpisodeList])
def test_a_selection_is_drawn_alone(kind):
    episodes = filled(counting(0, 1003, lanes=40, width=1)).episodes
    chosen = kind(episodes[[7999, 42, 42]])
    left, _ = plots.returns(chosen).axes
    assert left.collections[0].get_offsets().tolist() == [[400, 10], [400, 10], [40_000, 195]]
    figure = plots.lanes(chosen)
    assert spans(figure) == [(2, 5, 10), (39, 995, 1000)]
    assert (figure.axes[0].get_xlim(), figure.axes[0].get_ylim()) == ((5, 1000), (39.5, 1.5))
    assert plots.browser(chosen).children[0].max == 2


def test_several_stores_have_returns_but_no_lanes(tmp_path):
    for lanes in (1, 2):
        filled(counting(0, 5, lanes=lanes), path=tmp_path / str(lanes)).close()
    both = stitcher.open(tmp_path)
    for episodes in (both, both[::-1]):
        points = plots.returns(episodes).axes[0].collections[0].get_offsets().tolist()
        assert sorted(points) == [[5, 0], [10, 0], [10, 5]]
        with pytest.raises(ValueError, match="to one store"):
            plots.lanes(episodes)
    for plot in (plots.returns, plots.lanes):
        with pytest.raises(ValueError, match="none was selected"):
            plot(both[:0])


def test_whole_episodes_with_rewards_in_parts():
    buffer, ones = filled(), np.ones(400, np.float32)
    for i, final in enumerate([np.float32(7), None, np.float32(7)]):
        reward = {"task": ones * i, "team": np.stack([ones, -ones / 2], axis=-1)}
        buffer.add_episode(stitcher.Segment(ones, None, reward, ones < 0, final_obs=final))
    episodes = buffer.episodes
    figure = plots.returns(episodes)
    total, parts, _ = ([x.get_offsets()[:, 1].tolist() for x in a.collections] for a in figure.axes)
    assert (total, parts) == ([[200, 600, 1000]], [[0, 400, 800], [400] * 3, [-200] * 3])
    assert spans(plots.lanes(episodes)) == [(0, 0, 400), (0, 400, 800), (0, 800, 1200)]
    strip = plots.filmstrip(episodes[1], 2)
    assert "return 600" in strip.get_suptitle()
    assert strip.axes[-1].get_title() == "step 399: reward 1 1 -0.5"
    assert plots.filmstrip(episodes[2], 2).axes[-1].get_title() == "step 400: truncated"
