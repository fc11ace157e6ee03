"""The export's folder: an earlier export is replaced whole or not at all, and nothing else in it is touched."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from pydantic import TypeAdapter

from pretune.atomic import write_atomically
from pretune.errors import InputError, bullets, cause_of
from pretune.runs.folder import SearchFolder

_RECEIPT_FILE = ".pretune-export.json"

_Files = set[tuple[str, str]]
"""Paths from the export's folder, each with the hash of its content."""


@contextmanager
def replacing(out: Path, expected: Collection[str]) -> Iterator[Path]:
    """Yield an empty folder, whose entries then move to `out`. The expected ones are checked before the work."""
    with SearchFolder(out).locked():
        _replaceable(out, expected)
        work = Path(tempfile.mkdtemp(prefix=".partial-", dir=out))
        new, old = work / "new", work / "old"
        try:
            new.mkdir()
            old.mkdir()
            yield new
            _swap(out, new, old)
            shutil.rmtree(old)
        finally:
            shutil.rmtree(new, ignore_errors=True)
            for folder in (old, work):
                with suppress(OSError):  # what could not be moved back stays
                    folder.rmdir()


def _swap(out: Path, new: Path, old: Path) -> None:
    names = sorted(entry.name for entry in new.iterdir())
    earlier, written = _replaceable(out, names), _files(new, names)
    # With both on the receipt, the next export can replace whatever a power cut leaves.
    _write_receipt(out, _receipt(out) | written)
    with ExitStack() as undo:
        for origin, target, moving in ((out, old, earlier), (new, out, names)):
            for name in moving:
                undo.callback(_move_back, origin / name, target / name)
                (origin / name).rename(target / name)
        _write_receipt(out, written)
        undo.pop_all()


def _move_back(origin: Path, target: Path) -> None:
    if not origin.exists():
        target.rename(origin)


def _replaceable(out: Path, names: Iterable[str]) -> list[str]:
    """Return the entries that must give way, or refuse if they hold anything but what an export wrote."""
    receipt = _receipt(out)
    taken = {*names, *(PurePosixPath(path).parts[0] for path, _ in receipt)}
    entries = sorted(entry.name for entry in out.iterdir() if entry.name in taken)
    if foreign := sorted(path for path, _ in _files(out, entries) - receipt):
        raise InputError(
            f"Exporting to {out} would replace files that no export wrote, or that have been changed since. "
            f"Move them away, or use another --out:{bullets(foreign, 10)}"
        )
    return entries


def _files(root: Path, names: Iterable[str]) -> _Files:
    files, waiting = set(), [root / name for name in names]
    while waiting:
        path = waiting.pop()
        name = path.relative_to(root).as_posix()
        if path.is_symlink() or not (path.is_dir() or path.is_file()):
            files.add((name, ""))
        elif path.is_dir():
            waiting += path.iterdir()
        elif not (path.parent.name == "__pycache__" and path.suffix == ".pyc"):  # serving leaves these
            with path.open("rb") as file:
                files.add((name, hashlib.file_digest(file, "sha256").hexdigest()))
    return files


def _receipt(out: Path) -> _Files:
    file = out / _RECEIPT_FILE
    try:
        return TypeAdapter(_Files).validate_json(file.read_bytes()) if file.exists() else set()
    except ValueError as error:
        raise InputError(
            f"{file} is damaged ({cause_of(error)}). Delete the earlier export with it, or use another --out."
        ) from error


def _write_receipt(out: Path, files: _Files) -> None:
    write_atomically(out / _RECEIPT_FILE, json.dumps(sorted(files)).encode())
