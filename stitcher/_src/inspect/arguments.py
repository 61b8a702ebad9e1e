"""The `pack=`, `codec=` and `chunk_steps=` to give a buffer, for tools that advise or copy."""

from collections.abc import Mapping
from typing import Any

from stitcher._src.base.arrays import Key, PyTree
from stitcher._src.index.chunking import Chunking
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.packing.parts import Packing
from stitcher._src.packing.source import source
from stitcher_storage import Layout


def nested(choices: Mapping[tuple[Key, ...], Any]) -> PyTree:
    """Dicts with each choice at its keys, as `pack=` takes them."""
    if not choices or () in choices:
        return choices.get(())
    tops = dict.fromkeys(keys[0] for keys in choices)
    return {top: nested({k[1:]: x for k, x in choices.items() if k[0] == top}) for top in tops}


def pack_source(pack: PyTree) -> str:
    """A `pack=` as Python."""
    if isinstance(pack, dict):
        return "{" + ", ".join(f"{key!r}: {pack_source(x)}" for key, x in pack.items()) + "}"
    return source(pack) if isinstance(pack, Packing) else repr(pack)


def own_chunking(snapshot: Snapshot) -> Chunking:
    """Returns the store's chunking. Before format 3 it is not recorded, so it is inferred."""
    if snapshot.chunking:
        return snapshot.chunking

    def gives_its_chunks(steps: int | None) -> bool:
        for leaf in snapshot.schema.leaves:
            has = snapshot.arrays[leaf.steps_array].layout
            options: Any = {"max_rows": has.shard_rows, "padded": bool(leaf.patched)}
            gets = Layout.for_lanes(
                has.dtype, has.row_shape, has.lanes, chunk_rows=steps, **options
            )
            if (gets.chunk_rows, gets.chunk_lanes) != (has.chunk_rows, has.chunk_lanes):
                return False
        return True

    lengths = None, *(2**i for i in range(13))
    return Chunking(steps=next(filter(gives_its_chunks, lengths), None))
