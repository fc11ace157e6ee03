"""The one rule for writing: pretune replaces or deletes only what it can tell that it wrote for the same purpose.

Some files say by their content what they are. For the others, a command leaves a receipt beside them. A link is never
pretune's own, though a link to a folder is followed.
"""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pydantic import TypeAdapter

from pretune.errors import InputError, bullets, cause_of
from pretune.paths import partials_in, write_atomically

IsOwn = Callable[[Path], bool]
"""Tells whether pretune wrote an ordinary file, and for the purpose at hand."""

_Files = set[tuple[str, str]]
"""Paths from a receipt's folder, each with the hash of its content."""

_ANOTHER_OUT = "use another --out"
_SECONDS_BETWEEN_FILES = 2

LOG_HEADING = "pretune starts or joins Ray.\n"
"""Each start writes it, so that Ray's log is known as a search's even before there is a manifest."""


def nothing_is_own(_: Path) -> bool:
    return False


def foreign(paths: Iterable[Path], is_own: IsOwn) -> list[Path]:
    """Return what stands in the way of these files and is not pretune's."""
    found = set()
    for path in paths:
        if os.path.lexists(path):
            is_ordinary = path.is_file() and not path.is_symlink()
            if not (is_ordinary and is_own(path)):
                found.add(path)
            continue
        parent = next((parent for parent in path.parents if os.path.lexists(parent)), None)
        if parent and not parent.is_dir():
            found.add(parent)
    return sorted(found)


def check_replaceable(
    writer: str, folder: Path, paths: Iterable[Path], is_own: IsOwn, remedy: str = _ANOTHER_OUT
) -> None:
    """Refuse unless each of these files is absent or pretune's own."""
    found = foreign(paths, is_own)
    names = [path.relative_to(folder).as_posix() if folder in path.parents else str(path) for path in found]
    refuse(writer, str(folder), names, remedy)


def refuse(writer: str, place: str, names: Collection[str], remedy: str) -> None:
    """Raise the error for these foreign files, if there are any."""
    if names:
        raise InputError(
            f"In {place}, {writer} would overwrite files that it did not write, or that have been changed "
            f"since. Move them away, or {remedy}:{bullets(sorted(names), 10)}"
        )


@dataclass(frozen=True)
class Receipt:
    """A hidden file that lists what one command last wrote in a folder, with the hash of each file."""

    command: str
    folder: Path
    inputs: Collection[Path] = ()
    """What the command reads. It stays, whoever wrote it."""
    recognise: Callable[[Path], Iterable[Path]] = lambda _: ()
    """Finds the command's files by their content, in the order of their writing, where there is no receipt."""

    def names(self) -> set[str]:
        return {name for name, _ in self._read()}

    def check(self, names: Iterable[str]) -> list[str]:
        """Refuse unless all that is in the way of these files or folders is listed. Return those that exist."""
        listed, names = self._read(), sorted(set(names))
        listed_names = {name for name, _ in listed}
        listed_folders = {str(parent) for name in listed_names for parent in PurePosixPath(name).parents}
        paths: list[Path] = []
        for name in names:
            self._check_unread(self.folder / name)
            paths += _files_in(self.folder / name) if name in listed_folders else [self.folder / name]

        def is_listed(file: Path) -> bool:
            name = file.relative_to(self.folder).as_posix()
            return name in listed_names and (name, _digest(file)) in listed

        check_replaceable(f"pretune {self.command}", self.folder, paths, is_listed)
        return [name for name in names if (self.folder / name).exists()]

    def check_files(self, names: Iterable[str]) -> list[str]:
        """As `check`, for an output of single files. The earlier ones must all give way too."""
        return self.check([*names, *self.names()])

    def replace_files(self, contents: Mapping[str, bytes]) -> None:
        """Write these files in their order. Earlier ones that they lack would pass for current, and so are deleted."""
        earlier = self.check_files(contents)
        with self._changing_to({(name, hashlib.sha256(content).hexdigest()) for name, content in contents.items()}):
            for name in earlier:
                if name not in contents:
                    (self.folder / name).unlink()
            for partial, name in partials_in(self.folder):
                if name in contents or name in earlier:
                    partial.unlink(missing_ok=True)
            for name, content in contents.items():
                write_atomically(self.folder / name, content)

    @contextmanager
    def moving_in(self, new: Path) -> Iterator[None]:
        """Cover the time in which the entries of another folder take the place of the listed ones."""
        with self._changing_to(_listed(new, _files_in(new))):
            yield

    @contextmanager
    def _changing_to(self, files: _Files) -> Iterator[None]:
        """With both the old and the new on the receipt, the next run can replace whatever a kill leaves."""
        self._write(self._read() | files)
        yield
        self._write(files)

    def _check_unread(self, path: Path) -> None:
        for each in self.inputs:
            if each.exists() and each.resolve().is_relative_to(path.resolve()):
                raise InputError(
                    f"pretune {self.command} needs {each}, and would replace it. "
                    f"Give it a copy from another place, or {_ANOTHER_OUT}."
                )

    @property
    def _file(self) -> Path:
        return self.folder / f".pretune-{self.command}.json"

    def _read(self) -> _Files:
        if not self._file.exists():
            return _listed(self.folder, _written_in_one_go(self.recognise(self.folder)))
        try:
            files = TypeAdapter(_Files).validate_json(self._file.read_bytes())
            if not all(_is_inside(name) for name, _ in files):
                raise ValueError("it lists files outside its folder")
        except ValueError as error:
            raise InputError(
                f"{self._file} is damaged ({cause_of(error)}). "
                f"Delete it and what pretune {self.command} wrote there, or {_ANOTHER_OUT}."
            ) from error
        return files

    def _write(self, files: _Files) -> None:
        write_atomically(self._file, json.dumps(sorted(files)).encode())


def _written_in_one_go(files: Iterable[Path]) -> list[Path]:
    """Given files in the order of their writing, leave out any that is of another time, and so has been edited."""
    kept: list[Path] = []
    for file in files:
        if not kept or abs(file.stat().st_mtime - kept[-1].stat().st_mtime) <= _SECONDS_BETWEEN_FILES:
            kept.append(file)
    return kept


def _listed(folder: Path, files: Iterable[Path]) -> _Files:
    return {(file.relative_to(folder).as_posix(), _digest(file)) for file in files}


def _files_in(path: Path) -> Iterator[Path]:
    """Yield all but folders, at any depth. Python's bytecode is left out, since it appears wherever code is run."""
    if path.is_dir() and not path.is_symlink():
        for entry in path.iterdir():
            yield from _files_in(entry)
    elif not (path.parent.name == "__pycache__" and path.suffix == ".pyc"):
        yield path


def _is_inside(name: str) -> bool:
    path = Path(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
