"""Dataclasses as tables, from the docstring under each of their fields."""

import ast
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from itertools import pairwise
from typing import get_args, get_type_hints

from pretune.cli.reference.markdown import code, docstring, table


def with_nested(kinds: Iterable[type]) -> list[type]:
    """Return these dataclasses and all those inside them, each once, and each just after its first holder."""
    found: list[type] = []
    for kind in kinds:
        inner = (each for hint in get_type_hints(kind).values() for each in _dataclasses_in(hint))
        found += [kind, *with_nested(inner)]
    return [*dict.fromkeys(found)]


def link(kind: type) -> str:
    return f"[{kind.__name__}](#{kind.__name__.lower()})"


def described(kind: type) -> Iterator[str]:
    """Refuse a field that has no docstring."""
    texts, hints = _field_docstrings(kind), get_type_hints(kind)
    rows = []
    for field in fields(kind):
        if field.name not in texts:
            raise ValueError(f"{kind.__name__}.{field.name} needs a docstring under it, for the reference page.")
        links = "".join(f" See {link(each)}." for each in _dataclasses_in(hints[field.name]))
        rows.append([code(field.name), texts[field.name] + links])
    yield f"#### {kind.__name__}"
    yield docstring(kind)
    yield table(["Field", "Content"], rows)


def _dataclasses_in(hint: object) -> list[type]:
    if isinstance(hint, type) and is_dataclass(hint):
        return [hint]
    return [each for inner in get_args(hint) for each in _dataclasses_in(inner)]


def _field_docstrings(kind: type) -> dict[str, str]:
    """Python does not keep these, so they are read from the source."""
    [definition] = ast.parse(inspect.getsource(kind)).body
    assert isinstance(definition, ast.ClassDef)
    texts = {}
    for pair in pairwise(definition.body):
        match pair:
            case (ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text)))):
                texts[name] = text
    return texts
