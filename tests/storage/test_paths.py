"""What people pass as a path, and what else lies in a folder. No bucket is opened here."""

import os
from pathlib import Path

import numpy as np
import pytest
from etils import epath

import stitcher
from helpers import counting, filled, run_python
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


def test_a_store_can_be_made_at_the_top_of_a_volume(tmp_path):
    (tmp_path / "lost+found").mkdir()
    filled(counting(0, 5), path=tmp_path).close()
    assert len(stitcher.open(tmp_path)) == 2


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
