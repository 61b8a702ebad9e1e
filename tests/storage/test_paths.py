"""What people pass as a path, and what else lies in a folder."""

import os
from pathlib import Path

import numpy as np
import pytest
from etils import epath

import stitcher
from helpers import check_counting, contents, counting, filled, run_python
from stitcher import export
from stitcher.plots import Animation
from stitcher_storage import locate


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (epath.Path("gs://bucket/run") / "replay", "gcs://bucket/run/replay"),
        (epath.Path("s3://bucket/run"), "s3://bucket/run"),
        ("gcs_grpc://bucket/run", "gcs_grpc://bucket/run"),
    ],
    ids=str,
)
def test_a_url_is_never_a_local_folder(path, expected):
    assert locate(path).path == expected
    with pytest.raises(ValueError, match="is a URL"):
        export.to_zarr(filled(counting(0, 5)).episodes, path)
    with pytest.raises(ValueError, match="is a URL"):
        Animation(b"").save(path)


@pytest.mark.parametrize(
    ("path", "message"),
    [(Path("gs://bucket/run"), "lost a slash"), ("S4+x.y://bucket/run", "Expected a URL")],
)
def test_a_url_that_cannot_be_used_is_refused(tmp_path, monkeypatch, path, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        filled(path=path)
    assert not list(tmp_path.iterdir())


def test_local_paths_of_any_class_stay_local(tmp_path):
    filled(counting(0, 5), path=epath.Path(tmp_path) / "gs:").close()
    with os.scandir(tmp_path) as entries:
        assert len(stitcher.open(next(entries))) == 2


UNREADABLE = """
import os, sys, tempfile, warnings
from helpers import *
with tempfile.TemporaryDirectory() as root:
    os.chmod(root, 0o755)
    filled(counting(0, 5), path=root + "/actor").close()
    def count():
        return len(stitcher.Sampler(root)), len(stitcher.open(root)), stitcher.verify(root).ok
    count()  # Imports all that is needed while the files can be read.
    for name in ("lost+found", "private"):
        os.mkdir(f"{root}/{name}", 0)
    if is_root := os.getuid() == 0:
        os.setresuid(65534, 65534, 0)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", UserWarning)
        print(*count(), {os.path.basename(str(w.message).split()[0]) for w in said})
    if is_root:
        os.setresuid(0, 0, 0)
"""


def test_a_folder_that_cannot_be_entered_does_not_stop_a_reader():
    assert run_python(UNREADABLE) == "10 2 True {'private'}\n"


def scatter_litter(root):
    for folder in [root, *filter(Path.is_dir, root.rglob("*"))]:
        for name in (".DS_Store", "Thumbs.db", "Desktop.ini", "._zarr.json", "._c.0.0.0"):
            (folder / name).write_bytes(b"\0\0\0\1Bud1")
        for name in ("lost+found", ".ipynb_checkpoints", "@eaDir/zarr.json"):
            (folder / name).mkdir(parents=True, exist_ok=True)


@pytest.mark.parametrize("saved", [False, True])
def test_a_folder_with_litter_alone_takes_a_store(tmp_path, saved):
    scatter_litter(tmp_path)
    before = contents(tmp_path)
    if saved:
        filled(counting(0, 5)).save(tmp_path)
    else:
        filled(counting(0, 5), path=tmp_path).close()
    assert check_counting(stitcher.open(tmp_path)) == 10
    assert before.items() < contents(tmp_path).items()


def test_litter_in_a_store_or_around_it_harms_nothing(tmp_path):
    with filled(path=(store := tmp_path / "actor")) as buffer:
        empty = buffer.checkpoint()
        buffer.add(counting(0, 5))
    scatter_litter(tmp_path)
    filled(counting(5, 10), path=store, resume=True).close()
    assert check_counting(stitcher.open(tmp_path)) == len(stitcher.Sampler(tmp_path)) == 20
    assert stitcher.verify(tmp_path, progress=False).ok
    filled(counting(0, 15), path=store, resume=empty).close()  # This deletes all the arrays.
    assert check_counting(stitcher.open(store)) == 30


@pytest.mark.parametrize("name", ["notes.txt", ".env"])
def test_the_refusal_of_a_folder_names_a_file_in_it(tmp_path, name):
    scatter_litter(tmp_path)
    (tmp_path / name).touch()
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=f"not empty.*it holds '{name}'"):
        filled(path=tmp_path)
    assert contents(tmp_path) == before


def test_a_prefix_with_litter_alone_takes_a_store(s3):
    spec = s3.spec("run")
    for key in (".DS_Store", ".ipynb_checkpoints/a.ipynb", "notes.txt"):
        locate(spec).kvstore.write(key, b"x").result()
    with pytest.raises(FileExistsError, match=r"it holds 'notes\.txt'"):
        filled(path=spec)
    locate(spec).kvstore.write("notes.txt", None).result()
    filled(counting(0, 5), path=spec).close()
    assert check_counting(stitcher.open(spec)) == 10


def test_a_sampler_on_other_data_says_that_it_is_no_store(tmp_path):
    exported = export.to_zarr(filled(counting(0, 5)).episodes, tmp_path / "x", progress=False)
    with pytest.raises(FileNotFoundError, match="not an episode store, but other Zarr data"):
        stitcher.Sampler(exported)
    np.savez(tmp_path / "demos.npz", obs=np.zeros(3))  # Actors may yet come to such a folder.
    with pytest.raises(stitcher.NotReady, match="not an episode store, and holds none") as caught:
        stitcher.Sampler(tmp_path).sample(4)
    assert "unfinished=True" not in str(caught.value)


def test_verify_takes_a_root(tmp_path):
    for name in ("a", "b"):
        filled(counting(0, 5), path=tmp_path / name).close()
    assert stitcher.verify(tmp_path, progress=False) == stitcher.Report([], {})
    (lost := tmp_path / "b/steps/obs/c.0.0.0").unlink()
    report = stitcher.verify(tmp_path, progress=False)
    assert (report.damaged_episodes, list(report.damaged_files)) == (["b/0", "b/1"], [lost])
