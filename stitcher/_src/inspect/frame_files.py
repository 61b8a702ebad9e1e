"""Reads the first frames of a `.npy` or `.npz` file for `advise`, and finds their axis of lanes."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from stitcher._src.base.arrays import DType, HostArray

Shape = tuple[int, ...]

_HOW_TO_SAVE = "Save one array of numbers, [T, ...] or [T, B, ...], with np.save."


class Frames(NamedTuple):
    """The first steps of an array in a file.

    Attributes:
        key: Its name in a `.npz` file.
        shape: The shape of the whole array.
        lane_axis: Whether it is `[T, B, ...]`, and not `[T, ...]`.
    """

    array: HostArray
    key: str | None
    shape: Shape
    lane_axis: bool


class Header(NamedTuple):
    shape: Shape
    fortran_order: bool
    dtype: DType

    @property
    def frame_bytes(self) -> int:
        """The array's size in bytes, or 0 if it cannot hold frames."""
        usable = self.shape and self.dtype.kind in "biufc"
        return math.prod(self.shape) * self.dtype.itemsize if usable else 0


def is_file_of_frames(path: Path) -> bool:
    """Whether a path is a file of frames, not a store. A missing path is judged by its suffix."""
    return path.is_file() or (path.suffix.lower() in (".npy", ".npz") and not path.is_dir())


def read_frames(
    path: Path, *, key: str | None, lane_axis: bool | None, steps: int, nbytes: int
) -> Frames:
    """Reads as many steps as fit in `nbytes`, but at least `steps` if the file has that many.

    Args:
        key: The array of a `.npz` file. By default, the largest.
        lane_axis: `None` infers it from the shapes.

    Raises:
        ValueError: The file is empty, damaged or of another kind, or has no such frames.
    """
    with path.open("rb") as file, _parsing(path):
        is_archive = file.peek(2).startswith(b"PK")
        headers = archive_headers(file) if is_archive else {"": read_header(file)}
    name = _choose(path, headers, key)
    header = headers[name]
    count = max(steps, nbytes * header.shape[0] // header.frame_bytes)
    with _parsing(path):
        array = _read_rows(path, name, count) if is_archive else np.load(path, "r")[:count]
    if lane_axis is None:
        lane_axis = _has_lanes(header, (other.shape for other in headers.values()))
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    return Frames(array, name or None, header.shape, lane_axis)


def _choose(path: Path, headers: dict[str, Header], key: str | None) -> str:
    found = ", ".join(f"{name} {x.dtype}{list(x.shape)}".strip() for name, x in headers.items())
    found = found or "nothing"
    if key is not None and key not in headers:
        raise ValueError(f"{path} has no array named {key!r}. It holds: {found}.")
    name = key or max(headers, key=lambda name: headers[name].frame_bytes, default=None)
    if name is None or not headers[name].frame_bytes:
        where = f" in {key!r}" if key else ""
        pickled = any(header.dtype.hasobject for header in headers.values())
        note = " Objects, such as a dict, are a pickle, which is never read." * pickled
        raise ValueError(f"{path} has no frames{where}. It holds: {found}.{note} {_HOW_TO_SAVE}")
    return name


def _has_lanes(frames: Header, beside: Iterable[Shape]) -> bool:
    """Infers a lane axis from the other arrays, such as rewards, or else from the frames' shape."""
    shape = frames.shape
    others = [other for other in beside if other != shape and other[:1] == shape[:1]]
    if len(shape) < 3 or any(other[:2] != shape[:2] for other in others):
        return False
    return shape[:2] in others or not is_picture(shape[1:], frames.dtype)


def is_picture(shape: Shape, dtype: DType) -> bool:
    def are_sides(height: int, width: int) -> bool:
        return min(height, width) >= 32 and max(height, width) <= 2 * min(height, width)

    match shape:
        case (height, width):
            return are_sides(height, width) and (height == width or dtype == np.uint8)
        case (height, width, channels) if height == width != channels:
            return True
        case (height, width, 1 | 3 | 4) | (1 | 3, height, width):
            return are_sides(height, width)
    return False


def archive_headers(file: IO[bytes]) -> dict[str, Header]:
    headers = {}
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as member:
                    headers[name.removesuffix(".npy")] = read_header(member)
    return headers


def read_header(file: IO[bytes]) -> Header:
    first = npy.read_magic(file) == (1, 0)
    return Header(*(npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file))


def _read_rows(path: Path, name: str, count: int) -> HostArray:
    """Reads the first rows of an array in a `.npz` file. NumPy would decompress all of it."""
    with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
        shape, fortran_order, dtype = read_header(file)
        if not fortran_order:  # Or else the first rows are spread over the whole file.
            shape = (min(count, shape[0]), *shape[1:])
        values = np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype)
    return values.reshape(shape, order="F" if fortran_order else "C")[:count]


@contextlib.contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        cause = "damaged, cut short, or not a .npy or .npz file" if path.stat().st_size else "empty"
        raise ValueError(f"{path} is {cause}. {_HOW_TO_SAVE}") from error
