"""A selection is a list, whose table is that of its episodes."""

import copy
import pickle
from dataclasses import replace

import jax
import numpy as np
import pytest

import stitcher
from helpers import assert_same_bits, counting, filled


def paid(start, stop, **options):
    """Each row's reward names its time and its lane."""
    segment = counting(start, stop, **options)
    return replace(segment, reward=segment.obs[..., 0].astype(np.float32))


def check_table(episodes):
    table = stitcher.EpisodeList(episodes).table({"first": lambda e: e.obs[0, 0]})
    whole = [np.nan if e.evicted else np.sum(e.reward[:], dtype=float) for e in episodes]
    np.testing.assert_array_equal(table.pop("return"), whole)
    assert table.pop("first").tolist() == [e.obs[0, 0] for e in episodes]
    if "store" in table:
        assert table.pop("store").tolist() == [e.store or "" for e in episodes]
    assert len(table) == 7
    for name, column in table.items():
        assert column.tolist() == [getattr(episode, name) for episode in episodes]


@pytest.fixture(scope="module")
def episodes():
    return filled(paid(0, 30)).episodes


def test_it_is_the_list_that_it_was(episodes):
    chosen, plain = episodes[[4, 1]], [episodes[4], episodes[1]]
    assert isinstance(chosen, list)
    assert (chosen, repr(chosen)) == (plain, repr(plain))
    assert chosen + plain == plain + chosen == plain * 2 == chosen * 2
    assert jax.tree.map(len, chosen) == [5, 5]
    for made in (chosen + plain, chosen * 2, chosen.copy(), chosen[:1], copy.copy(chosen)):
        assert type(made) is stitcher.EpisodeList
    same_plain, same_chosen = plain, chosen
    plain += chosen
    chosen += chosen[:1]
    assert (len(same_plain), len(same_chosen)) == (4, 3)
    with pytest.raises(TypeError):
        chosen + 1
    with pytest.raises(IndexError):
        chosen[3]


def test_it_pickles(tmp_path):
    filled(paid(0, 30), path=tmp_path).close()
    chosen = stitcher.open(tmp_path)[[4, 1]]
    again = pickle.loads(pickle.dumps(chosen))
    assert (type(again), again) == (stitcher.EpisodeList, chosen)
    assert_same_bits(again.table(), chosen.table())


def test_it_is_indexed_by_its_own_table(episodes):
    chosen = episodes[::-1]
    frame = chosen.to_pandas().sort_values("id")
    assert [e.id for e in chosen[chosen.table()["lane"] == 1]] == [11, 9, 7, 5, 3, 1]
    assert [e.id for e in chosen[frame["id"] < 3]] == [0, 1, 2]
    assert [e.id for e in chosen[frame.index[:2]][[-1, 0, 0]]] == [1, 0, 0]
    assert chosen[np.int32(0)] == chosen[0] == episodes[11]
    for wrong in ([12], np.ones(3, bool)):
        with pytest.raises(IndexError):
            chosen[wrong]


def test_the_table_follows_the_list(episodes):
    chosen = episodes[[7, 2, 7]]
    check_table(chosen)
    chosen.append(episodes[0])
    chosen.sort(key=lambda e: -e.id)
    chosen[0] = episodes[9]
    assert chosen.table()["id"].tolist() == [9, 7, 2, 0]
    check_table(chosen)
    check_table(episodes[::-1])
    assert_same_bits(episodes[:].table(), episodes.table())
    chosen.append(None)
    with pytest.raises(TypeError, match="Item 4 of the list is a NoneType"):
        chosen.table()


@pytest.mark.filterwarnings("ignore:Episodes outlive")
def test_episodes_may_be_of_several_stores_and_moments(episodes, tmp_path):
    for name, lanes in (("a", 1), ("b", 3)):
        filled(paid(0, 12, lanes=lanes, length=4), path=tmp_path / name).close()
    buffer = filled(paid(0, 40, length=7), capacity=128)
    early = buffer.episodes[:2]
    buffer.add(paid(40, 200, length=7))
    buffer.wait()
    late, both = buffer.episodes[:2], stitcher.open(tmp_path)
    assert late[0].evicted
    check_table(both[[5, 0]] + episodes[:1] + late + early + both[[0, 4]])
    assert_same_bits(both[:].table(), both.table())


def test_an_empty_one_has_the_columns_of_its_origin(episodes, tmp_path):
    segment = counting(0, 5)
    filled(replace(segment, reward={"a": segment.reward}), path=tmp_path / "run").close()
    columns = {"long": lambda e: e.length > 1}
    for origin in (episodes, stitcher.open(tmp_path)):
        for empty in (origin[:0], origin[:][[]]):
            frame = empty.to_pandas(columns)
            assert frame.empty
            assert list(frame) == list(origin.table(columns))
            assert empty[frame["long"] & (frame["return"] > 0)] == []
    assert stitcher.EpisodeList().to_pandas().dtypes.equals(episodes.to_pandas().dtypes)


def test_its_table_reads_its_own_episodes_alone(decoded):
    episodes = filled(paid(0, 2560)).episodes
    decoded.clear()  # The writer reads some final observations too.
    episodes[[0, 1000, 0]].table()
    assert sum(read.chunks for read in decoded) == 2
    episodes.table()
    assert sum(read.chunks for read in decoded) == 2 + 20
