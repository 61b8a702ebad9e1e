"""The plots show the frames and the numbers that are stored."""

import io
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageSequence

import stitcher
from helpers import ROOT, counting, filled, lane
from stitcher import plots

RELABEL = stitcher.Hindsight(lambda achieved, goal, extras: achieved == goal, achieved="step")


def movie(steps=20, length=10):
    """Two lanes of frames that are one colour: the step in its episode, the lane, the episode."""
    time, lane = np.mgrid[:steps, :2]

    def obs(step):
        colour = np.stack([step, lane, time // length], axis=-1).astype(np.uint8) * 16
        return {"eye": {"rgb": np.tile(colour[:, :, None, None], (32, 32, 1))}, "step": step}

    step = (time % length).astype(np.int32)
    reward = (step == 3) * np.float32(0.5)
    return stitcher.Segment(obs(step), step + 1, reward, step == length - 1, None, obs(step + 1))


@pytest.fixture(scope="module")
def episodes():
    return filled(movie(), relabel=RELABEL).episodes


def identify(image):
    return tuple(round(x / 16) for x in np.asarray(image)[-1, 0].tolist())


def panels(figure):
    return [(a.get_title(), identify(a.images[0].get_array())) for a in figure.axes if a.images]


def test_a_filmstrip_ends_with_the_final_observation(episodes):
    figure = plots.filmstrip(episodes[3], 4)
    assert figure.get_suptitle() == "Episode 3, lane 1: 10 steps, return 0.5, terminated"
    assert panels(figure) == [
        ("step 0: action 1", (0, 1, 1)),
        ("step 3: action 4, reward 0.5", (3, 1, 1)),
        ("step 7: action 8", (7, 1, 1)),
        ("step 10: terminated", (10, 1, 1)),
    ]
    assert Image.open(io.BytesIO(figure._repr_png_())).width == 1100


@pytest.mark.parametrize(("steps", "shown"), [([-1, 2], [10, 2]), (slice(8, None), [8, 9, 10])])
def test_steps_can_be_named(episodes, steps, shown):
    assert [frame[0] for _, frame in panels(plots.filmstrip(episodes[0], steps))] == shown


def test_an_episode_without_a_final_observation_ends_with_its_last_row():
    episode = filled(lane([5, 6], truncated=[1])).episodes[0]
    titles = [title for title, _ in panels(plots.filmstrip(episode))]
    assert titles == ["step 0: action 50, reward -1", "step 1: action 60, reward -1"]


def test_a_key_or_a_function_chooses_what_is_drawn(episodes):
    def drawn(**options):
        return panels(plots.filmstrip(episodes[1], [2], **options))[0][1]

    assert drawn(key="eye.rgb") == (2, 1, 0) != drawn(key="step")
    assert drawn(render=lambda obs: obs["eye"]["rgb"][..., ::-1]) == (0, 1, 2)
    assert drawn(key="step", render=lambda x: np.full((4, 4, 4), x * 16, np.uint8)) == (2, 2, 2)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((), bool),
        ((5,), np.complex64),
        ((1345,), np.float32),
        ((3, 4), np.int64),
        ((40, 40), np.float16),
        ((3, 8, 8), np.float32),
        ((7, 7, 3), np.uint8),
        ((40, 40, 4), np.uint8),
        ((2, 3, 4, 5), np.float32),
    ],
)
def test_any_leaf_is_drawn_on_one_scale(shape, dtype):
    obs = np.multiply.outer([[0], [9], [0]], np.ones(shape)).astype(dtype)
    segment = stitcher.Segment(obs, None, np.zeros((3, 1)), np.arange(3)[:, None] == 2)
    figure = plots.filmstrip(filled(segment).episodes[0])
    a, b, c = (np.asarray(axes.images[0].get_array()) for axes in figure.axes)
    assert np.array_equal(a, c)
    assert a[0, 0].sum() < b[0, 0].sum()


