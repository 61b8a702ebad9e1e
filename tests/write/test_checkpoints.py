"""The newest checkpoints keep their steps, at a cost that is shown. `load=` only reads a store."""

import json

import pytest

import stitcher
from helpers import FUTURE, assert_same_bits, check_counting, contents, counting, draw, filled
from stitcher.cli import main
from stitcher_storage import Store

OPTIONS = {"capacity": 200, "relabel": FUTURE}


def reopened(buffer, path, tmp_path, token, **options):
    """Ends a buffer on disk or in RAM, and goes back to a token in the same kind of place."""
    buffer.close()
    if path:
        return filled(path=path, resume=token, **OPTIONS | options)
    if not (tmp_path / "saved").exists():
        buffer.save(tmp_path / "saved")
    return filled(load=tmp_path / "saved", resume=token, **OPTIONS | options)


def shard_bytes(path):
    return sum(file.stat().st_size for file in path.rglob("c.*"))


@pytest.mark.parametrize("later", [3, 60, 1000])
@pytest.mark.parametrize("which", [0, 1])
def test_a_full_buffer_comes_back_whole_however_far_it_went_on(path, tmp_path, which, later):
    buffer, points = filled(counting(0, 300), path=path, **OPTIONS), []
    for now in (307, 314 + later):
        buffer.add(counting(buffer.stats().added_steps // 2, now))
        points.append((now, buffer.checkpoint(), buffer.stats().steps, len(buffer), draw(buffer)))
    buffer.add(counting(now, now + later))
    now, token, steps, transitions, batch = points[which]
    for _ in range(2):  # A job may die again before its next checkpoint.
        buffer = reopened(buffer, path, tmp_path, token)
        assert (buffer.stats().steps, len(buffer)) == (steps, transitions)
        assert steps >= OPTIONS["capacity"]
        assert_same_bits(draw(buffer), batch)
        buffer.add(counting(now, now + later))
        buffer.wait()
        check_counting(buffer.episodes)
    buffer.close()
    assert stitcher.verify(path or tmp_path / "saved", progress=False).ok


def test_a_checkpoint_outlives_a_run_that_resumed_without_it(tmp_path):
    with filled(counting(0, 153), path=tmp_path, **OPTIONS) as buffer:
        token, batch = buffer.checkpoint(), draw(buffer)
    for start, stop in [(153, 158), (158, 700)]:
        filled(counting(start, stop), path=tmp_path, resume=True, **OPTIONS).close()
    with filled(path=tmp_path, resume=token, **OPTIONS) as buffer:
        assert_same_bits(draw(buffer), batch)


def test_kept_bytes_are_shown_and_then_freed(path, capsys):
    buffer, kept = filled(path=path, **OPTIONS), []
    for start in range(0, 2000, 400):
        buffer.add(counting(start, start + 200))
        buffer.checkpoint()
        buffer.add(counting(start + 200, start + 400))
        buffer.flush()
        kept.append((stats := buffer.stats()).checkpoint_bytes)
    assert 0 < kept[0] < stats.stored_bytes
    assert kept[1] > 2 * kept[0]
    assert kept[2:] == pytest.approx([kept[2]] * 3, rel=0.25)  # Two checkpoints, and no more.
    assert "besides the total" in buffer._repr_html_()
    if path:
        on_disk = shard_bytes(path)
        assert stats.stored_bytes + stats.checkpoint_bytes == pytest.approx(on_disk, rel=0.02)
        main(["info", "--json", str(path)])
        info = json.loads(capsys.readouterr().out)
        assert info["checkpoint_bytes"] == stats.checkpoint_bytes == on_disk - info["stored_bytes"]
        main(["info", str(path)])
        assert "kB besides the total" in capsys.readouterr().out
    for _ in range(2):
        buffer.checkpoint()
    buffer.close()
    assert buffer.stats().checkpoint_bytes == 0
    if path:
        assert shard_bytes(path) == pytest.approx(stats.stored_bytes, rel=0.02)


def test_resuming_with_fewer_checkpoints_frees_the_others(tmp_path, capsys):
    with filled(counting(0, 150), path=tmp_path, **OPTIONS) as buffer:
        buffer.checkpoint()
        buffer.add(counting(150, 500))
    for keep, has_kept in [(1, True), (0, False)]:
        with filled(path=tmp_path, resume=True, keep_checkpoints=keep, **OPTIONS) as again:
            again.add(counting(500, 501))
        kept = again.stats().checkpoint_bytes
        assert kept == buffer.stats().checkpoint_bytes * has_kept
        main(["info", "--json", str(tmp_path)])
        assert shard_bytes(tmp_path) == json.loads(capsys.readouterr().out)["stored_bytes"] + kept


@pytest.mark.parametrize(("later", "held"), [(50, 20), (200, 0)])
def test_steps_that_are_gone_are_counted(path, tmp_path, later, held):
    options = {"capacity": 60, "keep_checkpoints": 0}
    buffer = filled(counting(0, 30), path=path, **OPTIONS | options)
    token = buffer.checkpoint()
    buffer.add(counting(30, later))
    message = rf"^{60 - held} of the checkpoint's steps have been .*shrink=True.* the {held} that"
    with pytest.raises(ValueError, match=message):
        reopened(buffer, path, tmp_path / "first", token, **options)
    buffer = reopened(buffer, path, tmp_path, token, shrink=True, **options)
    assert check_counting(buffer.episodes) == buffer.stats().steps == held
    buffer.add(counting(30, 40))
    buffer.close()
    assert check_counting(stitcher.open(path) if path else buffer.episodes) == held + 20


def test_a_token_that_was_replaced_gets_what_the_next_one_keeps(tmp_path):
    options = {"path": tmp_path, "capacity": 60, "keep_checkpoints": 1}
    with filled(counting(0, 30), **options) as buffer:
        token = buffer.checkpoint()
        buffer.add(counting(30, 40))
        buffer.checkpoint()
        buffer.add(counting(40, 200))
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="20 of the checkpoint's steps"):
        filled(resume=token, **options)
    assert contents(tmp_path) == before
    buffer = filled(resume=token, shrink=True, **options)
    buffer.close()
    assert check_counting(buffer.episodes) == 40


def test_verify_reads_what_only_a_checkpoint_keeps(tmp_path):
    with filled(counting(0, 100), path=tmp_path, **OPTIONS) as buffer:
        buffer.checkpoint()
        buffer.add(counting(100, 500))
    (file := tmp_path / "steps/obs/c.1.0.0").unlink()
    report = stitcher.verify(tmp_path, progress=False)
    assert (report.damaged_episodes, list(report.damaged_files)) == ([], [file])
    assert "only a checkpoint needs" in report.damaged_files[file]


@pytest.mark.parametrize("with_token", [False, True])
def test_load_gives_what_resuming_gives_and_leaves_the_folder_alone(tmp_path, with_token):
    with filled(counting(0, 153), path=tmp_path, **OPTIONS) as writer:
        resume = writer.checkpoint() if with_token else False
        writer.add(counting(153, 402))
        writer.flush()
        before, results = contents(tmp_path), []

        def go_on(buffer):
            with buffer:
                first, now = draw(buffer), buffer.stats().added_steps // 2
                buffer.add(counting(now, now + 50))
                buffer.checkpoint()
                results.append((first, draw(buffer), len(buffer)))

        for _ in range(2):  # It needs no lock.
            go_on(filled(load=tmp_path, resume=resume, **OPTIONS))
        assert contents(tmp_path) == before
    go_on(filled(path=tmp_path, resume=resume or True, **OPTIONS))
    assert_same_bits(results[:2], [results[2]] * 2)


def test_load_needs_the_folder_no_longer_and_saves_again(tmp_path):
    filled(counting(0, 153), **OPTIONS).save(tmp_path / "a")
    buffer = filled(load=tmp_path / "a", **OPTIONS)
    (tmp_path / "a").rename(tmp_path / "moved")
    buffer.save(tmp_path / "b")
    assert check_counting(buffer.episodes) == check_counting(stitcher.open(tmp_path / "b")) >= 200
    assert stitcher.verify(tmp_path / "b", progress=False).ok


def test_load_beside_a_writer_that_evicts_needs_a_checkpoint(tmp_path, monkeypatch):
    writer, in_ram = filled(counting(0, 153), path=tmp_path, **OPTIONS), Store.in_ram

    def overtaken(folder, commit):
        now = writer.stats().added_steps // 2
        writer.add(counting(now, now + 200))
        writer.flush()
        return in_ram(folder, commit)

    monkeypatch.setattr(Store, "in_ram", overtaken)
    with writer:
        writer.flush()
        with pytest.raises(stitcher.Evicted, match="Load a checkpoint that it keeps"):
            filled(load=tmp_path, **OPTIONS)
        token, batch = writer.checkpoint(), draw(writer)
        assert_same_bits(draw(filled(load=tmp_path, resume=token, **OPTIONS)), batch)


def test_load_refuses_by_name(tmp_path):
    store = tmp_path / "store"
    filled(counting(0, 153), **OPTIONS).save(store)
    for options, error, message in [
        ({"path": tmp_path / "new"}, ValueError, "give only one"),
        ({"load": tmp_path / "none"}, FileNotFoundError, "not an episode store"),
        ({"relabel": None}, ValueError, "strategy 'future'"),
        ({"capacity": 1}, ValueError, "capacity=1"),
        ({"resume": filled().checkpoint()}, ValueError, "not in the history"),
        ({"keep_checkpoints": -1}, ValueError, "keep_checkpoints"),
    ]:
        with pytest.raises(error, match=message):
            filled(**OPTIONS | {"load": store} | options)
    assert list(tmp_path.iterdir()) == [store]
    (store / "steps/obs/c.5.0.0").write_bytes(b"")
    with pytest.raises(stitcher.DamagedStore, match=r"c\.5\.0\.0 is damaged"):
        filled(load=store, **OPTIONS)
