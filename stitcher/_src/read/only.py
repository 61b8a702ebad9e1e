"""`only=`: the names of a batch's fields and leaves, and the batch without the others."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

from stitcher._src.base import trees
from stitcher._src.base.arrays import PyTree
from stitcher._src.base.segment import Batch
from stitcher._src.base.window import WindowBatch

B = TypeVar("B", bound=Batch | WindowBatch)
Only: TypeAlias = tuple[str, ...] | None  # `None` is everything.

# All other fields are indices and masks, which are always returned.
_OPTIONAL = ("obs", "next_obs", "action", "reward", "goal", "goals", "extras")
_OPTIONAL_IN_WINDOWS = ("own_goal", "own_reward", "state")


def check_only(only: Any, *, windows: bool) -> Only:
    """The argument `only`, as far as it can be checked without a store."""
    if only is None:
        return None
    is_list = isinstance(only, Iterable) and not isinstance(only, str)
    names: list[Any] = list(only) if is_list else [only]
    fields = [x.name for x in dataclasses.fields(WindowBatch if windows else Batch)]
    for name in names:
        if not isinstance(name, str) or _field_of(name) not in fields:
            raise ValueError(
                f"only has {name!r}, which is not in such a batch. It takes a list of fields, of "
                f"{', '.join(x for x in fields if _is_optional(x))}, or of leaves within them, "
                'such as "obs.position".'
            )
    return tuple(sorted(set(names)))


def check_leaves(only: Only, outlines: Mapping[str, PyTree]) -> None:
    """Raises a `ValueError` for a name that is in none of these trees, one for each field."""
    for name in only or ():
        if (field := _field_of(name)) != name:
            leaves = trees.names(field, outlines.get(field))
            if not any(name in names for names in leaves):
                known = ", ".join(names[-1] for names in leaves if names[-1] != field)
                raise ValueError(
                    f"only has {name!r}, which is no leaf of {field}. "
                    + (f"Those are {known}." if known else f"Ask for all of it, as {field!r}.")
                )


def has_field(only: Only, field: str) -> bool:
    """Whether `only` asks for any part of the field."""
    return only is None or any(_field_of(name) == field for name in only)


def part(only: Only, field: str, tree: PyTree) -> PyTree:
    """A field's tree with `None` for the leaves that are not asked for, or `None` if none is."""
    if only is None or field in only:
        return tree
    if not has_field(only, field):
        return None
    leaves, structure = trees.flatten(tree)
    wanted = (any(x in only for x in names) for names in trees.names(field, tree))
    return structure.unflatten(x if keep else None for x, keep in zip(leaves, wanted, strict=True))


def restrict(only: Only, batch: B) -> B:
    """Returns the batch with `None` for all that is not asked for. `goals` is left as it is."""
    if only is None:
        return batch
    fields = {name: x for name, x in vars(batch).items() if _is_optional(name) and name != "goals"}
    return dataclasses.replace(batch, **{name: part(only, name, x) for name, x in fields.items()})


def _is_optional(field: str) -> bool:
    return field in _OPTIONAL or field in _OPTIONAL_IN_WINDOWS


def _field_of(name: str) -> str:
    return name.partition(".")[0].partition("[")[0]