def test_an_animation_has_every_frame(episodes, tmp_path, monkeypatch):
    monkeypatch.setattr("stitcher.plots._frames._READ_BYTES", 4 * 32 * 32 * 3)
    animation = plots.animation(episodes[2])
    animation.save(tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as gif:
        frames = [identify(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    assert frames == [(step, 0, 1) for step in range(11)]
    assert "data:image/gif;base64,R0lGOD" in animation._repr_html_()


def test_frames_that_are_not_shown_are_not_decoded(decoded):
    plots.filmstrip(filled(movie(400, 400)).episodes[0], [0, 200])
    assert sum(read.chunks for read in decoded if read.layout.row_shape) == 2


@pytest.mark.parametrize("step", [0, -1])
def test_goals_are_the_stored_ones(episodes, step):
    episode = episodes[1]
    first, *others = panels(plots.goals(episode, step))
    assert first == (f"step {step % 10}", (step % 10, 1, 0))
    assert [frame for _, frame in others] == [(s, 1, 0) for s in np.unique(episode.remaps[step])]
    assert all(title.startswith(f"goal\nstep {frame[0]}") for title, frame in others)
    assert step == 0 or others[0][0] == "goal\nstep 10 (drawn 4 times)"


def test_a_goal_set_s_goals_are_shown_by_id():
    def with_mask(obs):  # Goal 0 holds from step 4 on, goal 1 from step 10, and goal 2 never.
        return obs | {"mask": obs["step"][..., None] >= np.array([[[4, 10, 99]]])}

    segment = movie()
    segment = replace(segment, obs=with_mask(segment.obs), final_obs=with_mask(segment.final_obs))
    relabel = stitcher.GoalSet("mask", k=64, unreached=0.3)
    episodes = filled(replace(segment, goal=segment.action * 0), relabel=relabel).episodes
    figure = plots.goals(episodes[1], 2, names=["wood", "$\\nope$", "iron"])
    assert [(title.partition(" (")[0], frame) for title, frame in panels(figure)] == [
        ("step 2", (2, 1, 0)),
        ("goal 0, wood\nstep 4", (4, 1, 0)),
        ("goal 1, $\\nope$\nstep 10", (10, 1, 0)),
        ("goal 2, iron\nnever reached", (15, 15, 15)),
    ]
    assert figure._repr_png_()
    *_, cards = controls(plots.browser(episodes))
    assert [title[:12] for title, _ in cards()[1:]] == [
        "goal 0: step",
        "goal 1: step",
        "goal 2: neve",
    ]


def test_lanes_know_the_segments_that_carry_a_state(path):
    segments = (replace(counting(*times), state=np.zeros(2)) for times in ((0, 3), (3, 8), (8, 9)))
    with filled(*segments, path=path) as buffer:
        pass
    (axes,) = plots.lanes(stitcher.open(path) if path else buffer.episodes).axes
    assert [line[0, 0] for line in axes.collections[-1].get_segments()] == [0, 3, 8]


def test_returns_and_lengths_are_set_against_the_steps_taken():
    left, right = plots.returns(filled(counting(0, 100)).episodes).axes
    points = [[10 * (i // 2 + 1), 5 * (i % 2)] for i in range(40)]
    assert left.collections[0].get_offsets().tolist() == points
    assert left.lines[0].get_xydata().tolist() == [[55, 2.5], [155, 2.5]]
    assert set(right.collections[0].get_offsets()[:, 1].tolist()) == {5}


def test_lanes_show_each_episode_where_it_lies():
    buffer = filled(counting(0, 7, lanes=3))
    buffer.truncate()
    buffer.add(counting(0, 2, lanes=3))
    buffer.wait()
    (axes,) = plots.lanes(buffer.episodes, segment=4, lanes=slice(1, None)).axes
    boxes = {
        kind.get_label(): [
            (round(box.y0 + 0.4), box.x0, box.x1)
            for box in (path.get_extents() for path in kind.get_paths())
        ]
        for kind in axes.collections
    }
    assert [x for _, x, _ in boxes.pop("segments")] == [0, 4, 8]
    assert boxes == {
        "terminated": [(1, 0, 5), (2, 0, 5)],
        "truncated": [(1, 5, 7), (2, 5, 7)],
        "running": [(1, 7, 9), (2, 7, 9)],
    }


def test_a_run_with_no_finished_episode_is_drawn():
    episodes = filled(counting(0, 3)).episodes
    assert len(plots.lanes(episodes).axes[0].collections[2].get_paths()) == 2
    assert len(plots.returns(episodes).axes[0].collections[0].get_offsets()) == 0


def controls(browser):
    position, row, title, gallery = browser.children

    def cards():
        visible = (card.children for card in gallery.children if card.layout.display != "none")
        return [(text.value, identify(Image.open(io.BytesIO(x.value)))) for text, x in visible]

    return position, row.children[0], title, cards


def test_the_browser_follows_its_sliders(episodes):
    short = filled(movie(4, 4)).episodes[0]
    position, step, title, cards = controls(plots.browser([*episodes, short]))
    position.value, step.value = 3, 9
    assert "Episode 3, lane 1" in title.value
    assert cards() == [
        ("step 9: action 10", (9, 1, 1)),
        ("goal: step 10 (drawn 4 times)", (10, 1, 1)),
    ]
    position.value = 4
    assert (step.max, cards()) == (4, [("step 4: terminated", (4, 0, 0))])


def test_the_browser_says_when_an_episode_is_gone(tmp_path):
    with filled(counting(0, 64), capacity=128, path=tmp_path / "<b>") as buffer:
        buffer.flush()
        _, step, title, cards = controls(plots.browser(stitcher.open(tmp_path / "<b>")))
        buffer.add(counting(64, 256))
    step.value = 1
    assert ("evicted" in title.value, cards()) == (True, [])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda e: plots.filmstrip(e), TypeError, "one episode"),
        (lambda e: plots.filmstrip(e[0], [11]), IndexError, "states 0 to 10"),
        (lambda e: plots.filmstrip(e[0], 0), ValueError, "steps"),
        (lambda e: plots.filmstrip(e[0], key="eye"), ValueError, "'eye.rgb', 'step'"),
        (lambda e: plots.filmstrip(e[0], render=lambda obs: 1), ValueError, "must give an image"),
        (lambda e: plots.animation(e[0], 1).save("a.mp4"), ValueError, "must end in .gif"),
        (lambda e: plots.goals(e[0], 10), IndexError, "steps 0 to 9"),
        (lambda e: plots.goals(filled(movie()).episodes[0], 0), ValueError, "stores no goals"),
        (lambda e: plots.returns(e[0]), TypeError, "buffer.episodes"),
        (lambda e: plots.lanes(filled().episodes), ValueError, "no step is stored"),
        (lambda e: plots.lanes(e, lanes=slice(5, 9)), ValueError, "lanes 0 to 1"),
        (lambda e: plots.browser([]), ValueError, "no episode"),
        (lambda e: plots.craftax_map(np.zeros((2, 1345))), ValueError, "not one symbolic"),
    ],
)
def test_mistakes_are_named(episodes, call, error, message):
    with pytest.raises(error, match=message):
        call(episodes)


@pytest.mark.parametrize(
    ("package", "call"),
    [
        ("matplotlib", lambda e: __import__("stitcher.plots")),
        ("ipywidgets", plots.browser),
        ("pandas", stitcher.Episodes.to_pandas),
    ],
)
def test_a_missing_package_says_what_to_install(episodes, monkeypatch, package, call):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, "stitcher.plots")
    with pytest.raises(ImportError, match=rf"\.\[inspect\].*pip install {package}"):
        call(episodes)


def test_every_plot_is_documented():
    page = (ROOT / "docs/inspecting.md").read_text()
    assert [name for name in plots.__all__ if f"`{name}" not in page] == []
