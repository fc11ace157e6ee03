"""Running plugins on the very modules that were read with them.

Python keeps a module as it was first imported, and a worker would read whatever its file holds by then. So a plugin's
own modules are imported from their recorded sources, into a package that no other version of them shares.
"""

import builtins
import importlib
import sys
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import cache, partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import ModuleType
from typing import Any

from pretune.parts.core.digests import digest
from pretune.parts.core.imports import OwnModule
from pretune.parts.core.part import Part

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
