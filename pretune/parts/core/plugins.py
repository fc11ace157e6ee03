"""A researcher's own parts, from Python files that the search file names."""

import hashlib
import sys
import traceback
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Self

from pretune.errors import InputError, cause_of
from pretune.parts.core.parameter import Parameter
from pretune.parts.core.part import Part

_PLAIN = str | bytes | int | float

REGISTERED: ContextVar[list[type[Part]]] = ContextVar("registered")
"""While a plugin runs: the parts that `register_encoder` has made for it."""


@dataclass(frozen=True)
class Plugin:
    """A file of parts. It holds the file's content, so it can travel to a worker that has no such file."""

    name: str
    source: bytes

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls(path.name, path.read_bytes())
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}. Give a Python file's path.") from error

    @property
    def digest(self) -> str:
        return _digest(self.source.replace(b"\r\n", b"\n"))

    def parts(self) -> list[type[Part]]:
        """Run the file, and return its parts."""
        module = ModuleType(f"pretune_plugin_{self.digest}")
        sys.modules[module.__name__] = module  # dataclasses and pickle look there
        registered: list[type[Part]] = []
        token = REGISTERED.set(registered)
        try:
            exec(compile(self.source, self.name, "exec"), vars(module))
        except Exception as error:
            raise InputError(self._located(error)) from error
        finally:
            REGISTERED.reset(token)
        parts = [*registered, *parts_in(module)]
        if not parts:
            raise InputError(
                f"{self.name} has no part. Give a subclass of pretune.Part a name in it, or call register_encoder."
            )
        return parts

    def _located(self, error: Exception) -> str:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self.name]
        where = f"{self.name}, line {lines[-1]}" if lines else self.name
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        return f"{where}: {kind}{cause_of(error)}."


def parts_in(module: ModuleType) -> list[type[Part]]:
    """Return those that it defines, and not those that it only imports."""
    classes = dict.fromkeys(each for each in vars(module).values() if isinstance(each, type))
    own = (each for each in classes if each.__module__ == module.__name__)
    return [each for each in own if issubclass(each, Part) and "name" in vars(each)]


def digest_of(part: type[Part]) -> str:
    """Digest a class's compiled code and its defaults, since one from a notebook has no source to read."""
    bases = [base for base in part.__mro__[1:-1] if not base.__module__.startswith("pretune.")]
    return _digest(repr(_essence([part, *bases])).encode())


def _essence(thing: object) -> object:
    """Return what has the same `repr` in every process."""
    match thing:
        case type():
            return _essence({name: each for name, each in vars(thing).items() if callable(each) or name[:2] != "__"})
        case staticmethod() | classmethod():
            return _essence(thing.__func__)
        case FunctionType():
            # Only plain values, since anything else that it closes over may lead back here.
            closed = [cell.cell_contents for cell in thing.__closure__ or () if isinstance(cell.cell_contents, _PLAIN)]
            return _essence([thing.__code__, thing.__defaults__, closed])
        case partial():
            return _essence([thing.func, thing.args, thing.keywords])
        case CodeType():
            return _essence([thing.co_code, thing.co_names, thing.co_consts])
        case Parameter():
            return _essence(thing.default)
        case dict():
            return _essence(frozenset(thing)), [_essence(thing[name]) for name in sorted(thing, key=repr)]
        case list() | tuple():
            return [*map(_essence, thing)]
        case frozenset():
            return sorted(map(repr, thing))
    return thing if isinstance(thing, _PLAIN) else None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
