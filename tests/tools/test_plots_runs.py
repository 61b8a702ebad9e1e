"""Several runs on one plot, running episodes, cameras and time series."""

import dataclasses
import io

import jax
import numpy as np
import pytest
from PIL import Image

import stitcher
from helpers import counting, filled, with_masks
from stitcher import plots


def seed(reward, steps=20, **options):
    segment = counting(0, steps, lanes=1, width=1)
    return filled(dataclasses.replace(segment, reward=segment.reward + reward), **options)


def test_seeds_give_a_mean_and_a_band_where_all_of_them_have_episodes(tmp_path):
    for i, steps in enumerate((20, 20, 10)):
        seed(i + 1, steps, path=tmp_path / str(i)).close()
    label = r"_$\broken{$"
    figure = plots.returns({label: stitcher.open(tmp_path), "b": [seed(4), seed(6)]}, bins=2)
    a, b = figure.axes[0].lines
    np.testing.assert_equal(a.get_xydata(), [[7.5, 10], [np.nan, np.nan]])
    assert b.get_xydata().tolist() == [[7.5, 25], [17.5, 25]]
    assert set(figure.axes[0].collections[0].get_paths()[0].vertices[:, 1]) == {5, 15}
    assert figure.legends[0].get_texts()[0].get_text() == f"{label}: mean ± s.d. of 3 seeds"
    assert figure._repr_png_()


def test_rates_and_the_score_are_drawn():
    buffer = filled(with_masks([set(), {0}], [set(), set()], goals=2))
    figure = plots.returns(buffer, achieved="mask", names=["won", "never"], bins=2)
    lines = {axes.get_title("left"): axes.lines[0].get_ydata().tolist() for axes in figure.axes}
    assert lines["won"] == [100, 0]
    assert lines["Score (geometric mean of the rates), %"] == pytest.approx([101**0.5 - 1, 0])
    assert figure.subfigs[1].get_supxlabel() == "Never achieved: never"


@pytest.mark.parametrize("capacity", [1000, 100])
def test_episodes_of_uneven_lanes_lie_where_they_ended(capacity):
    buffer = filled(counting(0, 5, width=1), capacity=capacity)
    for number, steps in ((3, 200), (0, 5), (1, 10)):
        buffer.add(counting(0, steps, lanes=1, width=1), lanes=[number])
    buffer.wait()
    ended = plots.returns(buffer).axes[1].collections[0].get_offsets()[:, 0].tolist()
    assert ended == [10, *range(10, 226, 5)][-len(buffer.episodes) :]


def test_running_episodes_are_marked_and_count_in_no_mean():
    episodes = seed(1, 22).episodes
    for run in (episodes, episodes[:] + episodes.running):
        lengths = plots.returns(run, bins=2).axes[1]
        assert lengths.lines[0].get_ydata().tolist() == [5, 5]
        assert lengths.collections[1].get_offsets().tolist() == [[22, 2]]
        assert plots.returns([run], bins=1).axes[1].lines[0].get_ydata().tolist() == [5]
        boxes = {x.get_label(): len(x.get_paths()) for x in plots.lanes(run).axes[0].collections}
        assert boxes == {"terminated": 4, "truncated": 0, "running": 1}
    assert plots.filmstrip(episodes.running[0], 1).get_suptitle().endswith("2 so far, running")
    assert "2 so far" in episodes.running._repr_html_()
    assert "the longest has 2 steps, in lane 0" in episodes._repr_html_()


@pytest.fixture(scope="module")
def episode():
    def obs(step):
        grey = np.tile(step[:, None, None, None].astype(np.uint8), (32, 32, 3))
        joints = step[:, None] * np.arange(12, dtype=np.float32)
        return {"front": grey, r"$\wrist{$": grey + 100, "xy": joints[:, :2], "joints": joints}

    t = np.arange(6, dtype=np.int32)
    segment = stitcher.Segment(obs(t), t % 2 * 7, np.float32(t / 2), t == 5, None, obs(t + 1))
    return filled(jax.tree.map(lambda x: x[:, None], segment)).episodes[0]


def test_each_camera_has_a_row(episode):
    def shown(**options):
        axes = plots.filmstrip(episode, [1, 6], **options).axes
        axes = sorted(axes, key=lambda a: (-a.get_position().y0, a.get_position().x0))
        return [(a.get_ylabel(), int(a.images[0].get_array()[0, 0, 0])) for a in axes]

    wrist, front = [(r"$\wrist{$", 101), ("", 106)], [("front", 1), ("", 6)]
    assert shown() == wrist + front
    assert shown(key=["front", r"$\wrist{$"]) == front + wrist
    assert shown(key="obs.front") == [("", 1), ("", 6)]
    assert Image.open(io.BytesIO(plots.animation(episode, 1).gif)).width == 512


def test_series_lie_beneath_the_frames(episode):
    figure = plots.filmstrip(episode, 1, series=["obs.xy", "obs.joints", "action", "reward"])
    _, frame, xy, joints, action, reward = figure.axes
    assert xy.get_position().y1 < frame.get_position().y0
    assert xy.lines[1].get_ydata().tolist() == list(range(7))
    assert np.array_equal(joints.images[0].get_array(), np.outer(range(12), range(7)))
    labels = [x.get_text() for x in action.get_yticklabels()]
    assert [labels[i] for i in action.lines[0].get_ydata()] == ["0", "7"] * 3
    assert reward.lines[0].get_ydata().tolist() == [0, 0.5, 1, 1.5, 2, 2.5]
    assert figure._repr_png_()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda e: plots.filmstrip(e, key=[]), ValueError, "empty list"),
        (lambda e: plots.filmstrip(e, key=["front", "back"]), ValueError, "no leaf 'back'"),
        (lambda e: plots.filmstrip(e, series=["xy"]), ValueError, "no leaf.*obs.xy"),
        (lambda e: plots.filmstrip(e, series="obs.front"), ValueError, "a frame"),
        (lambda e: plots.returns({}), ValueError, "Give some runs"),
        (lambda e: plots.returns({"a": seed(1, 2)}), ValueError, "of 'a': no episode"),
        (lambda e: plots.returns({"a": "runs/a"}), TypeError, r"stitcher.open\(path\)"),
        (lambda e: plots.returns([e], names=["a"]), ValueError, "achieved="),
    ],
)
def test_mistakes_are_named(episode, call, error, message):
    with pytest.raises(error, match=message):
        call(episode)
