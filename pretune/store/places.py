"""A folder names the user's files by their paths from itself, so that it can be sent with nothing of this machine's.

The user's state folder notes where each search was last written. So one that is moved without its data still finds it.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import platformdirs

from pretune.parts.core.bytecode import digest
from pretune.paths import user_path, write_atomically
from pretune.store.manifest import Manifest

_WITH_PATHS = ("data", "plugins", "descriptions", "unlabelled", "reuse", "storage")
_RELATIVE = ("./", "../")


def with_relative_paths(manifest: Manifest, folder: Path) -> Manifest:
    def relative(_: str, path: str) -> str:
        if not PurePath(path).is_absolute():
            return path
        try:
            steps = PurePath(os.path.relpath(path, folder.resolve())).as_posix()
        except ValueError:  # on another drive
            steps = PurePath(path).name
        return steps if steps.startswith(_RELATIVE) else f"./{steps}"

    return _with_paths(manifest, relative)


def with_absolute_paths(manifest: Manifest, folder: Path) -> Manifest:
    """Data that is nowhere else is sought by its name under `PRETUNE_DATA`."""
    bases = [folder.resolve()]
    with suppress(OSError):
        bases.append(Path(os.fsdecode(_note_of(manifest).read_bytes())))
    root = os.environ.get("PRETUNE_DATA")

    def absolute(key: str, path: str) -> str:
        if not path.startswith(_RELATIVE):
            return path
        places = [os.path.normpath(base / path) for base in bases]
        steps = PurePath(path).parts
        tails = [steps[-count:] for count in (2, 1) if ".." not in steps[-count:]]
        under_root = [str(user_path(Path(root, *tail))) for tail in tails] if key == "data" and root else []
        return next(filter(os.path.exists, [*places, *under_root]), places[-1])

    return _with_paths(manifest, absolute)


def note_place(manifest: Manifest, folder: Path) -> None:
    with suppress(OSError):
        write_atomically(_note_of(manifest), os.fsencode(folder.resolve()))


def _note_of(manifest: Manifest) -> Path:
    return platformdirs.user_state_path("pretune") / "searches" / digest(manifest.search_id.encode())


def _with_paths(manifest: Manifest, convert: Callable[[str, str], str]) -> Manifest:
    def setting(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [convert(key, path) for path in value]
        return value and convert(key, value)

    def code(file: dict[str, Any]) -> dict[str, Any]:
        modules = {"modules": [*map(code, file["modules"])]} if "modules" in file else {}
        return file | {"file": convert("plugins", file["file"])} | modules

    settings = {key: setting(key, value) if key in _WITH_PATHS else value for key, value in manifest.settings.items()}
    return replace(manifest, settings=settings, plugins=[*map(code, manifest.plugins)])
