"""Printing tables and JSON, and checking the names of output files."""

import argparse
import csv
import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stitcher_storage import local_path


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_table(rows: Iterable[Sequence[str]], text_columns: int) -> None:
    """Aligns the first columns to the left, and the others to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        )
        print("  ".join(padded).rstrip())


def print_data(table: Mapping[str, Any], args: argparse.Namespace) -> bool:
    """Prints the table as JSON or CSV if either was requested. Returns whether it printed."""
    if args.json and args.csv:
        raise ValueError("Give either --json or --csv.")
    if not args.json and not args.csv:
        return False
    rows = zip(*(column.tolist() for column in table.values()), strict=True)
    if args.json:
        print_json([dict(zip(table, map(_for_json, row), strict=True)) for row in rows])
    else:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(printable, table))
        writer.writerows([printable(str(x)) for x in row] for row in rows)
    return True


def cells(column: Any) -> list[str]:
    return [f"{x:.6g}" if isinstance(x, float) else str(x) for x in column.tolist()]


def _for_json(value: object) -> object:
    if isinstance(value, complex):
        return str(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_lines(text: str) -> None:
    print("\n".join(map(printable, text.splitlines())))


def printable(text: str) -> str:
    """Escapes control characters, so that text from a store cannot control the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def new_file(name: str, suffixes: Sequence[str], *, force: bool) -> Path:
    """Validates an output file's name before any work is done."""
    file = local_path(name)
    if file.suffix.lower() not in suffixes:
        raise ValueError(f"{file} must end in {' or '.join(suffixes)}.")
    if not file.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {file.parent} for {file.name}. Make it first.")
    if file.exists() and not force:
        raise FileExistsError(f"{file} exists. Name another file, or pass --force.")
    return file
