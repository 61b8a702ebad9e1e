"""Sampling from stores that are opened read-only: an old run, or those of living actors."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from scipy import stats

import stitcher
from helpers import (
    FUTURE,
    assert_same_bits,
    check_counting,
    check_counting_batch,
    counting,
    draw,
    filled,
    lanes_from,
    python,
    same_first_column,
    with_masks,
)
from stitcher import cli
from stitcher._src.index.episode_index import EpisodeIndex


def files(root):
    return {path: path.stat().st_mtime_ns for path in root.rglob("*")}


@pytest.mark.parametrize("form", [{}, {"n_step": 3, "gamma": 0.5}, {"window": 7}])
def test_an_old_run_is_relabeled_anew_and_left_as_it_is(tmp_path, form):
    filled(counting(0, 103), relabel=FUTURE, capacity=100, path=tmp_path).close()
    before = files(tmp_path)
    relabel = stitcher.Hindsight(same_first_column, strategy="episode", remaps=False)
    expected = draw(filled(counting(0, 103), relabel=relabel, capacity=100), **form)
    relabel = stitcher.Hindsight(same_first_column, strategy="episode")
    assert_same_bits(draw(stitcher.Sampler(tmp_path, relabel=relabel, seed=0), **form), expected)
    assert files(tmp_path) == before


def test_goal_sets_with_rarity_on_a_run_that_had_none(tmp_path):
    filled(with_masks(*[[set(), {0}]] * 8, [set()] * 8 + [{0, 1}]), path=tmp_path).close()
    relabel = stitcher.GoalSet("mask", fraction=1, rarity=1)
    batch = draw(stitcher.Sampler(tmp_path, relabel=relabel), 4096)
    assert batch.goal[batch.index[:, 0] >= 8].mean() == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("prioritize", [None, 1])
def test_rows_are_uniform_over_stores_of_different_sizes(tmp_path, prioritize):
    filled(counting(0, 5, lanes=3), path=tmp_path / "actor-2").close()
    filled(lanes_from(3, counting(0, 20, lanes=2)), path=tmp_path / "actor-10").close()
    (tmp_path / "logs").mkdir()
    sampler = stitcher.Sampler(tmp_path, relabel=FUTURE, prioritize=prioritize)
    batch = draw(sampler, 11_000)
    check_counting_batch(batch)
    assert np.array_equal(batch.goal_index[:, 1], batch.index[:, 1])
    counts = np.unique(batch.obs[:, 0], return_counts=True)[1]
    assert len(counts) == len(sampler) == 55
    assert stats.chisquare(counts).pvalue > 0.001
    newest = np.concatenate([b.obs[:, 0] for b in sampler.passes(4, newest=5)])
    assert sorted(newest) == [4000, 4001, 4002, 19003, 19004]
    if prioritize:
        sampler.update_priorities(np.array([[2, 4, 0]]), [1e12])
        assert (draw(sampler).obs == 2004).all()


def test_a_learner_may_start_first_and_follows_commits_new_stores_and_rollbacks(tmp_path):
    sampler = stitcher.Sampler(tmp_path, refresh_seconds=None, prioritize=1)
    with pytest.raises(stitcher.NotReady, match="No step has been stored"):
        next(sampler.batches(4, timeout=0))
    with filled(counting(0, 10), path=tmp_path / "b") as buffer:
        token = buffer.checkpoint()
        check_counting_batch(next(sampler.batches(4)))
        buffer.add(counting(10, 50))
    filled(lanes_from(2, counting(0, 5)), path=tmp_path / "a").close()
    assert len(sampler) == 20
    sampler.refresh()
    assert len(sampler) == 110
    check_counting_batch(draw(sampler))
    with filled(path=tmp_path / "b", resume=token) as buffer:
        buffer.checkpoint()
    assert draw(sampler).index[:, 0].max() == 9
    assert len(sampler) == 30


ACTOR = """
import itertools, sys
from helpers import *
with filled(capacity=200, path=sys.argv[1]) as buffer:
    for start in itertools.count(0, 7):
        buffer.add(lanes_from(int(sys.argv[2]), counting(start, start + 7)))
        buffer.flush()
        if not start:
            print("started", flush=True)
