"""What a function does and refers to, and the values that it uses, spelled so that they are the same everywhere.

It is read from the compiled code, since a function from a notebook has no source.
"""

import ast
import dis
import hashlib
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from numbers import Number
from pathlib import PurePath
from types import CodeType, EllipsisType, MemberDescriptorType
from typing import Any, NamedTuple

from pretune.parts.core.lazy import nn, torch

Digests = dict[str, str]
"""By the name of each piece of some code."""

_DEVICE = re.compile(r"(cpu|cuda|mps)(:\d+)?")
_OF_A_NETWORK = ("_parameters", "_buffers", "_modules")

# Whether these appear depends on the code around a function.
_INCIDENTAL = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "RESUME")
_WHEREABOUTS = ("__qualname__", "__firstlineno__")
_LOADS_OF_A_VARIABLE = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_FILLING = frozenset(["add", "append", "appendleft", "clear", "extend", "insert", "pop", "setdefault", "update"])


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def text_digest(source: bytes) -> str:
    """Return the same whatever the line endings are."""
    return digest(source.replace(b"\r\n", b"\n"))


@cache
def source_digest(source: bytes) -> str:
    """Return the same whatever the comments, the docstrings, the layout and the version of Python are."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return digest(ascii(_meaning(ast.parse(source))).encode())
    except (SyntaxError, ValueError, RecursionError):  # which running it will report
        return text_digest(source)


def _meaning(node: object) -> object:
    """Leave out empty fields, since Python's releases add some."""
    if isinstance(node, list):
        return [_meaning(each) for each in node if not _is_idle(each)]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, _meaning(value)) for name, value in ast.iter_fields(node))
    return type(node).__name__, sorted((name, value) for name, value in fields if value not in (None, []))


