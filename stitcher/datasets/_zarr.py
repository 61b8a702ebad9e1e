"""Opens a Zarr group, in a folder or a zip file, as columns."""

import ast
import importlib
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.storage import LocalStore, ZipStore

from stitcher._src.base.arrays import Key
from stitcher.datasets._columns import Column, parsing, sliced
from stitcher.datasets._source import Columns, name_of

Node = Path | zipfile.Path

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_KEY = re.compile(rf"\[({_STRING}|-?\d+)\]|\[<flat index (\d+)>\]|\.?(\w+)")


def is_group(node: Node) -> bool:
    return (node / ".zgroup").exists() or (node / "zarr.json").exists()


def root_in(archive: zipfile.ZipFile) -> str | None:
    """The folder of the outermost group in a zip file, if there is just one."""
    places = [name.rpartition("/") for name in archive.namelist()]
    groups = [folder + slash for folder, slash, file in places if file in (".zgroup", "zarr.json")]
    root = min(groups, key=len, default="")
    return root if groups and all(group.startswith(root) for group in groups) else None


@contextmanager
def open_zarr(path: Path) -> Iterator[Columns]:
    with ExitStack() as stack:
        root: Node = path
        store: Store
        if path.is_dir():
            prefix, store = "", LocalStore(path, read_only=True)
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            prefix, store = root_in(archive) or "", ZipStore(path, mode="r")
            root = zipfile.Path(archive, prefix)
        with parsing(path):
            stack.enter_context(zarr.open_group(store, path=prefix, mode="r").store)
            arrays = list(_arrays(root, ()))
        if any("episode_stitcher" in metadata.get("attributes", ()) for _, metadata in arrays):
            raise ValueError(
                f"{path} is a store, not a data set. Open it with stitcher.open, whose episodes "
                "add_episode takes, or copy it with `stitcher copy`."
            )
        ours = (root / "has_final").exists()
        yield dict(
            _column(path, store, prefix, keys, metadata, ours)
            for keys, metadata in arrays
            if "shape" in metadata
        )


def _arrays(node: Node, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each node's metadata. Zarr's own listing fails at the first array that it cannot open."""
    files = [file for name in (".zarray", "zarr.json") if (file := node / name).exists()]
    metadata = json.loads(files[0].read_bytes()) if files else {}
    yield keys, metadata
    if "shape" not in metadata and "episode_stitcher" not in metadata.get("attributes", ()):
        for name in sorted(child.name for child in node.iterdir() if child.is_dir()):
            if not name.startswith("."):
                yield from _arrays(node / name, (*keys, name))


def _column(
    path: Path, store: Store, prefix: str, keys: tuple[str, ...], metadata: Any, ours: bool
) -> tuple[tuple[Key, ...], Column]:
    """Returns an array's keys and column. Our own exports get their leaf paths and dtypes back."""
    name = name_of(keys)
    unread = Column(path, name, tuple(metadata["shape"]), np.dtype(object), lambda: iter(()))
    if metadata.get("dtype") == "|O":
        return keys, unread
    if "pickle" in str([metadata.get(key) for key in ("filters", "compressor", "codecs")]):
        return keys, replace(unread, problem="it is a pickle, which could run code")
    if missing := _register_image_codecs(metadata):
        return keys, replace(unread, problem=f"it needs {missing}. Run pip install imagecodecs")
    try:
        array = zarr.open_array(store, path=prefix + name, mode="r")
    except (ValueError, TypeError, KeyError) as error:
        return keys, replace(unread, problem=f"Zarr cannot open it ({error})")
    column, attributes = sliced(path, name, array), metadata.get("attributes", {})
    if not ours:
        return keys, column
    # Our export writes every chunk, and Zarr would give zeros for a lost one.
    if array.size and array.nchunks_initialized < array.nchunks:
        column = replace(column, problem="some of its chunks are missing. Copy it again")
    if not {"leaf", "source_dtype"} <= attributes.keys():
        return keys, column
    leaf = tuple(map(_key, _KEY.finditer(attributes["leaf"])))
    return leaf, replace(column, name=name_of(leaf), dtype=jnp.dtype(attributes["source_dtype"]))


def _register_image_codecs(metadata: Any) -> str | None:
    """Registers the image codecs of UMI and Diffusion Policy. Returns a missing one, if any."""
    for codec in re.findall(r"imagecodecs_\w+", str(metadata | {"attributes": None})):
        try:
            codecs = importlib.import_module("imagecodecs.numcodecs")
        except ImportError:
            return str(codec)
        codecs.register_codecs([codec], verbose=False)
    return None


def _key(match: re.Match[str]) -> Key:
    """One step of a label such as `obs['map'][0].x`."""
    literal, position, attribute = match.groups()
    key: Key = attribute or ast.literal_eval(literal or position)
    return key
