"""Recognizes unsupported formats, so that they are not misread or reported as damaged."""

import re
from pathlib import Path

from stitcher.datasets._source import Source

_WAY_OUT = (
    "That format is not read. Load it with its own library, and give each episode to add_episode "
    "as a Segment, or save flat arrays with np.savez."
)
_FIRST_BYTES = {
    rb"PAR1": "a Parquet file without LeRobot's episode_index, as RLlib saves",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file, as Hugging Face's datasets saves",
    rb"\x93NUMPY": "a .npy file, with one array",
    rb"\x1f\x8b": "compressed with gzip",
    rb"BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed with bzip2, xz or zstd",
    rb"\x89MCAP|#ROSBAG": "a ROS bag",
    rb"MATLAB": "a MATLAB file",
    rb"....ftyp": "a video",
    rb'.{8}\{"': "a safetensors file",
}
_FILES = {
    "dataset_info.json": "a data set of TensorFlow Datasets (RLDS) or of Hugging Face",
    "*.parquet": "a folder of Parquet files",
}
_GROUPS = {
    r"(data/)?(traj|demo)_\d+/": "a group for each episode, but is not HDF5",
    r"episode_\d+/": "a group for each episode, as Minari saves beside a metadata.json",
    r"observations_\d+$": "arrays for each episode, as d3rlpy 2 saves",
}
_ARRAYS = {
    ("step_type", "next_step_type"): "a trajectory of TF-Agents",
}


def refuse_file(path: Path, start: bytes) -> ValueError:
    """Returns the error for a file with these first bytes, which is not `.npz`, HDF5 or zip."""
    if not start:
        return ValueError(f"{path} is empty. Save or download the data set again.")
    if start.startswith(b"version https://git-lfs"):
        return ValueError(f"{path} is only a pointer of Git LFS. Fetch the data with git lfs pull.")
    if ".tfrecord" in path.name:
        return ValueError(f"{path} is a TFRecord file, as RLDS saves. {_WAY_OUT}")
    if path.suffix == ".json" and (data := path.with_suffix(".h5")).is_file():
        return ValueError(f"{path} only describes the episodes. Give the path {data}.")
    for pattern, what in _FIRST_BYTES.items():
        if re.match(pattern, start, re.DOTALL):
            return ValueError(f"{path} is {what}. {_WAY_OUT}")
    if start.startswith(b"\x80"):
        return refuse_pickle(path)
    return ValueError(f"{path} is not a .npz, HDF5 or zipped Zarr file. {_WAY_OUT}")


def refuse_pickle(path: Path) -> ValueError:
    return ValueError(
        f"{path} looks like a pickle, as pickle.dump and torch.save write, which can run code and "
        "is never loaded. If you trust it, load it yourself and save its arrays with np.savez."
    )


def check_zip(path: Path, names: list[str]) -> None:
    if any(name.endswith("/data.pkl") for name in names):
        raise refuse_pickle(path)
    if names and not any(name.endswith(".npy") for name in names):
        raise ValueError(
            f"{path} is a zip file of other files, such as {names[-1]}. Unpack it, and give the "
            "path of the data set in it."
        )


def check_folder(path: Path) -> None:
    for pattern, what in _FILES.items():
        if any(path.glob(pattern)):
            raise ValueError(f"{path} is {what}. {_WAY_OUT}")


def check_arrays(source: Source) -> None:
    """Raises for a known unsupported layout, unless the user names the arrays of one group."""
    for names, what in _ARRAYS.items():
        if all(name in source for name in names):
            raise source.error(f"holds {what}. {_WAY_OUT}")
    for pattern, what in _GROUPS.items() if not source.names("obs") else ():
        if any(re.match(pattern, column.name) for column in source.columns.values()):
            raise source.error(f"has {what}. {_WAY_OUT}")
