"""Opens a flashbax Vault as columns, in which its lanes lie end to end.

`Vault.read` would load every lane and leaf onto the device, so this reads its arrays directly.
"""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorstore as ts

from stitcher._src.base import trees
from stitcher._src.base.arrays import HostArray
from stitcher._src.inspect.frame_files import Header
from stitcher.datasets._columns import Column, chunked_rows, parsing
from stitcher.datasets._files import read_rows
from stitcher.datasets._source import Columns, Source, name_of


def find(path: Path) -> Path | None:
    """The Vault's own folder, which may be the only one in the folder of its name."""
    if (path / "manifest.ocdbt").is_file() and (path / "metadata.json").is_file():
        return path
    found = sorted(file.parent for file in path.glob("*/manifest.ocdbt"))
    found = [folder for folder in found if (folder / "metadata.json").is_file()]
    if len(found) > 1:
        names = ", ".join(folder.name for folder in found)
        raise ValueError(f"{path} holds several Vaults: {names}. Give the path of one.")
    return found[0] if found else None


def open_vault(request: Source) -> Source:
    path = request.path

    def open_array(name: str) -> Any:
        base = {"driver": "file", "path": f"{path}/"}
        kvstore = {"driver": "ocdbt", "base": base, "path": name}
        return ts.open({"driver": "zarr", "kvstore": kvstore}, read=True, write=False).result()

    columns: Columns = {}
    with parsing(path):
        structure = json.loads((path / "metadata.json").read_bytes())["structure_shape"]
        steps = int(open_array("vault_index").read().result()[0])
        for keys, _ in trees.paths(jax.tree.map(str, structure)):
            array = open_array("".join(f"{key if isinstance(key, str) else ''}." for key in keys))
            shape = (array.shape[0] * steps, *array.shape[2:])
            blocks = partial(_blocks, array, steps)
            columns[keys] = Column(path, name_of(keys), shape, array.dtype.numpy_dtype, blocks)
    return replace(request, columns=columns, lane_steps=steps)


def _blocks(array: Any, steps: int) -> Iterator[HostArray]:
    """Yields rows lane by lane. Lanes share chunks, which a temporary file lets us decode once."""
    (lanes, _, *shape), dtype = array.shape, np.dtype(array.dtype.numpy_dtype)
    width, depth, *chunk = array.chunk_layout.read_chunk.shape
    size = chunked_rows((steps, width, *shape), (depth, width, *chunk), dtype)
    for first in range(0, lanes, width):
        group = array[first : min(first + width, lanes), :steps].translate_to[0]
        blocks = (
            (start, group[:, start : min(start + size, steps)].read().result())
            for start in range(0, steps, size)
        )
        if group.shape[0] == 1:
            yield from (block[0] for _, block in blocks)
            continue
        with tempfile.TemporaryFile() as file:
            for start, block in blocks:
                for lane in range(len(block)):
                    file.seek((lane * steps + start) * block[0, :1].nbytes)
                    file.write(block[lane].tobytes())
                del block
            file.seek(0)
            yield from read_rows(file, Header((group.shape[0] * steps, *shape), False, dtype))
