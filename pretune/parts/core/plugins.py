"""A researcher's own parts, from Python files that the search file names.

Python keeps a module as it was first imported, and a worker would read whatever its file holds by then. So a plugin's
own modules are imported from their recorded sources, into a package that no other version of them shares.
"""

import builtins
import importlib
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from pretune.errors import InputError, cause_of
from pretune.parts.core.bytecode import Digests, digest, source_digest
from pretune.parts.core.imports import OwnModule, own_modules
from pretune.parts.core.part import Part
from pretune.paths import write_atomically

REGISTERED: ContextVar[list[type[Part]]] = ContextVar("registered")
"""While a plugin or one of its modules runs: the parts that `register_encoder` has made for it."""


class Namespace:
    """Some modules of the user's. Code that runs here imports these, and all others as usual."""

    def __init__(self, modules: Sequence[OwnModule]) -> None:
        self._modules = {module.name: module for module in modules}
        self._package = ModuleType(f"pretune_modules_{digest(repr(modules).encode())}")
        self._package.__path__ = []
        self._importlib = ModuleType(importlib.__name__)
        vars(self._importlib).update(import_module=self._import_module, __getattr__=partial(getattr, importlib))
        self.registered: dict[str, list[type[Part]]] = {}
        """The parts that each module made with `register_encoder` when it was imported."""
        if modules:
            sys.modules[self._package.__name__] = self._package
            sys.meta_path.insert(0, self)

    def run(self, source: bytes, file: str, module: ModuleType) -> list[type[Part]]:
        """Fill the module, and return the parts that `register_encoder` made for it."""
        if self._modules:
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        registered: list[type[Part]] = []
        token = REGISTERED.set(registered)
        try:
            exec(compile(source, file, "exec"), vars(module))
        finally:
            REGISTERED.reset(token)
        return registered

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Python's import system calls this."""
        package, _, own_name = name.partition(".")
        if package != self._package.__name__ or own_name not in self._modules:
            return None
        module = self._modules[own_name]
        return spec_from_file_location(name, module.file, loader=_Loader(name, module, self))

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """Stand in for `__import__`. C code passes it an empty list, and then looks in `sys.modules` for itself."""
        if level or fromlist == [] or not self._has(name):
            module = builtins.__import__(name, globals, locals, fromlist or (), level)
            return self._importlib if module is importlib else module
        module = builtins.__import__(self._inside(name), globals, locals, fromlist or ())
        return module if fromlist else sys.modules[self._inside(name.partition(".")[0])]

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        return importlib.import_module(self._inside(name), package and self._inside(package))

    def _has(self, name: str) -> bool:
        return name.partition(".")[0] in self._modules

    def _inside(self, name: str) -> str:
        return f"{self._package.__name__}.{name}" if self._has(name) else name


class _Loader(SourceFileLoader):
    """Runs a module's recorded source, and not what its file holds now."""

    def __init__(self, name: str, recorded: OwnModule, namespace: Namespace) -> None:
        super().__init__(name, recorded.file)
        self._recorded, self._namespace = recorded, namespace

    def exec_module(self, module: ModuleType) -> None:
        recorded, namespace = self._recorded, self._namespace
        namespace.registered[recorded.name] = namespace.run(recorded.source, recorded.file, module)


@cache
def namespace_of(modules: tuple[OwnModule, ...]) -> Namespace:
    """Each version of a module runs once in a process, as any module does."""
    return Namespace(modules)


@dataclass(frozen=True)
class Plugin:
    """A file of parts. It holds all the user's code that it runs, so it can travel to a worker that has no file."""

    name: str
    source: bytes
    file: str
    """Where it was read, which is no part of its identity."""
    modules: tuple[OwnModule, ...] = ()
    """Those of the user's that it imports, directly or not."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """Its modules are sought where `write` put them, where Python looks, and last beside it."""
        try:
            source = path.read_bytes()
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}. Give a Python file's path.") from error
        copies, beside = _folder_of_modules(path), [path.parent]
        bare = cls(path.name, source, str(path.absolute()))
        if not copies.is_dir():
            return replace(bare, modules=own_modules(source, [], beside))
        copied = replace(bare, modules=own_modules(source, [copies], beside))
        # Unchanged originals are better than their copies, which lack any data files that lie beside them.
        with suppress(InputError):
            usual = replace(bare, modules=own_modules(source, [], beside))
            if usual.module_digests == copied.module_digests:
                return usual
        return copied

    @classmethod
    def of_document(cls, document: dict[str, Any]) -> Self:
        def fields(each: dict[str, Any]) -> tuple[str, bytes, str]:
            return each["name"], each["source"].encode("latin-1"), each["file"]

        return cls(*fields(document), tuple(OwnModule(*fields(each)) for each in document["modules"]))

    def as_document(self) -> dict[str, Any]:
        """Return a copy that JSON can hold. Each character of a source stands for one of its bytes."""

        def fields(each: Plugin | OwnModule) -> dict[str, Any]:
            return {"name": each.name, "source": each.source.decode("latin-1"), "file": each.file}

        return fields(self) | {"modules": [*map(fields, self.modules)]}

    def write(self, path: Path) -> None:
        """Copy it, with its modules."""
        write_atomically(path, self.source)
        for module in self.modules:
            write_atomically(_folder_of_modules(path) / module.path, module.source)

    @property
    def digest(self) -> str:
        """That of its own file's code."""
        return source_digest(self.source)

    @property
    def module_digests(self) -> Digests:
        return {module.path: source_digest(module.source) for module in self.modules}

    def parts(self, namespace: Namespace) -> list[type[Part]]:
        """Run the file, and return its parts."""
        module = ModuleType(f"pretune_plugin_{digest(self.source)}")
        module.__file__ = self.file
        sys.modules[module.__name__] = module  # dataclasses and pickle look there
        try:
            registered = namespace.run(self.source, self.name, module)
        except Exception as error:
            raise InputError(self._located(error)) from error
        of_modules = (part for each in self.modules for part in namespace.registered.get(each.name, []))
        parts = [*of_modules, *registered, *parts_in(module)]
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


def shared_namespace(plugins: Sequence[Plugin]) -> Namespace:
    """Plugins that import the same module get the same one, so that their parts can build on it together."""
    modules: dict[str, OwnModule] = {}
    for module in (module for plugin in plugins for module in plugin.modules):
        first = modules.setdefault(module.name, module)
        if source_digest(first.source) != source_digest(module.source):
            raise InputError(f"{first.file} and {module.file} differ, and both are imported by one name. Rename one.")
    return namespace_of(tuple(modules.values()))


def _folder_of_modules(plugin: Path) -> Path:
    return plugin.with_name(f"{plugin.stem}-modules")
