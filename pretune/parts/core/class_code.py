"""All the user's own code and values that a class uses, as they are in this process.

Only what the class can reach counts, so the rest of its script is free to change. Nothing is read from a file, which
may have been edited since it was imported.
"""

import inspect
import sys
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from functools import cached_property, partial, partialmethod
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Self

from pretune.parts.core import bytecode
from pretune.parts.core.bytecode import Digests, Import, Member, Writes, attributes_of, digest, is_network, plain_value
from pretune.parts.core.imports import is_users, is_users_spec, top_level_spec
from pretune.parts.core.parameter import Parameter
from pretune.parts.core.part import Part

ITSELF = "class"
"""Among the digests, that of the class and its bases. No variable can have this name."""

_ABSENT = object()

_Variables = Mapping[str, Any]


@dataclass(frozen=True)
class ClassCode:
    """A class's code at one moment."""

    digests: Digests
    """That of the class, and of each thing that it uses, by the name that the code has for it."""
    imported: set[tuple[str, str]]
    """The names and digests of those things that another process would not be sent, but would import for itself."""

    @classmethod
    def of(cls, part: type[Part]) -> Self:
        # What the code changes as it runs, such as a cache or a counter, is known only once all of it has been read.
        writes = _Reading(part, Writes()).writes
        reading = _Reading(part, writes)
        digests = {name: digest(repr(sorted(each)).encode()) for name, each in sorted(reading.pieces.items())}
        return cls(digests, reading.imported)


