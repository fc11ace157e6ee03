"""What a function does and what it refers to, read from its compiled code, since one from a notebook has no source."""

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

# Whether these appear depends on the code around a function.
_INCIDENTAL = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "RESUME")
_WHEREABOUTS = ("__qualname__", "__firstlineno__")
_LOADS_OF_A_VARIABLE = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_FILLING = frozenset(["add", "append", "appendleft", "clear", "extend", "insert", "pop", "setdefault", "update"])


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
