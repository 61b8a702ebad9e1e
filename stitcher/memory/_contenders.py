"""The buffers to measure, and how each is set up."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec

from stitcher._src.base import trees
from stitcher._src.base.arrays import Key
from stitcher._src.index.schema import Field, Schema
from stitcher._src.index.snapshot import Snapshot
from stitcher._src.inspect.advice import Advice
from stitcher._src.inspect.arguments import nested, own_chunking
from stitcher.memory._ours import Setup
from stitcher.memory._peers import PEERS
from stitcher.memory._row import OURS, Row

PACKINGS = ("none", "own", "auto", "advised")
NAMES = (*PACKINGS, *PEERS)


def contenders(
    names: list[str], store: Snapshot | None, goals: int | None, advise: Callable[[], Advice]
) -> Iterator[tuple[Row, Setup | str | None]]:
    """Yields each buffer's empty row, and its setup or peer name, or `None` if it cannot run."""
    plain = Setup(None, None, goals, _goal_key(store.schema) if store else None)
    for name in names:
        if peer := PEERS.get(name):
            row = Row(name=name, library=peer.package, settings=peer.settings)
            lacking = replace(row, missing=f"not installed: pip install {peer.package}")
            yield (row, name) if find_spec(peer.module) else (lacking, None)
            continue
        if name == "own" and store:
            setup, text = _own(store, plain)
        elif name == "advised":
            try:
                advice = advise()
            except ValueError as error:
                yield Row(name=name, library=OURS, settings="", missing=str(error)), None
                continue
            setup = replace(plain, pack=advice.pack, chunk_steps=advice.chunk_steps)
            text = "what `stitcher advise` prints"
        else:
            setup = replace(plain, pack="auto" if name == "auto" else None)
            text = f"pack={setup.pack!r}"
        text += f", chunk_steps={setup.chunk_steps}" * bool(setup.chunk_steps)
        yield Row(name=name, library=OURS, settings=text), setup


def _own(store: Snapshot, plain: Setup) -> tuple[Setup, str]:
    """Returns the store's own setup, and its description. An `"auto"` leaf keeps its plan."""
    obs = store.schema.obs
    pairs = zip(trees.paths(obs.build(obs.leaves)), obs.leaves, strict=True)
    packings = {keys: leaf.packing for (keys, _), leaf in pairs if leaf.packing}
    text = "the store's packing" if packings else "no packing, as in the store"
    text += ", which is lossy" * (not all(x.lossless for x in packings.values()))
    pack, (codec, steps) = nested(packings), own_chunking(store)
    text += f", codec={codec!r}" * (codec != "auto")
    return replace(plain, pack=pack, chunk_steps=steps, codec=codec), text


def _goal_key(schema: Schema) -> Key | None:
    """Returns the key of `obs` that matches the store's goal. A buffer packs the two alike."""

    def kind(field: Field) -> object:
        return [(leaf.shape, leaf.dtype, leaf.auto or leaf.packing) for leaf in field.leaves]

    keys = trees.keys(schema.obs.build(schema.obs.leaves))
    if not schema.goal.leaves or schema.goal.description == schema.obs.description:
        return None
    return next((key for key in keys if kind(schema.obs.part(key)) == kind(schema.goal)), None)