"""


@pytest.mark.long
def test_a_learner_beside_actors_that_write_and_evict(tmp_path):
    with contextlib.ExitStack() as stack:
        actors = [stack.enter_context(python(ACTOR, tmp_path / str(i), 2 * i)) for i in range(2)]
        for actor in actors:
            stack.callback(actor.kill)
        assert [actor.stdout.readline() for actor in actors] == ["started\n"] * 2
        sampler = stitcher.Sampler(tmp_path, relabel=FUTURE, refresh_seconds=0.2)
        for batch in stack.enter_context(sampler.batches(64)):
            check_counting_batch(batch)
            time, lane, _ = np.asarray(batch.index).T
            if time.min() > 500 and lane.min() < 2 <= lane.max():
                break
    sampler.refresh()
    assert 300 < len(sampler) < 500


@pytest.mark.parametrize("prioritize", [None, 1])
def test_a_draw_that_is_overtaken_takes_no_rows_from_later_ones(tmp_path, prioritize):
    with filled(counting(0, 200), capacity=400, path=tmp_path) as writer:
        writer.flush()
        sampler = stitcher.Sampler(tmp_path, prioritize=prioritize, refresh_seconds=None)
        writer.add(counting(200, 280))
    check_counting_batch(first := draw(sampler))
    assert first.index[:, 0].min() >= 180  # It kept clear of a writer that might have gone on.
    assert len(sampler) == 400
    assert set(draw(sampler, 8192).index[:, 0].tolist()) == set(range(80, 280))


def test_priorities_never_meet_an_older_view_after_a_newer_one(tmp_path, monkeypatch):
    writer = filled(counting(0, 200), capacity=400, path=tmp_path)
    writer.flush()
    sampler = stitcher.Sampler(tmp_path, prioritize=1, refresh_seconds=None)
    index = draw(sampler).index
    writer.add(counting(200, 264))
    writer.flush()

    def move_on():
        writer.add(counting(264, 300))
        writer.close()
        sampler.refresh()
        sampler.update_priorities(index, np.ones(len(index)))

    def evict_slowly(table, floor, times):
        """Lets another thread go first, while a draw that was overtaken trims its view."""
        if floor > 100 and not moves:
            moves.append(pool.submit(move_on))
            wait(moves, timeout=0.5)  # It may have to wait for this draw.
        return evict(table, floor, times)

    evict, moves = EpisodeIndex.evict, []
    monkeypatch.setattr(EpisodeIndex, "evict", evict_slowly)
    with ThreadPoolExecutor() as pool:
        check_counting_batch(draw(sampler))
        moves[0].result()
    assert set(draw(sampler, 8192).index[:, 0].tolist()) == set(range(96, 300))


def test_what_is_not_one_collection_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="not an episode store, or a folder of them"):
        stitcher.Sampler(tmp_path / "missing")
    filled(counting(0, 5), path=tmp_path / "a").close()
    with pytest.raises(ValueError, match="not a key of obs"):
        stitcher.Sampler(tmp_path, relabel=stitcher.Hindsight(same_first_column, achieved="x"))
    filled(counting(0, 5, width=3), path=tmp_path / "b").close()
    with pytest.raises(ValueError, match="b has another schema"):
        stitcher.Sampler(tmp_path)


def test_open_and_the_command_line_show_a_root_as_one_collection(tmp_path, capsys):
    def run(*arguments, code=0):
        assert cli.main([*map(str, arguments), "--json"]) == code
        return json.loads(capsys.readouterr().out)

    root = tmp_path / "root"
    filled(counting(0, 12, lanes=1), path=root / "actor-2").close()
    for name, stop in (("actor-3", 2), ("actor-10", 5)):
        episodes = stitcher.open(root)
        filled(counting(0, stop), path=root / name).close()
    assert (len(episodes), len(episodes.refresh())) == (2, 4)
    assert check_counting(episodes) == 20
    places = [("actor-2", 0), ("actor-2", 1), ("actor-10", 0), ("actor-10", 1)]
    assert [(episode.store, episode.id) for episode in episodes] == places
    assert [e.store for e in episodes[episodes.table()["return"] > 0]] == ["actor-10"]
    assert episodes.stores["actor-2"].by_id(1).start == 5
    assert "actor-2, actor-3, actor-10" in episodes._repr_html_()
    with pytest.raises(ValueError, match=r"belongs to one store.*actor-2"):
        episodes.by_id(0)

    info = run("info", root)
    assert (info["steps"], info["episodes"], info["pending_steps"]) == (26, 4, 6)
    assert info["stored_bytes"] == sum(run("info", s)["stored_bytes"] for s in root.iterdir())
    assert [(row["store"], row["id"]) for row in run("episodes", root)] == places
    assert run("export", root, "--lane=0", "--zarr", tmp_path / "out")["steps"] == 19
    (root / "actor-10/steps/obs/c.0.0.0").unlink()
    assert run("verify", root, code=1)["damaged_episodes"] == ["actor-10/0", "actor-10/1"]
