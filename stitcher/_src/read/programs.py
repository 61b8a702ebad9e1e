"""Compiled programs that call a relabeler: shared where that is safe, and freed with it.

As a static argument of `jax.jit`, a relabeler would be kept for ever. And equal relabelers would
share a program even if a global or an attribute that `reward_fn` reads had changed in between. So
each relabeler is traced, and reuses an equal one's program only if the lowered text is identical.
"""

import hashlib
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import jax

from stitcher._src.base.arrays import PyTree
from stitcher._src.device.bundle import Bundle, is_small
from stitcher._src.relabel.relabeler import Relabeler
from stitcher._src.relabel.relabelers import Relabelers

Owner: TypeAlias = Relabeler | Relabelers | None
Program: TypeAlias = Callable[[PyTree], PyTree]

SPARE_PROGRAMS = 8  # This many outlive their relabelers, for the next run of a sweep.

_shared: "weakref.WeakValueDictionary[Hashable, Program]" = weakref.WeakValueDictionary()
_spare: deque[Program] = deque(maxlen=SPARE_PROGRAMS)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Input:
    """Stands in a program's result for its `index`-th input array."""

    index: int


def run(function: Callable[..., PyTree], tree: PyTree, relabel: Owner, *static: Hashable) -> PyTree:
    """`function(tree, relabel, *static)`, jitted."""
    return find(function, tree, relabel, *static)(tree)


def find(
    function: Callable[..., PyTree], like: PyTree, relabel: Owner, *static: Hashable
) -> Program:
    """Returns the program that `run` calls for trees shaped like `like`.

    A device array that the function returns unchanged is not copied, since it may be 100 MB.
    """
    program = _jitted(_mark, like, relabel, function, *static)
    if isinstance(like, Bundle) and all(map(is_small, like.arrays)):
        return program

    def unmarked(tree: PyTree) -> PyTree:
        inputs = jax.tree.leaves(tree)
        leaves, structure = jax.tree.flatten(program(tree), lambda x: type(x) is _Input)
        found = [inputs[x.index] if type(x) is _Input else x for x in leaves]
        return jax.tree.unflatten(structure, found)

    return unmarked


def _mark(
    tree: PyTree, relabel: Owner, function: Callable[..., PyTree], *static: Hashable
) -> PyTree:
    leaves, from_host = enumerate(jax.tree.leaves(tree)), isinstance(tree, Bundle)
    inputs = {id(x): _Input(i) for i, x in leaves if not (from_host and is_small(x))}
    # Each input is passed through at most once, or the result could not be donated.
    return jax.tree.map(lambda x: inputs.pop(id(x), x), function(tree, relabel, *static))


def _jitted(
    function: Callable[..., PyTree], tree: PyTree, relabel: Owner, *static: Hashable
) -> Program:
    if not relabel or jax.config.jax_disable_jit:  # type: ignore[attr-defined, unused-ignore]
        return partial(_run_plain, function, relabel, static)
    leaves, structure = jax.tree.flatten(tree)
    call = function, static, structure, *((x.shape, x.dtype) for x in leaves)
    if (program := relabel.programs.get(call)) is None:
        own = jax.jit(lambda tree: function(tree, relabel, *static))
        key = call, relabel.comparison_key(), _digest(own.lower(tree))
        program = relabel.programs[call] = _shared.setdefault(key, own)
        if program not in list(_spare):
            _spare.append(program)
    return program


def _digest(lowered: Any) -> Hashable:
    """Returns a key that identifies a lowered program's computation and constants."""
    text = lowered.as_text()
    if "callback" in text or "jax.const" in text:  # The text leaves out what these hold.
        return object()
    return lowered.out_tree, hashlib.sha256(text.encode()).digest()


_run_plain = jax.jit(
    lambda function, relabel, static, tree: function(tree, relabel, *static),
    static_argnums=(0, 1, 2),
)
