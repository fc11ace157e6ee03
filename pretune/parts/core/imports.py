"""The user's own modules: telling them from installed ones, and finding those that some source imports, unrun."""

import ast
import importlib
import pkgutil
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from pretune.errors import InputError

# pretune runs these itself, so they are libraries even where they are installed from a checkout.
_SHARED = ("pretune", "numpy", "open_clip", "timm", "torch", "torchvision", "transformers")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()

_INIT = "__init__.py"
_NEVER_TRUE = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")
_EVERY_MODULE = "*"


def is_users(module: str, file: str | None) -> bool:
    """A module without a file is a notebook's or a plugin's, unless it is built into Python."""
    package = module.partition(".")[0]
    if package in _SHARED:
        return False
    if file is None:
        return package not in sys.stdlib_module_names
    return not _is_installed(file)


def is_users_spec(spec: ModuleSpec) -> bool:
    """Tell the same before the module is imported. A package without `__init__.py` may lie in several folders."""
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return any(is_users(spec.name, place) for place in places)


@cache
def _is_installed(file: str) -> bool:
    path = Path(file).resolve()
    if path.is_relative_to(_STANDARD_LIBRARY) or {"site-packages", "dist-packages"} & {*path.parts}:
        return True
    return any(_has_record_of(folder, path) for folder in path.parents)


def _has_record_of(folder: Path, path: Path) -> bool:
    """pip can install into any folder, and lists the files there. It lists none of an editable install's."""
    entry = path.relative_to(folder).as_posix().encode() + b","
    return any(line.startswith(entry) for line in _records_in(folder))


@cache
def _records_in(folder: Path) -> list[bytes]:
    return [line for run in folder.glob("*.dist-info/RECORD") for line in run.read_bytes().splitlines()]


@dataclass(frozen=True)
class OwnModule:
    """A module of the user's, as it was when it was read."""

    name: str
    source: bytes
    file: str
    """Where it was read, which is no part of its identity."""

    @property
    def is_package(self) -> bool:
        return Path(self.file).name == _INIT

    @property
    def path(self) -> str:
        """Its file's path from the folder that it is imported from."""
        return self.name.replace(".", "/") + (f"/{_INIT}" if self.is_package else ".py")


def own_modules(source: bytes, first: Sequence[Path], last: Sequence[Path]) -> tuple[OwnModule, ...]:
    """Follow every import, wherever it stands. Look in the `first` folders, where Python would, and in the `last`."""
    importlib.invalidate_caches()
    search = _Search(first, last)
    search.follow(source, package="")
    return tuple(sorted(search.found.values(), key=lambda module: module.name))


def top_level_spec(name: str, first: Sequence[Path] = (), last: Sequence[Path] = ()) -> ModuleSpec | None:
    """What this process has already imported comes last, since it may have come from an earlier `sys.path`."""

    def candidates() -> Iterator[ModuleSpec | None]:
        yield PathFinder.find_spec(name, [*map(str, first)])
        yield from (finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
        yield PathFinder.find_spec(name, [*map(str, last)])
        yield getattr(sys.modules.get(name), "__spec__", None)

    return next(filter(None, candidates()), None)


class _Search:
    """Collects the modules. A library's are neither collected nor followed."""

    def __init__(self, first: Sequence[Path], last: Sequence[Path]) -> None:
        self._first, self._last = first, last
        self._specs: dict[str, ModuleSpec | None] = {}
        self.found: dict[str, OwnModule] = {}

    def follow(self, source: bytes, package: str) -> None:
        waiting = [*_imported_names(source, package)]
        while waiting:
            name = waiting.pop()
            parent, _, tail = name.rpartition(".")
            if tail == _EVERY_MODULE:
                waiting += [f"{parent}.{each.name}" for each in pkgutil.iter_modules(self._folders_of(parent))]
                continue
            for module in self._newly_read(name):
                waiting += _imported_names(module.source, module.name if module.is_package else _parent(module.name))

    def _newly_read(self, name: str) -> list[OwnModule]:
        """Read a module and the packages above it. Of `from module import name`, the name may be no module."""
        while name and not self._has_source(name):
            name = _parent(name)
        read = []
        while name and name not in self.found:
            self.found[name] = self._read(name)
            read.append(self.found[name])
            name = _parent(name)
        return read

    def _read(self, name: str) -> OwnModule:
        spec = self._spec(name)
        if not (spec and spec.origin):  # a package without that file is one with an empty one
            return OwnModule(name, b"", str(Path(self._folders_of(name)[0], _INIT).absolute()))
        file = Path(spec.origin).absolute()
        try:
            return OwnModule(name, file.read_bytes(), str(file))
        except OSError as error:
            raise InputError(f"the module {file} cannot be read: {error.strerror}. Restore it.") from error

    def _has_source(self, name: str) -> bool:
        spec = self._spec(name)
        return bool(spec and spec.origin and spec.origin.endswith(".py"))

    def _folders_of(self, package: str) -> list[str]:
        spec = self._spec(package)
        return [*(spec.submodule_search_locations or [])] if spec else []

    def _spec(self, name: str) -> ModuleSpec | None:
        """Return it only if the module is the user's."""
        if name not in self._specs:
            parent, _, tail = name.rpartition(".")
            if parent:
                spec = PathFinder.find_spec(tail, self._folders_of(parent))
            else:
                spec = top_level_spec(name, self._first, self._last) if name else None
            self._specs[name] = spec if spec and is_users_spec(spec) else None
        return self._specs[name]


def _imported_names(source: bytes, package: str) -> Iterator[str]:
    """Yield the whole name of all that may be imported. `package.*` stands for every module in a package."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # which running it will report
        return
    for node in _nodes_that_can_run(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                origin = _absolute("." * level + (module or ""), package)
                yield from (origin if alias.name == "*" else f"{origin}.{alias.name}" for alias in aliases)
            case ast.Assign(targets=[ast.Name(id="__all__")], value=ast.List(elts=names) | ast.Tuple(elts=names)):
                yield from (f"{package}.{name.value!s}" for name in names if package and isinstance(name, ast.Constant))
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called), args=[name, *_]):
                if called in ("import_module", "__import__"):
                    yield _absolute(_asked_for(name), package)


def _asked_for(name: ast.expr) -> str:
    """A name that is computed may be that of any module in the package that it starts with, or else in this one."""
    match name:
        case ast.Constant(value=str(whole)):
            return whole
        case (
            ast.JoinedStr(values=[ast.Constant(value=str(start)), *_]) | ast.BinOp(left=ast.Constant(value=str(start)))
        ):
            return f"{_parent(start)}.{_EVERY_MODULE}"
    return f".{_EVERY_MODULE}"


def _nodes_that_can_run(tree: ast.AST) -> Iterator[ast.AST]:
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        yield node
        if isinstance(node, ast.If) and ast.unparse(node.test) in _NEVER_TRUE:
            waiting += node.orelse
        else:
            waiting += ast.iter_child_nodes(node)


def _absolute(name: str, package: str) -> str:
    rest = name.lstrip(".")
    if rest == name:
        return name
    base = package.rsplit(".", len(name) - len(rest) - 1)[0]
    return f"{base}.{rest}" if base and rest else base


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