class _Reading:
    """One walk from a class to all that it reaches, other than the `changing` variables."""

    def __init__(self, part: type[Part], changing: Writes) -> None:
        self._package, self._changing = part.__module__.partition(".")[0], changing
        self._waiting = deque[tuple[str, object, bool]]([(ITSELF, part, False)])
        self._known: dict[int, tuple[object, str]] = {}
        self.writes = Writes()
        self.pieces = defaultdict[str, set[str]](set)
        self.imported: set[tuple[str, str]] = set()
        while self._waiting:
            name, thing, is_imported = self._waiting.popleft()
            self.pieces[name].add(self._digest(thing))
            if is_imported:
                self.imported.add((name, self._digest(thing)))

    def _digest(self, thing: object) -> str:
        if (plain := plain_value(thing)) is not None:
            return digest(plain.encode(errors="backslashreplace"))
        if id(thing) not in self._known:
            self._known[id(thing)] = thing, "on the way here"  # and kept, so that no other gets its id
            self._known[id(thing)] = thing, digest(ascii(self._essence(thing)).encode())
            if isinstance(thing, type | FunctionType) and self._is_imported(_home_of(thing)):
                self.imported.add((thing.__qualname__, self._known[id(thing)][1]))
        return self._known[id(thing)][1]

    def _digests(self, *things: object) -> list[str]:
        return [*map(self._digest, things)]

    def _essence(self, thing: Any) -> object:
        """Return what has the same `repr` in every process."""
        match thing:
            case type():
                return self._of_class(thing) if self._is_own_class(thing) else _library_name(thing)
            case FunctionType():
                return self._of_function(thing)
            case ModuleType():
                return self._of_module(thing) if self._is_own(vars(thing)) else thing.__name__
            case staticmethod() | classmethod():
                return type(thing).__name__, self._digest(thing.__func__)
            case MethodType():
                return self._digests(thing.__func__, thing.__self__)
            case BuiltinMethodType(__self__=type() as owner) if self._is_own_class(owner):  # a Function's `apply`
                return thing.__name__, self._digest(owner)
            case property():
                return self._digests(thing.fget, thing.fset)
            case cached_property():
                return self._digests(thing.func)
            case partial() | partialmethod():
                return self._digests(thing.func, thing.args, thing.keywords)
            case Parameter():
                return self._digests(thing.default, thing.tries, thing.fill)
            case Enum():
                return thing.name, self._digests(thing.value, type(thing))
            case Mapping():
                return self._digest(type(thing)), sorted(self._digests(*entry) for entry in thing.items())
            case list() | tuple() | deque():
                return self._digests(type(thing), *thing)
            case set() | frozenset():
                return sorted(self._digests(*thing))
        return self._of_instance(thing)

    def _of_class(self, thing: type) -> object:
        members = {name: each for name, each in vars(thing).items() if _is_written_out(name, each)}
        if issubclass(thing, Part):  # without its bases' parameters, since a release may change pretune's
            inherited = {name for base in thing.__bases__ for name in getattr(base, "parameters", ())}
            members["parameters"] = {name: each for name, each in thing.parameters.items() if name not in inherited}
        return self._digests(*thing.__bases__), self._of_members(members)

    def _of_instance(self, thing: Any) -> object:
        kind = type(thing)
        if self._is_own_class(kind) or isinstance(thing, Namespace | SimpleNamespace) or is_network(thing):
            return self._digest(kind), self._of_members(attributes_of(thing))
        if is_dataclass(kind):  # without its defaults, since a new version may add some
            values = (
                (each.name, self._digests(getattr(thing, each.name, None), each.default)) for each in fields(kind)
            )
            return [(name, given) for name, (given, default) in values if given != default]
        # A library's other objects, such as a logger or a file, are known only by what they are and what they wrap.
        wrapped = inspect.getattr_static(thing, "__wrapped__", None)
        return _library_name(kind), callable(thing) and _library_name(thing), self._digest(wrapped)

    def _of_members(self, members: Mapping[str, object]) -> object:
        steady = (name for name in sorted(members) if not self._changes([f".{name}"], members[name]))
        return [(name, self._digest(members[name])) for name in steady]

    def _of_module(self, module: ModuleType) -> object:
        """One that is passed around counts whole, except for its modules, which others may have imported."""
        members = {name: each for name, each in vars(module).items() if not name.startswith("__")}
        steady = {name: each for name, each in members.items() if not self._changes([name], each)}
        return self._of_members({name: each for name, each in steady.items() if not isinstance(each, ModuleType)})

    def _of_function(self, function: FunctionType) -> object:
        wrapped = self._digest(vars(function).get("__wrapped__"))
        if not self._is_own(function.__globals__):
            return _library_name(function), wrapped
        variables, bodies = function.__globals__ | _closed_over(function), []
        for code in bytecode.nested(function.__code__):
            steps = bytecode.steps_of(code)
            bodies.append(bytecode.outline(code, steps))
            bytecode.note_writes(code, steps, self.writes)
            for name, members in bytecode.references(steps):
                if name in variables:
                    self._use(name, [name], variables[name], members, function.__globals__)
            for wanted in bytecode.imports(steps):
                if module := _own_import(function, wanted):
                    self._use_import(wanted, module, function.__code__)
        return bodies, self._digests(function.__defaults__, function.__kwdefaults__), wrapped

    def _use(self, label: str, spellings: list[str], thing: object, members: list[Member], home: _Variables) -> None:
        """Take only the member that is read, so that `config.scale` does not bring in `config.trials`."""
        if self._changes(spellings, thing):
            return
        if members and (found := self._member(thing, members[0])) is not _ABSENT:
            first, *rest = members
            spellings = [str(first), first.name] if isinstance(thing, ModuleType) else [str(first)]
            self._use(f"{label}{first}", spellings, found, rest, vars(thing) if isinstance(thing, ModuleType) else home)
        elif isinstance(thing, ModuleType) and not self._is_own(vars(thing)):
            self.pieces[ITSELF].add(f"{label} is {thing.__name__}")
        else:
            self._waiting.append((label, thing, self._is_imported(home)))

    def _use_import(self, wanted: Import, module: ModuleType, code: CodeType) -> None:
        """A module that a function imports is in a local variable. Take the members that the function names."""
        names = sorted({name for each in bytecode.nested(code) for name in each.co_names})
        label = wanted.module if wanted.names else wanted.module.partition(".")[0]
        for members in [*self._named_within(module, names)] or [[]]:
            self._use(label, [], module, members, vars(module))

    def _named_within(self, module: ModuleType, names: list[str]) -> Iterator[list[Member]]:
        for name in (name for name in names if name in vars(module) and not name.startswith("__")):
            member, others = vars(module)[name], [other for other in names if other != name]
            is_own_module = isinstance(member, ModuleType) and self._is_own(vars(member))
            within = [*self._named_within(member, others)] if is_own_module else []
            yield from ([Member(name), *rest] for rest in within or [[]])

    def _member(self, thing: Any, member: Member) -> object:
        """Return one that means the same without its owner, as a method does not."""
        if member.is_key:
            return thing.get(member.name, _ABSENT) if isinstance(thing, Mapping) else _ABSENT
        if isinstance(thing, ModuleType):
            return vars(thing).get(member.name, _ABSENT) if self._is_own(vars(thing)) else _ABSENT
        kind = thing if isinstance(thing, type) else type(thing)
        if not (self._is_own_class(kind) or isinstance(thing, Namespace | SimpleNamespace)):
            return _ABSENT
        found = attributes_of(thing).get(member.name, inspect.getattr_static(thing, member.name, _ABSENT))
        return _ABSENT if hasattr(type(found), "__get__") else found

    def _changes(self, spellings: list[str], thing: object) -> bool:
        is_filled = isinstance(thing, list | set | dict | deque) and not self._changing.filled.isdisjoint(spellings)
        return (is_filled and not self._lists_code(thing)) or not self._changing.assigned.isdisjoint(spellings)

    def _lists_code(self, thing: object) -> bool:
        """Tell a registry of the user's functions or classes, which is filled on import, from a cache."""
        entries = thing.values() if isinstance(thing, dict) else ()
        code = (each for each in entries if isinstance(each, type | FunctionType))
        homes = (_home_of(each) for each in code if "<locals>" not in each.__qualname__)
        return any(home and self._is_own(home) for home in homes)

    def _is_own_class(self, kind: type) -> bool:
        """One that was made by `exec` or by a factory names a module that does not hold it."""
        module = sys.modules.get(kind.__module__)
        if issubclass(kind, Part) and not _home_of(kind):
            return True
        if kind.__module__ == "builtins":
            return any(isinstance(each, FunctionType) for each in vars(kind).values())
        return self._is_own(vars(module) if module else {"__name__": kind.__module__})

    def _is_imported(self, module: _Variables) -> bool:
        return bool(module.get("__spec__")) and module["__name__"] != "__main__" and self._is_own(module)

    def _is_own(self, module: _Variables) -> bool:
        """The class's own package counts even if it is installed."""
        name = module.get("__name__") or "__main__"
        is_its_package = name.partition(".")[0] == self._package and self._package not in ("pretune", "builtins")
        return is_its_package or is_users(name, module.get("__file__"))


