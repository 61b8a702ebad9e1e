"""Episodes behave like sequences, and their leaves like arrays."""

import jax.numpy as jnp
import numpy as np
import pytest

import stitcher
from helpers import FUTURE, assert_same_bits, check_counting, counting, filled
from stitcher._src.index import loading


@pytest.mark.parametrize(
    "index",
    [
        3,
        -1,
        np.int32(2),
        (),
        ...,
        slice(None),
        slice(2, 9, 3),
        slice(None, None, -1),
        slice(5, 5),
        (4, 7),
        (slice(1, 4), 0),
        (..., 2),
        (None, 3),
        [5, 1, 1],
        ([1, 2], [3, 4]),
        (slice(0, 2), [3, 4]),
        np.array([[0, 1], [9, 8]]),
        np.arange(20) % 3 == 0,
        np.eye(20, 40, dtype=bool),
    ],
    ids=lambda index: type(index).__name__,
)
def test_leaves_are_indexed_like_arrays(index):
    obs = np.arange(20 * 2 * 40, dtype=np.int32).reshape(20, 2, 40)
    done = np.arange(40).reshape(20, 2) >= 38
    episode = filled(stitcher.Segment(obs, None, np.zeros((20, 2)), done)).episodes[1]
    assert (episode.obs.shape, episode.obs.dtype, len(episode.obs)) == ((20, 40), np.int32, 20)
    assert_same_bits(episode.obs[index], obs[:, 1][index])


def test_episodes_are_a_read_only_sequence():
    episodes = filled(counting(0, 15)).episodes
    assert [e.id for e in episodes] == list(range(6))
    assert [e.id for e in episodes[::-2]] == [5, 3, 1]
    assert (episodes[-1].start, episodes[-1].remaps, episodes[-1].goal) == (10, None, None)
    with pytest.raises(IndexError, match="no episode 6"):
        episodes[6]
    with pytest.raises(IndexError):
        episodes[0].obs[5]
    with pytest.raises(TypeError):
        episodes[0].obs[0] = 0
    assert list(filled().episodes) == []


def test_operators_work_on_the_values():
    action = filled(counting(0, 5)).episodes[0].action
    assert (action == 3).tolist() == [False, False, False, True, False]
    assert np.sum(2 * action) == 20


def test_changing_what_was_read_changes_nothing_stored():
    episode = filled(counting(0, 5)).episodes[1]
    np.asarray(episode.obs)[:] = 0
    assert episode.obs[0, 0] == 1


def test_only_what_is_asked_for_is_decoded(decoded):
    buffer = filled(counting(0, 640, length=640), relabel=FUTURE)
    obs = buffer.episodes[0].obs
    assert decoded == []
    assert obs[100:104, 0].tolist() == [100_000, 101_000, 102_000, 103_000]
    assert [read.chunks for read in decoded] == [1]


def test_rows_of_an_episode_stay_lazy(decoded):
    episode = filled(counting(0, 640, length=640)).episodes[1]
    rows = episode[630::3]
    assert (decoded, rows.obs.shape, rows.goal) == ([], (4, 40), None)
    assert rows.obs[1:3, 0].tolist() == [633_001, 636_001]
    assert [read.chunks for read in decoded] == [1]
    assert rows.terminated.tolist() == [False, False, False, True]
    assert not rows.truncated.any()
    row = episode[-1]
    assert (row.obs.shape, row.obs[0], row.action, row.terminated) == ((40,), 639_001, 639, True)
    assert episode[[5, 2]].action[:].tolist() == [5, 2]


def test_loops_end_with_the_episode():
    episode = filled(counting(0, 5, lanes=1, width=2**19)).episodes[0]  # Read two rows at a time.
    assert [row.action for row in episode] == [0, 1, 2, 3, 4]
    assert [obs[0] for obs in episode.obs] == [0, 1000, 2000, 3000, 4000]


def messy(steps, lanes, dtype=np.float32):
    rng = np.random.default_rng(0)
    terminated, truncated = rng.random((2, steps, lanes)) < 0.06
    reward = rng.integers(-4, 9, (steps, lanes)).astype(dtype)
    return stitcher.Segment(np.zeros((steps, lanes)), None, reward, terminated, truncated)


@pytest.mark.parametrize(
    ("autoreset", "dtype", "block"),
    [("same_step", np.float32, 2**20), ("next_step", jnp.bfloat16, 35), ("same_step", bool, 1)],
)
@pytest.mark.filterwarnings("ignore:Episodes outlive")
def test_the_table_agrees_with_the_episodes(path, monkeypatch, autoreset, dtype, block):
    monkeypatch.setattr("stitcher._src.inspect.columns._BLOCK_REWARDS", block)
    segment = messy(200, 5, dtype)
    with filled(segment, capacity=500, autoreset=autoreset, path=path) as buffer:
        episodes = buffer.episodes
    table = (stitcher.open(path) if path else episodes).table()
    rewards = [segment.reward[e.start : e.start + e.length, e.lane] for e in episodes]
    whole = np.where(table["evicted"], np.nan, [x.astype(float).sum() for x in rewards])
    np.testing.assert_array_equal(table.pop("return"), whole)
    for name, column in table.items():
        assert column.tolist() == [getattr(episode, name) for episode in episodes]
    assert all(table[name].any() for name in ("evicted", "terminated", "truncated"))
    table["lane"][:] = -1
    assert episodes[0].lane >= 0