def _is_idle(node: object) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def differing(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    """Name the pieces that differ, or that only one of the two has."""
    return sorted(name for name in {*one, *other} if one.get(name) != other.get(name))


def plain_value(thing: Any) -> str | None:
    """Return its spelling, unless it is made of other things."""
    if isinstance(thing, str | PurePath):
        return repr(_without_whereabouts(str(thing)))
    if isinstance(thing, Number | bytes | range | slice | EllipsisType | None):
        return repr(thing)
    if isinstance(thing, re.Pattern):
        return repr((thing.pattern, thing.flags))
    if _is_a(thing, "torch", "dtype"):
        return str(thing)
    if _is_a(thing, "torch", "Tensor"):
        content = thing.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        return f"{thing.dtype} {[*thing.shape]} {digest(content)}"
    if _is_a(thing, "numpy", "ndarray") or _is_a(thing, "numpy", "generic"):
        content = ascii(thing.tolist()).encode() if thing.dtype.hasobject else thing.tobytes()
        return f"{thing.dtype} {[*thing.shape]} {digest(content)}"
    return None


def is_network(thing: object) -> bool:
    return _is_a(thing, "torch.nn", "Module")


def attributes_of(thing: Any) -> dict[str, Any]:
    """Return an object's own, from its dictionary or its slots. A network's lack torch's book-keeping."""
    declared = (each for kind in type(thing).__mro__ for each in vars(kind).items())
    names = [name for name, member in declared if isinstance(member, MemberDescriptorType)]
    names += vars(type(thing)).get("_fields", ())
    attributes = {name: getattr(thing, name, None) for name in names} | dict(getattr(thing, "__dict__", {}))
    idle = vars(nn.Module()).keys() - _OF_A_NETWORK if is_network(thing) else set()
    return {name: value for name, value in attributes.items() if name not in idle and not name.startswith("__")}


def _without_whereabouts(text: str) -> str:
    """Of an absolute path, keep only a file's name. The device that code runs on is no part of that code either."""
    if os.path.isabs(text):  # noqa: PTH117
        return PurePath(text).name if PurePath(text).suffix else os.sep
    return "a device" if _DEVICE.fullmatch(text) else text


def _is_a(thing: object, library: str, kind: str) -> bool:
    """Without importing the library, so that checking a search file stays quick."""
    return library in sys.modules and isinstance(thing, getattr(sys.modules[library], kind))


class Step(NamedTuple):
    """One instruction."""

    action: str
    argument: Any
    start: tuple[int | None, int | None]
    """The line and column at which its expression begins."""


class Member(NamedTuple):
    """An attribute, or an entry under a key."""

    name: str
    is_key: bool = False

    def __str__(self) -> str:
        return f"[{self.name!r}]" if self.is_key else f".{self.name}"


class Import(NamedTuple):
    """The arguments of `__import__`."""

    module: str
    names: tuple[str, ...] | None
    level: int


@dataclass
class Writes:
    """The variables and attributes that some code changes as it runs. An attribute's name starts with a dot."""

    assigned: set[str] = field(default_factory=set)
    filled: set[str] = field(default_factory=set)
    """Those that it treats as a list, a set or a dictionary to put things in."""


def nested(code: CodeType) -> Iterator[CodeType]:
    """Yield it, and that of every function, class and comprehension within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def steps_of(code: CodeType) -> list[Step]:
    """Return the same steps wherever the function stands, and whatever its comments and its docstring say."""
    kept = [each for each in dis.get_instructions(code) if each.opname not in _INCIDENTAL]
    steps: list[Step] = []
    for each in kept:
        argument = each.argval
        if each.opcode in dis.hasjrel:
            argument = sum(other.offset < each.argval for other in kept)
        elif each.opcode in dis.hasconst:
            argument = code.co_consts[each.arg or 0]
        if each.opname == "STORE_NAME" and argument in _WHEREABOUTS:
            steps.pop()
            continue
        action = "BINARY_SUBSCR" if each.argrepr == "[]" else each.opname.replace("LOAD_METHOD", "LOAD_ATTR")
        place = each.positions or dis.Positions()
        steps.append(Step(action, argument, (place.lineno, place.col_offset)))
    return steps


def outline(code: CodeType, steps: list[Step]) -> object:
    """Return what has the same `repr` for the same signature and steps, in every process."""

    def spelled(argument: object) -> object:
        if isinstance(argument, frozenset):
            return sorted(map(ascii, argument))
        return "nested code" if isinstance(argument, CodeType) else argument

    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return arguments, [(step.action, spelled(step.argument)) for step in steps]


def references(steps: list[Step]) -> Iterator[tuple[str, list[Member]]]:
    """Yield each variable from outside, with the members that are read from it in turn, as in `config.loss["a"]`."""
    for at, step in enumerate(steps):
        if step.action in _LOADS_OF_A_VARIABLE and not step.argument.startswith("__"):
            yield step.argument, _members_read(steps[at + 1 :])


def imports(steps: list[Step]) -> Iterator[Import]:
    for at, step in enumerate(steps):
        if step.action == "IMPORT_NAME":
            yield Import(step.argument, steps[at - 1].argument, steps[at - 2].argument)
        elif _is_text(step) and at and steps[at - 1].argument == "import_module" and step.argument[:1].isidentifier():
            yield Import(step.argument, ("__name__",), 0)


def note_writes(code: CodeType, steps: list[Step], writes: Writes) -> None:
    for at, step in enumerate(steps):
        if step.action == "STORE_GLOBAL" or (step.action == "STORE_DEREF" and step.argument in code.co_freevars):
            writes.assigned.add(step.argument)
        elif step.action == "STORE_ATTR":
            if any(_outlives_the_call(each) for each in _target(steps, at)[:1]):
                writes.assigned.add(f".{step.argument}")
        elif step.action == "STORE_SUBSCR" or (step.action == "LOAD_ATTR" and step.argument in _FILLING):
            for each in _target(steps, at)[-1:]:
                writes.filled.add(f".{each.argument}" if each.action == "LOAD_ATTR" else each.argument)


def _members_read(steps: list[Step]) -> list[Member]:
    members: list[Member] = []
    for step, following in pairwise(steps):
        if step.action == "LOAD_ATTR":
            members.append(Member(step.argument))
        elif _is_text(step) and following.action == "BINARY_SUBSCR":
            members.append(Member(step.argument, is_key=True))
        elif _is_text(step) and members[-1:] == [Member("get")]:
            return [*members[:-1], Member(step.argument, is_key=True)]
        elif not (step.action == "BINARY_SUBSCR" and members and members[-1].is_key):
            break
    return members


def _target(steps: list[Step], at: int) -> list[Step]:
    """Return the loads that name what a step changes. They begin where its own expression does."""
    loads = (each for each in steps[:at] if each.start == steps[at].start)
    return [each for each in loads if each.action in (*_LOADS_OF_A_VARIABLE, "LOAD_ATTR") or each.argument == "cls"]


def _outlives_the_call(first_load: Step) -> bool:
    return first_load.action != "LOAD_ATTR" and first_load.argument != "self"


def _is_text(step: Step) -> bool:
    return step.action == "LOAD_CONST" and isinstance(step.argument, str)