def _home_of(thing: type | FunctionType) -> _Variables:
    """Return the variables of the module that defines it, or none for a class that no module holds."""
    if isinstance(thing, FunctionType):
        return thing.__globals__
    variables = getattr(sys.modules.get(thing.__module__), "__dict__", {})
    return variables if variables.get(thing.__name__) is thing else {}


def _is_written_out(name: str, member: object) -> bool:
    """Tell the members that a class's body defines from those that Python keeps about it."""
    return not name.startswith("__") or (callable(member) and not name.startswith("__annotate"))


def _library_name(thing: object) -> str:
    """Leave out what a new version may change: a library's inner modules, and all of pretune's names."""
    package = str(getattr(thing, "__module__", "")).partition(".")[0]
    return package if package == "pretune" else f"{package}.{getattr(thing, '__name__', '')}"


def _closed_over(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            values[name] = cell.cell_contents
    return values


def _own_import(function: Any, wanted: Import) -> ModuleType | None:
    """Import what the function would, unless it is a library."""
    spec = None if wanted.level else top_level_spec(wanted.module.partition(".")[0])
    if spec and not is_users_spec(spec):
        return None
    with suppress(Exception):  # the function may expect that, and will otherwise report it when it runs
        imported: ModuleType = function.__builtins__["__import__"](
            wanted.module, function.__globals__, None, wanted.names, wanted.level
        )
        return imported
    return None
