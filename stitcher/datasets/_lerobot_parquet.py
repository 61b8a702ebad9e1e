"""Opens Parquet files, end to end, as columns of numbers and of images."""

import importlib
import io
import math
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stitcher._src.base.arrays import DType, HostArray
from stitcher.datasets._columns import BLOCK_BYTES, Column, block_rows, parsing

_MAGIC = b"PAR1"
_IMAGE_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP")  # For some others, Pillow runs a program.
_PACKAGES = {"pyarrow": "Parquet files", "av": "videos", "pillow": "images"}
_TEXT = (
    "it is text, which a buffer cannot store. task_index is kept in extras, and numbers the "
    "strings of meta/tasks.jsonl or meta/tasks.parquet"
)


def needed(module: str, package: str) -> Any:
    """Imports a module of an optional package."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"Reading {_PACKAGES[package]}, as LeRobot saves them, needs {package}. Run pip "
            f'install ".[lerobot]" in the clone, or pip install {package}.'
        ) from error


def absence(file: Path) -> str | None:
    """Returns the problem and its fix if a file is missing, empty or only a Git LFS pointer."""
    if not file.is_file() or not file.stat().st_size:
        return f"{file} is missing or empty. Download it"
    with file.open("rb") as raw:
        if raw.read(32).startswith(b"version https://git-lfs"):
            return f"{file} is only a pointer of Git LFS. Fetch the data with git lfs pull"
    return None


def names_in(file: Path) -> list[str]:
    """Returns a file's column names, or none if it is not a Parquet file that pyarrow opens."""
    with file.open("rb") as raw:
        if raw.read(len(_MAGIC)) != _MAGIC:
            return []
    _check_whole(file)
    with suppress(ValueError), opened(file) as table:
        return list(table.schema_arrow.names)
    return []


def _check_whole(file: Path) -> None:
    if problem := absence(file):
        raise ValueError(f"{problem}.")
    with file.open("rb") as raw:
        raw.seek(max(0, file.stat().st_size - len(_MAGIC)))
        if raw.read() != _MAGIC:
            raise ValueError(
                f"{file} lacks the end of a Parquet file. Either it is cut short, so download it "
                "again, or its writer was not closed, as by LeRobot's finalize()."
            )


@contextmanager
def opened(file: Path) -> Iterator[Any]:
    """A `ParquetFile` that reads a page at a time. By default it would read whole row groups."""
    _check_whole(file)
    parquet = needed("pyarrow.parquet", "pyarrow")
    with parsing(f"The Parquet file {file}"):
        table = parquet.ParquetFile(file, buffer_size=BLOCK_BYTES, pre_buffer=False)
    with table:
        yield table


def columns_of(root: Path, files: Sequence[Path]) -> dict[str, Column]:
    """Shapes and dtypes are those of the first row, since those in info.json are often wrong."""
    total, counts, filled = 0, Counter[str](), []
    for file in files:
        with opened(file) as table:
            if rows := table.metadata.num_rows:
                total += rows
                counts.update(table.schema_arrow.names)
                filled.append(file)
    columns = {}
    for name, count in counts.items():
        shape, dtype, problem = (
            _describe(root, filled[0], name)
            if count == len(filled)
            else ((), np.dtype(object), "only some of the Parquet files have it")
        )
        blocks = partial(_blocks, root, filled, name, shape, dtype)
        columns[name] = Column(root, name, (total, *shape), dtype, blocks, problem)
    return columns


def _describe(root: Path, file: Path, name: str) -> tuple[tuple[int, ...], DType, str | None]:
    """The shape and dtype of a row, or why it cannot be read."""
    with closing(_batches(file, name, 1)) as batches, parsing(f"{name} in {file}"):
        first = next(batches)
    if "string" in str(first.type) and not _holds_images(first):
        return (), np.dtype(str), _TEXT
    try:
        row = values_of(root, first)
    except (ValueError, OSError, ImportError) as error:
        return (), np.dtype(object), str(error).rstrip(".")
    return row.shape[1:], row.dtype, None


def _batches(file: Path, name: str, size: int) -> Generator[Any, None, None]:
    with opened(file) as table:
        for batch in table.iter_batches(size, columns=[name], use_threads=False):
            yield batch.column(name)


def _blocks(
    root: Path, files: Sequence[Path], name: str, shape: tuple[int, ...], dtype: DType
) -> Iterator[HostArray]:
    for file in files:
        for batch in _batches(file, name, block_rows(math.prod(shape) * dtype.itemsize)):
            block = values_of(root, batch)
            fits = np.can_cast(block.dtype, dtype) or block.dtype.kind == dtype.kind == "f"
            if block.shape[1:] != shape or not fits:
                raise ValueError(
                    f"{file.name} has rows of {block.dtype}{list(block.shape[1:])}, but the first "
                    f"row is {dtype}{list(shape)}"
                )
            yield block


def _holds_images(array: Any) -> bool:
    return bool(str(array.type).startswith("struct") and array.type.get_field_index("bytes") >= 0)


def values_of(root: Path, array: Any) -> HostArray:
    """An Arrow array of numbers, of nested lists of them, or of encoded images."""
    arrow, shape = needed("pyarrow", "pyarrow"), [len(array)]
    while True:
        array = getattr(array, "storage", array)  # Unwraps types such as Hugging Face's Array2D.
        if array.null_count:
            raise ValueError("some of its values are missing")
        if not isinstance(array, arrow.ListArray | arrow.LargeListArray | arrow.FixedSizeListArray):
            break
        lengths = np.unique(array.value_lengths().to_numpy())
        if len(lengths) != 1:
            raise ValueError("its rows differ in length")
        shape.append(int(lengths[0]))
        array = array.flatten()
    kind, types = array.type, arrow.types
    if _holds_images(array):
        values = np.stack([_image(root, cell) for cell in array.to_pylist()])
    elif types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        values = array.to_numpy(zero_copy_only=False)
    else:
        raise ValueError(f"it holds {kind}, not numbers or images")
    return values.reshape(*shape, *values.shape[1:])


def _image(root: Path, cell: dict[str, Any]) -> HostArray:
    """`[H, W, C]`, from the bytes in the row or else from the file that it names."""
    file = io.BytesIO(cell["bytes"]) if cell["bytes"] else root / str(cell.get("path"))
    with needed("PIL.Image", "pillow").open(file, formats=_IMAGE_FORMATS) as image:
        return np.atleast_3d(np.asarray(image.convert("RGB") if image.mode == "P" else image))
