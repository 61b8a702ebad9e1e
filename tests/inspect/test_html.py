"""What buffers, stores and episodes show in Jupyter."""

import xml.etree.ElementTree as ET
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stitcher
from helpers import FUTURE, counting, filled
from stitcher.packing import Bits


def shown(thing):
    """The rows of its tables, by their first cell. The parser refuses text that is not escaped."""
    root = ET.fromstring(thing._repr_html_())
    assert {node.tag for node in root.iter()} <= set("div p table thead tbody tr th td".split())  # noqa: SIM905
    rows = ([cell.text or "" for cell in row] for row in root.iter("tr"))
    return {"title": root[0].text} | {first: rest for first, *rest in rows}


def test_buffers_and_stores_show_counts_and_bytes(path):
    with filled(counting(0, 203), relabel=FUTURE, path=path) as buffer:
        buffer.flush()
        stats = buffer.stats()
    for thing in (buffer, buffer.episodes, *([stitcher.open(path)] if path else [])):
        rows = shown(thing)
        assert rows["title"].endswith(f" in {path or 'RAM'}")
        assert rows["steps"] == ["406 in 2 lanes"]
        assert rows["episodes"] == ["80 finished"]
        assert rows["waiting"] == ["6 steps in 2 running episodes"]
        assert rows["obs"][:5] == ["(40,)", "int32", "", "406", "65 kB"]
        assert rows["final_obs"][3:5] == ["80", "12.8 kB"]
        assert rows["remaps"][3] == "400"
        assert (rows["total"][-3], stats.raw_bytes) == ("81 kB", 406 * 168 + 80 * 160)
        assert float(rows["total"][-1][:-1]) == pytest.approx(stats.ratio, rel=0.05)
    assert shown(buffer)["settings"] == ["autoreset=same_step, strategy=future, k=4"]


def test_raw_bytes_are_those_of_the_arrays_that_came_in():
    obs = {"bits": np.ones((9, 2, 64), jnp.bfloat16), "half": np.ones((9, 2, 3), jnp.bfloat16)}
    keys = jax.random.split(jax.random.key(0), (9, 2))
    segment = stitcher.Segment(obs, keys, np.zeros((9, 2)), np.zeros((9, 2)))
    buffer = filled(segment, pack={"bits": Bits()})
    assert shown(buffer)["obs['bits']"][:5] == ["(64,)", "bfloat16", "Bits", "18", "2.3 kB"]
    assert buffer.stats().raw_bytes == 18 * (128 + 6 + 8 + 8)


def test_recurrent_states_are_counted_once_a_segment(path):
    state = {"h": np.ones((2, 16), np.float32)}
    with filled(
        *(replace(counting(t, t + 4), state=state) for t in (0, 4, 8)), path=path
    ) as buffer:
        pass
    rows = shown(stitcher.open(path) if path else buffer)
    assert rows["state['h']"][:5] == ["(16,)", "float32", "", "6", "384 B"]
    assert rows["segments"][3] == "3"
    assert buffer.stats().raw_bytes == 24 * 168 + 4 * 160 + 384


def test_an_episode_shows_its_leaves_and_its_ending():
    rows = shown(filled(counting(0, 10)).episodes[3])
    assert (rows["title"], rows["return"]) == ("Episode 3", ["5"])
    assert rows["steps"] == ["5, from time 5 of lane 1"]
    assert rows["ending"] == ["terminated, with a final observation"]
    assert rows["obs"] == ["(5, 40)", "int32", "800 B"]


def test_empty_ones_show_themselves(path):
    with filled(path=path) as buffer:
        assert shown(buffer)["episodes"] == shown(buffer.episodes)["episodes"] == ["0 finished"]


def test_text_from_a_store_stays_text(tmp_path):
    key, path = "<img src=x onerror=alert(1)>&", tmp_path / '<b>&"'
    segment = stitcher.Segment({key: np.zeros((2, 1))}, None, np.zeros((2, 1)), np.ones((2, 1)))
    with filled(segment, path=path) as buffer:
        pass
    for thing in (buffer, stitcher.open(path), stitcher.open(path)[0]):
        assert f"obs[{key!r}]" in shown(thing)
    assert shown(buffer)["title"] == f"EpisodeBuffer in {path}"


@pytest.mark.parametrize(
    ("nbytes", "text"), [(1, "1 B"), (999, "999 B"), (999_600, "1 MB"), (33_072, "33.1 kB")]
)
def test_sizes(nbytes, text):
    ones = np.ones((1, 1), bool)
    obs = {"a": np.zeros((1, 1, nbytes), np.uint8)}
    episode = filled(stitcher.Segment(obs, None, ones, ones, final_obs=obs)).episodes[0]
    assert shown(episode)["obs['a']"][-1] == text


def test_an_episode_shows_each_part_of_its_return():
    segment = counting(0, 5)
    reward = {"<a>": segment.reward, "b": np.stack([segment.action] * 2, axis=-1)}
    rows = shown(filled(replace(segment, reward=reward)).episodes[1])
    assert (rows["return"], rows["return._a_"], rows["return.b[1]"]) == (["25"], ["5"], ["10"])


def test_a_selection_shows_its_first_episodes(tmp_path):
    filled(counting(0, 50), path=tmp_path / "<b>").close()
    rows = shown(stitcher.open(tmp_path)[[3] * 12])
    assert (rows["title"], rows["steps"]) == ("12 selected episodes", ["60"])
    assert rows["store"] == ["ending", "id", "lane", "start", "length", "return"]
    assert rows["<b>"] == ["terminated", "3", "1", "5", "5", "5"]
    assert shown(stitcher.EpisodeList()) == {"title": "0 selected episodes", "steps": ["0"]}


def test_a_summary_of_goals_shows_the_same_as_text_and_as_a_table():
    goals, places = {"<wood>": 0.75, "stone": 0.25, "iron": 0}, {"ahead": 1, "behind": 0}
    summary = stitcher.GoalSummary(1000, 0.4, 0.5, 0.1, 0.25, -0.9, goals, places, {1: 99, 8: 301})
    rows = shown(summary)
    assert rows.pop("new goal") == ["of relabeled rows"]
    assert rows.pop("title") == repr(summary).splitlines()[0] == "Goals of 1,000 drawn rows"
    assert rows == {
        "relabeled": ["40.0%"],
        "no goal ahead": ["50.0%"],
        "rewarded": ["10.0%, and 25.0% of the relabeled rows"],
        "mean reward": ["-0.9"],
        "new goals": ["100.0% ahead"],
        "steps ahead": ["8 in the median, 8 at most"],
        "never drawn": ["1 of 3 goals"],
        "<wood>": ["75.0%"],
        "stone": ["25.0%"],
    }
    lines = [" ".join(line.split()) for line in repr(summary).splitlines()]
    assert all(f"{name} {text}" in lines for name, (text,) in rows.items())