def test_a_bad_reward_spoils_one_return():
    segment = counting(0, 20)
    segment.reward[[1, 6, 7], 1] = np.nan, np.inf, -np.inf
    returns = filled(segment).episodes.table()["return"]
    np.testing.assert_array_equal(returns, [0, np.nan, 0, np.nan, 0, 5, 0, 5])


@pytest.mark.parametrize("segments", [[], [counting(0, 3)]], ids=["no steps", "no endings"])
def test_an_empty_table_has_its_columns(segments):
    frame = filled(*segments).episodes.to_pandas()
    assert frame.empty
    assert frame.dtypes.equals(filled(counting(0, 5)).episodes.to_pandas().dtypes)


@pytest.mark.filterwarnings("ignore:Episodes outlive")
def test_the_table_chooses_episodes_after_eviction():
    episodes = filled(messy(200, 5), capacity=500).episodes
    table, frame = episodes.table(), episodes.to_pandas().sort_values("return")
    good = frame[frame["return"] > 20]
    assert episodes[0].id > 0
    assert 0 < len(good) < len(frame)
    assert [e.id for e in episodes[table["return"] > 20]] == sorted(good["id"])
    for index in (good.index, frame["return"] > 20, list(good.index)):
        assert [e.id for e in episodes[index]] == list(good["id"])
    assert [episodes.by_id(id).length for id in good["id"]] == list(good["length"])
    assert episodes[[]] == []
    with pytest.raises(IndexError, match=f"The ids are {episodes[0].id} to"):
        episodes.by_id(0)
    with pytest.raises(IndexError):
        episodes[np.ones(3, bool)]


def test_opening_reads_no_long_table(tmp_path, monkeypatch):
    filled(counting(0, 500), path=tmp_path, capacity=800).close()
    whole, read, reads = stitcher.open(tmp_path), loading.read_episodes, []
    monkeypatch.setattr("stitcher._src.inspect.episodes._AT_ONCE", 100)
    monkeypatch.setattr("stitcher._src.inspect.episodes._PAGE", 64)
    monkeypatch.setattr(loading, "read_episodes", lambda *a: reads.append(a[1:]) or read(*a))
    episodes = stitcher.open(tmp_path)
    assert (len(episodes), reads) == (len(whole), [])
    assert list(map(repr, episodes)) == list(map(repr, whole))
    assert reads == [(whole[0].id, 64), (64, 128), (128, 192), (192, 200)]
    assert check_counting(episodes[::40]) > 0
    assert_same_bits(episodes.table(), whole.table())


@pytest.mark.parametrize(("unreached", "state", "id"), [(0, 2, 1), (1, -1, 0)])
def test_a_goal_set_s_remaps_are_a_state_and_an_id(unreached, state, id):
    mask = np.array([[0, 0], [0, 0], [0, 1], [0, 1]], bool)[:, None]
    zeros, done = np.zeros((4, 1), np.int32), np.arange(4)[:, None] == 3
    segment = stitcher.Segment({"m": mask}, None, zeros, done, final_obs={"m": mask}, goal=zeros)
    episode = filled(segment, relabel=stitcher.GoalSet("m", k=3, unreached=unreached)).episodes[0]
    assert episode.remaps[:].tolist() == [[state] * 3] * 2 + [[-1] * 3] * 2
    assert episode.remap_ids[:].tolist() == [[id] * 3] * 2 + [[-1] * 3] * 2
    assert filled(counting(0, 5), relabel=FUTURE).episodes[0].remap_ids is None


def test_an_episode_is_in_its_sequence_and_in_no_other(tmp_path):
    other = filled(counting(0, 10)).episodes
    with filled(counting(0, 5), path=tmp_path / "run") as buffer:
        token, early = buffer.checkpoint(), buffer.episodes
        buffer.add(counting(5, 10))
    for episodes in (buffer.episodes, stitcher.open(tmp_path / "run"), stitcher.open(tmp_path)):
        assert episodes[0] in episodes
        assert (episodes.index(early[1]), episodes.count(early[1])) == (1, 1)
        assert len({*episodes, *early}) == 4
        assert episodes[2] not in early
        assert other[0] not in episodes
        assert 0 not in episodes
    assert other[0] in other
    with filled(counting(5, 10), path=tmp_path / "run", resume=token) as rolled_back:
        assert episodes[2] not in rolled_back.episodes
