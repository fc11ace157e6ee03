"""Cells that hold JSON. Each value inside becomes a column, with a heading such as `attributes.kind`."""

import ast
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pretune.data.tables.grid import Grid, as_cell

_Leaves = dict[str, list[str]]
"""The distinct values under each path of keys."""
_MOST_KEYS = 200  # more are data themselves, such as a score for each class


def with_nested_columns(grid: Grid) -> Grid:
    """The new columns come last, so that the others keep their numbers."""
    header, added, opened = [*grid.header], list[list[str]](), set[int]()
    for at, heading in enumerate(grid.header):
        if (rows := _opened(grid, at)) is None:
            continue
        opened.add(at)
        keys = [*dict.fromkeys(key for leaves in rows for key in leaves)][:_MOST_KEYS]
        header += [heading + key for key in keys]
        added += [[_as_one_cell(leaves.get(key, [])) for leaves in rows] for key in keys]
    if not added:
        return replace(grid, opened=frozenset(opened))
    every = zip(*map(grid.column, range(grid.width)), *added, strict=True)
    lines = [(line, [*cells]) for (line, _), cells in zip(grid.rows, every, strict=True)]
    return replace(grid, header=header, rows=lines, width=len(header), opened=frozenset(opened))


def leaves_of(cell: str) -> _Leaves | None:
    """Return nothing for a cell that holds neither a map nor a list, in JSON's spelling or in Python's."""
    if not cell.startswith(("[", "{")):
        return None
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            value = parse(cell)
            return _gathered(value) if isinstance(value, dict | list) else None
    return None


def is_record(label: str) -> bool:
    """Tell a tool's nested annotation from a class's name."""
    return label.startswith(("{'", '{"', "[{"))


def _opened(grid: Grid, index: int) -> list[_Leaves] | None:
    """Return each row's values if the column holds records and nothing else."""
    rows = []
    for _, cells in grid.rows:
        cell = cells[index] if index < len(cells) else ""
        leaves = leaves_of(cell) if cell else {}
        if leaves is None or "" in leaves:
            return None
        rows.append(leaves)
    return rows if any(grid.column(index)) else None


def _gathered(value: Any) -> _Leaves:
    leaves = defaultdict[str, dict[str, None]](dict)
    for key, text in _walk(value, ""):
        if text:
            leaves[key][text] = None
    return {key: [*texts] for key, texts in leaves.items()}


def _walk(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, list):
        for each in value:
            yield from _walk(each, key)
    elif isinstance(value, dict) and all(str(name).isdecimal() and isinstance(value[name], dict) for name in value):
        yield from _walk([*value.values()], key)  # records under their ids
    elif isinstance(value, dict) and key and all(each is True for each in value.values()):  # ticked boxes
        yield from ((key, str(name)) for name in value)
    elif isinstance(value, dict):
        for name, each in value.items():
            yield from _walk(each, f"{key}.{name}")
    else:
        yield key, as_cell(value) if isinstance(value, str | int | float | None) else str(value)


def _as_one_cell(values: list[str]) -> str:
    return as_cell(values) if values[1:] else "".join(values)
