"""Which modules are the user's own, and which belong to Python, to an installed library or to pretune."""

import sys
import sysconfig
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path

# pretune runs these itself, so they are libraries even where they are installed from a checkout.
_SHARED = ("pretune", "numpy", "open_clip", "timm", "torch", "torchvision", "transformers")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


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
