"""Opens `.npz` and HDF5 files as columns."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from stitcher._src.base.arrays import HostArray
from stitcher._src.inspect.frame_files import Header, archive_headers, read_header
from stitcher.datasets._columns import Column, block_rows, parsing, sliced
from stitcher.datasets._names import in_numeric_order
from stitcher.datasets._source import Columns

_MIN_FORTRAN_ROWS = 256  # A block takes one read for each number in a row.


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """In the order of their names, with 9 before 10."""
    files = (x for x in folder.iterdir() if x.suffix.lower() in suffixes and x.name[0] != ".")
    return sorted((x for x in files if not x.is_dir()), key=lambda x: in_numeric_order(x.name))


@contextmanager
def open_npz(path: Path) -> Iterator[Columns]:
    """Opens a `.npz` file as columns. NumPy would decompress a whole array to read one row."""
    with path.open("rb") as file:
        with parsing(path):
            headers, archive = archive_headers(file), zipfile.ZipFile(file)
            for name, (shape, _, dtype) in headers.items():
                size = archive.getinfo(f"{name}.npy").file_size
                if not dtype.hasobject and size < math.prod(shape) * dtype.itemsize:
                    raise EOFError(f"{name} has too few bytes for its shape")
        yield {
            tuple(name.split("/")): Column(
                path, name, header.shape, header.dtype, partial(_npy_blocks, archive, name)
            )
            for name, header in headers.items()
        }


def first_bytes(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(32)


def is_hdf5(path: Path) -> bool:
    return first_bytes(path).startswith(b"\x89HDF\r\n\x1a\n")


@contextmanager
def open_hdf5(path: Path) -> Iterator[Columns]:
    with hdf5_file(path) as file:
        with parsing(path):
            columns = hdf5_columns(path, file)
        yield columns


def hdf5_file(path: Path) -> Any:
    try:
        import h5py
    except ImportError as error:
        raise ImportError(
            f'Reading {path} needs h5py. Run pip install ".[hdf5]" in the clone, or pip install '
            "h5py."
        ) from error

    with parsing(path):
        return h5py.File(path, "r", rdcc_nbytes=0)  # No chunk is read twice.


def hdf5_columns(path: Path, group: Any) -> Columns:
    columns: Columns = {}

    def visit(name: str, link: object) -> None:
        if hasattr(array := group.get(name), "shape"):
            columns[tuple(name.split("/"))] = sliced(path, name, array)

    group.visititems_links(visit)
    return columns


def read_rows(file: IO[bytes], header: Header) -> Iterator[HostArray]:
    """Yields the blocks of a C-order array, from the file's current position."""
    (total, *shape), _, dtype = header
    row_bytes = math.prod(shape) * dtype.itemsize
    size = block_rows(row_bytes)
    for start in range(0, total, size):
        count = min(size, total - start)
        yield np.frombuffer(file.read(count * row_bytes), dtype).reshape(count, *shape)


def _npy_blocks(archive: zipfile.ZipFile, name: str) -> Iterator[HostArray]:
    with archive.open(f"{name}.npy") as member:
        header = read_header(member)
        header = header._replace(shape=header.shape or (1,))
        yield from (_fortran_blocks if header.fortran_order else read_rows)(member, header)


def _fortran_blocks(member: IO[bytes], header: Header) -> Iterator[HostArray]:
    """Reads a Fortran-order array through a temporary file, since each row spans all of it."""
    (total, *shape), _, dtype = header
    width = math.prod(shape)
    size = max(_MIN_FORTRAN_ROWS, block_rows(width * dtype.itemsize))
    with tempfile.TemporaryFile() as file:
        shutil.copyfileobj(member, file)
        for start in range(0, total, size):
            block = np.empty((width, min(size, total - start)), dtype)
            for position, values in enumerate(block):
                file.seek((position * total + start) * dtype.itemsize)
                values[:] = np.frombuffer(file.read(values.nbytes), dtype)
            yield block.T.reshape(block.shape[1], *shape, order="F")
