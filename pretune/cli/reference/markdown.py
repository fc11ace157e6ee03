"""The pieces of the reference page. Each is one block of Markdown."""

import inspect
from collections.abc import Iterable

from pretune.kinds import Value, spell


def table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = (headings, ["---"] * len(headings), *([*map(_cell, row)] for row in rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def code(value: Value | None) -> str:
    return "" if value is None else f"`{spell(value)}`"


def docstring(owner: object) -> str:
    return inspect.cleandoc(owner.__doc__ or "")


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")
