"""Formats a packing as the Python expression that builds it."""

from dataclasses import MISSING, fields, is_dataclass

from stitcher._src.packing.parts import Concat, Packing


def source(packing: Packing) -> str:
    """An expression in the names of `stitcher.packing`. Defaults are left out."""
    if isinstance(packing, Concat):
        return f"Concat({', '.join(map(source, packing.parts))})"
    assert is_dataclass(packing)
    arguments = []
    for field in fields(packing):
        value = getattr(packing, field.name)
        if field.default is MISSING or value != field.default:
            arguments.append(f"{field.name}=" * (field.kw_only is True) + _literal(value))
    return f"{type(packing).__name__}({', '.join(arguments)})"


def part_names(packing: Packing) -> set[str]:
    """The names that its source needs."""
    return {type(packing).__name__}.union(*map(part_names, packing._parts))


def _literal(value: object) -> str:
    if isinstance(value, Packing):
        return source(value)
    return repr(list(value) if isinstance(value, tuple) else value)
